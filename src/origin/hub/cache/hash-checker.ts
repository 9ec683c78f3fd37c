import { stat } from 'node:fs/promises'
import { ifPresent } from '../../../store/disk-error.js'
import type { Home } from '../../../store/home/home.js'
import { stampOf, watchWrites } from '../../../store/stamp.js'
import { blobName, hasHubHash } from '../blob.js'
import type { RepoFile } from '../repo.js'

/**
 * Checks cached files against the Hub's hashes, since Python checks only lengths. A file is hashed once, and the home
 * remembers the result. A file that could change without changing its stamp is hashed once by each checker.
 */
export class HashChecker {
  readonly #home: Home
  readonly #signal: AbortSignal
  /** By path, stamp and hash. */
  readonly #results = new Map<string, Promise<boolean>>()

  constructor(home: Home, signal: AbortSignal) {
    this.#home = home
    this.#signal = signal
  }

  async isRight(path: string, file: RepoFile): Promise<boolean> {
    const stats = await ifPresent(stat(path, { bigint: true }))
    if (!stats?.isFile() || stats.size !== BigInt(file.size)) return false
    const key = keyOf(path, stampOf(stats), file)
    const result = this.#results.get(key) ?? this.#check(path, stampOf(stats), file)
    this.#results.set(key, result)
    return result
  }

  /** Records a file as right because it was checked while it was written. */
  async noteRight(path: string, file: RepoFile): Promise<void> {
    const stamp = stampOf(await stat(path, { bigint: true }))
    this.#results.set(keyOf(path, stamp, file), Promise.resolve(true))
    if (await watchWrites(path)) await this.#remember(path, stamp, file)
  }

  async #check(path: string, stamp: string, file: RepoFile): Promise<boolean> {
    if (await this.#home.cachedDigests(`blob:${path}`, `${stamp} ${blobName(file)}`)) return true
    const isWatched = await watchWrites(path)
    const isRight = await hasHubHash(path, file, this.#signal)
    if (isRight && isWatched) await this.#remember(path, stamp, file)
    return isRight
  }

  /** If the home cannot be written, the file is merely hashed again. */
  #remember(path: string, stamp: string, file: RepoFile): Promise<void> {
    return this.#home.cacheDigests(`blob:${path}`, `${stamp} ${blobName(file)}`, new Uint8Array()).catch(() => {})
  }
}

function keyOf(path: string, stamp: string, file: RepoFile): string {
  return `${path} ${stamp} ${blobName(file)}`
}
