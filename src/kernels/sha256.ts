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

/** The kernels, fastest first. A vector kernel is as slow for one block as for eight, so OpenSSL wins under `minWays`. */
const { run, ways, minWays } = [
  { run: addon?.hashByShaNi, ways: 2, minWays: 0 },
  { run: addon?.hashByAvx512, ways: 8, minWays: 1.5 },
  { run: addon?.hashByAvx2, ways: 8, minWays: 3 },
].find(({ run }) => run) ?? { ways: 1, minWays: 0 }

/** How many blocks this processor hashes side by side. */
export const HASH_WAYS = ways

/** How many hashes could run side by side on these blocks, if a kernel had no limit. */
export function waysOf(lengths: Iterable<number>): number {
  let [total, longest] = [0, 1]
  for (const length of lengths) {
    total += length
    longest = Math.max(longest, length)
  }
  return total / longest
}

export const hashBlocks: HashKernel = (lengths, digests, ...batches) =>
  (run && waysOf(lengths) >= minWays ? run : hashBlocksPortable)(lengths, digests, ...batches)
