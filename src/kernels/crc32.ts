import * as zlib from 'node:zlib'
import { addon } from './addon.js'

export function crc32Portable(data: Uint8Array, start: number, end: number, before: number): number {
  if (!(start >= 0 && start <= end && end <= data.length)) {
    throw new RangeError(`bytes ${start} to ${end} are not within the ${data.length} of data`)
  }
  // zlib answers 0 for an array with no memory, whatever came before.
  return start === end ? before : zlib.crc32(data.subarray(start, end), before)
}

export function copyWithCrc32Portable(data: Uint8Array, target: Uint8Array, targetAt: number, before: number): number {
  target.set(data, targetAt)
  return crc32Portable(data, 0, data.length, before)
}

/** CRC-32/IEEE of `data` from `start` up to `end`. `before` is that of the bytes that precede them, or 0. */
export const crc32 = addon?.crc32 ?? crc32Portable

/** Copies all of `data` and returns its CRC-32, in one pass. */
export const copyWithCrc32 = addon?.copyWithCrc32 ?? copyWithCrc32Portable
