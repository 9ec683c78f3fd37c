import { remoteCoordinator, serveCoordinator } from '../../dist/collective/coordinator-link.js'
import { EmbeddedCoordinator } from '../../dist/collective/embedded.js'
import { Kind, PHASES } from '../../dist/collective/envelope.js'
import { ENVELOPE_BYTES, FramePool } from '../../dist/collective/frame.js'
import { runJob } from '../../dist/collective/jobs/slice-job.js'
import { GroupMember } from '../../dist/collective/member.js'
import { parseRecord } from '../../dist/collective/record/parser.js'
import { NO_GROUP, ownSite } from '../../dist/collective/record/record.js'
import { ALONE, seatName } from '../../dist/collective/sites/site.js'
import { Clock, connection, Host, TICK_MS } from './group-simulator-network.js'
import { seededRandom } from './random.js'

export const TIMES = { timeoutMs: 1000, waitMs: 2500, roundTimeoutMs: 6000 }

const ARRAYS = { F32: Float32Array, F64: Float64Array, I32: Int32Array }
const KIND_NAMES = Object.fromEntries(Object.entries(Kind).map(([name, kind]) => [kind, name]))

/** The shipping members and coordinator, on a virtual clock and network. One seed always gives the same run. */
export class World {
  clock = new Clock()
  frames = new FramePool()
  workers = []
  /** The coordinator's record, and how many times the group has lost every member. */
  record = NO_GROUP
  generation = 0
  /** Called as a worker is about to do something, such as `vote`. */
  onPhase = () => {}
  onRecord = () => {}
  #cuts = new Map()

  /**
   * With `hasLeases`, a seat stays present for the timeout after its process has died, as on etcd.
   * With `hasThreads`, slices are computed later and in any order.
   */
  constructor({ seed = 1, latencyMs = 2, hasLeases = false, repeats = 0, hasThreads = false, ...options } = {}) {
    this.random = seededRandom(seed)
    this.options = {
      minWorkers: 1,
      onFailure: 'continue',
      budgetBytes: 2 ** 26,
      chunkElements: 64,
      ...TIMES,
      ...options,
    }
    Object.assign(this, { latencyMs, hasLeases, repeats, hasThreads, timeoutMs: this.options.timeoutMs })
    this.host = new Host(this.clock, 0)
    this.coordinator = new EmbeddedCoordinator((work) => this.clock.after(0, () => this.host.do(work)))
    this.coordinator.attach('observer', { present() {}, record: (_, text) => this.#observe(parseRecord(text)) })
  }

  latency() {
    return this.latencyMs * (0.1 + this.random() ** 4 * 4)
  }

  add(options = {}) {
    const worker = new Worker(this, `peer${this.workers.length}`, options)
    this.workers.push(worker)
    return worker
  }

  /** Adds one rank of a site. */
  addRank(id, shard, shards, options = {}) {
    return this.add({ ...options, place: { id, shard, shards } })
  }

  /** Adds all ranks of a new site, and returns them. */
  addSite(shards, options) {
    const id = `site${this.workers.length}`
    return Array.from({ length: shards }, (_, shard) => this.addRank(id, shard, shards, options))
  }

  /** Cuts `host` off from `other`, or from everyone. Returns what heals it. */
  cut(host, other) {
    const heal = () => this.#cuts.delete(heal)
    this.#cuts.set(heal, [host, other])
    return heal
  }

  isCut(one, two) {
    for (const [host, other] of this.#cuts.values()) {
      if ((host === one && (other ?? two) === two) || (host === two && (other ?? one) === one)) return true
    }
    return false
  }

  pass(ms) {
    this.clock.run(this.clock.now + ms)
  }

  /** Runs until `isOver`, and returns how long that took. */
  until(isOver, limitMs = 120_000) {
    const start = this.clock.now
    if (!this.clock.run(start + limitMs, isOver)) throw new Error(`still waiting after ${limitMs} ms`)
    return this.clock.now - start
  }

  frameOf(bytes) {
    const frame = this.frames.take(bytes.length)
    frame.bytes.set(bytes)
    return frame
  }

  #observe(record) {
    if (record.members.length === 0 && this.record.members.length > 0) this.generation++
    for (const worker of this.workers) {
      if (ownSite(record.members, worker)) worker.generation ??= this.generation
    }
    this.record = record
    this.onRecord(record)
  }
}

function bytesOf(frame) {
  const bytes = Buffer.from(frame.bytes)
  frame.release()
  return bytes
}

/** A pool of threads, whose jobs each run at a moment of their own. */
function poolOf(world, host) {
  const waiting = new Set()
  let lastTicket = 0
  return {
    run(job, done) {
      const ticket = ++lastTicket
      waiting.add(ticket)
      world.clock.after(world.latency(), () => host.do(() => waiting.delete(ticket) && done(runJob(job))))
      return ticket
    },
    cancel(tickets) {
      for (const ticket of tickets) waiting.delete(ticket)
    },
  }
}

/** A member, with what a real worker puts around it. Calls return an object that gets `outcome` when they settle. */
class Worker extends Host {
  hasJoined = false
  hasEnded = false
  /** How many of its next chunks will have a bit flipped. */
  corruptions = 0
  /** How many frames it has sent, by phase. */
  sent = {}
  calls = []
  /** The ids that `rank` and `size` count. */
  roster = []
  links = new Map()
  onJoined = () => {}
  supply = () => this.member.supplyState({ tensors: [], metadata: this.peerId })
  summary = () => ({ digest: '', layout: '', rounds: 0, steps: [] })
  summarize = () => this.member.summarize(this.summary())
  #wanted = new Set()

  constructor(world, peerId, options) {
    super(world.clock, world.random() * TICK_MS)
    const { place } = options
    Object.assign(this, { world, peerId, place: place ?? ALONE, seat: seatName(`seat-${peerId}`, place) })
    const actions = {
      propose: (version, record) => {
        if (!this.hasJoined) this.#enter('join')
        else if (JSON.parse(record).step > world.record.step) this.#enter('commit')
        this.do(() => this.coordinator.propose(version, record))
      },
      connect: (seat, _, isFirstToDial) => {
        this.#wanted.add(seat)
        if (isFirstToDial) this.#dial(seat)
      },
      disconnect: (seat) => {
        this.#wanted.delete(seat)
        this.do(() => this.links.get(seat)?.close())
      },
      send: (seat, frame) => this.#send(seat, bytesOf(frame)),
      joined: ({ ids }) => {
        this.roster = ids
        this.hasJoined = true
        this.do(() => this.onJoined())
      },
      needSummary: () => {
        this.#enter('summary')
        this.do(() => this.summarize())
      },
      needState: () => this.do(() => this.supply()),
      settled: (id, outcome) => {
        if (this.hasEnded) return this.#settle(this.calls[id], outcome)
        this.#enter('settle')
        this.do(() => this.#settle(this.calls[id], outcome))
      },
      ended: (error) => this.do(() => this.#end(error)),
    }
    const { frames } = world
    const pool = world.hasThreads ? poolOf(world, this) : undefined
    this.member = new GroupMember({
      ...world.options,
      seat: this.seat,
      place: this.place,
      peerId,
      contact: '',
      frames,
      poolFor: () => pool,
      actions,
      ...options,
    })
    this.#attach()
  }

  /** Makes a round of any kind. A gather's `results` get a set for each rank of its largest attempt. */
  allReduce(inputs, { op = 'sum', wire = 'exact', weight = 1, dtype = 'F32', step, src } = {}, onSettled = () => {}) {
    const Values = ARRAYS[dtype]
    const operands = Object.entries(inputs).map(([name, values]) => {
      return { name, dtype, shape: [values.length], data: new Uint8Array(Values.from(values).buffer) }
    })
    const source = op === 'broadcast' ? { id: this.roster[src], rank: src } : undefined
    const call = { results: [], source, onSettled, madeAt: this.awakeMs }
    const newOutput = (length) => {
      const output = new Uint8Array(length).fill(0x7f)
      call.results.push(new Values(output.buffer))
      return output
    }
    const outputs = operands.map(({ data }) => newOutput(data.length))
    const terms = { op, wire, weight, step, source }
    this.member.allReduce(this.calls.push(call) - 1, { ...terms, inputs: operands, outputs, newOutput })
    return call
  }

  syncState(onSettled = () => {}, mustCompare = false) {
    const call = { onSettled, madeAt: this.awakeMs }
    this.member.syncState(this.calls.push(call) - 1, mustCompare)
    return call
  }

  refuse(isSync = false, onSettled = () => {}) {
    const call = { results: [], onSettled, madeAt: this.awakeMs }
    this.member.refuse(this.calls.push(call) - 1, isSync, { code: 'BAD_ARGUMENT', message: 'its weight is NaN' })
    return call
  }

  tick() {
    super.tick()
    this.do(() => this.member.tick(TICK_MS))
  }

  kill() {
    super.kill()
    // Its memory goes with it.
    this.world.clock.after(0, () => this.member.abort())
  }

  #enter(phase) {
    if (this.state === 'running') this.world.onPhase(this, phase)
  }

  #settle(call, outcome) {
    if (call.outcome) throw new Error('a call settled twice')
    Object.assign(call, { outcome, settledAt: this.awakeMs })
    this.roster = outcome.contributors ?? this.roster
    call.onSettled(call)
  }

  #end(error) {
    if (this.hasEnded || this.calls.some(({ outcome }) => !outcome)) throw new Error('ended twice, or too early')
    Object.assign(this, { hasEnded: true, error })
    this.coordinator.close()
    super.kill()
  }

  #attach() {
    const { world } = this
    let served
    const serve = () => {
      served ??= serveCoordinator(world.coordinator, this.seat, world.frames, (frame) => far.send(bytesOf(frame)))
      return served
    }
    const lapse = () => world.clock.after(world.hasLeases && !this.hasEnded ? world.timeoutMs : 0, serve().closed)
    const [near, far] = connection(
      world,
      [
        this,
        {
          frame: (bytes) => this.coordinator.frame(world.frameOf(bytes)),
          closed: (why) => this.coordinator.closed(why),
        },
      ],
      [
        world.host,
        { frame: (bytes) => serve().frame(world.frameOf(bytes)), closed: lapse, silent: () => serve().dismiss() },
      ],
    )
    const send = (frame) => near.send(bytesOf(frame))
    this.coordinator = remoteCoordinator(this.member, world.frames, send, () => near.close())
    world.clock.after(world.latency(), () => world.host.do(serve))
  }

  #dial(seat) {
    const { world } = this
    const other = world.workers.find((worker) => worker.seat === seat)
    world.clock.after(world.latency(), () => {
      if (!this.#wanted.has(seat) || this.state === 'dead') return
      if (this.state !== 'running' || other.state !== 'running' || world.isCut(this, other)) {
        world.clock.after(200, () => this.#dial(seat))
        return
      }
      const [near, far] = connection(world, [this, this.#handlers(other)], [other, other.#handlers(this)])
      other.links.set(this.seat, far)
      this.links.set(seat, near)
      // The other side hears of the link from the first thing that arrives on it.
      near.send(undefined)
      this.member.linked(seat)
    })
  }

  #handlers({ seat }) {
    return {
      frame: (bytes) => (bytes ? this.member.frame(seat, this.world.frameOf(bytes)) : this.member.linked(seat)),
      closed: (reason) => this.member.unlinked(seat, reason),
    }
  }

  #send(seat, bytes) {
    const { clock, random, repeats } = this.world
    const isChunk = bytes[4] === Kind.chunk
    const phase = isChunk ? PHASES[bytes[5]] : KIND_NAMES[bytes[4]]
    this.sent[phase] = (this.sent[phase] ?? 0) + 1
    this.#enter(phase)
    const send = () => this.do(() => this.links.get(seat).send(bytes))
    if (isChunk && this.corruptions > 0) {
      this.corruptions--
      bytes[ENVELOPE_BYTES + Math.floor(random() * (bytes.length - ENVELOPE_BYTES))] ^= 1 << (random() * 8)
    } else if (isChunk && random() < repeats) clock.after(random() < 0.5 ? 0 : random() ** 2 * 1000, send)
    send()
  }
}
