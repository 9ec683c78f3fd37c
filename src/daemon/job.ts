import { setTimeout as sleep } from 'node:timers/promises'
import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Model, Progress, SaveResult } from '../model/api.js'
import type { LocalPeer } from '../peer/peer.js'
import { SignedEntry } from '../session/wire.js'
import { readManifest, readState } from '../store/fetched/folder-state.js'
import { unlessWrong } from '../store/record.js'
import type { Settled } from './hub-order.js'
import type { JobRecord } from './lists.js'
import type { Held, ModelStatus, Order } from './messages.js'
import type { Turns } from './turns.js'
import { checkUnchanged, stampsOf } from './users-folder.js'

/** Well within what a client of the Hub mirror waits for its first byte. */
const MAX_READER_WAIT_MS = 3000
const FIRST_RETRY_MS = 500
const LAST_RETRY_MS = 60_000
const MAX_ENTRIES = 16

/** What all the jobs of a daemon share. */
export interface JobSurroundings {
  peer: LocalPeer
  modelsFolder: string
  turns: Turns
}

/** What the caller of an `add` gives beside the order. None of it is stored. */
export interface Asked {
  overwrite: boolean
  /** Is told what was left out, removed or moved aside. */
  onWarning(message: string): void
}

function storedEntry(signed: SignedEntry): string {
  return Buffer.from(SignedEntry.encode(signed)).toString('base64')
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
  progress: Progress | undefined
  /** Whether the model's manifest has been had, so that the ticket is known to be good. */
  hasOpened = false
  /** Whether what is on disk has been hashed, or an attempt has ended without that. */
  isChecked = false
  readonly #peer: LocalPeer
  readonly #around: JobSurroundings
  readonly #asked: Asked | undefined
  readonly #stopped = new AbortController()
  /** Aborts once someone waits for this job, which then does not queue behind the checks of a restart. */
  readonly #awaited = new AbortController()
  /** The mirror offers an entry with every request, and it may have megabytes. */
  readonly #adopted = new WeakSet<SignedEntry>()
  #state: ModelStatus['state'] = 'retrying'
  #problem: TensorSwapError | undefined
  #serving: { close(): Promise<void> } | undefined
  #sharedBytes: number | undefined
  #savedNames: Set<string> | undefined
  #attempt: Promise<unknown> = Promise.resolve()
  #ticket: string | undefined
  #opened = Promise.withResolvers<Model | undefined>()
  #reader: Promise<Model> | undefined
  /** Set between attempts. It ends the wait, and resolves once the next has begun. */
  #hurry: (() => Promise<void>) | undefined
  #unlist: (() => void) | undefined

  constructor(around: JobSurroundings, record: JobRecord, asked?: Asked) {
    this.#around = around
    this.#peer = around.peer
    this.record = record
    this.#asked = asked
    if (asked !== undefined) this.#awaited.abort()
  }

  get status(): Omit<ModelStatus, 'sessions'> {
    const { root, name, path, order } = this.record
    const problem = this.#problem?.message
    return { root, name, path, state: this.#state, public: order.public ?? false, ...this.progress, problem }
  }

  /** The size of the whole model, whatever part of it was picked. Undefined until its manifest is here. */
  async modelBytes(): Promise<number | undefined> {
    return this.record.order.kind === 'share' ? this.#sharedBytes : (await this.#storedManifest())?.totalBytes
  }

  /** Rejects if the attempt that is running, or one made now, fails before it has a manifest. */
  async read(): Promise<Reading> {
    this.#awaited.abort()
    await this.#hurry?.()
    const saved = this.#attempt.then(() => {})
    const opened = await Promise.race([saved, this.#opened.promise])
    if (opened !== undefined) return { model: opened, dir: this.record.path, saved }
    this.#reader ??= this.#peer.openFiles(this.#ticket ?? '').catch((error) => {
      this.#reader = undefined
      throw error
    })
    return { model: await this.#reader, dir: this.record.path, saved }
  }

  /** Takes on another entry for the same root. Returns whether it is new. */
  adopt(signed: SignedEntry): boolean {
    if (this.#adopted.has(signed)) return false
    this.#adopted.add(signed)
    const [entry, entries = []] = [storedEntry(signed), this.record.entries]
    if (entries.includes(entry)) return false
    this.record.entries = [...entries, entry].slice(-MAX_ENTRIES)
    return true
  }

  /** Puts its entries in the catalog. */
  async list(): Promise<void> {
    const { entries = [], path } = this.record
    const { catalog, settings } = this.#peer
    const listed = await Promise.all(
      entries.map((entry) => catalog.list(SignedEntry.decode(Buffer.from(entry, 'base64')))),
    )
    this.#unlist?.()
    this.#unlist = () => {
      for (const unlist of listed) unlist?.()
    }
    if (this.#stopped.signal.aborted) this.#unlist()
    if (listed.includes(undefined))
      settings.onWarning(`${path} was added under another team's key, so it is in no catalog; add it again`)
  }

  /** Whether its last save found that file right. */
  hasChecked(name: string): boolean {
    const { order, wasHeld = false } = this.record
    if (order.kind !== 'fetch') return false
    const isWhole = [order.include, order.exclude, order.tensors, order.layers].every((pick) => pick === undefined)
    return this.#savedNames?.has(name) ?? (wasHeld && isWhole)
  }

  spoil(file: string): void {
    if (this.#state !== 'held') return
    this.#state = 'stale'
    this.#unlist?.()
    this.#problem = new TensorSwapError('SOURCE_CHANGED', `${file} has changed and is not served; add the model again`)
  }

  attempt(newSecret = false): Promise<Held> {
    const attempt = this.#hold(newSecret).then(
      (held) => {
        this.#state = 'held'
        this.#ticket = held.ticket
        this.record.wasHeld = true
        this.#problem = undefined
        return held
      },
      (error) => {
        this.#problem = asTensorSwapError(error)
        this.#opened = Promise.withResolvers()
        this.#unlist?.()
        // Trying again would hash the folder each minute, and could never mend these two.
        this.#state = ['DAMAGED', 'WOULD_OVERWRITE'].includes(this.#problem.code) ? 'failed' : 'retrying'
        throw this.#problem
      },
    )
    const ended = attempt.finally(() => {
      this.isChecked = true
    })
    this.#attempt = ended
    return ended
  }

  /**
   * Undefined if the job is stopped first, or fails. Most failures may pass: a disk is mounted, or a source returns.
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
        if (this.#state === 'failed') break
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
    this.#unlist?.()
    await this.#reader?.then(
      (model) => model.close(),
      () => {},
    )
    await this.#serving?.close()
  }

  /** One that is missing or damaged is fetched again. */
  #storedManifest(): Promise<Manifest | undefined> {
    return unlessWrong(readManifest(this.record.path, this.record.root ?? ''))
  }

  #inTurn<Result>(check: (endTurn: () => void) => Promise<Result>): Promise<Result> {
    return this.#around.turns.run(this.#awaited.signal, (endTurn) => {
      throwIfAborted(this.#stopped.signal)
      return check(endTurn)
    })
  }

  async #hold(newSecret: boolean): Promise<Held> {
    const { order } = this.record
    const held = await (order.kind === 'hub' ? this.#holdRepo(order, newSecret) : this.#carryOut(order, newSecret))
    await this.list()
    return held
  }

  #carryOut(order: Settled['order'], newSecret: boolean): Promise<Held> {
    return order.kind === 'share' ? this.#share(order, newSecret) : this.#fetch(order)
  }

  /** Until it succeeds, each attempt decides afresh between the team and the Hub. */
  async #holdRepo(asked: Order & { kind: 'hub' }, newSecret: boolean): Promise<Held> {
    const onProgress = (progress: Progress): void => {
      this.progress = progress
    }
    this.#state = 'fetching'
    const { settle } = await import('./hub-order.js')
    const options = { onProgress, signal: this.#stopped.signal, onWarning: this.#asked?.onWarning }
    const { order, signed, source, path, root, place } = await settle(
      this.#peer,
      asked,
      this.#around.modelsFolder,
      options,
    )
    Object.assign(this.record, { path, root, place, entries: signed && [storedEntry(signed)] })
    const held = await this.#carryOut(order, newSecret).finally(() => source.close())
    this.record.order = order
    return held
  }

  async #share(order: Order & { kind: 'share' }, newSecret: boolean): Promise<Held> {
    const { path, include, exclude, followLinks } = order
    const onProgress = (progress: Progress): void => {
      this.progress = progress
    }
    this.#state = 'hashing'
    const options = { include, exclude, followLinks, newSecret, public: order.public, onProgress }
    const heldRoot = this.#asked ? undefined : this.record.root
    const share = await this.#inTurn(() =>
      this.#peer.share(path, { ...options, signal: this.#stopped.signal }, this.#asked?.onWarning, heldRoot),
    )
    const { ticket, root, bytes } = share
    this.#serving = share
    this.#sharedBytes = bytes
    this.progress = { doneBytes: bytes, totalBytes: bytes }
    if (this.record.root !== undefined && this.record.root !== root) {
      this.#unlist?.()
      this.record.entries = undefined
      this.#peer.settings.onWarning(
        `${path} has changed, so its earlier ticket is no good; add it again for the new one`,
      )
    }
    this.record.root = root
    return { ticket, root, bytes, path }
  }

  async #fetch(order: Order & { kind: 'fetch' }): Promise<Held> {
    const { path, wasHeld } = this.record
    const { include, exclude, tensors, layers } = order
    const { signal } = this.#stopped
    this.#state = wasHeld ? 'hashing' : 'fetching'
    const stored = await this.#inTurn(async () => {
      if (wasHeld && order.dir !== undefined) await checkUnchanged(this.record, { hasher: this.#peer.pool, signal })
      return this.#storedManifest()
    })
    // Under the home, a model's files are ours even where a lost or damaged record no longer says so.
    const isUnrecorded = async (): Promise<boolean> => (await unlessWrong(readState(path))) === undefined
    const overwrite = this.#asked?.overwrite || (order.dir === undefined && (await isUnrecorded()))
    const text = order.isTeams ? this.#peer.catalog.ticketFor(order.model) : order.model
    const model = await this.#peer.openFiles(text, { include, exclude, signal }, stored)
    this.hasOpened = true
    // What is read before the save takes blocks is fetched twice. So readers wait, unless there is a folder to hash first.
    const opened = this.#opened
    const letRead = (): void => opened.resolve(model)
    const waiting = setTimeout(letRead, stored === undefined && order.dir === undefined ? MAX_READER_WAIT_MS : 0)
    // A base is for the first fetch, and may be gone by a restart.
    const base = wasHeld ? undefined : order.base
    const save = (endTurn: () => void): Promise<SaveResult> => {
      // Saving reports no progress until it has hashed what is there.
      const onProgress = (progress: Progress): void => {
        letRead()
        this.progress = progress
        if (progress.doneBytes === progress.totalBytes) return
        endTurn()
        this.#state = 'fetching'
        this.isChecked = true
      }
      return model.save(path, { tensors, layers, base, overwrite, signal, onProgress }, this.#asked?.onWarning)
    }
    try {
      const { root, bytes } = await this.#inTurn(save)
      const names = model.savedLayouts.map(({ file }) => file.name)
      this.#savedNames = new Set(names)
      if (order.dir !== undefined) this.record.stamps = await stampsOf(path, names)
      const offer = await this.#peer.republish(model, order.public ?? false)
      this.#serving = { close: () => offer.close().finally(() => model.close()) }
      return { ticket: offer.ticket, root, bytes, path }
    } catch (error) {
      await model.close()
      throw error
    } finally {
      clearTimeout(waiting)
    }
  }
}
