// One file of a repo: its hash, and its download.
import { createHash, type Hash } from 'node:crypto'
import { createReadStream } from 'node:fs'
import { open, rm } from 'node:fs/promises'
import { BLOCK_BYTES } from '../../dag/cut.js'
import { TensorSwapError, throwIfAborted } from '../../errors.js'
import { versionOf } from '../../team/catalog-entry.js'
import { fileUrl, type RepoFile } from './repo.js'
import { type RepoAccess, request, retrying, TransientError } from './request.js'

/** The Hub's ETag, and the file's name among the cache's blobs. */
export function blobName(file: RepoFile): string {
  return versionOf(file)
}

function newHash({ lfsSha256, size }: RepoFile): Hash {
  return lfsSha256 === undefined ? createHash('sha1').update(`blob ${size}\0`) : createHash('sha256')
}

async function hashOf(path: string, file: RepoFile, signal: AbortSignal): Promise<Hash> {
  const hash = newHash(file)
  for await (const chunk of createReadStream(path, { highWaterMark: BLOCK_BYTES })) {
    throwIfAborted(signal)
    hash.update(chunk)
  }
  return hash
}

export async function hasHubHash(path: string, file: RepoFile, signal: AbortSignal): Promise<boolean> {
  return (await hashOf(path, file, signal)).digest('hex') === blobName(file)
}

/** Downloads a file to `path`, resuming from what is there. When it resolves, the file is whole, checked and synced. */
export async function download(
  access: RepoAccess,
  commit: string,
  file: RepoFile,
  path: string,
  count: (bytes: number) => void,
): Promise<void> {
  const handle = await open(path, 'a')
  try {
    let done = (await handle.stat()).size
    let hash = await hashOf(path, file, access.signal)
    const wasResumed = done > 0
    count(done)
    const startOver = async (): Promise<void> => {
      await handle.truncate(0)
      count(-done)
      done = 0
      hash = newHash(file)
    }
    const fetchRest = async (): Promise<void> => {
      if (done >= file.size) return
      const { status, body } = await request(access, fileUrl(access, commit, file.path), file.path, done)
      if (status !== 206) await startOver()
      let unwritten: Uint8Array[] = []
      let written = done
      const flush = async (): Promise<void> => {
        const bytes = Buffer.concat(unwritten)
        unwritten = []
        written = done
        await handle.appendFile(bytes)
      }
      try {
        for await (const chunk of body) {
          hash.update(chunk)
          unwritten.push(chunk)
          done += chunk.length
          count(chunk.length)
          if (done > file.size) break
          if (done - written >= BLOCK_BYTES) await flush()
        }
      } finally {
        await flush()
      }
      if (done < file.size) throw new TransientError(`the Hub sent only part of ${file.path}`)
    }
    const isRight = async (): Promise<boolean> => {
      await retrying(access, fetchRest, () => done)
      return done === file.size && hash.digest('hex') === blobName(file)
    }
    // If a resumed file has the wrong hash, the earlier run's bytes may be at fault, so it is downloaded once more.
    if ((await isRight()) || (wasResumed && (await startOver().then(isRight)))) return await handle.sync()
    await rm(path)
    throw new TensorSwapError(
      'BAD_CHECKSUM',
      `${file.path} of ${access.repo} does not have the hash that the Hub gives for it`,
    )
  } finally {
    await handle.close()
  }
}
