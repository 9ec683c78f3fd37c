import { createHash } from 'node:crypto'
import { addon } from './addon.js'

const SHA256_BYTES = 32

export function hashBlocksPortable(data: Uint8Array, lengths: Uint32Array, digests: Uint8Array): void {
  let offset = 0
  for (const [index, length] of lengths.entries()) {
    if (offset + length > data.length) throw new RangeError(`lengths add up to more than ${data.length} bytes of data`)
    const block = data.subarray(offset, offset + length)
    digests.set(createHash('sha256').update(block).digest(), index * SHA256_BYTES)
    offset += length
  }
}

/** Writes the SHA-256 of each block into `digests`. The blocks lie back to back in `data`. */
export const hashBlocks = addon?.hashBlocks ?? hashBlocksPortable
