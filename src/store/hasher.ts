import { BLOCK_BYTES, DIGEST_BYTES } from '../dag/cut.js'
import { throwIfAborted } from '../errors.js'
import { batches } from './block-io.js'
import { concurrently } from './concurrently.js'

/** Small enough that a thread's lanes do not wait long behind it. */
const JOB_BYTES = 16 * BLOCK_BYTES

/** Hashes on other threads. */
export interface Hasher {
  readonly maxThreads: number
  /** See `BlockIo.hashFile`. */
  hashFile(path: string, offset: number, lengths: Uint32Array): Promise<Uint8Array>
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
  const { hasher, signal, onHashed } = options
  const digests = new Uint8Array(lengths.length * DIGEST_BYTES)
  let next = start
  const jobs = [...batches(lengths, JOB_BYTES)].map(([first, end, bytes]) => {
    next += bytes
    return { first, end, bytes, offset: next - bytes }
  })
  await concurrently(jobs, 2 * hasher.maxThreads, async ({ first, end, bytes, offset }) => {
    throwIfAborted(signal)
    digests.set(await hasher.hashFile(path, offset, lengths.slice(first, end)), first * DIGEST_BYTES)
    onHashed?.(bytes)
  })
  return digests
}
