// One repo in huggingface_hub's cache.
import { mkdir, readdir, rm, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import { concurrently } from '../../store/concurrently.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import type { Home } from '../../store/home/home.js'
import { FolderLock } from '../../store/lock.js'
import { blobName, download, hasHubHash } from './blob.js'
import { CachedFiles } from './cached-files.js'
import { type Keeper, readListing, writeListing } from './cached-listing.js'
import { CachedRef } from './cached-ref.js'
import { HashChecker } from './hash-checker.js'
import { pickPaths, spelledPaths } from './pick.js'
import type { RepoFile, Tree } from './repo.js'
import { type HubCall, notInCache } from './request.js'

const DOWNLOADS_AT_ONCE = 8

export interface FillOptions {
  /** Is told how many bytes are to be fetched, and returns a function that counts them as they come. */
  onSurveyed: (totalBytes: number) => (bytes: number) => void
  /** Puts files in a folder by some other way than the Hub. What it leaves out, or gets wrong, is downloaded. */
  stage?: (dir: string, files: RepoFile[]) => Promise<void>
}

/**
 * Python's locks are flocks, which Node cannot take. Nothing rests on them: a partial file has a name that Python never
 * writes, and every blob, link and ref appears whole.
 */
export class RepoCache {
  readonly ref: CachedRef
  readonly #call: HubCall
  readonly #home: Home
  readonly #checker: HashChecker
  readonly #folder: string
  readonly #locks: string

  constructor(call: HubCall, home: Home) {
    const name = `models--${call.repo.replace('/', '--')}`
    this.#call = call
    this.#home = home
    this.#checker = new HashChecker(home, call.signal)
    this.#folder = join(call.environment.cache, name)
    this.#locks = join(call.environment.cache, '.locks', name)
    this.ref = new CachedRef(call, home, this.#folder)
  }

  snapshot(commit: string): string {
    return join(this.#folder, 'snapshots', commit)
  }

  /** The files that the snapshot has, whatever their contents. */
  paths(commit: string): Promise<string[]> {
    const dir = this.snapshot(commit)
    return onDisk(`list ${dir}`, async () => {
      const names = (await ifPresent(readdir(dir, { recursive: true }))) ?? []
      const kinds = await Promise.all(names.map((name) => ifPresent(stat(join(dir, name)))))
      return names.filter((_, index) => kinds[index]?.isFile())
    })
  }

  /** The commit's files, as that program has recorded them. */
  async listing(keeper: Keeper, commit: string): Promise<RepoFile[] | undefined> {
    const files = await readListing(this.#folder, keeper, commit)
    if (files !== undefined || keeper === 'python') return files
    const bytes = await this.#home.cachedDigests(`tree:${this.snapshot(commit)}`, commit)
    return bytes && JSON.parse(Buffer.from(bytes).toString())
  }

  /** Whether the cache has the right contents of all the files. */
  hasAll(commit: string, files: RepoFile[]): Promise<boolean> {
    return onDisk(`read the Hub cache ${this.#folder}`, async () => {
      const { lacking, foreign } = await this.#filesOf(commit).survey(files)
      return lacking.length + foreign.length === 0
    })
  }

  /** It needs no write to a cache that has the files already, so that may be read-only. */
  fill(tree: Tree, files: RepoFile[], options: FillOptions): Promise<void> {
    return onDisk(`write to the Hub cache ${this.#folder}`, async () => {
      const cached = this.#filesOf(tree.commit)
      const { unplaced, lacking, foreign } = await cached.survey(files)
      if (foreign.length > 0) throw cached.inTheWay(foreign)
      if (options.stage === undefined) await this.#checkOnline(tree.commit, lacking)
      if (unplaced.length === 0) return this.#keepListingIfWritable(tree, files)
      await this.#locked(async () => {
        const { unplaced, lacking } = await cached.survey(files)
        const fetched = [...new Map(lacking.map((file) => [blobName(file), file])).values()]
        await this.#fetch(tree.commit, cached, fetched, options)
        await this.#keepListing(tree, files)
        await cached.place(unplaced, fetched)
      })
    })
  }

  /** For a snapshot with no listing. A link names its blob's hash, so at least the files that are linked are checked. */
  async checkUnlisted(commit: string, paths: string[]): Promise<void> {
    const wrong = await onDisk(`read the Hub cache ${this.#folder}`, () =>
      this.#filesOf(commit).unlikeTheirBlobs(paths),
    )
    if (wrong.length > 0) throw this.#changed(commit, wrong)
  }

  #changed(commit: string, paths: string[]): TensorSwapError {
    const problem = `${spelledPaths(paths)} in ${this.snapshot(commit)} ${paths.length === 1 ? 'fails' : 'fail'} the Hub's hash, through an edit or damage`
    const advice = 'run this again where the Hub can be reached, or share that folder as it is by its path'
    return new TensorSwapError('BAD_CHECKSUM', `${problem}; ${advice}`)
  }

  #filesOf(commit: string): CachedFiles {
    return new CachedFiles(this.#call, this.#checker, this.snapshot(commit), join(this.#folder, 'blobs'))
  }

  async #checkOnline(commit: string, lacking: RepoFile[]): Promise<void> {
    if (lacking.length === 0 || !this.#call.environment.isOffline) return
    const [paths, here] = [lacking.map(({ path }) => path), new Set(await this.paths(commit))]
    const changed = paths.filter((path) => here.has(path))
    throw changed.length > 0
      ? this.#changed(commit, changed)
      : notInCache(this.#call, spelledPaths(paths), paths.length)
  }

  /**
   * Python is given the listing too, so that offline it takes no partial snapshot for a whole one. It is not given it
   * where only duplicates are missing, since it would then refuse a snapshot that has all of the model.
   */
  async #keepListing({ repo, commit, files: all }: Tree, picked: RepoFile[]): Promise<void> {
    await writeListing(this.#folder, 'own', commit, all)
    const here = new Set([...(await this.paths(commit)), ...picked.map(({ path }) => path)])
    const paths = all.map(({ path }) => path)
    const missing = paths.filter((path) => !here.has(path))
    const needed = pickPaths(paths, { repo })
    if (missing.length === 0 || missing.some((path) => needed.has(path)))
      await writeListing(this.#folder, 'python', commit, all)
  }

  async #keepListingIfWritable(tree: Tree, picked: RepoFile[]): Promise<void> {
    try {
      await onDisk(`write to the Hub cache ${this.#folder}`, () => this.#keepListing(tree, picked))
    } catch (error) {
      if (!['PERMISSION_DENIED', 'DISK_FULL'].includes(asTensorSwapError(error).code)) throw error
      // The home keeps it instead. Without it, the Hub is merely asked again.
      const bytes = Buffer.from(JSON.stringify(tree.files))
      await this.#home.cacheDigests(`tree:${this.snapshot(tree.commit)}`, tree.commit, bytes).catch(() => {})
    }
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

  async #fetch(commit: string, cached: CachedFiles, files: RepoFile[], options: FillOptions): Promise<void> {
    const { stage, onSurveyed } = options
    const largestFirst = files.toSorted((a, b) => b.size - a.size)
    const staging = join(this.#locks, 'staging')
    if (files.length > 0) await stage?.(staging, largestFirst)
    await mkdir(join(this.#folder, 'blobs'), { recursive: true })
    const count = onSurveyed(files.reduce((sum, { size }) => sum + size, 0))
    const failed = new AbortController()
    const call = { ...this.#call, signal: AbortSignal.any([this.#call.signal, failed.signal]) }
    const fetchOne = async (file: RepoFile): Promise<void> => {
      const staged = join(staging, file.path)
      const partial = `${cached.blob(file)}.tensorswap.incomplete`
      const isStaged = stage !== undefined && (await ifPresent(hasHubHash(staged, file, call.signal)))
      if (isStaged) count(file.size)
      else {
        await this.#checkOnline(commit, [file])
        await download(call, commit, file, partial, count)
      }
      await cached.addBlob(file, isStaged ? staged : partial)
    }
    await concurrently(largestFirst, DOWNLOADS_AT_ONCE, (file) =>
      fetchOne(file).catch((error) => {
        failed.abort(error)
        throw failed.signal.reason
      }),
    )
    await rm(staging, { recursive: true, force: true })
  }
}
