// Writing over a cached file costs a fraction of filling a new one, so a retired version's files become the next one's.
import { constants } from 'node:fs'
import { lstat, open, rename, rm, statfs } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { addon } from '../kernels/addon.js'
import { BlankFiles, type ExpectedFile, MIN_SPARE_BYTES, SPARE_MS } from './blank-files.js'
import { ifPresent, onDisk } from './disk-error.js'

/**
 * Linux's numbers for ext4, XFS, Btrfs, ZFS and tmpfs. On an overlay, a lease overlooks a mapping whose descriptor has
 * been closed, and on a network file system it may overlook other hosts.
 */
const LEASES_SEE_ALL = new Set([0xef53, 0x58465342, 0x9123683e, 0x2fc12fc1, 0x01021994])

export async function canTellUse(path: string): Promise<boolean> {
  return addon?.isOnlyDescriptor !== undefined && LEASES_SEE_ALL.has((await statfs(path)).type)
}

/**
 * Whether a file is sure to have no other name, and to be neither open nor mapped in any process, including this one.
 * Move it to where nobody looks for it first, or the answer may be out of date at once.
 */
export async function isUnused(path: string): Promise<boolean> {
  try {
    const file = await open(path, constants.O_RDWR | constants.O_NOFOLLOW | constants.O_NONBLOCK)
    try {
      const stats = await file.stat()
      return stats.isFile() && stats.nlink === 1 && (await canTellUse(path)) && !!addon?.isOnlyDescriptor?.(file.fd)
    } finally {
      await file.close()
    }
  } catch {
    return false
  }
}

/** The large ones among the files that have no spare file. It never rejects. */
export async function lacking(
  files: readonly ExpectedFile[],
  pathOf: (name: string) => string,
): Promise<ExpectedFile[]> {
  const large = files.filter(({ size }) => size >= MIN_SPARE_BYTES)
  const spares = await Promise.allSettled(large.map(({ name }) => lstat(pathOf(name))))
  return large.filter((_, index) => spares[index].status === 'rejected')
}

/** A folder that holds the files of at most one retired version. Blank files stand in for those that it lacks. */
export class SpareFiles {
  readonly #dir: string
  readonly #blanks = new BlankFiles()
  #turn: Promise<unknown> = Promise.resolve()
  #timer: NodeJS.Timeout | undefined

  constructor(dir: string) {
    this.#dir = dir
  }

  /** Moves a folder here in place of the last one, or deletes it if none of its files could ever be taken. */
  keep(folder: string): Promise<void> {
    return this.#inTurn(async () => {
      await remove(this.#dir)
      if (!(await canTellUse(folder))) return remove(folder)
      await rename(folder, this.#dir)
      clearTimeout(this.#timer)
      // What cannot be deleted then is met again by the next `keep` or `clear`, which reports it.
      this.#timer = setTimeout(() => void Promise.allSettled([this.clear()]), SPARE_MS).unref()
    })
  }

  /** Gets ready for a version with these files, in the background. */
  expect(files: readonly ExpectedFile[]): void {
    void this.#inTurn(async () => {
      this.#blanks.prepare(dirname(this.#dir), await lacking(files, (name) => join(this.#dir, name)))
    })
  }

  /** Moves the file of that name to `path`, with any size and bytes, if there is one that nothing else uses. */
  take(file: ExpectedFile, path: string): Promise<boolean> {
    const spare = join(this.#dir, file.name)
    return this.#inTurn(async () =>
      (await isUnused(spare))
        ? !!(await ifPresent(rename(spare, path).then(() => true)))
        : this.#blanks.take(file, path),
    )
  }

  clear(): Promise<void> {
    clearTimeout(this.#timer)
    return this.#inTurn(async () => {
      await this.#blanks.clear()
      await onDisk(`remove ${this.#dir}`, () => remove(this.#dir))
    })
  }

  #inTurn<Result>(action: () => Promise<Result>): Promise<Result> {
    const running = this.#turn.then(action)
    this.#turn = Promise.allSettled([running]).then(() => {})
    return running
  }
}

function remove(folder: string): Promise<void> {
  return rm(folder, { recursive: true, force: true })
}
