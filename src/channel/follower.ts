import { EventEmitter, once } from 'node:events'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { Lifetime } from '../model/lifetime.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { ChannelTicket } from '../session/ticket.js'
import type { ChannelStanding } from '../session/wire.js'
import type { Following, FollowOptions, Version } from './api.js'
import type { Seat, Surroundings } from './channels.js'
import { DEFAULT_KEEP } from './folder.js'
import type { ChannelMesh, Party } from './mesh.js'
import type { VersionRecord } from './record.js'
import { Retention } from './retention.js'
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

/** What a follower has once its folder is open. */
interface Parts {
  circle: ChannelMesh
  shelf: Shelf
  retention: Retention
  signal: AbortSignal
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
  #retention: Retention | undefined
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
    return { publishing: false, holds: [...(this.#retention?.served.keys() ?? [])], needs: this.#needs }
  }

  get isOver(): boolean {
    return this.#isOver
  }

  /** The highest number given to `markHandled`, in this run or an earlier one. */
  get handled(): number {
    return this.#shelf?.handled ?? 0
  }

  async markHandled(number: number): Promise<void> {
    if (!this.#isOver) await this.#shelf?.markHandled(number).catch(() => this.#retention?.prune())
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
    void this.#retention?.prune()
    return version
  }

  changed(): void {
    const latest = this.#seat?.circle.latest
    if (latest !== undefined) this.#shelf?.see(latest).catch(() => this.#retention?.prune())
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

  async #follow(ticket: ChannelTicket, signal: AbortSignal): Promise<void> {
    const { dir, keep = DEFAULT_KEEP, overwrite = false } = this.#options
    const { settings, pool: hasher } = this.#around.context
    const options = { signal, overwrite, hasher, onWarning: settings.onWarning }
    const home = settings.home.path
    const shelf = await (dir === undefined ? Shelf.openUnder(home, ticket, options) : Shelf.open(dir, ticket, options))
    const retention = new Retention(shelf, {
      keep,
      inUse: () => this.#inUse || this.#inherited,
      onDropped: (numbers) => this.#dropped(numbers),
      onWarning: settings.onWarning,
    })
    try {
      this.#inherited = await this.#options.inherit?.()
      this.#shelf = shelf
      this.#retention = retention
      this.#seat = this.#around.sit(ticket, this)
      const { circle } = this.#seat
      if (shelf.seen !== undefined) circle.advance(shelf.seen)
      circle.dial(ticket.peers)
      this.#news.emit('opened')
      await this.#start({ circle, shelf, retention, signal })
      await this.#keepUp({ circle, shelf, retention, signal })
      // The folder stays locked while the consumer uses the one version.
      await this.#until(() => false, signal)
    } finally {
      this.#seat?.leave()
      this.#seat = undefined
      this.#shelf = undefined
      this.#retention = undefined
      await retention.close()
      await shelf.close()
    }
  }

  /** Checks and serves what an earlier run left, and hands it over unless there is something newer to be had. */
  async #start(parts: Parts): Promise<void> {
    const { circle, shelf, retention, signal } = parts
    const { waitMs, onWarning } = this.#around.context.settings
    const hasHeard = (): boolean => circle.standings.length > 1
    const newest = shelf.versions.at(-1)
    const listenMs = this.#options.once ? waitMs : Math.min(waitMs, LISTEN_MS)
    const found = newest && (await this.#stage(parts, newest))
    if (!(await this.#until(hasHeard, signal, listenMs))) {
      const alone = `no peer of the channel has answered within ${spelledDuration(listenMs)}`
      const error = circle.peerErrors.explain(alone, 'UNREACHABLE')
      if (this.#options.once) throw error
      onWarning(`${error.message}; still trying`)
    }
    const latest = circle.latest?.number ?? 0
    const isWhole = found !== undefined && !(found instanceof TensorSwapError)
    if (isWhole && (latest === found.version || !isOnOffer(circle, latest))) this.#hand(found)
    await retention.prune()
  }

  async #keepUp(parts: Parts): Promise<void> {
    const { circle, shelf, retention, signal } = parts
    const isToBeHad = (number: number): boolean => number === shelf.current || isOnOffer(circle, number)
    const isBehind = (): boolean =>
      circle.latest !== undefined && !retention.served.has(circle.latest.number) && isToBeHad(circle.latest.number)
    let retryMs = FIRST_RETRY_MS
    while (!this.#options.once || (this.#ready === undefined && this.#inUse === 0)) {
      await this.#until(isBehind, signal)
      const record = circle.latest as VersionRecord
      const staged = await this.#stage(parts, record)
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
      await retention.prune()
      this.#hand(staged)
    }
  }

  /** Makes a version whole and current. Returns a failure that may pass, and throws any other. */
  async #stage({ circle, shelf, retention, signal }: Parts, record: VersionRecord): Promise<Version | TensorSwapError> {
    const { number } = record
    await retention.makeRoomFor(number)
    const base = shelf.versions.findLast((each) => each.number < number)?.number
    const staging = new Staging(this.#around, circle, record, base)
    this.#staging = staging
    this.#needs = base === undefined ? [number] : [number, base]
    circle.restate()
    let staged: Staged | undefined
    try {
      const basePath = base === undefined ? undefined : shelf.pathOf(base)
      staged = await staging.run(shelf.pathOf(number), basePath, { ...this.#options, signal })
      retention.served.set(number, staged)
      this.#endStaging(circle)
      await shelf.switchTo(record)
      retention.switched()
      return staged.version
    } catch (thrown) {
      retention.served.delete(number)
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

  #endStaging(circle: ChannelMesh): void {
    this.#staging = undefined
    this.#needs = []
    circle.restate()
  }

  #hand(version: Version): void {
    this.#ready = version
    this.#options.onVersion?.(version)
    this.#news.emit('version')
  }

  #dropped(numbers: number[]): void {
    if (numbers.includes(this.#ready?.version ?? 0)) this.#ready = undefined
    this.#seat?.circle.restate()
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
