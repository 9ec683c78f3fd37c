import { BLOCK_BYTES } from '../dag/cut.js'
import type { Demand } from './demand.js'
import { MAX_WANTED_BLOCKS } from './send-queue.js'

/** The tier of this peer's own disk. */
export const LOCAL_TIER = -1
/** The tier of an origin, which is dearer than any healthy peer. */
export const ORIGIN_TIER = Number.MAX_SAFE_INTEGER
/** The tier of an unhealthy peer, which is asked only as a last resort. */
export const UNHEALTHY_TIER = Number.MAX_VALUE

/** A source that has had wants and sent nothing for this long no longer keeps higher tiers from being asked... */
export const STALL_MS = 2000
/** ...until it sends something, or has been left alone for this long. */
const STALL_MEMORY_MS = 10_000
/** The smallest window: one block is in transit while the next is asked for. */
const MIN_WINDOW_BYTES = 2 * BLOCK_BYTES
/** Each further lane has a block in transit too, and must find its next one already asked for. */
const LANE_WINDOW_BYTES = 2 * BLOCK_BYTES
/** What a bulk window covers beyond two round trips: thread hand-overs and pauses at both ends. */
const BULK_HORIZON_MS = 100
/** A consumer's wants are sent this far ahead, so that they are served while it computes on the main thread. */
const CONSUMER_HORIZON_MS = 2000
/** The rate forgets with this time constant, counted in time spent waiting for the source. */
const RATE_MEMORY_MS = 1000
/** Until measured, a source is taken to run at 200 Mbit/s. The guess weighs as much as 10 ms of measurement. */
const GUESS = { bytes: 250_000, ms: 10 }
/** A rate that is known from earlier weighs as much as this. */
const KNOWN_RATE_MS = 100

/** A block that has been asked of a source and has not arrived. */
export interface Flight<Tag> {
  readonly block: number
  readonly source: Source<Tag>
  /** Whether it counts against the source's bulk window. */
  readonly bulk: boolean
  /** On the scheduler's clock. */
  readonly askedAt: number
  /** The demand whose rank the source was told. */
  demand: Demand<Tag>
}

/** For each block, when a source last said in a `spread` hint that another peer had asked for it. */
class Spread {
  /** The source's own clock, which only ticks advance. */
  clockMs = 0
  readonly #toldAt = new Map<number, number>()

  get size(): number {
    return this.#toldAt.size
  }

  add(block: number): void {
    this.#toldAt.set(block, this.clockMs)
  }

  ageMs(block: number): number {
    return this.clockMs - (this.#toldAt.get(block) ?? Number.NEGATIVE_INFINITY)
  }
}

/** Somewhere that blocks can come from, with what it holds and how fast it has been. */
export class Source<Tag> {
  readonly has: Uint8Array
  /** Blocks that the source says others have already asked it for, and which will soon be less rare. */
  readonly spread = new Spread()
  /** By block, in the order in which they were asked for. */
  readonly flights = new Map<number, Flight<Tag>>()
  /** Lower tiers are preferred. Change it with `Scheduler.setTier`. */
  tier: number
  /** How many blocks it has. */
  count = 0
  /** How many of those are wanted. */
  wantedCount = 0
  /** Whether one of its offers was dropped because a lower tier had the block. */
  wasShadowed = false
  roundTripMs = 0
  laneCount = 1
  bulkBytes = 0
  consumerBytes = 0
  /** How long it has had wants without sending a byte. */
  silentMs = 0
  /** How long ago it last sent a byte. */
  heardAgoMs = Number.POSITIVE_INFINITY
  /** Bytes heard since its last useful block. Past a bound they stop counting as progress. */
  uselessBytes = 0
  #stalledForMs = 0
  #bytes: number
  #ms: number
  #measuredAt = 0

  constructor(blockCount: number, tier: number, bytesPerMs?: number) {
    this.has = new Uint8Array(blockCount)
    this.tier = tier
    const isKnown = bytesPerMs !== undefined && bytesPerMs > 0 && Number.isFinite(bytesPerMs)
    this.#ms = isKnown ? KNOWN_RATE_MS : GUESS.ms
    this.#bytes = isKnown ? bytesPerMs * KNOWN_RATE_MS : GUESS.bytes
  }

  get isRemote(): boolean {
    return this.tier !== LOCAL_TIER
  }

  get isStalled(): boolean {
    return this.#stalledForMs > 0
  }

  get bytesPerMs(): number {
    return Math.max(this.#bytes / this.#ms, 1e-6)
  }

  get queuedBytes(): number {
    return this.bulkBytes + this.consumerBytes
  }

  get hasAll(): boolean {
    return this.count === this.has.length
  }

  get isFull(): boolean {
    return this.flights.size >= MAX_WANTED_BLOCKS
  }

  windowBytes(bulk: boolean): number {
    const horizonMs = 2 * this.roundTripMs + (bulk ? BULK_HORIZON_MS : CONSUMER_HORIZON_MS)
    return Math.max(MIN_WINDOW_BYTES, this.bytesPerMs * horizonMs) + Math.max(0, this.laneCount - 1) * LANE_WINDOW_BYTES
  }

  /** How long until a further `bytes`, asked for now, would have arrived. */
  deliveryMs(bytes: number): number {
    return this.roundTripMs + (this.queuedBytes + bytes) / this.bytesPerMs
  }

  heard(bytes: number, now: number): void {
    this.measure(bytes, now)
    this.silentMs = 0
    this.heardAgoMs = 0
    this.#stalledForMs = 0
  }

  tick(now: number, elapsedMs: number): void {
    this.measure(0, now)
    this.spread.clockMs += elapsedMs
    this.heardAgoMs += elapsedMs
    this.silentMs = this.flights.size > 0 ? this.silentMs + elapsedMs : 0
    this.#stalledForMs = this.isRemote && this.silentMs >= STALL_MS ? STALL_MEMORY_MS : this.#stalledForMs - elapsedMs
  }

  /** Brings the rate up to `now`. Call it before the flights change: time with none is not counted. */
  measure(bytes: number, now: number): void {
    if (this.flights.size > 0) {
      const elapsedMs = now - this.#measuredAt
      const kept = Math.exp(-elapsedMs / RATE_MEMORY_MS)
      this.#bytes = this.#bytes * kept + bytes
      this.#ms = this.#ms * kept + elapsedMs
    }
    this.#measuredAt = now
  }
}
