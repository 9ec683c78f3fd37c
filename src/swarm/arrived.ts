import type { Transport } from './block-lanes.js'
import { type ByteCounts, emptyByteCounts } from './report.js'

/** What has come over the network for one call. */
export interface Arrived {
  /** From peers, after compression. */
  received: Record<Transport, number>
  crossZoneBytes: number
  egressCost: number
  originBytes: number
  /** The bytes of the files that came from peers or from the origin. */
  fetchedBytes: number
  /** The part of those that came from peers. */
  peerBytes: number
}

export const NOTHING_ARRIVED = arrivedSince(emptyByteCounts(), emptyByteCounts())

/** The growth of a swarm's counts, added to what had come `earlier`. The bytes of the files are the caller's to count. */
export function arrivedSince(before: ByteCounts, now: ByteCounts, earlier?: Arrived): Arrived {
  const carried = (by: Transport): number => (earlier?.received[by] ?? 0) + now.received[by] - before.received[by]
  return {
    received: { lane: carried('lane'), stream: carried('stream'), bitswap: carried('bitswap') },
    crossZoneBytes: (earlier?.crossZoneBytes ?? 0) + now.crossZone.receivedBytes - before.crossZone.receivedBytes,
    egressCost: (earlier?.egressCost ?? 0) + now.crossZone.receivedCost - before.crossZone.receivedCost,
    originBytes: (earlier?.originBytes ?? 0) + now.origin - before.origin,
    fetchedBytes: earlier?.fetchedBytes ?? 0,
    peerBytes: earlier?.peerBytes ?? 0,
  }
}
