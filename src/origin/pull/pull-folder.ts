// The files of one pull, in a folder with the Hub cache's layout.
import { lstat, mkdir, readdir, rm, stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { removeIfEmpty } from '../../store/empty-folder.js'
import type { Home } from '../../store/home/home.js'
import { stampOf } from '../../store/stamp.js'
import type { RepoFile } from '../../team/catalog-entry.js'
import { blobName } from '../hub/blob.js'
import { HashChecker } from '../hub/cache/hash-checker.js'
import { listingPath, readListing, writeListing } from '../hub/cache/listing.js'
import { removeDownloaded } from '../hub/cache/removal.js'
import { CachedSnapshot } from '../hub/cache/snapshot.js'

/** A file on the disk that has matched the Hub's hash under this stamp. */
export interface WholeFile {
  path: string
  stamp: string
}

export interface PullFolderOptions {
  cache: string
  repo: string
  commit: string
  /** Names this daemon's partial files, which no other program writes, so that they need no lock. */
  owner: string
  usesSymlinks: boolean
  home: Home
  signal: AbortSignal
  onWarning(message: string): void
}

export class PullFolder {
  readonly snapshot: string
  readonly blobs: string
  readonly #repo: string
  readonly #partials: string
  readonly #commit: string
  readonly #checker: HashChecker
  readonly #cached: CachedSnapshot
  #hasListing = false

  constructor({ cache, repo, commit, owner, usesSymlinks, home, signal, onWarning }: PullFolderOptions) {
    this.#repo = join(cache, `models--${repo.replace('/', '--')}`)
    this.#partials = join(this.#repo, `tensorswap-partial-${owner}`)
    this.#commit = commit
    this.snapshot = join(this.#repo, 'snapshots', commit)
    this.blobs = join(this.#repo, 'blobs')
    this.#checker = new HashChecker(home, signal)
    const access = { repo, environment: { usesSymlinks }, onWarning }
    this.#cached = new CachedSnapshot(access, this.#checker, this.snapshot, this.blobs)
  }

  blob(file: RepoFile): string {
    return this.#cached.blob(file)
  }

  /** Each has two folders to itself, because a `PartWatch` watches the inner one and makes a name in the outer. */
  partial(file: RepoFile): string {
    return join(this.#partials, blobName(file), 'parts', 'file')
  }

  /** Wherever the file's bytes may lie. */
  pathsOf(file: RepoFile): string[] {
    return [this.blob(file), this.partial(file), `${this.partial(file)}.blocks`, join(this.snapshot, file.path)]
  }

  readListing(): Promise<RepoFile[] | undefined> {
    return readListing(this.#repo, 'own', this.#commit)
  }

  /** It is called for every file, so only the first call reads what is there. */
  writeListing(files: RepoFile[]): Promise<void> {
    return this.#writing(async () => {
      if (this.#hasListing && (await ifPresent(stat(listingPath(this.#repo, 'own', this.#commit))))) return
      await writeListing(this.#repo, 'own', this.#commit, files)
      this.#hasListing = true
    })
  }

  /** Undefined unless the file is here and right. It is hashed unless it still has the stamp that is `known`. */
  find(file: RepoFile, known?: WholeFile): Promise<WholeFile | undefined> {
    return onDisk(`read ${this.#repo}`, async () => {
      // Without symbolic links, the file itself is in the snapshot.
      for (const path of [this.blob(file), join(this.snapshot, file.path)]) {
        const stats = await ifPresent(stat(path, { bigint: true }))
        if (stats === undefined) continue
        if (path === known?.path && stampOf(stats) === known.stamp) return known
        if (await this.#checker.isRight(path, file)) return { path, stamp: stampOf(stats) }
      }
      return undefined
    })
  }

  /** Whether something of its size is in its place. It hashes nothing. */
  async seemsHere(file: RepoFile): Promise<boolean> {
    for (const path of [this.blob(file), join(this.snapshot, file.path)])
      if ((await onDisk(`read ${this.#repo}`, () => ifPresent(stat(path))))?.size === file.size) return true
    return false
  }

  async hasPartial(file: RepoFile): Promise<boolean> {
    return (await onDisk(`read ${this.#repo}`, () => ifPresent(stat(this.partial(file))))) !== undefined
  }

  /** The names of the blobs that have a folder for a partial file. It is made only for a blob that the daemon fetches. */
  async marks(): Promise<Set<string>> {
    return new Set(await onDisk(`read ${this.#repo}`, () => ifPresent(readdir(this.#partials))))
  }

  /** Says that the blob is the daemon's, as `prepare` does, until `removePartial`. */
  async mark(file: RepoFile): Promise<void> {
    await this.#writing(() => mkdir(join(this.#partials, blobName(file)), { recursive: true }))
  }

  async isPlaced({ path }: RepoFile): Promise<boolean> {
    return (await onDisk(`read ${this.#repo}`, () => ifPresent(lstat(join(this.snapshot, path))))) !== undefined
  }

  /** False if the disk is not mounted, in which case no file counts as lost. */
  async hasCache(): Promise<boolean> {
    return (await onDisk(`read ${this.#repo}`, () => ifPresent(stat(dirname(this.#repo))))) !== undefined
  }

  removeBlob(file: RepoFile): Promise<void> {
    return this.#writing(async () => {
      await rm(join(this.snapshot, file.path), { force: true })
      await rm(this.blob(file), { force: true })
    })
  }

  /** Makes the folders that a fetch of the file needs. It throws if a file of the user's has its place. */
  prepare(file: RepoFile): Promise<void> {
    return this.#writing(async () => {
      const { foreign } = await this.#cached.check([file])
      if (foreign.length > 0) throw this.#cached.inTheWay(foreign)
      await mkdir(dirname(this.partial(file)), { recursive: true })
      await mkdir(this.blobs, { recursive: true })
    })
  }

  /** Makes the checked partial file the blob. Resolves to false if another program has put the blob there meanwhile. */
  keep(file: RepoFile): Promise<boolean> {
    return this.#writing(async () => {
      const wasThere = await this.#checker.isRight(this.blob(file), file)
      await this.#cached.addBlob(file, this.partial(file))
      return !wasThere
    })
  }

  /** Gives a file whose blob is here its name in the snapshot. */
  place(file: RepoFile, isFetched: boolean): Promise<void> {
    return this.#writing(() => this.#cached.place([file], isFetched ? [file] : []))
  }

  removePartial(file: RepoFile): Promise<void> {
    return this.#writing(() => rm(join(this.#partials, blobName(file)), { recursive: true, force: true }))
  }

  /** Deletes files that the daemon has fetched. A blob stays if another snapshot links to it, or if it `isNeeded`. */
  remove(files: RepoFile[], isNeeded: (blob: string) => boolean): Promise<void> {
    return this.#writing(async () => {
      for (const file of files) {
        const placed = join(this.snapshot, file.path)
        // Without links the file itself lies here, and it stays if the user has changed it.
        if ((await ifPresent(lstat(placed)))?.isFile() && (await this.#checker.isRight(placed, file))) await rm(placed)
      }
      await removeIfEmpty(this.#partials)
      await removeDownloaded(
        this.snapshot,
        files.map((file) => this.blob(file)),
        isNeeded,
      )
    })
  }

  #writing<Result>(action: () => Promise<Result>): Promise<Result> {
    return onDisk(`write to ${this.#repo}`, action)
  }
}
