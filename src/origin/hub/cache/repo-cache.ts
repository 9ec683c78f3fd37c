// One repo in huggingface_hub's cache.
import { mkdir, readdir, rm, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError, errnoOf, TensorSwapError } from '../../../errors.js'
import { ifPresent, onDisk } from '../../../store/disk-error.js'
import { pMapDrained } from '../../../store/file-batches.js'
import type { Home } from '../../../store/home/home.js'
import { FolderLock } from '../../../store/lock.js'
import type { FileStore, OpenStore, Stage, Stored } from '../../fetch/version.js'
import { exactly, pickFiles, spelledPaths } from '../../pick.js'
import { blobName, hasHubHash } from '../blob.js'
import type { RepoFile, RepoTree } from '../repo.js'
import { notInCache, type RepoAccess } from '../request.js'
import { HashChecker } from './hash-checker.js'
import { findLeftovers, PARTIAL_SUFFIX, removeLeftovers } from './leftovers.js'
import { type ListingOwner, readListing, writeListing } from './listing.js'
import { CachedRef } from './ref.js'
import { CachedSnapshot } from './snapshot.js'

export interface StoreOptions {
  /** Whether members are fetching the commit, so that files may come although the Hub is not to be asked. */
  isFetchedByOthers: boolean
  /** Is told of the blobs that are here already and that the snapshot is about to link to, before room is made. */
  onReused?(blobs: string[]): Promise<void>
  /** The snapshot now has every picked file. */
  onFinished(): Promise<void>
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

  /** Whether any download of the repo has begun here. */
  async isUsed(): Promise<boolean> {
    return (await onDisk(`read ${this.#folder}`, () => ifPresent(stat(this.#folder)))) !== undefined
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

  /** The place of some files of a commit in the cache. A cache that has them all already may be read-only. */
  storeFor(tree: RepoTree, files: RepoFile[], options: StoreOptions): FileStore {
    return {
      hasAll: () =>
        onDisk(`read the Hub cache ${this.#folder}`, async () => {
          const { lacking, foreign } = await this.#filesOf(tree.commit).check(files)
          return lacking.length + foreign.length === 0
        }),
      tidy: () => this.#tidy(tree, files),
      open: (opening) => this.#writing(() => this.#open(tree, files, { ...options, ...opening })),
    }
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

  /** It only frees space, so a cache that is busy or read-only is left as it is. */
  async #tidy(tree: RepoTree, files: RepoFile[]): Promise<void> {
    const where = [
      join(this.#folder, 'blobs'),
      new Set(files.map(blobName)),
      new Set(tree.files.map(blobName)),
    ] as const
    const lock = new FolderLock(this.#locks)
    try {
      if ((await findLeftovers(...where)).length === 0) return
      await mkdir(this.#locks, { recursive: true })
      if (await lock.take(undefined)) await removeLeftovers(...where).finally(() => lock.release())
    } catch (error) {
      if (errnoOf(error) === undefined) throw error
    }
  }

  #writing<Result>(action: () => Promise<Result>): Promise<Result> {
    return onDisk(`write to the Hub cache ${this.#folder}`, action)
  }

  async #open(
    tree: RepoTree,
    files: RepoFile[],
    options: StoreOptions & Parameters<FileStore['open']>[0],
  ): Promise<OpenStore | undefined> {
    const { signal, mayWait, stage, reserve, isFetchedByOthers, onReused, onFinished } = options
    const { timeoutMs, repo, onWarning } = this.#access
    const cached = this.#filesOf(tree.commit)
    const dir = this.snapshot(tree.commit)
    const folder = join(this.#folder, 'blobs')
    let state = await cached.check(files)
    if (state.foreign.length > 0) throw cached.inTheWay(state.foreign)
    if (stage === undefined && !isFetchedByOthers) await this.#checkOnline(tree.commit, state.lacking)
    const lock = state.unplaced.length === 0 ? undefined : new FolderLock(this.#locks)
    let fetched: RepoFile[] = []
    let lacking: RepoFile[] = []
    if (lock !== undefined) {
      await mkdir(this.#locks, { recursive: true })
      const onWait = (who: string): void => onWarning(`waiting for ${who}, which is downloading ${repo}`)
      if (!(await lock.take(mayWait ? { signal, timeoutMs, onWait } : undefined))) return undefined
      try {
        state = await cached.check(files)
        if (onReused !== undefined && state.unplaced.length > state.lacking.length) {
          const isLacking = new Set(state.lacking)
          await onReused(state.unplaced.filter((file) => !isLacking.has(file)).map((file) => cached.blob(file)))
          // One may have been evicted meanwhile.
          state = await cached.check(files)
        }
        fetched = [...new Map(state.lacking.map((file) => [blobName(file), file])).values()]
        await mkdir(folder, { recursive: true })
        lacking = fetched
        if (stage !== undefined && fetched.length > 0) {
          const staged = (file: RepoFile): string => join(this.#locks, 'staging', file.path)
          const release = await reserve?.(
            fetched.map((file) => ({ path: staged(file), keptPath: cached.blob(file), bytes: file.size })),
          )
          lacking = await this.#takeStaged(cached, fetched, stage, signal).finally(release)
        }
        if (!isFetchedByOthers) await this.#checkOnline(tree.commit, lacking)
      } catch (error) {
        await lock.release()
        throw error
      }
    }
    const { unplaced } = state
    const [isUnplaced, blobsToCome] = [new Set(unplaced), new Set(lacking.map(blobName))]
    const whole = files.filter((file) => !isUnplaced.has(file) || !blobsToCome.has(blobName(file)))
    const partialPath = (file: RepoFile): string => `${cached.blob(file)}${PARTIAL_SUFFIX}`
    const close = async (): Promise<void> => lock?.release()
    const finish = async (): Promise<Stored> => {
      await (lock === undefined ? this.#keepListingIfWritable(tree, files) : this.#keepListing(tree, files))
      await cached.place(unplaced, fetched)
      if (stage !== undefined) await rm(join(this.#locks, 'staging'), { recursive: true, force: true })
      await close()
      await this.#tidy(tree, files)
      await onFinished()
      return { dir, include: exactly(files.map(({ path }) => path)) }
    }
    return {
      folder,
      lock,
      whole: whole.map((file) => ({
        name: file.path,
        path: isUnplaced.has(file) ? cached.blob(file) : join(dir, file.path),
      })),
      lacking,
      partialPath,
      keptPath: (file) => cached.blob(file),
      keep: (file) => cached.addBlob(file, partialPath(file)),
      finish: () => this.#writing(finish),
      close,
    }
  }

  /** Makes blobs of the files that the team can supply with the Hub's hashes, and returns the others. */
  async #takeStaged(cached: CachedSnapshot, files: RepoFile[], stage: Stage, signal: AbortSignal): Promise<RepoFile[]> {
    const staging = join(this.#locks, 'staging')
    await stage(staging, files)
    const areTaken = await pMapDrained(files, async (file) => {
      const staged = join(staging, file.path)
      const isRight = await ifPresent(hasHubHash(staged, file, signal))
      if (isRight) await cached.addBlob(file, staged)
      return isRight
    })
    return files.filter((_, index) => !areTaken[index])
  }
}
