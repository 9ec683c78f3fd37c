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

/** Each block that is gathered takes 1 MiB in every worker thread, so only this many cores use the widest kernel. */
const MAX_WIDE_CORES = 4
const NARROW_WAYS = 4

/** How many whole blocks a thread hashes in one call. */
export function hashWaysFor(cores: number): number {
  if (addon === undefined) return 1
  const enough = addon.hashKernels.map(({ ways }) => ways).filter((ways) => ways >= NARROW_WAYS)
  return cores <= MAX_WIDE_CORES ? addon.hashWays : Math.min(addon.hashWays, ...enough)
}

/** The kernel that the addon's measurement chose for a full batch, in words. */
export function describeHashing(cores: number): string {
  const [best] = (addon?.hashKernels ?? [])
    .filter(({ ways }) => ways <= hashWaysFor(cores))
    .sort((a, b) => b.bytesPerSecond - a.bytesPerSecond)
  if (best === undefined) return 'node:crypto, 1 block at a time'
  const blocks = best.ways === 1 ? '1 block' : `${best.ways} blocks`
  return `${best.name}, ${blocks} at a time, measured at ${(best.bytesPerSecond / 1e9).toFixed(1)} GB/s on one core`
}

export const hashBlocks: HashKernel = addon?.hashBlocks ?? hashBlocksPortable
