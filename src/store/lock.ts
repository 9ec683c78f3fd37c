import { randomBytes } from 'node:crypto'
import { open, readdir, rm, stat, utimes, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import { diskError, ifPresent } from './disk-error.js'
import { identityOf, isRunning, type ProcessIdentity } from './machine/process-identity.js'
import { FORMAT } from './record.js'

const PREFIX = 'lock-'
const HEARTBEAT_MS = 1000
/** A holder whose process cannot be seen from here is dead once its heartbeat has stood still this long. */
const DEAD_AFTER_MS = 10_000
const RETRY_MS = 100

export interface LockOptions {
  signal?: AbortSignal
  /** How long to wait for a holder that is alive but has stopped. */
  timeoutMs: number
  /** Called once. A holder on another host or in another container may yet turn out to be dead. */
  onWait: (holder: string, isSurelyAlive: boolean) => void
}

/** A lock that is being written, was cut short or is damaged is judged by its heartbeat alone. */
function holderIn(text: string): ProcessIdentity {
  try {
    const holder: ProcessIdentity = JSON.parse(text)
    return Number.isInteger(holder.pid) && typeof holder.host === 'string' ? holder : {}
  } catch {
    return {}
  }
}

/** Opening the file, unlike a plain `stat`, makes an NFS client fetch its times afresh. */
async function readLock(path: string): Promise<{ holder: ProcessIdentity; beat: number } | undefined> {
  const file = await ifPresent(open(path, 'r'))
  if (file === undefined) return undefined
  try {
    const beat = (await file.stat()).mtimeMs
    return { holder: holderIn(await file.readFile('utf8')), beat }
  } finally {
    await file.close()
  }
}

/**
 * Keeps other processes, on any host, out of a folder. Each contender makes a file of its own and then looks for
 * others, so two can never both find themselves alone, and a dead one's file can be removed without a race.
 */
export class FolderLock {
  readonly #folder: string
  readonly #name = PREFIX + randomBytes(8).toString('hex')
  readonly #self = identityOf(process.pid)
  readonly #beats = new Map<string, { beat: number; since: number }>()
  #heartbeat: NodeJS.Timeout | undefined
  #hasIdentity = false
  #folderChangedAt: number | undefined

  constructor(folder: string) {
    this.#folder = folder
  }

  get #path(): string {
    return join(this.#folder, this.#name)
  }

  async acquire({ signal, timeoutMs, onWait }: LockOptions): Promise<void> {
    for (let isFirst = true; ; isFirst = false) {
      throwIfAborted(signal)
      let other: [string, boolean] | undefined
      try {
        await this.#create()
        other = await this.#findLiveHolder(timeoutMs)
        if (other === undefined) break
      } catch (error) {
        await this.release()
        throw error
      }
      await this.release()
      if (isFirst) onWait(...other)
      await sleep(RETRY_MS * (0.5 + Math.random()))
    }
    this.#startHeartbeat()
  }

  /** `acquire`, but with no options it does not wait, and resolves to whether it has the lock. */
  async take(waiting: LockOptions | undefined): Promise<boolean> {
    if (waiting !== undefined) return this.acquire(waiting).then(() => true)
    // Looking first leaves the folder untouched, so the holder does not take this for a contender that waits.
    if (await this.#findLiveHolder(Number.POSITIVE_INFINITY)) return false
    let isAlone = false
    try {
      await this.#create()
      isAlone = (await this.#findLiveHolder(Number.POSITIVE_INFINITY)) === undefined
    } finally {
      if (isAlone) this.#startHeartbeat()
      else await this.release()
    }
    return isAlone
  }

  /** Whether a contender may have tried for the lock since the last call. Each try makes a file in the folder. */
  async isAwaited(): Promise<boolean> {
    const before = this.#folderChangedAt
    this.#folderChangedAt = (await stat(this.#folder)).mtimeMs
    return before !== undefined && before !== this.#folderChangedAt
  }

  #startHeartbeat(): void {
    // A beat that fails shows in `check`, before anything takes its final name.
    const beat = (): Promise<void> => this.#beat().catch(() => {})
    this.#heartbeat = setInterval(beat, HEARTBEAT_MS).unref()
  }

  /** Throws if another process took this one for dead. */
  async check(): Promise<void> {
    if (await readLock(this.#path)) return
    throw new TensorSwapError('FOLDER_BUSY', `the lock in ${this.#folder} was removed or taken over; try again`)
  }

  async release(): Promise<void> {
    clearInterval(this.#heartbeat)
    await rm(this.#path, { force: true })
  }

  /** On a full disk an empty file serves as the lock, so that a process which would free some space can still get in. */
  async #create(): Promise<void> {
    await this.#writeIdentity('wx')
    if (!this.#hasIdentity) await writeFile(this.#path, '', { flag: 'a' })
  }

  async #writeIdentity(flag: 'wx' | 'r+'): Promise<void> {
    try {
      await writeFile(this.#path, `${JSON.stringify({ format: FORMAT, ...this.#self })}\n`, { flag })
      this.#hasIdentity = true
    } catch (error) {
      this.#hasIdentity = false
      if (diskError(error, 'write').code !== 'DISK_FULL') throw error
    }
  }

  async #beat(): Promise<void> {
    await utimes(this.#path, new Date(), new Date())
    if (!this.#hasIdentity) await this.#writeIdentity('r+')
  }

  async #findLiveHolder(timeoutMs: number): Promise<[string, boolean] | undefined> {
    let live: [string, boolean] | undefined
    for (const name of await readdir(this.#folder)) {
      const lock = name.startsWith(PREFIX) && name !== this.#name && (await readLock(join(this.#folder, name)))
      if (!lock) continue
      const { holder, beat } = lock
      if (this.#beats.get(name)?.beat !== beat) this.#beats.set(name, { beat, since: performance.now() })
      const stillMs = performance.now() - (this.#beats.get(name)?.since ?? 0)
      const isAlive = isRunning(holder)
      const isVisible = isAlive !== undefined
      if (isVisible ? !isAlive : stillMs > DEAD_AFTER_MS) {
        await rm(join(this.#folder, name), { force: true })
        continue
      }
      const other = holder.pid === undefined ? 'another process' : `process ${holder.pid} on ${holder.host}`
      const who = isVisible && holder.pid === process.pid ? 'another call in this process' : other
      live = [who, isVisible]
      if (isVisible && stillMs > Math.max(timeoutMs, 3 * HEARTBEAT_MS)) {
        throw new TensorSwapError('FOLDER_BUSY', `${other} holds ${this.#folder} and has stopped; resume it or end it`)
      }
    }
    return live
  }
}
