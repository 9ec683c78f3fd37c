import { bytesPerMsOf, type LaneGauge } from '../lane/gauge.js'
import type { FrameConnection } from './frame-connection.js'

/** A smaller frame follows the one before it, for which it would have to wait at the other end anyway. */
const STRIPED_FRAME_BYTES = 16 * 1024
/** No lane is taken to be faster than a core can encrypt, whatever its window says on a short path. */
const MAX_LANE_BYTES_PER_MS = 1_000_000

/**
 * On a long path a lane is given bytes for only this long, which outlasts a tick. The rest wait in the link, where a
 * lane that opens or speeds up meanwhile can take them. On a short path a lane could drain before the next tick.
 */
const HOLD = { fromRoundTripMs: 10, ms: 100, roundTrips: 2 }

/** One of the connections over which a link spreads its frames. */
export interface Stripe {
  connection: FrameConnection
  gauge: LaneGauge
}

/** A stripe's rate, how long a frame would wait on it, and when the frame would have been sent. */
function estimate<Path extends Stripe>(stripe: Path, bytes: number) {
  const [{ queuedBytes }, { tcp }] = [stripe.connection, stripe.gauge]
  const rate = Math.min(MAX_LANE_BYTES_PER_MS, tcp === undefined ? MAX_LANE_BYTES_PER_MS : bytesPerMsOf(tcp))
  // In slow start the window doubles with each round trip.
  const msFor = (count: number): number =>
    tcp?.isInSlowStart && rate < MAX_LANE_BYTES_PER_MS
      ? tcp.roundTripMs * Math.log2(1 + count / tcp.windowBytes)
      : count / rate
  const aheadBytes = queuedBytes + (tcp?.unsentBytes ?? 0)
  return { stripe, rate, waitMs: msFor(aheadBytes), doneMs: msFor(aheadBytes + bytes) }
}

/** Chooses the connection for each of a link's frames. */
export class Striping<Path extends Stripe> {
  #last: Path | undefined

  /** The stripe for a frame that has `behindBytes` waiting after it, or undefined if the frame had better wait. */
  choose(stripes: Path[], bytes: number, behindBytes: number, roundTripMs: number): Path | undefined {
    const mayHold = roundTripMs >= HOLD.fromRoundTripMs
    if (stripes.length <= 1 && !mayHold) return stripes[0]
    if (bytes < STRIPED_FRAME_BYTES) return stripes.find((stripe) => stripe === this.#last) ?? stripes[0]
    const estimates = stripes.map((stripe) => estimate(stripe, bytes)).sort((a, b) => a.doneMs - b.doneMs)
    const mostWaitMs = mayHold ? HOLD.ms + HOLD.roundTrips * roundTripMs : Number.POSITIVE_INFINITY
    // A slow lane needs frames to grow its window. It gets one whenever the frames behind would take longer still.
    const lastDoneMs = estimates[0].doneMs + behindBytes / estimates.reduce((sum, { rate }) => sum + rate, 0)
    const chosen = estimates.find(({ waitMs, doneMs }) => waitMs <= mostWaitMs && doneMs <= lastDoneMs)?.stripe
    this.#last = chosen ?? this.#last
    return chosen
  }
}
