import { lstat, rename, rm } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { BlankFiles, type ExpectedFile, MIN_SPARE_BYTES, SPARE_MS } from '../../store/blank-files.js'
import { ifPresent } from '../../store/disk-error.js'
import { checkSpace } from '../../store/fetched/destination.js'
import { partPath } from '../../store/fetched/folder-state.js'
import { makeOwnFolder } from '../../store/paths.js'
import { canTellUse, isUnused, lacking } from '../../store/spare-files.js'

/**
 * Files of a follower's pruned versions, at most one of each name, which the next patch writes over. They are kept one
 * by one, because a version's folder may also hold the user's files.
 */
export class RetiredFiles {
  /** They stand in for the files that are not here. */
  readonly blanks = new BlankFiles()
  readonly #folder: string
  #timer: NodeJS.Timeout | undefined

  constructor(folder: string) {
    this.#folder = folder
  }

  /** Moves a file here if it is worth keeping, and the disk has room to spare. Otherwise it is the caller's to delete. */
  async keep(path: string, name: string, size: number): Promise<void> {
    try {
      if (size < MIN_SPARE_BYTES || !(await canTellUse(path))) return
      await checkSpace(dirname(this.#folder), size)
      await makeOwnFolder(this.#folder)
      await rename(path, this.#pathOf(name))
    } catch {
      // The next patch then takes longer.
      return
    }
    clearTimeout(this.#timer)
    // What cannot be deleted then is met again by the next `clear`.
    this.#timer = setTimeout(() => void Promise.allSettled([this.clear()]), SPARE_MS).unref()
  }

  /** Gets ready for a patch that makes these files. */
  async expect(files: readonly ExpectedFile[]): Promise<void> {
    this.blanks.prepare(dirname(this.#folder), await lacking(files, (name) => this.#pathOf(name)))
  }

  /** Moves the file of that name to `path`, unless anything still uses it. Resolves to its size, or to 0 for none. */
  async take(name: string, path: string): Promise<number> {
    await ifPresent(rename(this.#pathOf(name), path))
    if (await isUnused(path)) return (await lstat(path)).size
    await rm(path, { recursive: true, force: true })
    return 0
  }

  clear(): Promise<void> {
    clearTimeout(this.#timer)
    return rm(this.#folder, { recursive: true, force: true })
  }

  #pathOf(name: string): string {
    return join(this.#folder, basename(partPath('', name)))
  }
}
