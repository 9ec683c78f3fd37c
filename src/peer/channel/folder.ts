import { mkdir } from 'node:fs/promises'
import { join } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import { onDisk } from '../../store/disk-error.js'
import { FolderLock } from '../../store/lock.js'
import { RecordFile } from '../../store/record-file.js'

/** Two that start together each see the other at first. One from another container takes longer to be known as dead. */
const LOCK_WAIT_MS = { alive: 300, unsure: 12_000 }

/** The locked folder in which a publisher or a follower keeps `channel.json`. */
export class StateFolder {
  readonly statePath: string
  readonly #lock: FolderLock
  readonly #file: RecordFile

  private constructor(path: string) {
    this.statePath = join(path, 'channel.json')
    this.#lock = new FolderLock(path)
    this.#file = new RecordFile(this.statePath, () => this.#lock.check())
  }

  /** `busy` words the error for a folder that has a holder. */
  static async lock(path: string, signal: AbortSignal, busy: (holder: string) => string): Promise<StateFolder> {
    const folder = new StateFolder(path)
    const givenUp = new AbortController()
    let timer: NodeJS.Timeout | undefined
    const onWait = (holder: string, isSurelyAlive: boolean): void => {
      const error = new TensorSwapError('FOLDER_BUSY', busy(holder))
      timer = setTimeout(() => givenUp.abort(error), LOCK_WAIT_MS[isSurelyAlive ? 'alive' : 'unsure'])
    }
    await onDisk(`write to ${path}`, async () => {
      await mkdir(path, { recursive: true, mode: 0o700 })
      const either = AbortSignal.any([signal, givenUp.signal])
      await folder.#lock.acquire({ signal: either, timeoutMs: LOCK_WAIT_MS.unsure, onWait })
    }).finally(() => clearTimeout(timer))
    return folder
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
