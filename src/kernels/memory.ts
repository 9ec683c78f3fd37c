import { addon } from './addon.js'

const HUGE_PAGE_BYTES = 2 << 20
/** How much memory of collected arrays a process keeps for the next ones. */
const MAX_SPARE_BYTES = 256 << 20
/** Calls that are further apart than this gain too little from spare memory to be worth holding it. */
const KEEP_SPARES_MS = 2000

function recycled(length: number): ArrayBuffer | undefined {
  // Node 20 looks for young arrays to collect only when it allocates a buffer itself. Without that, the arrays would
  // come back only after full collections.
  new ArrayBuffer(1)
  return addon?.allocateRecycled?.(length, MAX_SPARE_BYTES, KEEP_SPARES_MS)
}

/** Allocates uninitialised memory that shares no buffer, for a caller that is about to write all of it. */
export function allocate(length: number): Buffer<ArrayBuffer> {
  if (length < HUGE_PAGE_BYTES) return Buffer.allocUnsafeSlow(length)
  const buffer = recycled(length)
  if (buffer !== undefined) return Buffer.from(buffer)
  const bytes = Buffer.allocUnsafeSlow(length)
  addon?.adviseHugePages?.(bytes)
  return bytes
}
