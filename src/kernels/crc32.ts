import * as zlib from 'node:zlib'
import { addon } from './addon.js'

export function crc32Portable(data: Uint8Array, start: number, end: number): number {
  if (!(start >= 0 && start <= end && end <= data.length)) {
    throw new RangeError(`bytes ${start} to ${end} are not within the ${data.length} of data`)
  }
  return zlib.crc32(data.subarray(start, end))
}

/** CRC-32/IEEE of `data` from `start` up to `end`. */
export const crc32 = addon?.crc32 ?? crc32Portable
