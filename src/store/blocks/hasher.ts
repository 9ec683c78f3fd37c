import { BLOCK_BYTES, DIGEST_BYTES } from '../../dag/cut.js'
import { throwIfAborted } from '../../errors.js'
import { pMapDrained } from '../file-batches.js'
import { usableMemoryBytes } from '../machine/cgroup.js'
import { batches } from './block-io.js'
import type { BlockChecks } from './holding.js'

/** Small enough that a thread's lanes do not wait long behind it. */
const JOB_BYTES = 16 * BLOCK_BYTES

/** A model of this size fits in any page cache, so the memory need not be measured for it. */
const SMALL_MODEL_BYTES = 64 * BLOCK_BYTES

let memoryBytes: Promise<number> | undefined

/** A model of over half the memory would only push other files out of the page cache, and then its own first ones. */
async function isTooLargeToCache(totalBytes: number): Promise<boolean> {
  if (totalBytes <= SMALL_MODEL_BYTES) return false
  memoryBytes ??= usableMemoryBytes()
  return totalBytes > (await memoryBytes) / 2
}

/** Hashes on other threads. */
export interface Hasher {
  readonly maxThreads: number
  /** See `BlockIo.hashFile`. */
  hashFile(path: string, offset: number, lengths: Uint32Array): Promise<Uint8Array>
  /** See `BlockIo.checkFile`. */
  checkFile(path: string, offset: number, checks: BlockChecks, isUncached: boolean): Promise<Uint8Array>
}

export interface HashOptions {
  hasher: Hasher
  signal?: AbortSignal
  onHashed?: (bytes: number) => void
}

/** The digests of blocks that lie back to back from `start`, computed on all threads. */
export async function hashRange(
  path: string,
  start: number,
  lengths: Uint32Array,
  options: HashOptions,
): Promise<Uint8Array> {
  const digests = new Uint8Array(lengths.length * DIGEST_BYTES)
  await inJobs(start, lengths, options, async (first, end, offset) => {
    digests.set(await options.hasher.hashFile(path, offset, lengths.slice(first, end)), first * DIGEST_BYTES)
  })
  return digests
}

/** A flag for each of a model's `blocks`, set if the file has it. They should lie back to back from `start`. */
export async function checkRange(
  path: string,
  start: number,
  model: BlockChecks & { totalBytes: number },
  blocks: Uint32Array,
  options: HashOptions,
): Promise<Uint8Array> {
  const isUncached = await isTooLargeToCache(model.totalBytes)
  const good = new Uint8Array(blocks.length)
  const lengths = blocks.map((block) => model.lengths[block])
  await inJobs(start, lengths, options, async (first, end, offset) => {
    const some = blocks.subarray(first, end)
    const digests = new Uint8Array(some.length * DIGEST_BYTES)
    for (const [index, block] of some.entries()) digests.set(digestOf(model.digests, block), index * DIGEST_BYTES)
    const wrapped = model.wrapped && Uint8Array.from(some, (block) => model.wrapped?.[block] ?? 0)
    const checks = { digests, lengths: lengths.slice(first, end), wrapped }
    good.set(await options.hasher.checkFile(path, offset, checks, isUncached), first)
  })
  return good
}

export function digestOf(digests: Uint8Array, index: number): Buffer {
  return Buffer.from(digests.buffer, digests.byteOffset + index * DIGEST_BYTES, DIGEST_BYTES)
}

async function inJobs(
  start: number,
  lengths: Uint32Array,
  { hasher, signal, onHashed }: HashOptions,
  run: (first: number, end: number, offset: number) => Promise<void>,
): Promise<void> {
  let next = start
  const jobs = [...batches(lengths, JOB_BYTES)].map(([first, end, bytes]) => {
    next += bytes
    return { first, end, bytes, offset: next - bytes }
  })
  await pMapDrained(
    jobs,
    async ({ first, end, bytes, offset }) => {
      throwIfAborted(signal)
      await run(first, end, offset)
      onHashed?.(bytes)
    },
    { concurrency: 2 * hasher.maxThreads },
  )
}
