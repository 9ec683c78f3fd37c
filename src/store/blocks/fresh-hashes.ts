// The block hashes of files that this process has just written from an origin or a patch. The share or save that
// follows takes them from here, which spares it a second pass over every byte.
import { LRUCache } from 'lru-cache'

/** Long enough for that share or save. Later ones hash the file, or go by the home's stricter cache. */
const FRESH_MS = 60_000
const MAX_BYTES = 512 * 2 ** 20

const fresh = new LRUCache<string, { lengths: Uint32Array; digests: Uint8Array }>({
  ttl: FRESH_MS,
  ttlAutopurge: true,
  maxSize: MAX_BYTES,
  sizeCalculation: ({ lengths, digests }) => 1 + lengths.byteLength + digests.length,
})

/** For files of which only some blocks are known, the digest of each by its offset. */
const partlyFresh = new LRUCache<string, Map<number, Uint8Array>>({ ttl: FRESH_MS, ttlAutopurge: true })

/** A stamp without its change time, which moves when the file is given its name. */
export function contentStamp(stamp: string): string {
  const [size, modifiedAt, , inode] = stamp.split(':')
  return `${size}:${modifiedAt}:${inode}`
}

export function noteFreshHashes(stamp: string, lengths: Uint32Array, digests: Uint8Array): void {
  fresh.set(contentStamp(stamp), { lengths, digests })
}

/** The digests of the file with this stamp, if it has just been hashed in blocks of these lengths. */
export function freshHashes(stamp: string, lengths: Uint32Array): Uint8Array | undefined {
  return ifSameCut(fresh.get(contentStamp(stamp)), lengths)
}

export function ifSameCut(
  found: { lengths: Uint32Array; digests: Uint8Array } | undefined,
  lengths: Uint32Array,
): Uint8Array | undefined {
  const isSameCut = found?.lengths.length === lengths.length && found.lengths.every((each, at) => each === lengths[at])
  return isSameCut ? found.digests : undefined
}

export function noteFreshBlocks(stamp: string, digests: Map<number, Uint8Array>): void {
  partlyFresh.set(contentStamp(stamp), digests)
}

/** It answers only once, since the caller goes on to write the other blocks, perhaps within the stamp's tick. */
export function takeFreshBlocks(stamp: string): Map<number, Uint8Array> | undefined {
  const found = partlyFresh.get(contentStamp(stamp))
  partlyFresh.delete(contentStamp(stamp))
  return found
}
