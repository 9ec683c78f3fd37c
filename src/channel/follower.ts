import { EventEmitter, once } from 'node:events'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { Lifetime } from '../model/lifetime.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { ChannelTicket } from '../session/ticket.js'
import type { HashOptions } from '../store/blocks/hasher.js'
import type { Following, FollowOptions, Version } from './api.js'
import { DEFAULT_KEEP } from './folder.js'
import { FollowerFolder } from './follower-folder.js'
import type { ChannelMesh, ChannelMeshes, Participant } from './mesh.js'
import type { VersionRecord } from './record.js'
import { Retention } from './retention.js'
import { type FetchedVersion, VersionFetch, type VersionFetchPeer } from './version-fetch.js'
import type { ChannelStanding } from './wire.js'

/** How long a start waits to hear of a newer version, before it settles for the one on disk. */
const LISTEN_MS = 5000
const FIRST_RETRY_MS = 250
const LAST_RETRY_MS = 5000
/** Codes that are not `retryable`, yet may pass with another peer, another version or a free file descriptor. */
const TRANSIENT_CODES = /^(REFUSED|PROTOCOL_ERROR|BAD_MANIFEST|LIMIT_EXCEEDED|IO_ERROR)$/

/** What a follower needs of the local peer. */
export interface FollowerPeer extends VersionFetchPeer {
  readonly settings: {
    readonly home: { readonly path: string }
    readonly waitMs: number
    onWarning(message: string): void
  }
  readonly pool: HashOptions['hasher']
  warnOnce(topic: string, message: string): void
}

export interface FollowerOptions extends FollowOptions {
  /** End after one version, and fail rather than wait for ever on peers that are not there. */
  once?: boolean
  /** Called as `current` switches, whatever the consumer is doing. */
  onVersion?: (version: Version) => void
  /** Called once the folder is locked. It names a version that an earlier run left in use, which stays until a poll. */
  inherit?: () => Promise<number | undefined>
}

/** What a follower has once its folder is open. */
interface FollowerParts {
  mesh: ChannelMesh
  folder: FollowerFolder
  retention: Retention
  signal: AbortSignal
}

/** Fetches each newest version in the background, hands it to the consumer, and serves the versions that it keeps. */
export class Follower implements Following, Participant {
  /** Resolves once this follower has locked its folder, or has failed. */
  readonly opened: Promise<void>
  readonly ended: Promise<void>
  readonly #peer: FollowerPeer
  readonly #meshes: ChannelMeshes
  readonly #options: FollowerOptions
  readonly #lifetime = new Lifetime()
  readonly #news = new EventEmitter().setMaxListeners(0)
  #parts: FollowerParts | undefined
  #activeFetch: VersionFetch | undefined
  #needs: number[] = []
  #ready: Version | undefined
  #inUse = 0
  #inherited: number | undefined
  #failure: TensorSwapError | undefined
  #isOver = false

  constructor(peer: FollowerPeer, meshes: ChannelMeshes, ticket: ChannelTicket, options: FollowerOptions) {
    this.#peer = peer
    this.#meshes = meshes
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
    return { publishing: false, holds: [...(this.#parts?.retention.served.keys() ?? [])], needs: this.#needs }
  }

  get isOver(): boolean {
    return this.#isOver
  }

  /** The highest number given to `markHandled`, in this run or an earlier one. */
  get handled(): number {
    return this.#parts?.folder.handled ?? 0
  }

  async markHandled(number: number): Promise<void> {
    if (!this.#isOver) await this.#parts?.folder.markHandled(number).catch(() => this.#parts?.retention.prune())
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
    void this.#parts?.retention.prune()
    return version
  }

  changed(): void {
    const latest = this.#parts?.mesh.latest
    if (latest !== undefined) this.#parts?.folder.see(latest).catch(() => this.#parts?.retention.prune())
    this.#activeFetch?.review()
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
    const { settings, pool: hasher } = this.#peer
    const options = { signal, overwrite, hasher, onWarning: settings.onWarning }
    const home = settings.home.path
    const folder = await (dir === undefined
      ? FollowerFolder.openUnder(home, ticket, options)
      : FollowerFolder.open(dir, ticket, options))
    const retention = new Retention(folder, {
      keep,
      inUse: () => this.#inUse || this.#inherited,
      onDropped: (numbers) => this.#dropped(numbers),
      onWarning: settings.onWarning,
    })
    try {
      this.#inherited = await this.#options.inherit?.()
      const mesh = this.#meshes.join(ticket, this)
      this.#parts = { mesh, folder, retention, signal }
      if (folder.seen !== undefined) mesh.advance(folder.seen)
      mesh.dial(ticket.peers)
      this.#news.emit('opened')
      await this.#start(this.#parts)
      await this.#keepUp(this.#parts)
      // The folder stays locked while the consumer uses the one version.
      await this.#until(() => false, signal)
    } finally {
      this.#meshes.leave(this)
      this.#parts = undefined
      await retention.close()
      await folder.close()
    }
  }

  /** Checks and serves what an earlier run left, and hands it over unless a peer offers a newer version. */
  async #start(parts: FollowerParts): Promise<void> {
    const { mesh, folder, retention, signal } = parts
    const { waitMs, onWarning } = this.#peer.settings
    const hasHeard = (): boolean => mesh.standings.length > 1
    const newest = folder.versions.at(-1)
    const listenMs = this.#options.once ? waitMs : Math.min(waitMs, LISTEN_MS)
    const found = newest && (await this.#fetchVersion(parts, newest))
    if (!(await this.#until(hasHeard, signal, listenMs))) {
      const alone = `no peer of the channel has answered within ${spelledDuration(listenMs)}`
      const error = mesh.peerErrors.explain(alone, 'UNREACHABLE')
      if (this.#options.once) throw error
      onWarning(`${error.message}; still trying`)
    }
    const latest = mesh.latest?.number ?? 0
    const isWhole = found !== undefined && !(found instanceof TensorSwapError)
    if (isWhole && (latest === found.version || !mesh.isOnOffer(latest))) this.#handOver(found)
    await retention.prune()
  }

  async #keepUp(parts: FollowerParts): Promise<void> {
    const { mesh, folder, retention, signal } = parts
    const isAvailable = (number: number): boolean => number === folder.current || mesh.isOnOffer(number)
    const isBehind = (): boolean =>
      mesh.latest !== undefined && !retention.served.has(mesh.latest.number) && isAvailable(mesh.latest.number)
    let retryMs = FIRST_RETRY_MS
    while (!this.#options.once || (this.#ready === undefined && this.#inUse === 0)) {
      await this.#until(isBehind, signal)
      const record = mesh.latest as VersionRecord
      const fetched = await this.#fetchVersion(parts, record)
      if (fetched instanceof TensorSwapError) {
        if (mesh.latest !== record) continue
        if (retryMs > FIRST_RETRY_MS) {
          if (this.#options.once) throw fetched
          const message = `version ${record.number} is not here yet: ${fetched.message}; still trying`
          this.#peer.warnOnce(`${record.root} ${fetched.code}`, message)
        }
        await this.#until(() => mesh.latest !== record, signal, retryMs)
        retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)
        continue
      }
      retryMs = FIRST_RETRY_MS
      await retention.prune()
      this.#handOver(fetched)
    }
  }

  /** Makes a version whole and current. Returns a failure that may pass, and throws any other. */
  async #fetchVersion(
    { mesh, folder, retention, signal }: FollowerParts,
    record: VersionRecord,
  ): Promise<Version | TensorSwapError> {
    const { number } = record
    await retention.makeRoomFor(number)
    const base = folder.versions.findLast((each) => each.number < number)?.number
    const attempt = new VersionFetch(this.#peer, mesh, record, base)
    this.#activeFetch = attempt
    this.#needs = base === undefined ? [number] : [number, base]
    mesh.sendStanding()
    let fetched: FetchedVersion | undefined
    try {
      const basePath = base === undefined ? undefined : folder.pathOf(base)
      fetched = await attempt.run(folder.pathOf(number), basePath, { ...this.#options, signal })
      retention.served.set(number, fetched)
      this.#endFetch(mesh)
      await folder.switchTo(record)
      retention.switched()
      return fetched.version
    } catch (thrown) {
      retention.served.delete(number)
      this.#endFetch(mesh)
      await fetched?.model.close()
      throwIfAborted(signal)
      const error = asTensorSwapError(thrown)
      // An old version that cannot be deleted yet may be what fills the disk.
      const isRoomToCome = error.code === 'DISK_FULL' && folder.hasOpenLeftovers
      if (attempt.isOvertaken || error.retryable || TRANSIENT_CODES.test(error.code) || isRoomToCome) return error
      throw error
    }
  }

  #endFetch(mesh: ChannelMesh): void {
    this.#activeFetch = undefined
    this.#needs = []
    mesh.sendStanding()
  }

  #handOver(version: Version): void {
    this.#ready = version
    this.#options.onVersion?.(version)
    this.#news.emit('version')
  }

  #dropped(numbers: number[]): void {
    if (numbers.includes(this.#ready?.version ?? 0)) this.#ready = undefined
    this.#parts?.mesh.sendStanding()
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
