// One file of a repo in the cache: its name there, and its hash.
import { createReadStream } from 'node:fs'
import { BLOCK_BYTES } from '../../dag/cut.js'
import { throwIfAborted } from '../../errors.js'
import { createFileHasher, type FileHash } from '../../kernels/file-hash.js'
import { hashOf, type RepoFile, versionOf } from '../../team/catalog-entry.js'

/** The Hub's ETag, and the file's name among the cache's blobs. */
export const blobName = versionOf

export async function hasHubHash(path: string, file: RepoFile, signal: AbortSignal): Promise<boolean> {
  const hasher = createFileHasher(hashOf(file) as FileHash, file.size)
  for await (const chunk of createReadStream(path, { highWaterMark: BLOCK_BYTES })) {
    throwIfAborted(signal)
    hasher.update(chunk)
  }
  return hasher.matches()
}
