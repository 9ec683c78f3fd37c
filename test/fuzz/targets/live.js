// The other ways into a running peer. No input may lead it to a path that the target did not make.
import assert from 'node:assert/strict'
import { EventEmitter } from 'node:events'
import { closeSync, mkdirSync, truncateSync, writeFileSync } from 'node:fs'
import { connect } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { PROTOCOL } from '../../../dist/bridge/messages.js'
import { serveControl } from '../../../dist/daemon/control-socket.js'
import { Daemon } from '../../../dist/daemon/daemon.js'
import { LaneListener } from '../../../dist/lane/listener.js'
import { bytewise, jsonwise } from '../mutate.js'
import { json, SECRET } from './samples.js'
import { startPeer } from './sessions.js'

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
  'bridge-hello': (dir) =>
    control(
      dir,
      () => [],
      () => [{ command: 'bridge', protocol: PROTOCOL }],
    ),
  control: (dir) =>
    control(
      dir,
      () => [{ command: 'bridge', protocol: PROTOCOL }],
      (root) =>
        [
          { command: 'status' },
          { command: 'add', order: { kind: 'share', path: 'model', include: ['*'], public: false }, newSecret: false },
          { command: 'peers', model: root },
          { command: 'publish', name: 'c', path: 'model', keep: 1, metadata: { step: '1' } },
          { command: 'rmChannel', name: 'c' },
        ].map(({ command, ...args }) => ({ id: 1, call: `daemon.${command}`, args })),
    ),
  bridge: (dir) =>
    control(
      dir,
      (model) => {
        // The daemon unlinks the file as it opens it.
        const name = `tensorswap-${'0'.repeat(32)}`
        writeFileSync(join(dir, name), '')
        truncateSync(join(dir, name), 32 << 20)
        return [
          { command: 'bridge', protocol: PROTOCOL },
          { id: 1, call: 'weights.open', args: { model } },
          { id: 1, call: 'memory.attach', args: { name } },
        ]
      },
      () => [
        { cancel: 1 },
        ...Object.entries({
          'weights.list': { handle: 1 },
          'weights.locate': { handle: 1, kind: 'stream', tensors: ['*'], layers: { first: 0, last: 1 }, skip: 1 },
          'weights.flow': { handle: 1, memory: 2, kind: 'file', path: 'model.safetensors' },
          'channel.open': { name: 'c' },
          'handle.close': { handle: 1 },
        }).map(([call, args]) => ({ id: 2, call, args })),
      ],
    ),
}
