// Handlers inside a running peer. No input may lead it to a socket or a path that the target did not make.
import assert from 'node:assert/strict'
import { EventEmitter, once } from 'node:events'
import { closeSync, mkdirSync, writeFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { multiaddr } from '@multiformats/multiaddr'
import { serveControl } from '../../../dist/daemon/control-socket.js'
import { Daemon } from '../../../dist/daemon/daemon.js'
import { encodeRuns } from '../../../dist/exchange/runs.js'
import { knock } from '../../../dist/net/admission.js'
import { Host } from '../../../dist/net/host.js'
import { LaneListener } from '../../../dist/net/lane-listener.js'
import { CODING_FEATURE, LANES_FEATURE } from '../../../dist/net/names.js'
import { deriveKey } from '../../../dist/net/secrets.js'
import { contactToWire, parseTicket } from '../../../dist/net/ticket.js'
import { Message } from '../../../dist/net/wire.js'
import { LocalPeer } from '../../../dist/peer/peer.js'
import { bytewise, itemsOf, jsonwise, listOf, protowise } from '../mutate.js'
import { CONTACT, json, SECRET, WEIGHTS } from './samples.js'

const LAST_PING = 123_456_789
/** The words of an error that no code of ours chose to throw. */
const ACCIDENT = /Cannot read prop|is not a function|is not iterable|Invalid (typed )?array length|call stack/

async function startPeer(dir, name, options, role) {
  mkdirSync(join(dir, 'model'), { recursive: true })
  if (name !== 'fetcher') writeFileSync(join(dir, 'model', 'model.safetensors'), WEIGHTS)
  const peer = new LocalPeer({
    home: join(dir, name),
    listen: ['127.0.0.1:0'],
    lanePort: 0,
    onWarning() {},
    ...options,
  })
  await peer.start(role)
  return peer
}

function sessionSeeds() {
  const runs = encodeRuns([0, 1, 2])
  const contact = contactToWire(CONTACT)
  const frames = Buffer.concat([Buffer.from('010001000800000002000000', 'hex'), WEIGHTS.subarray(-8)])
  const laneOffer = { port: 1, keys: [{ identity: `lane-${'0'.repeat(32)}`, key: SECRET }] }
  return [
    [
      { here: contact },
      { place: { zone: 'a', egressCostPerGb: 1 } },
      { peers: { peers: [contact] } },
      { morePeers: true },
    ],
    [{ manifestRequest: true }, { noLane: 'none' }, { want: { runs, priority: 1, msLeft: 5 } }, { cancel: { runs } }],
    [{ have: { runs } }, { spread: { runs } }, { pong: 1 }, { lost: { runs, reason: 'changed' } }],
    [{ coding: 1 }, { base: { proofs: [SECRET] } }, { hasBase: true }, { noDelta: { runs } }, { want: { runs } }],
    [{ laneOffer }, { manifestPart: { entries: [WEIGHTS], last: true } }, { leaving: true }, { release: true }],
    [{ have: { runs } }, { frames }, { goodbye: { reason: 'bye', badBlock: 1, full: true } }],
  ].map((messages) => listOf(messages.map((message) => Message.encode(message))))
}

/** An input is the messages of one session. The peer must answer a ping after them, or end the session. */
async function session(peer, ticket) {
  const { root, secret } = parseTicket(ticket)
  const door = { keys: [deriveKey(secret, 'proof', root.bytes)], featuresFor: () => [LANES_FEATURE, CODING_FEATURE] }
  const sink = createServer((socket) => socket.destroy())
  await once(sink.listen(0, '127.0.0.1'), 'listening')
  const { port } = sink.address()
  const tamed = (message) => {
    if (message.laneOffer) message.laneOffer.port = port
    for (const contact of [message.here ?? [], message.peers?.peers ?? []].flat()) {
      // One that cannot be read is left as it is, since it leads nowhere.
      contact.addresses = contact.addresses.map((bytes) => {
        try {
          return multiaddr(bytes) && multiaddr(`/ip4/127.0.0.1/tcp/${port}`).bytes
        } catch {
          return bytes
        }
      })
    }
    return message
  }
  let host
  const enter = async () => {
    host ??= await Host.start({ listen: [], announce: [], lanes: false, onLink() {} })
    const signal = AbortSignal.timeout(20_000)
    return (await knock(await host.open(await host.connect(multiaddr(peer.addrs[0]), signal), signal), door)).stream
  }
  return {
    seeds: sessionSeeds(),
    mutate: protowise,
    cost: 20,
    async read(bytes) {
      // After a bad block, only another identity is let in.
      const stream = await enter().catch(async () => {
        await host.stop()
        host = undefined
        return enter()
      })
      const answered = Promise.withResolvers()
      stream.listen({ message: ({ pong }) => pong === LAST_PING && answered.resolve(''), closed: answered.resolve })
      let isSent = true
      for (const item of itemsOf(bytes).slice(0, 100)) {
        try {
          stream.send(tamed(Message.decode(item)))
        } catch {
          isSent = false
        }
      }
      stream.send({ ping: LAST_PING })
      await answered.promise
      stream.close('done')
      await stream.gone
      for (const { troubles } of peer.swarms) assert.doesNotMatch(troubles.explain('', 'UNREACHABLE').message, ACCIDENT)
      return isSent
    },
    close: () => Promise.all([host?.stop(), peer.stop(), sink.close()]),
  }
}

/** An input is one line, after `before`. It must be answered with a result, or with an error other than INTERNAL. */
async function control(dir, before, seedsFor) {
  const peer = await startPeer(dir, 'home', { waitMs: 1 }, { isDaemon: true })
  mkdirSync(join(dir, 'home'), { recursive: true })
  const daemon = new Daemon(peer, join(dir, 'home'), () => {})
  await daemon.restore()
  const { ticket, root } = await daemon.add({ kind: 'share', path: join(dir, 'model') }, false, () => {})
  const path = join(dir, 's')
  const stop = await serveControl(path, daemon, { peer, keptFolder: join(dir, 'kept'), warnings: new EventEmitter() })
  return {
    seeds: seedsFor(root).map(json),
    mutate: jsonwise,
    cost: 20,
    async read(bytes) {
      // With no slash, dots or escape, a path stays in the target's folder and a name is not the Hub's.
      if (/\/|\.\.|\\u002|[\r\n]/i.test(bytes)) return false
      const socket = connect(path)
      const lines = createInterface({ input: socket })[Symbol.asyncIterator]()
      try {
        let reply
        for (const line of [...before(ticket).map(json), bytes]) {
          socket.write(`${line}\n`)
          // A cancel has no answer.
          if (line.includes('"cancel"')) return true
          do reply = JSON.parse((await lines.next()).value)
          while (['progress', 'alive', 'warning'].includes(reply.type))
        }
        assert.notEqual(reply.code, 'INTERNAL', reply.message)
        return reply.type !== 'error'
      } finally {
        socket.destroy()
      }
    },
    async close() {
      stop()
      await daemon.stop()
      await peer.stop()
    },
  }
}

export const LIVE = {
  async 'source-session'(dir) {
    const peer = await startPeer(dir, 'source')
    return session(peer, (await peer.share(join(dir, 'model'))).ticket)
  },
  async 'fetcher-session'(dir) {
    const source = await startPeer(dir, 'source')
    const peer = await startPeer(dir, 'fetcher', { timeoutMs: 3_600_000 })
    const { ticket } = await source.share(join(dir, 'model'))
    const model = await peer.open(ticket)
    await source.stop()
    for (const name of model.tensors.keys()) model.tensor(name).catch(() => {})
    return session(peer, ticket)
  },
  async 'lane-hello'() {
    const listener = new LaneListener({ laneSeed: SECRET })
    await listener.listen('127.0.0.1', 0)
    const SLOT = `lane-${'0'.repeat(32)}`
    return {
      seeds: [Buffer.concat([Buffer.of(22, 3, 1, 0, 47), Buffer.alloc(10), Buffer.from(SLOT)])],
      mutate: bytewise,
      cost: 4,
      async read(bytes) {
        let taken
        const take = (accepted) => {
          taken = accepted
          closeSync(accepted.fd)
        }
        const key = listener.invite({ take })
        const hello = Buffer.from(bytes.toString('latin1').replace(SLOT, key.identity), 'latin1')
        const socket = connect(listener.port, '127.0.0.1').on('error', () => {})
        await new Promise((resolve) => socket.end(hello).resume().on('close', resolve))
        listener.revoke([key])
        if (taken === undefined) return false
        assert(hello.subarray(0, taken.hello.length).equals(taken.hello) && hello.includes(taken.identity))
      },
      close: () => listener.close(),
    }
  },
  control: (dir) =>
    control(
      dir,
      () => [],
      (root) => [
        { command: 'status' },
        { command: 'bridge', protocol: 1 },
        { command: 'add', order: { kind: 'share', path: 'model', include: ['*'], public: false }, newSecret: false },
        { command: 'peers', model: root },
        { command: 'publish', name: 'c', path: 'model', keep: 1, metadata: { step: '1' } },
        { command: 'rmChannel', name: 'c' },
      ],
    ),
  bridge: (dir) =>
    control(
      dir,
      (model) => [
        { command: 'bridge', protocol: 1 },
        { id: 1, call: 'weights.open', args: { model } },
      ],
      () => [
        { cancel: 1 },
        ...Object.entries({
          'weights.list': { handle: 1 },
          'weights.stream': { handle: 1, tensors: ['*'], layers: { first: 0, last: 1 } },
          'weights.tensor': { handle: 1, name: 'none', priority: 'high' },
          'weights.file': { handle: 1, path: 'model.safetensors' },
          'channel.open': { name: 'c' },
          'handle.close': { handle: 1 },
        }).map(([call, args]) => ({ id: 2, call, args })),
      ],
    ),
}
