import { rmdir } from 'node:fs/promises'
import { join } from 'node:path'
import { lockFolder } from '../fetched/destination.js'
import { partPath, partsFolder, readStates, STATE_FOLDER } from '../fetched/folder-state.js'
import { finishInterruptedCommit } from '../fetched/journal.js'
import { wouldOverwrite } from '../fetched/ownership.js'
import { pMapDrained } from '../file-batches.js'
import type { FolderLock, LockOptions } from '../lock.js'
import { makeOwnFolder, statsAt } from '../paths.js'

/** Throws if a file of the user's is sure to be in the way. The save decides the rest, once the hashes are known. */
export async function checkNothingInTheWay(dir: string, files: { path: string; size: number }[]): Promise<void> {
  const differing = await pMapDrained(files, async ({ path, size }) => {
    const stats = await statsAt(dir, path)
    return stats?.isFile() && Number(stats.size) !== size ? [{ path }] : []
  })
  if (differing.flat().length === 0) return
  const states = await readStates(dir, undefined, () => {})
  const recorded = new Set(states.flatMap((state) => state.files.map(({ path }) => path)))
  const foreign = differing.flat().filter(({ path }) => !recorded.has(path))
  if (foreign.length > 0) throw wouldOverwrite(dir, foreign, [])
}

/**
 * A folder whose parts are written before their model has a root. The save that follows finds them whole, as it would
 * after a fetch that was cut short, and gives them their names.
 */
export class PartsFolder {
  /** With every link resolved. */
  readonly dir: string
  readonly lock: FolderLock

  private constructor(dir: string, lock: FolderLock) {
    this.dir = dir
    this.lock = lock
  }

  /** Without `waiting`, it resolves to undefined if the folder is locked. */
  static async open(given: string, waiting: LockOptions | undefined): Promise<PartsFolder | undefined> {
    const locked = await lockFolder(given, waiting)
    if (locked === undefined) return undefined
    const folder = new PartsFolder(...locked)
    try {
      // Otherwise a later run would finish that switch, and give a half-written part its name.
      await finishInterruptedCommit(folder.dir)
      await makeOwnFolder(partsFolder(folder.dir))
      return folder
    } catch (error) {
      await folder.close()
      throw error
    }
  }

  partOf(path: string): string {
    return partPath(this.dir, path)
  }

  /** A folder into which nothing was written is left as it was found. */
  async close(): Promise<void> {
    await rmdir(partsFolder(this.dir)).catch(() => {})
    await this.lock.release()
    await rmdir(join(this.dir, STATE_FOLDER)).catch(() => {})
  }
}
