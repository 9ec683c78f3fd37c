import { bytesPerMsOf, type LaneGauge } from '../lane/gauge.js'
import type { FrameConnection } from './frame-connection.js'

/** A smaller frame follows the one before it, for which it would have to wait at the other end anyway. */
const STRIPED_FRAME_BYTES = 16 * 1024
/** No lane is taken to be faster than a core can encrypt, whatever its window says on a short path. */
const MAX_LANE_BYTES_PER_MS = 1_000_000

/** One of the connections over which a link spreads its frames. */
export interface Stripe {
  connection: FrameConnection
  gauge: LaneGauge
}

function deliveryMs({ connection, gauge: { tcp } }: Stripe, bytes: number): number {
  const aheadBytes = connection.queuedBytes + (tcp?.unsentBytes ?? (connection.isWriting ? bytes : 0))
  return (aheadBytes + bytes) / Math.min(MAX_LANE_BYTES_PER_MS, tcp ? bytesPerMsOf(tcp) : MAX_LANE_BYTES_PER_MS)
}

/** The one of the first `count` stripes that would deliver a frame soonest. `last` took the frame before it. */
export function soonestOf<Path extends Stripe>(
  stripes: Path[],
  count: number,
  last: Path | undefined,
  bytes: number,
): Path {
  if (count === 1 || stripes.length === 1) return stripes[0]
  if (last !== undefined && bytes < STRIPED_FRAME_BYTES) return last
  const times = stripes.slice(0, count).map((stripe) => deliveryMs(stripe, bytes))
  return stripes[times.indexOf(Math.min(...times))]
}
