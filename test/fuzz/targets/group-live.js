// A running worker and its coordinator, against a holder of the ticket. No input may lead them to a socket that the
// target did not make.
import assert from 'node:assert/strict'
import { EventEmitter, once } from 'node:events'
import { createServer } from 'node:net'
import { multiaddr } from '@multiformats/multiaddr'
import { remoteCoordinator } from '../../../dist/collective/coordinator-link.js'
import { describe, digestOf } from '../../../dist/collective/description.js'
import { compose, Kind } from '../../../dist/collective/envelope.js'
import { ENVELOPE_BYTES, FramePool } from '../../../dist/collective/frame.js'
import { runJob } from '../../../dist/collective/jobs/slice-job.js'
import { planOf } from '../../../dist/collective/operations/plan.js'
import { checksummed, frameBytesOf, frameChunk } from '../../../dist/collective/operations/slice-frame.js'
import { admit, enrol } from '../../../dist/collective/record/changes.js'
import { parseRecord } from '../../../dist/collective/record/parser.js'
import { TensorSwapError } from '../../../dist/errors.js'
import { Link } from '../../../dist/group/link.js'
import { Host } from '../../../dist/host/host.js'
import { LANES_FEATURE } from '../../../dist/host/names.js'
import { linkOf, requestAdmission } from '../../../dist/session/admission.js'
import { deriveKey } from '../../../dist/session/secrets.js'
import { parseGroupTicket } from '../../../dist/session/ticket.js'
import { AnyMessage, listenToAll } from '../../support/messages.js'
import { itemsOf, listOf, protowise } from '../mutate.js'
import { SECRET } from './samples.js'
import { startPeer } from './sessions.js'

const ACCIDENT = /Cannot read prop|is not a function|is not iterable|is out of range|Invalid .*length|call stack/
const MAX_ITEMS = 30
const TIMES = { timeoutMs: 20_000, waitMs: 20_000, roundTimeoutMs: 2000 }
const RULES = { minWorkers: 1, onFailure: 'continue' }
const ROGUE = { seat: 'rogue', peerId: 'rogue', contact: '', budgetBytes: 2 ** 20 }
const W = { name: 'w', dtype: 'F32', shape: [2], data: new Uint8Array(Float32Array.of(1, 2).buffer) }
const frames = new FramePool()
const json = (value) => Buffer.from(JSON.stringify(value))

/** A peer that coordinates and works, and a host from which to open sessions with it. */
async function setUp(dir) {
  const peer = await startPeer(dir, 'worker')
  const host = await Host.start({ listen: [], announce: [], onStream() {} })
  const enter = async (ticket, salt, features) => {
    const admitter = {
      keys: [deriveKey(parseGroupTicket(ticket).secret, 'proof', Buffer.from(salt))],
      featuresFor: () => features,
    }
    const signal = AbortSignal.timeout(20_000)
    return (
      await requestAdmission(
        linkOf(await host.openStream(await host.connect(multiaddr(peer.addrs[0]), signal), signal)),
        admitter,
      )
    ).stream
  }
  return { peer, enter, close: () => Promise.all([host.stop(), peer.stop()]) }
}

/** Frames over a session's own stream. `end` resolves once the other side has had all that was sent. */
function linkOver(stream, handler) {
  const write = (pieces, done) => {
    stream.send(AnyMessage, { frames: Buffer.concat(pieces) })
    done()
  }
  const link = new Link(frames, TIMES.timeoutMs, handler)
  const { connection, ping } = link.connect({ write, end: () => stream.close('done') })
  stream.send(AnyMessage, { groupHello: { seat: ROGUE.seat } })
  listenToAll(
    stream,
    (message) => message.frames && connection.push(message.frames),
    (why) => link.close(why),
  )
  ping()
  const end = () => {
    link.close('done')
    return stream.gone
  }
  return { send: (frame) => link.send(frame), end }
}

/** A member that has taken its seat by the rules, and from then on does as the input says. */
async function seatRogue(enter, ticket) {
  const news = new EventEmitter()
  let [version, text, isLost] = [-1, '', false]
  const tell = (change) => {
    change()
    news.emit('news')
  }
  const events = {
    record: (...now) => tell(() => ([version, text] = now)),
    present() {},
    lost: () => tell(() => (isLost = true)),
  }
  const remote = remoteCoordinator(
    events,
    frames,
    (frame) => toCoordinator.send(frame),
    () => {},
  )
  const toCoordinator = linkOver(await enter(ticket, 'coordinator', []), {
    open() {},
    frame: remote.frame,
    closed: remote.closed,
  })
  const propose = async (next) => {
    const before = version
    remote.propose(version, next)
    while (version === before && !isLost) await once(news, 'news')
  }
  while (version < 0) await once(news, 'news')
  const [{ seat }] = parseRecord(text).members
  await propose(JSON.stringify(enrol(parseRecord(text), ROGUE)))
  const toWorker = linkOver(await enter(ticket, `seat ${seat}`, []), {
    open: () => news.emit('linked'),
    frame: (frame) => frame.release(),
    closed: () => news.emit('linked'),
  })
  await once(news, 'linked')
  await propose(JSON.stringify(admit(parseRecord(text), parseRecord(text).pending[0], RULES)))
  const { epoch } = parseRecord(text)

  /** JSON is a change to the record or to the rogue's seat in it. Anything else is a frame, less its length. */
  const act = async (item) => {
    if (item[0] === 0x7b) return propose(patched(text, item))
    const frame = frames.take(Math.max(ENVELOPE_BYTES, 4 + item.length))
    frame.bytes.set(item, 4)
    frame.bytes.writeUInt32LE((frame.bytes.readUInt32LE(12) + epoch) % 2 ** 32, 12)
    toWorker.send(frame)
  }
  return { act, leave: () => toWorker.end().then(toCoordinator.end) }
}

function patched(text, item) {
  try {
    const [record, { own, ...change }] = [JSON.parse(text), JSON.parse(item)]
    const members = record.members.map((one) => (one.seat === ROGUE.seat ? { ...one, ...own } : one))
    // A contact is an address that the worker would dial.
    return JSON.stringify({ ...record, members, ...change }, (key, value) => (key === 'contact' ? '' : value))
  } catch {
    return 'no record'
  }
}

function letter(envelope, ...body) {
  const bytes = Buffer.concat(body)
  const frame = compose(frames, envelope, bytes.length)
  return Buffer.concat([frame.bytes.subarray(4, ENVELOPE_BYTES), bytes])
}

function begin(call) {
  return letter({ kind: Kind.begin }, digestOf(describe(call)), Buffer.from(Float64Array.of(1).buffer))
}

function roundSeeds() {
  const call = { op: 'sum', wire: 'exact', inputs: [W] }
  const other = { ...call, op: 'mean' }
  const plan = planOf([W], 'exact', 2, 65_536)
  const chunk = Buffer.alloc(frameBytesOf(plan[0]))
  frameChunk(chunk, plan, 0)
  runJob({ checks: [], passes: [], seal: checksummed(chunk) })
  const accusations = [{ by: ROGUE.seat, of: 'gone', reason: 'silent' }]
  return [
    [begin(call), letter({ kind: Kind.chunk }, chunk.subarray(ENVELOPE_BYTES)), letter({ kind: Kind.vote })],
    [begin(other), letter({ kind: Kind.description }, Buffer.from(describe(other)))],
    [json({ epoch: 9, step: 1, round: 0, failure: { code: 'TIMEOUT', message: 'late' } })],
    [json({ own: { isNew: true, budgetBytes: 0 }, accusations, pending: [{ ...ROGUE, seat: 'c', wantsState: true }] })],
  ]
}

function syncSeeds() {
  const note = JSON.stringify({ metadata: { step: 9 }, forms: [{ array: 'Float32Array', isBare: true }], isMap: false })
  const manifest = json({ tensors: [{ name: 'w', dtype: 'F32', shape: [2], length: 8 }], metadata: note })
  const pieces = [Buffer.from(Uint32Array.of(manifest.length).buffer), manifest, W.data]
  const summary = (rounds) =>
    json({ own: { isLate: false, summary: { digest: 'd', layout: 'l', rounds, steps: [0] } } })
  return [
    [begin(), summary(5), summary(5), ...pieces.map((piece, slice) => letter({ kind: Kind.state, slice }, piece))],
    [begin(), summary(0), letter({ kind: Kind.stateAck }), letter({ kind: Kind.giveWay }), json({ isAligned: true })],
  ]
}

/** Whatever the rogue did, a call gives its result or an error that our code chose. */
async function checked(call) {
  try {
    return await call
  } catch (error) {
    assert(error instanceof TensorSwapError && error.code !== 'INTERNAL', error)
    assert.doesNotMatch(error.message, ACCIDENT)
  }
}

/** An input is what a rogue member does during one call of the worker, before it leaves. */
async function rogueMember(dir, seeds, call) {
  const { peer, enter, close } = await setUp(dir)
  return {
    seeds: seeds.map(listOf),
    mutate: protowise,
    cost: 20,
    async read(bytes) {
      const created = await peer.createGroup(RULES)
      const group = await peer.joinGroup(created.ticket, TIMES)
      const rogue = await seatRogue(enter, created.ticket)
      const outcome = checked(call(group))
      for (const item of itemsOf(bytes).slice(0, MAX_ITEMS)) await rogue.act(item)
      await rogue.leave()
      await outcome
      const alone = await checked(group.allReduce({ w: Float32Array.of(3) }))
      if (alone?.contributors.length === 1) assert.equal(alone.tensors.w[0], 3)
      await group.leave()
      await created.close()
    },
    close,
  }
}

export const GROUP_LIVE = {
  'group-round': (dir) => rogueMember(dir, roundSeeds(), (group) => group.allReduce({ w: Float32Array.of(1, 2) })),
  'group-sync': (dir) =>
    rogueMember(dir, syncSeeds(), (group) => group.syncState(() => ({ tensors: { w: Float32Array.of(3, 4) } }))),

  /** An input is the messages of one session with the coordinator. Its worker must then have a round as before. */
  async 'group-session'(dir) {
    const { peer, enter, close } = await setUp(dir)
    const sink = createServer((socket) => socket.destroy())
    await once(sink.listen(0, '127.0.0.1'), 'listening')
    const { ticket } = await peer.createGroup(RULES)
    const group = await peer.joinGroup(ticket)
    const laneOffer = { port: 1, keys: [{ identity: `lane-${'0'.repeat(32)}`, key: SECRET }] }
    const ping = compose(frames, { kind: 0 }).bytes
    const seeds = [
      [{ groupHello: { seat: 'rogue' } }, { noLane: 'none' }, { frames: ping }, { goodbye: { reason: 'bye' } }],
      [{ groupHello: { seat: 'rogue' } }, { laneOffer }, { frames: ping }],
    ]
    return {
      seeds: seeds.map((messages) => listOf(messages.map((message) => AnyMessage.encode(message)))),
      mutate: protowise,
      cost: 20,
      async read(bytes) {
        let messages
        try {
          messages = itemsOf(bytes)
            .slice(0, MAX_ITEMS)
            .map((item) => AnyMessage.decode(item))
        } catch {
          return false
        }
        const stream = await enter(ticket, 'coordinator', [LANES_FEATURE])
        stream.listen()
        for (const message of messages) {
          if (message.laneOffer) message.laneOffer.port = sink.address().port
          // A contact is an address that the coordinator would probe.
          if (message.groupHello) message.groupHello.contact = new Uint8Array()
          stream.send(AnyMessage, message)
        }
        stream.close('done')
        await stream.gone
        assert.equal((await group.allReduce({ w: Float32Array.of(3) })).tensors.w[0], 3)
      },
      close: () => Promise.all([close(), sink.close()]),
    }
  },
}
