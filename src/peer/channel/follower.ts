import { EventEmitter, once } from 'node:events'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { ChannelTicket } from '../../net/ticket.js'
import type { ChannelStanding } from '../../net/wire.js'
import { Lifetime } from '../lifetime.js'
import { spelledDuration } from '../troubles.js'
import type { Following, FollowOptions, Version } from './api.js'
import type { Seat, Surroundings } from './channels.js'
import type { Circle, Party } from './circle.js'
import { DEFAULT_KEEP } from './publisher.js'
import type { VersionRecord } from './record.js'
import { Shelf } from './shelf.js'
import { isOnOffer, type Staged, Staging } from './staging.js'

/** How long a start waits to hear of a newer version, before it settles for the one on disk. */
const LISTEN_MS = 5000
const FIRST_RETRY_MS = 250
const LAST_RETRY_MS = 5000
/** The failures that another peer, or another version, may mend. */
const PASSING = /^(REFUSED|PROTOCOL_ERROR|BAD_MANIFEST|LIMIT_EXCEEDED|UNREACHABLE|TIMEOUT|BAD_BLOCK|SOURCE_CHANGED)$/

export interface FollowerOptions extends FollowOptions {
  /** End after one version, and fail rather than wait for ever on peers that are not there. */
  once?: boolean
  /** Called as `current` switches, whatever the consumer is doing. */
  onVersion?: (version: Version) => void
  /** Called once the folder is locked. The version that it names is still in use, and stays until the first poll. */
  inherit?: () => Promise<number | undefined>
}

/** Stages each newest version in the background, and serves those that it keeps. */
export class Follower implements Following, Party {
  /** Resolves once the folder is this follower's, or it has failed. */
  readonly opened: Promise<void>
  readonly ended: Promise<void>
  readonly #around: Surroundings
  readonly #options: FollowerOptions
  readonly #lifetime = new Lifetime()
  readonly #news = new EventEmitter().setMaxListeners(0)
  readonly #staged = new Map<number, Staged>()
  #shelf: Shelf | undefined
  #seat: Seat | undefined
  #staging: Staging | undefined
  #needs: number[] = []
  #ready: Version | undefined
  #inUse = 0
  #inherited: number | undefined
  #pruning: Promise<void> = Promise.resolve()
  #failure: TensorSwapError | undefined
  #isOver = false

  constructor(around: Surroundings, ticket: ChannelTicket, options: FollowerOptions) {
    this.#around = around
    this.#options = options
    this.opened = once(this.#news, 'opened').then(() => {})
    this.ended = this.#lifetime
      .run(options.signal, (signal) => this.#follow(ticket, signal))
      .catch((thrown) => {
        const error = asTensorSwapError(thrown)
        if (error.code === 'CLOSED') this.#ready = undefined
        else this.#failure = error
      })
      .then(() => {
        this.#isOver = true
        this.#news.emit('opened')
        this.#news.emit('version')
      })
  }

  get standing(): ChannelStanding {
    return { publishing: false, holds: [...this.#staged.keys()], needs: this.#needs }
  }

  get isOver(): boolean {
    return this.#isOver
  }

  /** The highest number given to `markHandled`, in this run or an earlier one. */
  get handled(): number {
    return this.#shelf?.handled ?? 0
  }

  async markHandled(number: number): Promise<void> {
    if (!this.#isOver) await this.#shelf?.markHandled(number)
  }

  [Symbol.asyncIterator](): this {
    return this
  }

  async next(): Promise<IteratorResult<Version, undefined>> {
    for (;;) {
      const value = this.poll()
      if (value !== undefined) return { value, done: false }
      if (this.#isOver) return { value, done: true }
      await this.whenReady()
    }
  }

  /** Resolves once there is a version to poll for, or there will be no more. */
  async whenReady(): Promise<void> {
    if (this.#ready === undefined && !this.#isOver) await once(this.#news, 'version')
  }

  /** Throws what has ended the follow, if it failed. */
  check(): void {
    if (this.#failure !== undefined) throw this.#failure
  }

  async return(): Promise<IteratorResult<Version, undefined>> {
    await this.close()
    return { value: undefined, done: true }
  }

  poll(): Version | undefined {
    this.check()
    const version = this.#ready
    if (version === undefined) return undefined
    this.#ready = undefined
    this.#inUse = version.version
    this.#prune().catch((error) => this.#warn(error))
    return version
  }

  changed(): void {
    const latest = this.#seat?.circle.latest
    if (latest !== undefined) this.#shelf?.see(latest).catch((error) => this.#warn(error))
    this.#staging?.review()
    this.#news.emit('change')
  }

  async close(): Promise<void> {
    await this.#lifetime.end('the follower has been closed')
    await this.ended
  }

  #warn(error: unknown): void {
    this.#around.context.settings.onWarning(asTensorSwapError(error).message)
  }

  async #follow(ticket: ChannelTicket, signal: AbortSignal): Promise<void> {
    const { dir } = this.#options
    const home = this.#around.context.settings.home.path
    const shelf = await (dir === undefined ? Shelf.openUnder(home, ticket, signal) : Shelf.open(dir, ticket, signal))
    try {
      this.#inherited = await this.#options.inherit?.()
      this.#shelf = shelf
      this.#seat = this.#around.sit(ticket, this)
      const { circle } = this.#seat
      if (shelf.seen !== undefined) circle.advance(shelf.seen)
      circle.dial(ticket.peers)
      this.#news.emit('opened')
      await this.#start(circle, shelf, signal)
      await this.#keepUp(circle, shelf, signal)
      // The folder stays locked while the consumer uses the one version.
      await this.#until(() => false, signal)
    } finally {
      this.#shelf = undefined
      this.#seat?.leave()
      await Promise.allSettled([this.#pruning, ...[...this.#staged.values()].map(({ model }) => model.close())])
      await shelf.close()
    }
  }

  /** Checks and serves what an earlier run left, and hands it over unless there is something newer to be had. */
  async #start(circle: Circle, shelf: Shelf, signal: AbortSignal): Promise<void> {
    const { waitMs, onWarning } = this.#around.context.settings
    const hasHeard = (): boolean => circle.standings.length > 1
    const newest = shelf.versions.at(-1)
    const listenMs = this.#options.once ? waitMs : Math.min(waitMs, LISTEN_MS)
    const found = newest && (await this.#stage(circle, shelf, newest, signal))
    if (!(await this.#until(hasHeard, signal, listenMs))) {
      const alone = `no peer of the channel has answered within ${spelledDuration(listenMs)}`
      const error = circle.troubles.explain(alone, 'UNREACHABLE')
      if (this.#options.once) throw error
      onWarning(`${error.message}; still trying`)
    }
    if (found === undefined || found instanceof TensorSwapError) return
    const latest = circle.latest?.number ?? 0
    if (latest === found.version || !isOnOffer(circle, latest)) this.#hand(found)
    await this.#prune()
  }

  async #keepUp(circle: Circle, shelf: Shelf, signal: AbortSignal): Promise<void> {
    const isBehind = (): boolean =>
      circle.latest !== undefined && !this.#staged.has(circle.latest.number) && isOnOffer(circle, circle.latest.number)
    let retryMs = FIRST_RETRY_MS
    while (!this.#options.once || (this.#ready === undefined && this.#inUse === 0)) {
      await this.#until(isBehind, signal)
      const record = circle.latest as VersionRecord
      const staged = await this.#stage(circle, shelf, record, signal)
      if (staged instanceof TensorSwapError) {
        if (circle.latest !== record) continue
        if (retryMs > FIRST_RETRY_MS) {
          if (this.#options.once) throw staged
          const message = `version ${record.number} is not here yet: ${staged.message}; still trying`
          this.#around.context.warnOnce(`${record.root} ${staged.code}`, message)
        }
        await this.#until(() => circle.latest !== record, signal, retryMs)
        retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)
        continue
      }
      retryMs = FIRST_RETRY_MS
      await shelf.switchTo(record)
      await this.#prune()
      this.#hand(staged)
    }
  }

  /** Returns a failure that may pass, and throws any other. */
  async #stage(
    circle: Circle,
    shelf: Shelf,
    record: VersionRecord,
    signal: AbortSignal,
  ): Promise<Version | TensorSwapError> {
    const { number } = record
    const base = shelf.versions.findLast((each) => each.number < number)?.number
    await this.#pruning
    if (number > (shelf.versions.at(-1)?.number ?? 0)) await shelf.sweep(number)
    const staging = new Staging(this.#around, circle, record, base)
    this.#staging = staging
    this.#needs = base === undefined ? [number] : [number, base]
    circle.restate()
    try {
      const basePath = base === undefined ? undefined : shelf.pathOf(base)
      const staged = await staging.run(shelf.pathOf(number), basePath, { signal, onProgress: this.#options.onProgress })
      this.#staged.set(number, staged)
      return staged.version
    } catch (thrown) {
      throwIfAborted(signal)
      const error = asTensorSwapError(thrown)
      if (staging.isOvertaken || PASSING.test(error.code)) return error
      throw error
    } finally {
      this.#staging = undefined
      this.#needs = []
      circle.restate()
    }
  }

  #hand(version: Version): void {
    this.#ready = version
    this.#options.onVersion?.(version)
    this.#news.emit('version')
  }

  #prune(): Promise<void> {
    const pruned = this.#pruning.then(async () => {
      const shelf = this.#shelf
      const older = shelf?.versions.slice(0, -(this.#options.keep ?? DEFAULT_KEEP)) ?? []
      const surplus = older.map(({ number }) => number).filter((number) => number !== (this.#inUse || this.#inherited))
      if (surplus.length === 0) return
      if (surplus.includes(this.#ready?.version ?? 0)) this.#ready = undefined
      const models = surplus.map((number) => this.#staged.get(number)?.model)
      for (const number of surplus) this.#staged.delete(number)
      this.#seat?.circle.restate()
      await Promise.all(models.map((model) => model?.close()))
      await shelf?.drop(surplus)
    })
    // The caller is told of a failure.
    this.#pruning = pruned.catch(() => {})
    return pruned
  }

  /** Resolves to whether the condition has come to hold, rather than the time run out. */
  async #until(holds: () => boolean, signal: AbortSignal, limitMs?: number): Promise<boolean> {
    let isLate = false
    const wake = (): void => void this.#news.emit('change')
    const expire = (): void => {
      isLate = true
      wake()
    }
    const timer = limitMs === undefined ? undefined : setTimeout(expire, limitMs)
    signal.addEventListener('abort', wake)
    while (!signal.aborted && !isLate && !holds()) await once(this.#news, 'change')
    signal.removeEventListener('abort', wake)
    clearTimeout(timer)
    throwIfAborted(signal)
    return !isLate
  }
}
