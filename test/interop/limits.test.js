// Each limit is met over real connections, and an honest peer is served meanwhile.
import { once } from 'node:events'
import { connect } from 'node:net'
import { describe, expect, it, onTestFinished } from 'vitest'
import { PROTOCOL } from '../../dist/bridge/messages.js'
import { encodeRuns } from '../../dist/exchange/runs.js'
import { DHT_PROTOCOL } from '../../dist/host/names.js'
import { RelayService } from '../../dist/host/relay-service.js'
import { answerAdmission, linkOf, requestAdmission } from '../../dist/session/admission.js'
import { RelayAdmitter } from '../../dist/session/relay-admitter.js'
import { deriveKey } from '../../dist/session/secrets.js'
import { parseChannelTicket, parseGroupTicket, parseTicket } from '../../dist/session/ticket.js'
import { readKeyFile } from '../../dist/store/home/key-file.js'
import { eventually, HTTP, startDaemon } from '../daemon/start-daemon.js'
import { file, folder, nest, raw, shard, slotOf } from '../dag/forge.js'
import { BitswapPeer } from '../support/bitswap-peer.js'
import { digestsOf, folderOf, MIB } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { AnyMessage, listenToAll } from '../support/messages.js'
import { startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { dial, ScriptedPeer, startHost } from '../support/scripted-peer.js'

const FILES = { weights: seededBytes(MIB + 1, 'weights') }
const admitterOf = (secret, about, features = []) => ({
  keys: [deriveKey(secret, 'proof', Buffer.from(about))],
  featuresFor: () => features,
})
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, index) => make(index)))
const signal = () => AbortSignal.timeout(20_000)

async function sharing(options, role) {
  const warnings = []
  const peer = await startLocalPeer({ onWarning: (message) => warnings.push(message), ...options }, role)
  const source = folderOf(FILES)
  const { ticket } = await peer.share(source)
  const { root, secret, peers } = parseTicket(ticket)
  const [host, [address]] = [await startHost(), peers[0].addresses]
  return {
    ...{ peer, ticket, warnings, host, address },
    join: async (features) =>
      (await requestAdmission(await dial(host, address), admitterOf(secret, root.bytes, features))).stream,
    told: (text) => eventually(() => expect(warnings.join('\n')).toContain(`the limit of ${text} is reached`)),
    async expectServes() {
      const out = scratch()
      const { transport } = await (await (await startPeer()).open(ticket)).save(out)
      expect([digestsOf(out), transport]).toEqual([digestsOf(source), 'lane'])
    },
  }
}

function next(stream, field) {
  return new Promise((resolve) =>
    listenToAll(
      stream,
      (message) => message[field] && resolve(message[field]),
      () => resolve(),
    ),
  )
}

/** Connections that say nothing, made in batches that fit the listener's backlog. */
async function idle(port, count) {
  const sockets = []
  onTestFinished(() => sockets.map((socket) => socket.destroy()))
  while (sockets.length < count) {
    await times(Math.min(128, count - sockets.length), () => {
      sockets.push(
        connect(port, '127.0.0.1')
          .resume()
          .on('error', () => {}),
      )
      return once(sockets.at(-1), 'connect')
    })
  }
  return sockets
}

/** Sessions with one admitter, as many on each connection as it takes. */
async function crowd({ host, address }, admitter, count, greet = () => {}) {
  const streams = []
  while (streams.length < count) {
    const connection = await host.connect(address, signal())
    for (let room = 32; room > 0 && streams.length < count; room--) {
      streams.push((await requestAdmission(linkOf(await host.openStream(connection, signal())), admitter)).stream)
      greet(streams.at(-1), streams.length)
    }
  }
  return streams
}

describe('a stranger', () => {
  it('loses its oldest connection at the limit, which spares sessions and newcomers', async () => {
    const { address, join, told, expectServes } = await sharing()
    const session = await join()
    await idle(Number(address.toString().split('/')[4]), 1025)
    await told('1,024 unauthenticated connections from one address')
    await expectServes()
    expect(session.isOpen).toBe(true)
  })

  it('cannot fill the lane port', async () => {
    const { peer, join, told, expectServes } = await sharing()
    await next(await join(['lanes']), 'laneOffer')
    await idle(peer.lanePort, 1025)
    await told('1,024 lane handshakes from one address')
    await expectServes()
  })

  it('has 32 streams on a connection, and is told of a first message that is too long', async () => {
    const { host, address, warnings, told } = await sharing()
    const connection = await host.connect(address, signal())
    const links = []
    while (links.length < 32) links.push(linkOf(await host.openStream(connection, signal())))
    expect(warnings).toEqual([])
    await host.openStream(connection, signal()).catch(() => {})
    await told('32 streams on one connection')
    links[0].stream.send(AnyMessage, { frames: Buffer.alloc(4096) })
    expect((await next(links[0].stream, 'goodbye')).reason).toBe('a message is over the limit of 4,096 bytes')
  })

  it('is cut off in a long request to the DHT or a long Bitswap message, and has only so many wants', async () => {
    const { host, address, peer, told, expectServes } = await sharing({}, { isDaemon: true })
    const stream = await (await host.connect(address, signal())).newStream(DHT_PROTOCOL)
    stream.send(Buffer.concat([Buffer.of(0x80, 0x80, 0x40), Buffer.alloc(16_382)]))
    const node = await BitswapPeer.start()
    ;(await node.open(peer.addrs[0])).send(Buffer.of(0x81, 0x80, 0x80, 0x02))
    await node.ask(peer.addrs[0], await times(2049, (index) => raw(`${index}`).cid))
    for (const limit of ['16,384 bytes in a DHT request', '4,194,304 bytes in a Bitswap message']) await told(limit)
    await told('2,048 Bitswap wants from one peer')
    await expectServes()
  })
})

describe('a relay', () => {
  async function startRelay(limits) {
    const admit = async (link) => {
      const admitted = await answerAdmission(link, () => [members]).catch(() => undefined)
      if (admitted !== undefined) await members.join(admitted[1])
    }
    const [relay, told, secretFile] = [await startHost(admit), [], teamKey()]
    relay.tellOfLimit = (limit, what) => told.push(`${limit} ${what}`)
    const members = new RelayAdmitter(await readKeyFile(secretFile))
    const service = new RelayService(relay, {
      isMember: (id) => members.has(id),
      isOpen: true,
      limits: { reservationsPerAddress: 9, reservations: 9, circuitsPerAddress: 9, circuits: 9, ...limits },
    })
    await service.start()
    const reserve = (options) => startPeer({ listen: [], via: relay.addresses.map(String), waitMs: 2000, ...options })
    return { relay, told, reserve, secretFile }
  }

  it("that is open gives one address only its share of the places, and does not count the team's", async () => {
    const { told, reserve, secretFile } = await startRelay({ reservationsPerAddress: 1 })
    await reserve({ secretFile })
    await reserve()
    await expect(reserve()).rejects.toMatchObject({ code: 'UNREACHABLE', message: expect.stringMatching(/its limit/) })
    expect(told).toContain('1 reservations from one address')
    await reserve({ secretFile })
  })

  it("that is open and full gives an outsider's place to a member", async () => {
    const { reserve, secretFile } = await startRelay({ reservations: 1 })
    const warnings = []
    await reserve({ onWarning: (message) => warnings.push(message) })
    const { ticket } = await (await reserve({ secretFile })).share(folderOf(FILES))
    expect((await (await (await startPeer({ listen: [] })).open(ticket)).save(scratch())).bytes).toBe(MIB + 1)
    await eventually(() => expect(warnings).toContainEqual(expect.stringMatching(/lost the relay/)))
  })

  it('refuses a reservation past its limit, and takes back those of peers that have gone', async () => {
    const { relay, told, reserve } = await startRelay({ reservations: 1 })
    const first = await reserve()
    await expect(reserve()).rejects.toThrow('the relay is at its limit')
    expect(told).toContain('1 reservations at the relay')
    await first.stop()
    await eventually(() => expect(relay.node.getConnections()).toEqual([]))
    await reserve()
  })

  it.each([
    ['circuitsPerAddress', '1 relayed circuits from one address'],
    ['circuits', '1 relayed circuits'],
  ])('refuses a circuit past %s, and goes on with the open one', async (limit, line) => {
    const { told, reserve } = await startRelay({ [limit]: 1 })
    const { ticket } = await (await reserve()).share(folderOf(FILES))
    const first = await startPeer({ listen: [] })
    const model = await first.open(ticket)
    await expect((await startPeer({ listen: [], waitMs: 2000 })).open(ticket)).rejects.toThrow(
      'the relay is at its limit',
    )
    expect([told.includes(line), (await model.save(scratch())).bytes]).toEqual([true, MIB + 1])
  })
})

describe('a ticket holder', () => {
  it('loses the oldest of five sessions', async () => {
    const { join } = await sharing()
    const streams = []
    while (streams.length < 5) streams.push(await join())
    expect((await next(streams[0], 'goodbye')).reason).toMatch(/4 sessions with one peer/)
    expect(streams.slice(1).every(({ isOpen }) => isOpen)).toBe(true)
  })

  it.each([
    ['65,536', [{ want: { runs: encodeRuns([...Array(65_537).keys()]) } }]],
    ['16,777,216 bytes', Array(5).fill({ spread: { runs: Buffer.alloc(3.5 * MIB) } })],
    ['4,194,304 bytes', [{ frames: Buffer.alloc(4 * MIB) }]],
  ])('is told of the limit of %s', async (limit, messages) => {
    const leaves = Array.from({ length: 65 }, (_, at) =>
      file([...Array(1024).keys()].map((leaf) => raw(`${at} ${leaf}`))),
    )
    const root = folder({ f: file(leaves) })
    const entries = limit === '65,536' ? [root, ...root.children, ...leaves].map(({ bytes }) => bytes) : []
    const source = await ScriptedPeer.start({ a: 'a' }, { root: root.cid, entries })
    const peer = await startPeer({ timeoutMs: 600_000 })
    const opening = peer.open(source.ticket).catch(() => {})
    await (entries.length > 0 ? opening : eventually(() => expect(source.sessions).toHaveLength(1)))
    const goodbye = next(source.sessions[0], 'goodbye')
    for (const message of messages) source.sessions[0].send(AnyMessage, message)
    expect((await goodbye).reason).toContain(limit)
  })

  const fork = (child) => folder({ a: child, b: child })
  const sharded = (child) =>
    shard(['a', 'b'].map((name) => [slotOf(name) + name, child]).sort(([a], [b]) => (a < b ? -1 : 1)))
  it.each([
    ['8,388,608 leaves', folder({ f: nest(12, raw('x'), (child) => file(Array(4).fill(child))) })],
    ['8,388,608 leaves', folder({ f: nest(30, raw(''), (child) => file(Array(1000).fill(child))) })],
    ['1,000,000 files and folders', nest(60, folder({}), fork)],
    ['1,000,000 files and folders', nest(60, raw('x'), sharded)],
  ])('cannot have a small DAG expand past %s', async (limit, root) => {
    const entries = []
    for (let node = root; node?.children; node = node.children[0]) entries.push(node.bytes)
    const source = await ScriptedPeer.start({ a: 'a' }, { root: root.cid, entries })
    await expect((await startPeer({ waitMs: 600_000 })).open(source.ticket)).rejects.toMatchObject({
      code: 'LIMIT_EXCEEDED',
      message: expect.stringContaining(`more than ${limit}, which is the limit`),
    })
  })

  it("has 1,024 links to a group's coordinator, and one more once one has ended", async () => {
    const shared = await sharing()
    const { ticket } = await shared.peer.createGroup({ minWorkers: 1 })
    const admitter = admitterOf(parseGroupTicket(ticket).secret, 'coordinator')
    const worker = await startPeer()
    const group = await worker.joinGroup(ticket)
    const streams = await crowd(shared, admitter, 1024, (stream, count) =>
      stream.send(AnyMessage, { groupHello: { seat: `s${count}` } }),
    )
    expect((await next(streams.at(-1), 'goodbye')).reason).toMatch(/limit of 1,024 links/)
    await shared.told('1,024 links to the workers of one group')
    expect((await group.allReduce({ w: Float32Array.of(2) })).tensors.w[0]).toBe(2)
    await group.leave()
    await (await startPeer()).joinGroup(ticket)
  })

  it.runIf(IS_LONG)("has 1,024 sessions of a channel, as a member has of the team's", async () => {
    const secretFile = teamKey()
    const shared = await sharing({ secretFile }, { isDaemon: true })
    const { secret, publicKey } = parseChannelTicket((await shared.peer.publish('c', folderOf(FILES))).ticket)
    await crowd(shared, admitterOf(secret, publicKey), 1025)
    await shared.told('1,024 sessions of one channel')
    await crowd(
      shared,
      admitterOf(deriveKey(await readKeyFile(secretFile), 'team', Buffer.from('members')), 'members'),
      1025,
    )
    await shared.told("1,024 sessions with the team's daemons")
    await shared.expectServes()
  })
})

it('a daemon names its limits on a control line and on HTTP connections, and goes on', async () => {
  const daemon = await startDaemon(undefined, HTTP)
  const ask = async (bytes) => {
    const socket = connect(daemon.socket).setEncoding('utf8')
    socket.write(`${JSON.stringify({ command: 'bridge', protocol: PROTOCOL }).padEnd(bytes)}\n`)
    for await (const text of socket) return JSON.parse(text.split('\n')[0])
  }
  expect((await ask(4 * MIB)).type).toBe('ready')
  expect(await ask(4 * MIB + 1)).toMatchObject({
    code: 'LIMIT_EXCEEDED',
    message: expect.stringContaining('4,194,304'),
  })
  const sockets = await idle(Number(daemon.http.split(':')[1]), 1025)
  await daemon.child.until(({ stderr }) => stderr.includes('the limit of 1,024 connections for HTTP is reached'))
  for (const socket of sockets) socket.destroy()
  await eventually(async () => expect((await daemon.get('/healthz')).status).toBe(200))
})
