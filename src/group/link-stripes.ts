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

/** How long a frame would wait on a stripe, and when it would have been sent. */
function estimate({ connection, gauge: { tcp } }: Stripe, bytes: number): { waitMs: number; doneMs: number } {
  const aheadBytes = connection.queuedBytes + (tcp?.unsentBytes ?? (connection.isWriting ? bytes : 0))
  const rate = Math.min(MAX_LANE_BYTES_PER_MS, tcp === undefined ? MAX_LANE_BYTES_PER_MS : bytesPerMsOf(tcp))
  return { waitMs: aheadBytes / rate, doneMs: (aheadBytes + bytes) / rate }
}

/** Chooses the connection for each of a link's frames. */
export class Striping<Path extends Stripe> {
  #last: Path | undefined

  /** The stripe that would deliver the frame soonest, or undefined if the frame had better wait. */
  choose(stripes: Path[], bytes: number, roundTripMs: number): Path | undefined {
    const mayHold = roundTripMs >= HOLD.fromRoundTripMs
    if (stripes.length <= 1 && !mayHold) return stripes[0]
    if (bytes < STRIPED_FRAME_BYTES) return stripes.find((stripe) => stripe === this.#last) ?? stripes[0]
    const estimates = stripes.map((stripe) => estimate(stripe, bytes))
    const soonest = estimates.reduce((best, other) => (other.doneMs < best.doneMs ? other : best))
    if (mayHold && soonest.waitMs > HOLD.ms + HOLD.roundTrips * roundTripMs) return undefined
    this.#last = stripes[estimates.indexOf(soonest)]
    return this.#last
  }
}
