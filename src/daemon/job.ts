import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Model, Progress } from '../index.js'
import type { Backend } from '../peer/backend/backend.js'
import type { AddedFiles, EntryText } from '../peer/backend/catalog.js'
import { storedManifest } from '../peer/backend/disk.js'
import type { DiskNeed } from '../store/home/disk-need.js'
import { type AddOptions, carryOut, type JobAttempt, type Served } from './attempt.js'
import type { CheckQueue } from './check-queue.js'
import type { JobRecord } from './lists.js'
import type { Held, ModelStatus } from './messages.js'
import { takes } from './orders.js'

const FIRST_RETRY_MS = 500
const LAST_RETRY_MS = 60_000
const MAX_ENTRIES = 16
/** Trying again would hash the folder or download a file each minute, and could never mend these. */
const LASTING_CODES = ['DAMAGED', 'WOULD_OVERWRITE', 'BAD_CHECKSUM']

/** What all the jobs of a daemon share. */
export interface JobResources {
  peer: Backend
  modelsFolder: string
  policy: JobAttempt['policy']
  checks: CheckQueue
  jobs: { before(job: Job): Job[]; moveToEnd(job: Job): void }
  downloads: {
    reserve(record: JobRecord, need: DiskNeed, commit: string): Promise<() => void>
    reuse(record: JobRecord, name: string, blobs: string[]): Promise<void>
  }
  joinPull(record: JobRecord, added: AddedFiles, signal: AbortSignal): Promise<string | undefined>
}

/** A model that can be read while it is being saved. */
export interface Reading {
  model: Model
  dir: string
  saved: Promise<void>
}

/** One model that the daemon holds, or is trying to. */
export class Job {
  readonly record: JobRecord
  state: ModelStatus['state'] = 'retrying'
  progress: Progress | undefined
  /** Whether the model's manifest has been fetched or its download has begun, so that the order is known to be good. */
  hasOpened = false
  /** What the last attempt read from the Hub or S3. */
  originBytes = 0
  /** Whether what is on disk has been hashed, or an attempt has ended without that. */
  isChecked = false
  /** How many attempts have failed. */
  failures = 0
  readonly #resources: JobResources
  readonly #add: AddOptions | undefined
  readonly #stopped = new AbortController()
  /** Aborts once someone waits for this job, which then does not queue behind the checks of a restart. */
  readonly #awaited = new AbortController()
  readonly #tried = Promise.withResolvers<void>()
  #problem: TensorSwapError | undefined
  #served: Served | undefined
  /** What a later job holds of the same model in the same folder. It has taken this job's picks along. */
  #heldByLater: Held | undefined
  /** The attempt that is running, or else the last one. */
  #attempt: Promise<unknown> = Promise.resolve()
  /** Resolves once the model that the attempt fetches can be read. A shared one is opened as `#reader` instead. */
  #readable = Promise.withResolvers<Model>()
  #reader: Promise<Model> | undefined
  /** Set between attempts. It ends the wait, and resolves once the next has begun. */
  #hurry: (() => Promise<void>) | undefined
  /** Takes its entries out of the catalog. */
  #withdraw: (() => void) | undefined

  constructor(resources: JobResources, record: JobRecord, add?: AddOptions) {
    this.#resources = resources
    this.record = record
    this.#add = add
    if (add !== undefined) this.#awaited.abort()
  }

  /** Resolves once its first attempt has ended, or it has been stopped. */
  get tried(): Promise<void> {
    return this.#tried.promise
  }

  get problem(): TensorSwapError | undefined {
    return this.#problem
  }

  get status(): Omit<ModelStatus, 'sessions'> {
    const { root, name, path, order } = this.record
    const problem = this.#problem?.message
    return { root, name, path, state: this.state, public: order.public ?? false, ...this.progress, problem }
  }

  /** The size of the whole model, whatever part of it was picked. Undefined until its manifest is here. */
  async modelBytes(): Promise<number | undefined> {
    const { order, path, root = '' } = this.record
    return order.kind === 'share' ? this.#served?.held.bytes : (await storedManifest(path, root))?.totalBytes
  }

  /** Gives the model to read from. It rejects if the attempt that is running, or one made now, fails before it has a manifest. */
  async read(): Promise<Reading> {
    this.#awaited.abort()
    await this.#hurry?.()
    const saved = this.#attempt.then(() => {})
    const opened = await Promise.race([saved, this.#readable.promise])
    if (opened !== undefined) return { model: opened, dir: this.record.path, saved }
    this.#reader ??= this.#resources.peer.openFiles(this.#served?.held.ticket ?? '').catch((error) => {
      this.#reader = undefined
      throw error
    })
    return { model: await this.#reader, dir: this.record.path, saved }
  }

  /** Takes on another entry for the same root. Returns whether it is new. */
  adopt(entry: EntryText): boolean {
    const { entries = [] } = this.record
    if (entries.includes(entry)) return false
    this.record.entries = [...entries, entry].slice(-MAX_ENTRIES)
    return true
  }

  /** Puts its entries in the catalog, in place of those that it had there. */
  async list(): Promise<void> {
    const { entries = [], path } = this.record
    const { repos, settings } = this.#resources.peer
    const { hasForeign, withdraw } = await repos.list(entries)
    this.#withdraw?.()
    this.#withdraw = withdraw
    if (this.#stopped.signal.aborted) withdraw()
    if (hasForeign)
      settings.onWarning(`${path} was added under another team's key, so it is in no catalog; add it again`)
  }

  /** Whether its last save found that file right. */
  hasChecked(name: string): boolean {
    const { order, wasHeld = false } = this.record
    if (order.kind !== 'fetch') return false
    return this.#served?.savedPaths?.has(name) ?? (wasHeld && takes(this.record))
  }

  /** Call it when a file that is served is found to have changed. */
  spoil(file: string): void {
    if (this.state !== 'held') return
    this.state = 'stale'
    this.#withdraw?.()
    this.#problem = new TensorSwapError('SOURCE_CHANGED', `${file} has changed and is not served; add the model again`)
  }

  attempt(newSecret = false): Promise<Held> {
    const attempt = this.#hold(newSecret).then(
      (held) => {
        this.state = 'held'
        this.record.wasHeld = true
        this.#problem = undefined
        for (const job of this.#resources.jobs.before(this))
          if (job.record.root === held.root && job.record.path === held.path) job.#heldByLater = held
        return held
      },
      (error) => {
        this.failures++
        this.#problem = asTensorSwapError(error)
        this.#readable = Promise.withResolvers()
        this.#withdraw?.()
        this.state = LASTING_CODES.includes(this.#problem.code) ? 'failed' : 'retrying'
        throw this.#problem
      },
    )
    const ended = attempt.finally(() => {
      this.isChecked = true
      this.#tried.resolve()
    })
    this.#attempt = ended
    return ended.catch((error) => (error.code === 'CLOSED' && this.#heldByLater) || Promise.reject(error))
  }

  /**
   * Attempts until one succeeds, since most failures pass: a disk is mounted, or a source returns. Resolves to
   * undefined if the job is stopped first, or has failed for good.
   * `after` is a job that this one is to replace, and whose check of the folder comes first.
   */
  async keepTrying(onFailure: (error: TensorSwapError) => void, after?: Job): Promise<Held | undefined> {
    const { signal } = this.#stopped
    if (after !== undefined) await Promise.allSettled([after.#attempt])
    for (let retryMs = FIRST_RETRY_MS; !signal.aborted; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      try {
        return await this.attempt()
      } catch (error) {
        if (!signal.aborted) onFailure(asTensorSwapError(error))
        if (this.state === 'failed') break
      }
      const hurried = new AbortController()
      const waited = sleep(retryMs, undefined, { signal: AbortSignal.any([signal, hurried.signal]) }).catch(() => {})
      this.#hurry = () => {
        hurried.abort()
        return waited
      }
      await waited
      this.#hurry = undefined
    }
    return undefined
  }

  async stop(reason: TensorSwapError): Promise<void> {
    this.#stopped.abort(reason)
    this.#awaited.abort()
    await Promise.allSettled([this.#attempt])
    this.#tried.resolve()
    this.#withdraw?.()
    await this.#reader?.then(
      (model) => model.close(),
      () => {},
    )
    await this.#served?.close()
  }

  async #hold(newSecret: boolean): Promise<Held> {
    const { peer, modelsFolder, policy, checks, jobs, downloads, joinPull } = this.#resources
    const { signal } = this.#stopped
    const attempt: JobAttempt = {
      peer,
      modelsFolder,
      policy,
      job: this,
      add: this.#add,
      newSecret,
      refresh: this.#add?.refresh === true || this.#problem?.code === 'SOURCE_CHANGED',
      signal,
      inTurn: (check) =>
        checks.run(this.#awaited.signal, (endTurn) => {
          throwIfAborted(signal)
          return check(endTurn)
        }),
      onProgress: (progress) => {
        this.progress = progress
      },
      onReadable: this.#readable.resolve,
      earlier: () => jobs.before(this).map((job) => ({ record: job.record, state: job.state, ended: job.#attempt })),
      requeue: () => jobs.moveToEnd(this),
      onReused: (name, blobs) => downloads.reuse(this.record, name, blobs),
      joinPull: (added) => joinPull(this.record, added, signal),
      reserveInHubCache: (need, commit) => downloads.reserve(this.record, need, commit),
    }
    this.#served = await carryOut(attempt, this.record.order)
    await this.list()
    return this.#served.held
  }
}
