// One repo in huggingface_hub's cache.
import { randomBytes } from 'node:crypto'
import { mkdir, readdir, readFile, realpath, rename, rm, stat, symlink } from 'node:fs/promises'
import { dirname, join, relative } from 'node:path'
import { concurrently } from '../store/concurrently.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { writeAtomically } from '../store/durable.js'
import type { Home } from '../store/home.js'
import { FolderLock } from '../store/lock.js'
import { cleanValue, decodeText } from '../store/saved-text.js'
import { stampOf } from '../store/stamp.js'
import { blobName, download, hasHubHash } from './blob.js'
import { isHex } from './catalog.js'
import type { RepoFile, Tree } from './repo.js'
import type { HubCall } from './request.js'

const DOWNLOADS_AT_ONCE = 8

export interface FillOptions {
  /** Is told how many bytes are to be fetched, and returns a function that counts them as they come. */
  onSurveyed: (totalBytes: number) => (bytes: number) => void
  /** Puts files in a folder by some other way than the Hub. What it leaves out, or gets wrong, is downloaded. */
  stage?: (dir: string, files: RepoFile[]) => Promise<void>
}

/**
 * Python's locks are flocks, which Node cannot take. Nothing rests on them: a partial file has a name that Python never
 * writes, and every blob, link and ref appears whole, by a rename.
 */
export class RepoCache {
  readonly #call: HubCall
  readonly #home: Home
  readonly #folder: string
  readonly #locks: string

  constructor(call: HubCall, home: Home) {
    const name = `models--${call.repo.replace('/', '--')}`
    this.#call = call
    this.#home = home
    this.#folder = join(call.environment.cache, name)
    this.#locks = join(call.environment.cache, '.locks', name)
  }

  snapshot(commit: string): string {
    return join(this.#folder, 'snapshots', commit)
  }

  /** What the revision led to when the cache was last filled. */
  async commit(): Promise<string | undefined> {
    const { revision } = this.#call
    const commit = isHex(revision, 40) ? revision : await this.#ref(revision)
    return isHex(commit, 40) ? commit : undefined
  }

  /** When the revision was first seen to lead there. Zero if that is not known. */
  async resolvedAt(): Promise<number> {
    const stats = await stat(join(this.#folder, 'refs', this.#call.revision)).catch(() => undefined)
    return Math.floor(stats?.mtimeMs ?? 0)
  }

  paths(commit: string): Promise<string[]> {
    const dir = this.snapshot(commit)
    return onDisk(`list ${dir}`, async () => {
      const names = (await ifPresent(readdir(dir, { recursive: true }))) ?? []
      const kinds = await Promise.all(names.map((name) => ifPresent(stat(join(dir, name)))))
      return names.filter((_, index) => kinds[index]?.isFile())
    })
  }

  /** The files whose blobs are missing or wrong, one for each blob. */
  lacking(files: RepoFile[]): Promise<RepoFile[]> {
    const distinct = [...new Map(files.map((file) => [blobName(file), file])).values()]
    return onDisk(`read the Hub cache ${this.#folder}`, async () => {
      const areHere = await concurrently(distinct, DOWNLOADS_AT_ONCE, (file) => this.#has(file))
      return distinct.filter((_, index) => !areHere[index])
    })
  }

  /** It writes nothing to a cache that has the files already, so that may be read-only. */
  fill({ commit, refs }: Tree, files: RepoFile[], options: FillOptions): Promise<void> {
    return onDisk(`write to the Hub cache ${this.#folder}`, async () => {
      if ((await this.lacking(files)).length > 0) await this.#locked(() => this.#fetch(commit, files, options))
      await concurrently(files, DOWNLOADS_AT_ONCE, (file) => this.#link(commit, file))
      const { revision } = this.#call
      if (!refs.includes(revision) || (await this.#ref(revision)) === commit) return
      const path = join(this.#folder, 'refs', revision)
      await mkdir(dirname(path), { recursive: true })
      await writeAtomically(path, commit)
    })
  }

  #ref(name: string): Promise<string | undefined> {
    return readFile(join(this.#folder, 'refs', name)).then(
      (bytes) => cleanValue(decodeText(bytes)),
      () => undefined,
    )
  }

  #blob(file: RepoFile): string {
    return join(this.#folder, 'blobs', blobName(file))
  }

  /** Python checks only lengths, so a blob that it wrote is hashed once. */
  async #has(file: RepoFile): Promise<boolean> {
    const path = this.#blob(file)
    const stats = await ifPresent(stat(path, { bigint: true }))
    if (stats?.size !== BigInt(file.size)) return false
    if (await this.#home.cachedDigests(`blob:${path}`, stampOf(stats))) return true
    if (!(await hasHubHash(path, file, this.#call.signal))) return false
    await this.#noteChecked(file, stampOf(stats))
    return true
  }

  /** Without the note, the blob is merely hashed again. */
  #noteChecked(file: RepoFile, stamp: string): Promise<void> {
    return this.#home
      .cacheDigests(`blob:${this.#blob(file)}`, stamp, Buffer.from(blobName(file), 'hex'))
      .catch(() => {})
  }

  async #locked(action: () => Promise<void>): Promise<void> {
    const { signal, timeoutMs, repo, onWarning } = this.#call
    await mkdir(this.#locks, { recursive: true })
    const lock = new FolderLock(this.#locks)
    await lock.acquire({
      signal,
      timeoutMs,
      onWait: (who) => onWarning(`waiting for ${who}, which is downloading ${repo}`),
    })
    await action().finally(() => lock.release())
  }

  async #fetch(commit: string, files: RepoFile[], { stage, onSurveyed }: FillOptions): Promise<void> {
    const lacking = (await this.lacking(files)).sort((a, b) => b.size - a.size)
    const staging = join(this.#locks, 'staging')
    if (lacking.length > 0) await stage?.(staging, lacking)
    await mkdir(join(this.#folder, 'blobs'), { recursive: true })
    const count = onSurveyed(lacking.reduce((sum, { size }) => sum + size, 0))
    const failed = new AbortController()
    const call = { ...this.#call, signal: AbortSignal.any([this.#call.signal, failed.signal]) }
    const fetchOne = async (file: RepoFile): Promise<void> => {
      const [blob, staged] = [this.#blob(file), join(staging, file.path)]
      const partial = `${blob}.tensorswap.incomplete`
      const isStaged = stage !== undefined && (await ifPresent(hasHubHash(staged, file, call.signal)))
      if (isStaged) count(file.size)
      else await download(call, commit, file, partial, count)
      await rename(isStaged ? staged : partial, blob)
      await this.#noteChecked(file, stampOf(await stat(blob, { bigint: true })))
    }
    await concurrently(lacking, DOWNLOADS_AT_ONCE, (file) =>
      fetchOne(file).catch((error) => {
        failed.abort(error)
        throw failed.signal.reason
      }),
    )
    await rm(staging, { recursive: true, force: true })
  }

  async #link(commit: string, file: RepoFile): Promise<void> {
    const [path, blob] = [join(this.snapshot(commit), file.path), this.#blob(file)]
    if ((await ifPresent(realpath(path))) === (await realpath(blob))) return
    const temporary = `${blob}.${randomBytes(6).toString('hex')}.incomplete`
    await mkdir(dirname(path), { recursive: true })
    await symlink(relative(dirname(path), blob), temporary)
    await rename(temporary, path).finally(() => rm(temporary, { force: true }))
  }
}
