import { EventEmitter, once } from 'node:events'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { ChannelTicket } from '../../net/ticket.js'
import type { ChannelStanding } from '../../net/wire.js'
import { Chore } from '../../store/chore.js'
import { Lifetime } from '../lifetime.js'
import { spelledDuration } from '../troubles.js'
import type { Following, FollowOptions, Version } from './api.js'
import type { Seat, Surroundings } from './channels.js'
import type { Circle, Party } from './circle.js'
import { DEFAULT_KEEP } from './folder.js'
import type { VersionRecord } from './record.js'
import { Shelf } from './shelf.js'
import { isOnOffer, type Staged, Staging } from './staging.js'

/** How long a start waits to hear of a newer version, before it settles for the one on disk. */
const LISTEN_MS = 5000
const FIRST_RETRY_MS = 250
const LAST_RETRY_MS = 5000
/** Beside those that are `retryable`: what another peer or another version may mend, and a lack of descriptors. */
const PASSING = /^(REFUSED|PROTOCOL_ERROR|BAD_MANIFEST|LIMIT_EXCEEDED|IO_ERROR)$/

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
  readonly #pruning = new Chore(
    () => this.#prune(),
    (error) => this.#warn(`${error.message}; it is tried again later`),
  )
  #shelf: Shelf | undefined
  #seat: Seat | undefined
  #staging: Staging | undefined
  #needs: number[] = []
  #ready: Version | undefined
  #inUse = 0
  #inherited: number | undefined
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
    // A later store makes up for one that fails.
    if (!this.#isOver) await this.#shelf?.markHandled(number).catch(() => this.#pruning.run())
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

  /** Resolves once there is a version to poll for, or there will be no more, or the signal aborts. */
  async whenReady(signal?: AbortSignal): Promise<void> {
    if (this.#ready !== undefined || this.#isOver) return
    await once(this.#news, 'version', { signal }).catch((error) => {
      if (!signal?.aborted) throw error
    })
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
    void this.#pruning.run()
    return version
  }

  changed(): void {
    const latest = this.#seat?.circle.latest
    if (latest !== undefined) this.#shelf?.see(latest).catch(() => this.#pruning.run())
    this.#staging?.review()
    this.#news.emit('change')
  }

  async close(): Promise<void> {
    await this.#lifetime.end('the follower has been closed')
    await this.ended
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close()
  }

  #warn(message: string): void {
    this.#around.context.settings.onWarning(message)
  }

  async #follow(ticket: ChannelTicket, signal: AbortSignal): Promise<void> {
    const { dir, overwrite = false } = this.#options
    const { settings, pool: hasher, warnOnce } = this.#around.context
    const options = { signal, overwrite, hasher, warnOnce }
    const home = settings.home.path
    const shelf = await (dir === undefined ? Shelf.openUnder(home, ticket, options) : Shelf.open(dir, ticket, options))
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
      this.#seat?.leave()
      this.#seat = undefined
      // A consumer that had an old version open has most likely let go of it by now.
      if (this.#pruning.isOverdue) await this.#pruning.run()
      this.#shelf = undefined
      await this.#pruning.stop()
      await Promise.allSettled([...this.#staged.values()].map(({ model }) => model.close()))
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
    const latest = circle.latest?.number ?? 0
    const isWhole = found !== undefined && !(found instanceof TensorSwapError)
    if (isWhole && (latest === found.version || !isOnOffer(circle, latest))) this.#hand(found)
    await this.#pruning.run()
  }

  async #keepUp(circle: Circle, shelf: Shelf, signal: AbortSignal): Promise<void> {
    const isToBeHad = (number: number): boolean => number === shelf.current || isOnOffer(circle, number)
    const isBehind = (): boolean =>
      circle.latest !== undefined && !this.#staged.has(circle.latest.number) && isToBeHad(circle.latest.number)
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
      await this.#pruning.run()
      this.#hand(staged)
    }
  }

  /** Makes a version whole and current. Returns a failure that may pass, and throws any other. */
  async #stage(
    circle: Circle,
    shelf: Shelf,
    record: VersionRecord,
    signal: AbortSignal,
  ): Promise<Version | TensorSwapError> {
    const { number } = record
    const { unfinished = 0 } = shelf
    shelf.unfinished = Math.max(number, unfinished)
    // What a fetch of an earlier version has left goes first, to make room.
    const isAbandoned = unfinished > (shelf.current ?? 0) && unfinished < number
    await (isAbandoned ? this.#pruning.run() : this.#pruning.idle())
    const base = shelf.versions.findLast((each) => each.number < number)?.number
    const staging = new Staging(this.#around, circle, record, base)
    this.#staging = staging
    this.#needs = base === undefined ? [number] : [number, base]
    circle.restate()
    let staged: Staged | undefined
    try {
      const basePath = base === undefined ? undefined : shelf.pathOf(base)
      staged = await staging.run(shelf.pathOf(number), basePath, { ...this.#options, signal })
      this.#staged.set(number, staged)
      this.#endStaging(circle)
      await shelf.switchTo(record)
      return staged.version
    } catch (thrown) {
      this.#staged.delete(number)
      this.#endStaging(circle)
      await staged?.model.close()
      throwIfAborted(signal)
      const error = asTensorSwapError(thrown)
      // An old version that cannot be deleted yet may be what fills the disk.
      const isRoomToCome = error.code === 'DISK_FULL' && shelf.hasOpenLeftovers
      if (staging.isOvertaken || error.retryable || PASSING.test(error.code) || isRoomToCome) return error
      throw error
    }
  }

  #endStaging(circle: Circle): void {
    this.#staging = undefined
    this.#needs = []
    circle.restate()
  }

  #hand(version: Version): void {
    this.#ready = version
    this.#options.onVersion?.(version)
    this.#news.emit('version')
  }

  /** Resolves to whether nothing is left to delete. */
  async #prune(): Promise<boolean> {
    const shelf = this.#shelf
    if (shelf === undefined) return true
    const spared = [this.#inUse || this.#inherited, shelf.current]
    const older = shelf.versions.slice(0, -(this.#options.keep ?? DEFAULT_KEEP)).map(({ number }) => number)
    const surplus = older.filter((number) => !spared.includes(number))
    if (surplus.includes(this.#ready?.version ?? 0)) this.#ready = undefined
    const models = surplus.map((number) => this.#staged.get(number)?.model)
    for (const number of surplus) this.#staged.delete(number)
    if (surplus.length > 0) this.#seat?.circle.restate()
    await Promise.all(models.map((model) => model?.close()))
    return shelf.tidy(surplus)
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
