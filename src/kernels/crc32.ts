import * as zlib from 'node:zlib'
import { addon } from './addon.js'

export const portable = {
  /** CRC-32/IEEE of `data` from `start` up to `end`. `before` is that of the bytes that precede them, or 0. */
  crc32(data: Uint8Array, start: number, end: number, before: number): number {
    if (!(start >= 0 && start <= end && end <= data.length)) {
      throw new RangeError(`bytes ${start} to ${end} are not within the ${data.length} of data`)
    }
    // zlib answers 0 for an array with no memory, whatever came before.
    return start === end ? before : zlib.crc32(data.subarray(start, end), before)
  },

  /** Copies all of `data` and returns its CRC-32. The addon does both in one pass. */
  copyWithCrc32(data: Uint8Array, target: Uint8Array, targetAt: number, before: number): number {
    target.set(data, targetAt)
    return portable.crc32(data, 0, data.length, before)
  },
}

/** The kernels that this CPU can run, by instruction set, with the fastest first. */
export const native: Record<string, typeof portable> = {}
for (const name of ['Vpclmul', 'Pclmul', 'Arm'] as const) {
  const [crc32, copyWithCrc32] = [addon?.[`crc32By${name}`], addon?.[`copyWithCrc32By${name}`]]
  if (crc32 && copyWithCrc32) native[name] = { crc32, copyWithCrc32 }
}

export const { crc32, copyWithCrc32 } = Object.values(native)[0] ?? portable
