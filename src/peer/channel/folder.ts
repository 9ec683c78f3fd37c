import { mkdir, readFile } from 'node:fs/promises'
import { join } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { writeAtomically } from '../../store/durable.js'
import { FolderLock } from '../../store/lock.js'
import { FORMAT, parseRecord } from '../../store/record.js'

/** Two that start together each see the other at first. One from another container takes longer to be known as dead. */
const LOCK_WAIT_MS = { alive: 300, unsure: 12_000 }

/** The locked folder in which a publisher or a follower keeps `channel.json`. */
export class StateFolder {
  readonly statePath: string
  readonly #lock: FolderLock
  #stored: Promise<void> = Promise.resolve()

  private constructor(path: string) {
    this.statePath = join(path, 'channel.json')
    this.#lock = new FolderLock(path)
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
    const path = this.statePath
    const text = await onDisk(`read ${path}`, () => ifPresent(readFile(path, 'utf8')))
    if (text === undefined) return undefined
    const { versions, ...rest } = parseRecord(text, path)
    if (Array.isArray(versions)) return { ...rest, versions }
    throw new TensorSwapError('DAMAGED', `${path} is damaged: it lists no versions`)
  }

  /** Writes land in the order of the calls. */
  store(state: object): Promise<void> {
    const text = `${JSON.stringify({ format: FORMAT, ...state })}\n`
    const write = (): Promise<void> =>
      onDisk(`write ${this.statePath}`, async () => {
        await this.#lock.check()
        await writeAtomically(this.statePath, text)
      })
    this.#stored = this.#stored.then(write, write)
    return this.#stored
  }

  async close(): Promise<void> {
    await Promise.allSettled([this.#stored])
    await this.#lock.release()
  }
}
