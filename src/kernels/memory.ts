import { addon } from './addon.js'

const HUGE_PAGE_BYTES = 2 << 20

/** Allocates uninitialised memory that shares no buffer, for a caller that is about to write all of it. */
export function allocate(length: number): Buffer<ArrayBuffer> {
  const bytes = Buffer.allocUnsafeSlow(length)
  if (length >= HUGE_PAGE_BYTES) addon?.adviseHugePages?.(bytes)
  return bytes
}
