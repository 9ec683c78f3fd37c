import { BLOCK_BYTES } from '../dag/cut.js'
import type { Allowance } from './allowance.js'
import { Assignment } from './assign.js'
import { Demand, type DemandSpec } from './demand.js'
import { type Census, type Credit, Ledger, type Request } from './ledger.js'
import { compareRanks, lifted } from './rank.js'
import { Source, UNHEALTHY_TIER } from './source.js'

/** A longer gap between ticks means that this process stood still, which is no peer's fault. */
export const MAX_TICK_MS = 250
/** Looking for what a demand lacks costs a pass over its blocks, so it is not done at every tick. */
const RECHECK_MS = 1000
const STARVED_AFTER_MS = 1000
/** Bytes that never end in a wanted block count as progress only up to here. That is room for a frame on every lane. */
const MAX_USELESS_BYTES = 64 * BLOCK_BYTES

export interface SchedulerOptions {
  /** The length of each of the model's blocks. */
  lengths: Uint32Array
  credit: Credit
  /** Paces what is asked of other peers. */
  allowance?: Allowance
  timeoutMs: number
  random: () => number
}

export type Action<Tag> =
  | Request<Tag>
  | { type: 'done'; demand: Demand<Tag> }
  /** The demand is given up. `block` is one that it lacks, and `source` is whom that was asked of, if anyone. */
  | { type: 'stuck'; demand: Demand<Tag>; block: number; source: Source<Tag> | undefined }
  /** The source has sent nothing for half the timeout, so a new connection to it is worth a try. */
  | { type: 'silent'; source: Source<Tag> }

/** What the scheduler must know of an origin, whose blocks come without its asking. `OriginPlanner` keeps it up to date. */
export interface OriginOutlook {
  /** Whether wanted blocks will come from the origin, through this peer or another. If so, no demand is given up. */
  isComing: boolean
  /** Whether a consumer is reading in order, and so will demand blocks that it has not named yet. */
  isStreaming: boolean
}

/** Decides which blocks of one model to ask of which source. Events and the time go in, and actions come out of `poll`. It does no I/O. */
export class Scheduler<Tag> {
  /** Undefined unless the model is being read from an origin. */
  origin: OriginOutlook | undefined
  readonly #options: SchedulerOptions
  readonly #ledger: Ledger<Tag>
  readonly #demands = new Set<Demand<Tag>>()
  readonly #withDeadline = new Set<Demand<Tag>>()
  #outcomes: Action<Tag>[] = []
  #arrivals = 0
  #receivedCount = 0
  #tickedAt: number | undefined
  #hasTicked = false
  /** How long it has been since a wanted block came. */
  #blockAgoMs = 0
  /** How long it has been since a peer offered a block that no source had offered before. */
  #nothingNewMs = 0
  /** How long blocks have been wanted that no healthy peer had. */
  #unfedMs = 0
  #reofferedAgoMs = 0
  #mustReoffer = false
  #isPaced = false
  readonly #everOffered: Uint8Array

  constructor(options: SchedulerOptions) {
    this.#options = options
    this.#ledger = new Ledger(options.lengths, options.credit, options.allowance)
    this.#everOffered = new Uint8Array(options.lengths.length)
  }

  get demands(): ReadonlySet<Demand<Tag>> {
    return this.#demands
  }

  /** Whether blocks have been wanted for a while that no healthy source has, so that more neighbours are worth seeking. */
  get isStarved(): boolean {
    return this.#unfedMs >= STARVED_AFTER_MS && this.#ledger.wantedCount > 0
  }

  /** Who has each block, and who waits for it. */
  get ledger(): Pick<Ledger<Tag>, 'sources' | 'holders' | 'wantedCount' | 'isWanted'> {
    return this.#ledger
  }

  /** How many demands have ever been made. */
  get demandCount(): number {
    return this.#arrivals
  }

  /** How many times a block has reached a demand. */
  get receivedCount(): number {
    return this.#receivedCount
  }

  /** Members that share an origin may pick different files, so there a block that this peer lacks may never be wanted. */
  mayWant(block: number): boolean {
    return this.origin === undefined || this.origin.isStreaming || this.#ledger.isWanted(block)
  }

  census(): Census {
    return this.#ledger.census(!!this.origin?.isComing)
  }

  /** `bytesPerMs` is its rate in earlier sessions, which replaces the first guess. */
  addSource(tier = 0, bytesPerMs?: number): Source<Tag> {
    const source = new Source<Tag>(this.#options.lengths.length, tier, bytesPerMs)
    this.#ledger.sources.add(source)
    return source
  }

  /** A source is asked only for what no lower tier has, unless that tier has stalled or would miss a deadline. */
  setTier(source: Source<Tag>, tier: number): void {
    this.#mustReoffer ||= tier !== source.tier
    source.tier = tier
  }

  removeSource(source: Source<Tag>): void {
    if (!this.#ledger.sources.delete(source)) return
    for (const demand of this.#demands) demand.offers.delete(source)
    this.lost(source, source.has.keys())
  }

  /** The source now has these blocks. */
  gained(source: Source<Tag>, blocks: Iterable<number>): void {
    for (const block of blocks) {
      if (!this.#ledger.setHas(source, block, 1)) continue
      if (!this.#everOffered[block] && source.isRemote) this.#nothingNewMs = 0
      this.#everOffered[block] = 1
      if (this.#ledger.flightOf(block) !== undefined) continue
      for (const demand of this.#ledger.waitersOf(block)) if (demand.bulk) demand.offer(source, block)
    }
  }

  /** The source no longer has these blocks, and has dropped any want for them. */
  lost(source: Source<Tag>, blocks: Iterable<number>): void {
    const shadowedOthers = [...this.#ledger.sources].some((other) => other.tier > source.tier)
    const toRequeue: number[] = []
    for (const block of blocks) {
      if (!this.#ledger.setHas(source, block, 0)) continue
      const flight = source.flights.get(block)
      if (flight !== undefined) this.#ledger.land(flight)
      if (flight !== undefined || shadowedOthers) toRequeue.push(block)
    }
    for (const block of toRequeue.reverse()) this.#ledger.requeue(block)
  }

  demand(spec: DemandSpec<Tag>, now: number): Demand<Tag> {
    const demand = new Demand(spec, this.#arrivals++)
    for (const block of demand.blocks) demand.missingBytes += this.#options.lengths[block]
    demand.priority = this.#liftedPriority(demand, now)
    for (const block of demand.blocks) {
      this.#ledger.addWaiter(block, demand)
      if (demand.bulk) for (const source of this.#ledger.sources) if (source.has[block]) demand.offer(source, block)
    }
    this.#demands.add(demand)
    this.#ledger.queue.add(demand)
    if (Number.isFinite(demand.deadline)) this.#withDeadline.add(demand)
    if (demand.missingBytes === 0) this.#finish(demand)
    return demand
  }

  /** Blocks that another demand waits for stay wanted, at that one's rank. */
  cancel(demand: Demand<Tag>): void {
    if (!this.#forget(demand)) return
    for (const block of demand.blocks) {
      const waiters = this.#ledger.waitersOf(block)
      const others = waiters.filter((other) => other !== demand)
      if (others.length < waiters.length) this.#ledger.keepWaiters(block, others)
    }
  }

  /** Bytes came from the source, whether or not they end a block. */
  heard(source: Source<Tag>, bytes: number, now: number): void {
    source.uselessBytes += bytes
    if (source.uselessBytes <= MAX_USELESS_BYTES) source.heard(bytes, now)
  }

  /** A verified block came. `took` says whether it reached a demand; for any that it did not, it is asked for again. */
  received(source: Source<Tag>, block: number, took: (tag: Tag) => boolean): void {
    const flight = this.#ledger.flightOf(block)
    if (flight?.source === source) this.#ledger.land(flight)
    this.#ledger.charge(source, this.#options.lengths[block])
    const unserved: Demand<Tag>[] = []
    for (const demand of this.#ledger.waitersOf(block)) {
      if (!took(demand.tag)) {
        unserved.push(demand)
        continue
      }
      source.uselessBytes = 0
      this.#receivedCount++
      this.#blockAgoMs = 0
      demand.waitedMs = 0
      demand.missingBytes -= this.#options.lengths[block]
      if (demand.missingBytes === 0) this.#finish(demand)
    }
    this.#ledger.keepWaiters(block, unserved)
    this.#ledger.requeue(block)
  }

  /**
   * Call it about ten times a second while there are demands. It drives deadlines, late blocks and timeouts. While
   * this side `isHeldUp` and cannot take blocks, no source's silence counts.
   */
  tick(now: number, isHeldUp = false): void {
    const elapsedMs = isHeldUp ? 0 : Math.min(now - (this.#tickedAt ?? now), MAX_TICK_MS)
    this.#tickedAt = now
    this.#hasTicked = true
    this.#nothingNewMs = this.origin?.isComing ? 0 : this.#nothingNewMs + elapsedMs
    this.#reofferedAgoMs += elapsedMs
    this.#tickSources(now, elapsedMs)
    for (const demand of this.#withDeadline) {
      this.#lift(demand, now)
      // Its deadline may have come to be at risk.
      this.#mustReoffer ||= demand.bulk && this.#reofferedAgoMs >= RECHECK_MS
    }
    for (const demand of this.#demands) {
      demand.waitedMs += elapsedMs
      if (demand.waitedMs >= this.#options.timeoutMs) this.#giveUpIfStuck(demand)
    }
  }

  /** For when no further source can come: gives up every demand that lacks a block which nobody has. */
  giveUpOnLost(isFinal: (block: number) => boolean = () => true): void {
    if (this.origin?.isComing) return
    for (const demand of this.#demands) {
      const block = this.missingOf(demand).find((each) => this.#ledger.holders[each] === 0 && isFinal(each))
      if (block === undefined) continue
      this.#outcomes.push({ type: 'stuck', demand, block, source: undefined })
      this.cancel(demand)
    }
  }

  missingOf(demand: Demand<Tag>): number[] {
    return demand.blocks.filter((block) => this.#ledger.waitersOf(block).includes(demand))
  }

  poll(now: number): Action<Tag>[] {
    if (this.#mustReoffer) {
      this.#ledger.reoffer(this.#demands)
      this.#reofferedAgoMs = 0
    }
    this.#mustReoffer = false
    this.#isPaced = false
    if (this.#demands.size > 0) {
      const assignment = new Assignment(this.#ledger, now, this.#options.random)
      assignment.leaveUnhealthy()
      assignment.askForWaiting()
      if (this.#hasTicked) assignment.moveLate()
      this.#isPaced = assignment.isPaced
    }
    this.#hasTicked = false
    const actions = [...this.#ledger.takeRequests(now), ...this.#outcomes]
    this.#outcomes = []
    return actions
  }

  #tickSources(now: number, elapsedMs: number): void {
    const { sources, wantedCount } = this.#ledger
    const limitMs = this.#options.timeoutMs / 2
    let isFed = wantedCount === 0 || !!this.origin?.isComing
    let isAsking = false
    for (const source of sources) {
      const { silentMs, isStalled } = source
      source.tick(now, elapsedMs)
      if (silentMs < limitMs && source.silentMs >= limitMs) this.#outcomes.push({ type: 'silent', source })
      this.#mustReoffer ||= source.isStalled && !isStalled
      isAsking ||= source.flights.size > 0
      if (!source.isRemote) isFed ||= source.wantedCount === wantedCount
      else isFed ||= source.wantedCount > 0 && source.tier !== UNHEALTHY_TIER && !source.isStalled
    }
    this.#unfedMs = isFed ? 0 : this.#unfedMs + elapsedMs
    if (isAsking || !this.#isPaced) this.#blockAgoMs += elapsedMs
  }

  #finish(demand: Demand<Tag>): void {
    this.#forget(demand)
    this.#outcomes.push({ type: 'done', demand })
  }

  #forget(demand: Demand<Tag>): boolean {
    this.#withDeadline.delete(demand)
    this.#ledger.queue.delete(demand)
    return this.#demands.delete(demand)
  }

  #liftedPriority(demand: Demand<Tag>, now: number): number {
    if (!Number.isFinite(demand.deadline)) return demand.priority
    let bytesPerMs = 0
    for (const source of this.#ledger.sources) if (source.isRemote) bytesPerMs += source.bytesPerMs
    bytesPerMs = Math.min(bytesPerMs, this.#options.allowance?.bytesPerMs ?? bytesPerMs)
    return lifted(demand.priority, demand.deadline - now, bytesPerMs > 0 ? demand.missingBytes / bytesPerMs : 0)
  }

  #lift(demand: Demand<Tag>, now: number): void {
    const priority = this.#liftedPriority(demand, now)
    if (priority === demand.priority) return
    this.#ledger.queue.setPriority(demand, priority)
    for (const block of demand.blocks) {
      const flight = this.#ledger.flightOf(block)
      if (flight === undefined || !this.#ledger.waitersOf(block).includes(demand)) continue
      if (compareRanks(demand, flight.demand) <= 0) this.#ledger.rerank(flight, demand)
    }
  }

  /** A demand is stuck if every source is silent, or none has what it lacks. Waiting behind other demands does not count. */
  #giveUpIfStuck(demand: Demand<Tag>): void {
    const { timeoutMs } = this.#options
    // Part of a block counts only while its source lasts, or a link that always breaks in mid-block would never fail.
    const isSilent =
      this.#blockAgoMs >= timeoutMs && [...this.#ledger.sources].every(({ heardAgoMs }) => heardAgoMs >= timeoutMs)
    if (this.#nothingNewMs < timeoutMs) return
    const missing = this.missingOf(demand)
    const lost = missing.filter((block) => this.#ledger.holders[block] === 0)
    if (!isSilent && lost.length < missing.length) {
      demand.waitedMs = timeoutMs - RECHECK_MS
      return
    }
    const asked = missing.find((candidate) => this.#ledger.flightOf(candidate))
    if (this.#isPaced && asked === undefined && lost.length < missing.length) {
      demand.waitedMs = 0
      return
    }
    const block = lost[0] ?? asked ?? missing[0]
    const source = [...this.#ledger.sources].find((holder) => holder.has[block])
    this.#outcomes.push({ type: 'stuck', demand, block, source: this.#ledger.flightOf(block)?.source ?? source })
    this.cancel(demand)
  }
}
