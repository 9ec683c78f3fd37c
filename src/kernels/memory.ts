import { addon } from './addon.js'

const HUGE_PAGE_BYTES = 2 << 20

/** Memory of its own with any contents, for a caller that is about to write all of it. */
export function allocate(length: number): Buffer<ArrayBuffer> {
  const bytes = Buffer.allocUnsafeSlow(length)
  if (length >= HUGE_PAGE_BYTES) addon?.adviseHugePages?.(bytes)
  return bytes
}
