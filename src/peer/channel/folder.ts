import { join } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import type { FolderLock } from '../../store/lock.js'
import { RecordFile } from '../../store/record-file.js'
import { lockForSoleUse } from '../../store/sole-use.js'

/** The locked folder in which a publisher or a follower keeps `channel.json`. */
export class StateFolder {
  readonly statePath: string
  readonly #lock: FolderLock
  readonly #file: RecordFile

  private constructor(path: string, lock: FolderLock) {
    this.statePath = join(path, 'channel.json')
    this.#lock = lock
    this.#file = new RecordFile(this.statePath, () => this.#lock.check())
  }

  /** `busy` words the error for a folder that has a holder. */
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
    await this.#lock.release()
  }
}
