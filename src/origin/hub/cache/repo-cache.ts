// One repo in huggingface_hub's cache.
import { mkdir, readdir, rm, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../../../errors.js'
import { ifPresent, onDisk } from '../../../store/disk-error.js'
import { pMapDrained } from '../../../store/file-batches.js'
import type { Home } from '../../../store/home/home.js'
import { FolderLock } from '../../../store/lock.js'
import { blobName, download, hasHubHash } from '../blob.js'
import { pickFiles, spelledPaths } from '../pick.js'
import type { RepoFile, RepoTree } from '../repo.js'
import { notInCache, type RepoAccess } from '../request.js'
import { HashChecker } from './hash-checker.js'
import { type ListingOwner, readListing, writeListing } from './listing.js'
import { CachedRef } from './ref.js'
import { CachedSnapshot } from './snapshot.js'

const DOWNLOADS_AT_ONCE = 8

export interface FillOptions {
  /** It is told how many bytes are to be fetched, and returns a function that counts them as they come. */
  onTotalBytes: (totalBytes: number) => (bytes: number) => void
  /** Puts files in a folder by some other way than the Hub. What it leaves out, or gets wrong, is downloaded. */
  stage?: (dir: string, files: RepoFile[]) => Promise<void>
}

/**
 * huggingface_hub's locks are flocks, which Node cannot take. They are not needed: a partial file has a name that Python never
 * writes, and every blob, link and ref appears whole.
 */
export class RepoCache {
  readonly ref: CachedRef
  readonly #access: RepoAccess
  readonly #home: Home
  readonly #checker: HashChecker
  readonly #folder: string
  readonly #locks: string

  constructor(access: RepoAccess, home: Home) {
    const name = `models--${access.repo.replace('/', '--')}`
    this.#access = access
    this.#home = home
    this.#checker = new HashChecker(home, access.signal)
    this.#folder = join(access.environment.cache, name)
    this.#locks = join(access.environment.cache, '.locks', name)
    this.ref = new CachedRef(access, home, this.#folder)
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

  /** The commit's files, as TensorSwap (`own`) or huggingface_hub (`python`) has recorded them. */
  async listing(owner: ListingOwner, commit: string): Promise<RepoFile[] | undefined> {
    const files = await readListing(this.#folder, owner, commit)
    if (files !== undefined || owner === 'python') return files
    const bytes = await this.#home.cachedDigests(`tree:${this.snapshot(commit)}`, commit)
    return bytes && JSON.parse(Buffer.from(bytes).toString())
  }

  /** Whether the cache has the right contents of all the files. */
  hasAll(commit: string, files: RepoFile[]): Promise<boolean> {
    return onDisk(`read the Hub cache ${this.#folder}`, async () => {
      const { lacking, foreign } = await this.#filesOf(commit).check(files)
      return lacking.length + foreign.length === 0
    })
  }

  /** Puts the files in the snapshot. A cache that has them all already may be read-only. */
  fill(tree: RepoTree, files: RepoFile[], options: FillOptions): Promise<void> {
    return onDisk(`write to the Hub cache ${this.#folder}`, async () => {
      const cached = this.#filesOf(tree.commit)
      const { unplaced, lacking, foreign } = await cached.check(files)
      if (foreign.length > 0) throw cached.inTheWay(foreign)
      if (options.stage === undefined) await this.#checkOnline(tree.commit, lacking)
      if (unplaced.length === 0) return this.#keepListingIfWritable(tree, files)
      await this.#locked(async () => {
        const { unplaced, lacking } = await cached.check(files)
        const fetched = [...new Map(lacking.map((file) => [blobName(file), file])).values()]
        await this.#fetch(tree.commit, cached, fetched, options)
        await this.#keepListing(tree, files)
        await cached.place(unplaced, fetched)
      })
    })
  }

  /**
   * Checks a snapshot that has no listing. A link names its blob's hash, so at least the linked files can be checked.
   */
  async checkUnlisted(commit: string, paths: string[]): Promise<void> {
    const wrong = await onDisk(`read the Hub cache ${this.#folder}`, () =>
      this.#filesOf(commit).withChangedBlobs(paths),
    )
    if (wrong.length > 0) throw this.#changed(commit, wrong)
  }

  #changed(commit: string, paths: string[]): TensorSwapError {
    const problem = `${spelledPaths(paths)} in ${this.snapshot(commit)} ${paths.length === 1 ? 'fails' : 'fail'} the Hub's hash, through an edit or damage`
    const advice = 'run this again where the Hub can be reached, or share that folder as it is by its path'
    return new TensorSwapError('BAD_CHECKSUM', `${problem}; ${advice}`)
  }

  #filesOf(commit: string): CachedSnapshot {
    return new CachedSnapshot(this.#access, this.#checker, this.snapshot(commit), join(this.#folder, 'blobs'))
  }

  async #checkOnline(commit: string, lacking: RepoFile[]): Promise<void> {
    if (lacking.length === 0 || !this.#access.environment.isOffline) return
    const [paths, here] = [lacking.map(({ path }) => path), new Set(await this.paths(commit))]
    const changed = paths.filter((path) => here.has(path))
    throw changed.length > 0
      ? this.#changed(commit, changed)
      : notInCache(this.#access, spelledPaths(paths), paths.length)
  }

  /**
   * The listing is written for huggingface_hub too, so that offline it does not take a partial snapshot for a whole one.
   * That is skipped if only duplicate weights are missing, since it would then refuse a snapshot that has the whole model.
   */
  async #keepListing({ repo, commit, files: all }: RepoTree, picked: RepoFile[]): Promise<void> {
    await writeListing(this.#folder, 'own', commit, all)
    const here = new Set([...(await this.paths(commit)), ...picked.map(({ path }) => path)])
    const paths = all.map(({ path }) => path)
    const missing = paths.filter((path) => !here.has(path))
    const needed = pickFiles(paths, { repo }).picked
    if (missing.length === 0 || missing.some((path) => needed.has(path)))
      await writeListing(this.#folder, 'python', commit, all)
  }

  async #keepListingIfWritable(tree: RepoTree, picked: RepoFile[]): Promise<void> {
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
    const { signal, timeoutMs, repo, onWarning } = this.#access
    await mkdir(this.#locks, { recursive: true })
    const lock = new FolderLock(this.#locks)
    await lock.acquire({
      signal,
      timeoutMs,
      onWait: (who) => onWarning(`waiting for ${who}, which is downloading ${repo}`),
    })
    await action().finally(() => lock.release())
  }

  async #fetch(commit: string, cached: CachedSnapshot, files: RepoFile[], options: FillOptions): Promise<void> {
    const { stage, onTotalBytes } = options
    const largestFirst = files.toSorted((a, b) => b.size - a.size)
    const staging = join(this.#locks, 'staging')
    if (files.length > 0) await stage?.(staging, largestFirst)
    await mkdir(join(this.#folder, 'blobs'), { recursive: true })
    const count = onTotalBytes(files.reduce((sum, { size }) => sum + size, 0))
    const failed = new AbortController()
    const access = { ...this.#access, signal: AbortSignal.any([this.#access.signal, failed.signal]) }
    const fetchOne = async (file: RepoFile): Promise<void> => {
      const staged = join(staging, file.path)
      const partial = `${cached.blob(file)}.tensorswap.incomplete`
      const isStaged = stage !== undefined && (await ifPresent(hasHubHash(staged, file, access.signal)))
      if (isStaged) count(file.size)
      else {
        await this.#checkOnline(commit, [file])
        await download(access, commit, file, partial, count)
      }
      await cached.addBlob(file, isStaged ? staged : partial)
    }
    const abortOthers = (error: unknown): never => {
      failed.abort(error)
      throw failed.signal.reason
    }
    await pMapDrained(largestFirst, (file) => fetchOne(file).catch(abortOthers), { concurrency: DOWNLOADS_AT_ONCE })
    await rm(staging, { recursive: true, force: true })
  }
}
