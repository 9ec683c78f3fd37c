import { join } from 'node:path'
import { TensorSwapError } from '../errors.js'
import { onDisk } from '../store/disk-error.js'
import { removeIfEmpty } from '../store/empty-folder.js'
import type { FolderLock } from '../store/lock.js'
import { RecordFile } from '../store/record-file.js'
import { lockForSoleUse } from '../store/sole-use.js'

export const DEFAULT_KEEP = 2
export const STATE_FILE = 'channel.json'
export const VERSIONS = 'versions'
/** Where the files of a retired version wait to be written over. */
export const SPARE = 'spare'
/** Where a follower makes the next version's files from a patch, until that version has a number. */
export const PATCHING = 'patching'
/** A follower's link to its newest whole version, or to the one that it was told to stay at. */
export const CURRENT = 'current'

/** The locked folder in which a publisher or a follower keeps `channel.json`. */
export class StateFolder {
  readonly path: string
  readonly statePath: string
  readonly #lock: FolderLock
  readonly #file: RecordFile

  private constructor(path: string, lock: FolderLock) {
    this.path = path
    this.statePath = join(path, STATE_FILE)
    this.#lock = lock
    this.#file = new RecordFile(this.statePath, () => this.#lock.check())
  }

  /** `busy` gives the error message for a folder that another process has locked. */
  static async lock(path: string, signal: AbortSignal, busy: (holder: string) => string): Promise<StateFolder> {
    return new StateFolder(path, await lockForSoleUse(path, signal, busy))
  }

  /** Undefined if nothing has been stored. */
  async read(): Promise<(Record<string, unknown> & { versions: unknown[] }) | undefined> {
    const stored = await this.#file.read()
    if (stored === undefined) return undefined
    const { versions, ...rest } = stored
    if (Array.isArray(versions)) return { ...rest, versions }
    throw new TensorSwapError('DAMAGED', `${this.statePath} is damaged: it lists no versions`)
  }

  /** Writes land in the order of the calls. */
  store(state: object): Promise<void> {
    return this.#file.store(() => state)
  }

  async close(): Promise<void> {
    await this.#file.settled()
    await onDisk(`write to ${this.path}`, async () => {
      await this.#lock.release()
      await removeIfEmpty(this.path)
    })
  }
}
