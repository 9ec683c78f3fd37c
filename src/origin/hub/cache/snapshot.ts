// The files of one snapshot in the Hub cache, and their blobs. Nothing that another program put there is lost.
import { randomBytes } from 'node:crypto'
import {
  constants,
  copyFile,
  lstat,
  mkdir,
  open,
  readlink,
  realpath,
  rename,
  rm,
  stat,
  symlink,
} from 'node:fs/promises'
import { basename, dirname, join, relative, resolve } from 'node:path'
import pMap from 'p-map'
import { errnoOf, TensorSwapError } from '../../../errors.js'
import { ifPresent } from '../../../store/disk-error.js'
import { pMapDrained } from '../../../store/file-batches.js'
import { isHex } from '../../../team/catalog-entry.js'
import { spelledPaths } from '../../pick.js'
import { blobName } from '../blob.js'
import type { RepoFile } from '../repo.js'
import type { RepoAccess } from '../request.js'
import type { HashChecker } from './hash-checker.js'

const BATCH = { concurrency: 8 }
/** How file systems with no symbolic links refuse one. */
const NO_SYMLINKS = new Set(['EPERM', 'ENOTSUP', 'ENOSYS'])

export interface SnapshotState {
  /** Files that are not in the snapshot with the right contents, and may be put there. */
  unplaced: RepoFile[]
  /** The unplaced files that have no blob with the right contents either, and so must be fetched. */
  lacking: RepoFile[]
  /** Files whose path in the snapshot holds something else, such as a file that the user has put there. */
  foreign: RepoFile[]
}

type FileState = 'placed' | 'unplaced' | 'lacking' | 'foreign'

type SnapshotAccess = Pick<RepoAccess, 'repo' | 'onWarning'> & { environment: { usesSymlinks: boolean } }

export class CachedSnapshot {
  readonly #access: SnapshotAccess
  readonly #checker: HashChecker
  readonly #snapshot: string
  readonly #blobs: string
  #usesLinks: boolean

  constructor(access: SnapshotAccess, checker: HashChecker, snapshot: string, blobs: string) {
    this.#access = access
    this.#checker = checker
    this.#snapshot = snapshot
    this.#blobs = blobs
    this.#usesLinks = access.environment.usesSymlinks
  }

  blob(file: RepoFile): string {
    return join(this.#blobs, blobName(file))
  }

  async check(files: RepoFile[]): Promise<SnapshotState> {
    const states = await pMap(files, (file) => this.#stateOf(file), BATCH)
    const having = (...wanted: FileState[]): RepoFile[] => files.filter((_, index) => wanted.includes(states[index]))
    return { unplaced: having('unplaced', 'lacking'), lacking: having('lacking'), foreign: having('foreign') }
  }

  inTheWay(files: RepoFile[]): TensorSwapError {
    const problem = `what ${this.#snapshot} has as ${spelledPaths(files.map(({ path }) => path))} is not what the Hub has`
    return new TensorSwapError('WOULD_OVERWRITE', `${problem}; move that away, or set HF_HUB_CACHE to another folder`)
  }

  /** Returns the paths that link to a blob whose contents no longer have the hash in its name. */
  async withChangedBlobs(paths: string[]): Promise<string[]> {
    const isRight = async (path: string): Promise<boolean> => {
      const blob = await this.#linkedBlob(join(this.#snapshot, path))
      if (blob === undefined) return true
      const [name, { size }] = [basename(blob), await stat(blob)]
      return this.#checker.isRight(blob, { path, size, gitOid: name, ...(isHex(name, 64) && { lfsSha256: name }) })
    }
    const areRight = await pMap(paths, isRight, BATCH)
    return paths.filter((_, index) => !areRight[index])
  }

  /** Makes the verified file at `checked` the blob. A wrong blob is moved aside, since a user may have edited it. */
  async addBlob(file: RepoFile, checked: string): Promise<void> {
    const blob = this.blob(file)
    if ((await ifPresent(stat(blob))) !== undefined) {
      if (await this.#checker.isRight(blob, file)) return rm(checked)
      const aside = `${blob}.changed-${randomBytes(4).toString('hex')}`
      await rename(blob, aside)
      this.#access.onWarning(
        `the cached ${file.path} of ${this.#access.repo} was not the Hub's, and is moved to ${aside}`,
      )
    }
    await rename(checked, blob)
    await this.#checker.noteRight(blob, file)
  }

  /** Puts files whose blobs are right in the snapshot. With no links, a blob that was just `fetched` moves there. */
  async place(files: RepoFile[], fetched: RepoFile[]): Promise<void> {
    const movable = new Set(fetched)
    // Files with the same contents are copied from a blob before it moves.
    for (const isMovable of [false, true]) {
      const these = files.filter((file) => movable.has(file) === isMovable)
      await pMapDrained(these, (file) => this.#place(file, isMovable), BATCH)
    }
  }

  async #place(file: RepoFile, isMovable: boolean): Promise<void> {
    const [path, blob] = [join(this.#snapshot, file.path), this.blob(file)]
    // A download takes long, and another program may have put something here meanwhile.
    const state = await this.#stateOf(file)
    if (state === 'placed') return
    if (state === 'foreign') throw this.inTheWay([file])
    await mkdir(dirname(path), { recursive: true })
    const temporary = `${blob}.${randomBytes(6).toString('hex')}.incomplete`
    try {
      if (await this.#link(relative(dirname(path), blob), temporary)) return await rename(temporary, path)
      if (!isMovable) await copyDurably(blob, temporary)
      await rename(isMovable ? blob : temporary, path)
      await this.#checker.noteRight(path, file)
    } finally {
      await rm(temporary, { force: true })
    }
  }

  /** Returns false if this cache does without links. */
  async #link(target: string, path: string): Promise<boolean> {
    if (!this.#usesLinks) return false
    try {
      await symlink(target, path)
      return true
    } catch (error) {
      if (!NO_SYMLINKS.has(errnoOf(error) ?? '')) throw error
      this.#usesLinks = false
      return false
    }
  }

  async #stateOf(file: RepoFile): Promise<FileState> {
    const [path, blob] = [join(this.#snapshot, file.path), this.blob(file)]
    const isFree = (await ifPresent(lstat(path))) === undefined
    if (isFree) return (await this.#checker.isRight(blob, file)) ? 'unplaced' : 'lacking'
    const linked = await this.#linkedBlob(path)
    const target = await ifPresent(realpath(path))
    if (linked === blob || (target !== undefined && target === (await ifPresent(realpath(blob)))))
      return (await this.#checker.isRight(blob, file)) ? 'placed' : 'lacking'
    // A link to another blob has no contents of its own to lose.
    if (linked !== undefined) return (await this.#checker.isRight(blob, file)) ? 'unplaced' : 'lacking'
    return (await this.#checker.isRight(path, file)) ? 'placed' : 'foreign'
  }

  /** The blob of this repo that the path is a link to, whether or not it exists. */
  async #linkedBlob(path: string): Promise<string | undefined> {
    if (!(await lstat(path)).isSymbolicLink()) return undefined
    const target = resolve(dirname(path), await readlink(path))
    const name = basename(target)
    return dirname(target) === this.#blobs && (isHex(name, 40) || isHex(name, 64)) ? target : undefined
  }
}

async function copyDurably(from: string, to: string): Promise<void> {
  await copyFile(from, to, constants.COPYFILE_FICLONE)
  const handle = await open(to, 'r')
  await handle.sync().finally(() => handle.close())
}
