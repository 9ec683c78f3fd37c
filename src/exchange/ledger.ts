import type { Allowance } from './allowance.js'
import type { Demand } from './demand.js'
import { compareRanks, LEVELS, type Level, levelOf, RankedQueue } from './rank.js'
import type { Want } from './send-queue.js'
import type { Flight, Source } from './source.js'

/** The bytes that a peer has asked for and not yet received, over all its models. */
export interface Credit {
  readonly limitBytes: number
  usedBytes: number
}

export type Request<Tag> =
  { type: 'want'; source: Source<Tag>; want: Want } | { type: 'cancel'; source: Source<Tag>; blocks: number[] }

/** Counts of wanted blocks. `waiting`: some source has them. `bound`: they have been asked for. `lost`: no source has them. */
export type Census = Record<Level, { waiting: number; bound: number; lost: number }>

function pushTo<Key, Value>(lists: Map<Key, Value[]>, key: Key, value: Value): void {
  const list = lists.get(key)
  if (list === undefined) lists.set(key, [value])
  else list.push(value)
}

/**
 * Who waits for each block and whom it was asked of. A block is asked of one source at a time, however many wait
 * for it, at the best rank among them. What the sources must be told gathers here until `takeRequests`.
 */
export class Ledger<Tag> {
  readonly lengths: Uint32Array
  readonly sources = new Set<Source<Tag>>()
  /** How many sources have each block. */
  readonly holders: Uint16Array
  /** The demands that may have something left to ask for. */
  readonly queue = new RankedQueue<Demand<Tag>>()
  /** How many blocks somebody waits for. */
  wantedCount = 0
  readonly #credit: Credit
  readonly #allowance: Allowance | undefined
  readonly #waiters: (Demand<Tag>[] | undefined)[]
  readonly #flights: (Flight<Tag> | undefined)[]
  readonly #unsent = new Set<Flight<Tag>>()
  readonly #reranked = new Set<Flight<Tag>>()
  readonly #cancelled = new Map<Source<Tag>, number[]>()
  #askedBytes = 0

  constructor(lengths: Uint32Array, credit: Credit, allowance: Allowance | undefined) {
    this.lengths = lengths
    this.holders = new Uint16Array(lengths.length)
    this.#credit = credit
    this.#allowance = allowance
    this.#waiters = new Array(lengths.length).fill(undefined)
    this.#flights = new Array(lengths.length).fill(undefined)
  }

  waitersOf(block: number): readonly Demand<Tag>[] {
    return this.#waiters[block] ?? []
  }

  isWanted(block: number): boolean {
    return this.#waiters[block] !== undefined
  }

  flightOf(block: number): Flight<Tag> | undefined {
    return this.#flights[block]
  }

  isUnasked(block: number, demand: Demand<Tag>): boolean {
    return this.#flights[block] === undefined && this.waitersOf(block).includes(demand)
  }

  /** One block is always allowed, so that a stuck model cannot use up the credit of another. */
  canAfford(bytes: number): boolean {
    return this.#askedBytes === 0 || this.#credit.usedBytes + bytes <= this.#credit.limitBytes
  }

  isAllowed(now: number): boolean {
    return this.#allowance?.admits(this, now) ?? true
  }

  /** Counts bytes against the download limit: a want while it is outstanding, and any block that arrives for good. */
  charge(source: Source<Tag>, bytes: number): void {
    if (source.isRemote) this.#allowance?.charge(this, bytes)
  }

  /** Returns whether the source's flag for the block has changed. */
  setHas(source: Source<Tag>, block: number, has: 0 | 1): boolean {
    const change = has - source.has[block]
    source.has[block] = has
    source.count += change
    this.holders[block] += change
    if (this.#waiters[block] !== undefined) source.wantedCount += change
    return change !== 0
  }

  /** With `hasOrigin`, a block that no source has is not lost. */
  census(hasOrigin: boolean): Census {
    const census = Object.fromEntries(
      Object.keys(LEVELS).map((level) => [level, { waiting: 0, bound: 0, lost: 0 }]),
    ) as Census
    for (let block = 0; block < this.lengths.length; block++) {
      if (this.#waiters[block] === undefined) continue
      const state = this.#flights[block] ? 'bound' : hasOrigin || this.holders[block] > 0 ? 'waiting' : 'lost'
      census[levelOf(this.#best(block).priority)][state]++
    }
    return census
  }

  addWaiter(block: number, demand: Demand<Tag>): void {
    const waiters = this.#waiters[block]
    if (waiters === undefined) this.#setWaiters(block, demand.alone)
    else if (waiters.length === 1) this.#waiters[block] = [waiters[0], demand]
    else waiters.push(demand)
    const flight = this.#flights[block]
    if (flight !== undefined && compareRanks(demand, flight.demand) < 0) this.rerank(flight, demand)
  }

  /** Replaces the block's waiters with some of them. Its want is cancelled, or lowered in rank, to match. */
  keepWaiters(block: number, waiters: Demand<Tag>[]): void {
    this.#setWaiters(block, waiters)
    const flight = this.#flights[block]
    if (flight === undefined) return
    if (waiters.length === 0) this.withdraw(flight)
    else if (!waiters.includes(flight.demand)) this.rerank(flight, this.#best(block))
  }

  ask(source: Source<Tag>, block: number, now: number): void {
    const demand = this.#best(block)
    const flight = { block, source, bulk: demand.bulk, askedAt: now, demand }
    if (source.flights.size === 0) source.measure(0, now)
    source.flights.set(block, flight)
    this.#flights[block] = flight
    this.#count(flight, this.lengths[block])
    this.#unsent.add(flight)
  }

  rerank(flight: Flight<Tag>, demand: Demand<Tag>): void {
    flight.demand = demand
    if (!this.#unsent.has(flight)) this.#reranked.add(flight)
  }

  /** Ends a flight without a message, because the source has sent the block or dropped the want. */
  land(flight: Flight<Tag>): void {
    flight.source.flights.delete(flight.block)
    this.#flights[flight.block] = undefined
    this.#count(flight, -this.lengths[flight.block])
    this.#unsent.delete(flight)
    this.#reranked.delete(flight)
  }

  /** Ends a flight, and has a cancel sent to its source. */
  withdraw(flight: Flight<Tag>): void {
    if (!this.#unsent.has(flight)) pushTo(this.#cancelled, flight.source, flight.block)
    this.land(flight)
  }

  /** Has everyone who waits for a block that is not in flight look for a source again. */
  requeue(block: number): void {
    if (this.#flights[block] !== undefined) return
    for (const demand of this.waitersOf(block)) {
      if (!demand.bulk) demand.unasked.prepend(block)
      else for (const source of this.sources) if (source.has[block]) demand.offer(source, block)
      this.queue.add(demand)
    }
  }

  /** Restores the offers that were dropped because a lower tier had the block, so that they are judged again. */
  reoffer(demands: Iterable<Demand<Tag>>): void {
    const shadowed = [...this.sources].filter(({ wasShadowed }) => wasShadowed)
    for (const source of shadowed) source.wasShadowed = false
    for (const demand of demands) {
      for (const source of demand.bulk ? shadowed : []) {
        demand.offers.delete(source)
        for (const block of demand.blocks) {
          if (source.has[block] && this.isUnasked(block, demand)) demand.offer(source, block)
        }
      }
    }
  }

  /** Cancels come first, so that a source never holds more wants than the limit. */
  takeRequests(now: number): Request<Tag>[] {
    const requests: Request<Tag>[] = []
    for (const [source, blocks] of this.#cancelled) {
      if (this.sources.has(source)) requests.push({ type: 'cancel', source, blocks })
    }
    this.#cancelled.clear()
    for (const flights of [this.#reranked, this.#unsent]) {
      const rerank = flights === this.#reranked
      const byDemand = new Map<Demand<Tag>, Flight<Tag>[]>()
      for (const flight of flights) pushTo(byDemand, flight.demand, flight)
      flights.clear()
      for (const [{ priority, deadline, order }, ofDemand] of byDemand) {
        const bySource = new Map<Source<Tag>, number[]>()
        for (const flight of ofDemand) pushTo(bySource, flight.source, flight.block)
        for (const [source, blocks] of bySource) {
          requests.push({ type: 'want', source, want: { blocks, priority, msLeft: deadline - now, order, rerank } })
        }
      }
    }
    return requests
  }

  #setWaiters(block: number, waiters: Demand<Tag>[]): void {
    const change = Number(waiters.length > 0) - Number(this.#waiters[block] !== undefined)
    this.#waiters[block] = waiters.length > 0 ? waiters : undefined
    this.wantedCount += change
    for (const source of this.sources) if (source.has[block]) source.wantedCount += change
  }

  #best(block: number): Demand<Tag> {
    return this.waitersOf(block).reduce((best, demand) => (compareRanks(demand, best) < 0 ? demand : best))
  }

  #count(flight: Flight<Tag>, bytes: number): void {
    if (flight.bulk) flight.source.bulkBytes += bytes
    else flight.source.consumerBytes += bytes
    this.#askedBytes += bytes
    this.#credit.usedBytes += bytes
    this.charge(flight.source, bytes)
  }
}
