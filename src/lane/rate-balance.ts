// How fast a worker sends to each of the others, and how far ahead. This has no I/O and no clock.
//
// A round ends with its last link. Left alone, TCP's flows share a line unevenly, and one that has been crowded out
// takes seconds to use the room that the others leave when they are done. So the links are kept in step.
import { type LaneReading, QUEUED_RATIO } from './lane-count.js'

/** On a shorter path a flow takes up free room at once. */
const LONG_PATH_MS = 5
/** A link's rate is averaged over about this long, leaving out the ticks in which it had under `idleBytes` to carry. */
const AVERAGE = { ms: 300, idleBytes: 16 * 1024 }
/** What a link is given must last through a lost packet, and through BBR's pause of 200 ms to measure the path. */
const AHEAD = { ms: 500, roundTrips: 2 }
/** The length of that pause, which BBR makes every 10 s. */
const REST_MS = 200
/** The highest rate of the last `count` samples is taken for the line's, if one of the last `queued` met a queue. */
const SAMPLE = { ms: 400, count: 8, queued: 3 }
/** The limits together are this much above the line's rate, so that a link can catch up and a faster line is found. */
const HEADROOM = 1.1

/** What one link has been sending. */
export class Flow {
  /** The bytes that left its socket for the first time in the last tick. */
  sentBytes = 0
  /** Whether bytes waited in a socket at both ends of the last tick. */
  isBacklogged = false
  /** Whether its round trip shows a queue. */
  isQueued = false
  /** Whether it has one lane on a long path, with BBR. */
  isPaced = false
  /** How much it needs to have under way. Infinite unless it has one lane on a long path. */
  aheadBytes = Number.POSITIVE_INFINITY
  #bytesPerMs = 0
  #inFlightBytes = 0
  #hadUnsent = false
  #idleMs = 0
  #hasRested = false

  /** `lanes` are those in use, of the `wanted`. */
  tick(elapsedMs: number, lanes: LaneReading[], wanted: number): void {
    const hasUnsent = lanes.some(({ tcp }) => tcp !== undefined && tcp.unsentBytes > 0)
    this.isBacklogged = hasUnsent && this.#hadUnsent
    this.#hadUnsent = hasUnsent
    const tcp = wanted === 1 ? lanes[0]?.tcp : undefined
    if (tcp === undefined || tcp.leastRoundTripMs < LONG_PATH_MS) {
      this.sentBytes = 0
      this.isQueued = false
      this.isPaced = false
      this.aheadBytes = Number.POSITIVE_INFINITY
      return
    }
    // Acknowledged bytes alone would stand still after a loss, and then leap.
    this.sentBytes = Math.max(0, lanes[0].sentBytes + tcp.inFlightBytes - this.#inFlightBytes)
    this.#inFlightBytes = tcp.inFlightBytes
    this.isQueued = tcp.roundTripMs >= QUEUED_RATIO * tcp.leastRoundTripMs
    this.isPaced = tcp.hasBbr
    const isIdle = !hasUnsent && this.sentBytes < AVERAGE.idleBytes
    this.#idleMs = isIdle ? this.#idleMs + elapsedMs : 0
    this.#hasRested ||= this.#idleMs >= REST_MS + tcp.leastRoundTripMs
    if (elapsedMs > 0 && !isIdle)
      this.#bytesPerMs += (this.sentBytes / elapsedMs - this.#bytesPerMs) * Math.min(1, elapsedMs / AVERAGE.ms)
    this.aheadBytes = this.#bytesPerMs * (AHEAD.ms + AHEAD.roundTrips * tcp.leastRoundTripMs)
  }

  /**
   * Whether the link has been idle for as long as BBR's pause, since this last returned true. BBR spares a connection
   * that was silent its next pause for 10 s. A link's pings forfeit that, so its BBR is started afresh instead.
   */
  takeRest(): boolean {
    const hasRested = this.#hasRested
    this.#hasRested = false
    return hasRested
  }
}

const newSample = () => ({ ms: 0, bytes: 0, isQueued: false })

/** Holds each of a worker's links to little more than an even share, while they compete for a line that is full. */
export class RateBalance {
  #sample = newSample()
  readonly #samples: ReturnType<typeof newSample>[] = []

  /** Returns the limit for the flows that are backlogged, in bytes a millisecond. It may be infinite. */
  tick(elapsedMs: number, flows: Flow[]): number {
    const competing = flows.filter(({ isBacklogged }) => isBacklogged)
    if (competing.length < 2 || !competing.every(({ isPaced }) => isPaced)) return Number.POSITIVE_INFINITY
    this.#measure(elapsedMs, flows)
    const lineRate = Math.max(0, ...this.#samples.map(({ bytes, ms }) => bytes / ms))
    // The first samples are of TCP's start, which says nothing of the line.
    const isFull = this.#samples.length >= SAMPLE.queued && this.#samples.slice(-SAMPLE.queued).some((s) => s.isQueued)
    return isFull && lineRate > 0 ? (HEADROOM * lineRate) / competing.length : Number.POSITIVE_INFINITY
  }

  #measure(elapsedMs: number, flows: Flow[]): void {
    const sample = this.#sample
    sample.ms += elapsedMs
    for (const { sentBytes } of flows) sample.bytes += sentBytes
    sample.isQueued ||= flows.some(({ isBacklogged, isQueued }) => isBacklogged && isQueued)
    if (sample.ms < SAMPLE.ms) return
    if (this.#samples.push(sample) > SAMPLE.count) this.#samples.shift()
    this.#sample = newSample()
  }
}
