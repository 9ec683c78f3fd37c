import { createHash } from 'node:crypto'
import { addon, type HashKernel } from './addon.js'

const SHA256_BYTES = 32

export const hashBlocksPortable: HashKernel = (lengths, digests, ...batches) => {
  let [batch, offset] = [0, 0]
  for (const [index, length] of lengths.entries()) {
    while (offset === batches[batch].length && batch + 1 < batches.length) [batch, offset] = [batch + 1, 0]
    const block = batches[batch].subarray(offset, offset + length)
    if (block.length < length)
      throw new RangeError(`block ${index} has ${length} bytes, but its batch has ${block.length} left`)
    digests.set(createHash('sha256').update(block).digest(), index * SHA256_BYTES)
    offset += length
  }
}

/** How many whole blocks to hash in one call, for the best rate on this processor. */
export const HASH_WAYS = addon?.hashWays ?? 1

export const hashBlocks: HashKernel = addon?.hashBlocks ?? hashBlocksPortable
