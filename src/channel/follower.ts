import { EventEmitter, once } from 'node:events'
import { join } from 'node:path'
import { checkInteger } from '../arguments.js'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { Lifetime } from '../model/lifetime.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { ChannelTicket } from '../session/ticket.js'
import type { HashOptions } from '../store/blocks/hasher.js'
import { STATE_FOLDER } from '../store/fetched/folder-state.js'
import type { Following, FollowOptions, Version } from './api.js'
import { Changes } from './changes.js'
import { Consumer } from './consumer.js'
import { DEFAULT_KEEP } from './folder.js'
import { FollowerFolder } from './follower-folder.js'
import type { OwnReport } from './follower-reports.js'
import { serveKept } from './kept-version.js'
import { type ChannelMesh, type ChannelMeshes, NO_STANDING, type Participant } from './mesh.js'
import { type SpelledMetadata, spellMetadata } from './metadata.js'
import type { ListedChanges } from './patch/change-list.js'
import type { PatchingPeer } from './patch/patched-parts.js'
import { Patcher, type PatcherOptions } from './patch/patcher.js'
import type { Heading } from './patch/pieces.js'
import type { VersionRecord } from './record.js'
import { Retention } from './retention.js'
import { type FetchedVersion, VersionFetch, type VersionFetchPeer } from './version-fetch.js'
import { VersionSearch } from './version-search.js'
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
    readonly home: { readonly path: string } & PatchingPeer['settings']['home']
    readonly waitMs: number
    onWarning(message: string): void
  }
  readonly pool: HashOptions['hasher'] & PatchingPeer['pool']
  warnOnce(topic: string, message: string): void
}

export interface FollowerOptions extends FollowOptions, Pick<PatcherOptions, 'listsChanges'> {
  /** End after one version, and fail rather than wait for ever on peers that are not there. */
  once?: boolean
  /** Keep `current` at this version, also if it is older than those in the folder. */
  number?: number | undefined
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
  patcher: Patcher
  signal: AbortSignal
}

/** Fetches each newest version in the background, hands it to the consumer, and serves the versions that it keeps. */
export class Follower implements Following, Participant {
  /** Resolves once this follower has locked its folder, or has failed. */
  readonly opened: Promise<void>
  readonly ended: Promise<void>
  readonly consumer = new Consumer(() => this.#parts?.mesh.sendReports())
  readonly #peer: FollowerPeer
  readonly #meshes: ChannelMeshes
  readonly #options: FollowerOptions
  readonly #lifetime = new Lifetime()
  readonly #news = new EventEmitter().setMaxListeners(0)
  readonly #changes = new Changes()
  /** Kept versions that a peer has asked for, and that are to be checked and served. */
  readonly #requested = new Set<number>()
  /** Kept versions whose check has failed. They are not offered again. */
  readonly #unservable = new Set<number>()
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
    const holds = [...(this.#parts?.retention.served.keys() ?? [])]
    const listed = this.#parts?.folder.versions.map(({ number }) => number) ?? []
    const keeps = listed.filter((number) => !holds.includes(number) && !this.#unservable.has(number))
    return { ...NO_STANDING, holds, keeps, needs: this.#needs, pinned: this.#options.number !== undefined }
  }

  get report(): OwnReport | undefined {
    const { applied, isFrozen } = this.consumer
    return isFrozen ? undefined : { holds: this.standing.holds, applied, pinnedTo: this.#options.number ?? 0 }
  }

  get isOver(): boolean {
    return this.#isOver
  }

  /** The last number given to `markHandled`, in this run or an earlier one. A rollback sets it to 0. */
  get handled(): number {
    return this.#parts?.folder.handled ?? 0
  }

  get #listenMs(): number {
    const { waitMs } = this.#peer.settings
    return this.#options.once ? waitMs : Math.min(waitMs, LISTEN_MS)
  }

  async markHandled(number: number): Promise<void> {
    if (!this.#isOver) await this.#parts?.folder.markHandled(number).catch(() => this.#parts?.retention.prune())
  }

  markApplied(version: number): void {
    checkInteger('version', version, 1)
    if (this.#parts !== undefined) this.consumer.markApplied(version, this.#parts.mesh.latest?.number ?? 0)
  }

  /** A version's metadata, with its numbers as the publisher spelled them. Call it straight after `poll`. */
  spelledMetadata({ version, metadata }: Version): SpelledMetadata {
    return this.#parts?.folder.recordOf(version)?.spelledMetadata ?? spellMetadata(metadata)
  }

  /** The elements in which a version differs from the one before it, if they are known. */
  async changesOf(version: number): Promise<ListedChanges | undefined> {
    return this.#parts?.patcher.changesOf(version)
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

  /**
   * Resolves once there is a version to poll for, or there will be no more, or the signal aborts. With `atLeast`, the
   * version must be that high, and one that has been polled already will do.
   */
  async whenReady(signal?: AbortSignal, atLeast?: number): Promise<void> {
    const isReady = (): boolean =>
      atLeast === undefined ? this.#ready !== undefined : (this.#ready?.version ?? this.#inUse) >= Math.max(1, atLeast)
    while (!isReady() && !this.#isOver && !signal?.aborted) {
      await once(this.#news, 'version', { signal }).catch((error) => {
        if (!signal?.aborted) throw error
      })
    }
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
    this.#changes.wake()
  }

  asked(number: number): VersionRecord | undefined {
    if (this.standing.keeps.includes(number)) this.#requested.add(number)
    this.#changes.wake()
    return this.#parts?.folder.recordOf(number)
  }

  spoolFolderFor({ number }: Heading['base']): string | undefined {
    const folder = this.#parts?.folder
    const newest = this.#needs.at(0) ?? folder?.versions.at(-1)?.number
    return folder && folder.pinned === undefined && number === newest ? join(folder.dir, STATE_FOLDER) : undefined
  }

  async close(): Promise<void> {
    await this.#lifetime.end('the follower has been closed')
    await this.ended
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close()
  }

  async #follow(ticket: ChannelTicket, signal: AbortSignal): Promise<void> {
    const { dir, keep = DEFAULT_KEEP, overwrite = false, number } = this.#options
    const { settings, pool: hasher } = this.#peer
    const options = { signal, overwrite, pinned: number, hasher, onWarning: settings.onWarning }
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
    const patcher = new Patcher(this.#peer, folder, this.#options, this.#changes.wake)
    try {
      this.#inherited = await this.#options.inherit?.()
      const mesh = this.#meshes.join(ticket, this)
      this.#parts = { mesh, folder, retention, patcher, signal }
      if (folder.seen !== undefined) mesh.advance(folder.seen)
      mesh.sendStanding()
      mesh.dial(ticket.peers)
      this.#news.emit('opened')
      if (number === undefined) {
        await this.#start(this.#parts)
        await this.#keepUp(this.#parts)
      } else await this.#goTo(this.#parts, number)
      // The folder stays locked while the consumer uses the one version.
      await this.#serveUntil(this.#parts, () => false)
    } finally {
      this.#meshes.leave(this)
      this.#parts = undefined
      await retention.close()
      await patcher.close()
      await folder.close()
    }
  }

  /** Checks and serves what an earlier run left, and hands it over unless a peer offers a newer version. */
  async #start(parts: FollowerParts): Promise<void> {
    const { mesh, folder, retention, signal } = parts
    const { onWarning } = this.#peer.settings
    const hasHeard = (): boolean => mesh.standings.length > 1
    const newest = folder.versions.at(-1)
    const listenMs = this.#listenMs
    const found = newest && (await this.#fetchVersion(parts, newest))
    if (!(await this.#changes.until(hasHeard, signal, listenMs))) {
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
    const { mesh, folder, retention, patcher, signal } = parts
    const isAvailable = (number: number): boolean => folder.recordOf(number) !== undefined || mesh.isOnOffer(number)
    const isCurrent = (number: number): boolean => number === folder.current && retention.served.has(number)
    const isBehind = (): boolean =>
      mesh.latest !== undefined && !isCurrent(mesh.latest.number) && isAvailable(mesh.latest.number)
    const isDue = (): boolean => {
      patcher.review(mesh)
      return !patcher.isBusy && isBehind()
    }
    let retryMs = FIRST_RETRY_MS
    while (!this.#options.once || (this.#ready === undefined && this.#inUse === 0)) {
      await this.#serveUntil(parts, isDue)
      // A version that has been patched is nearly here, so it is finished even if there is a newer one.
      const { result } = patcher
      const record = result !== undefined && mesh.isOnOffer(result.number) ? result : (mesh.latest as VersionRecord)
      const fetched = await this.#fetchVersion(parts, record)
      if (fetched instanceof TensorSwapError) {
        if (mesh.latest !== record) continue
        if (retryMs > FIRST_RETRY_MS) this.#failedAgain(record.number, fetched)
        await this.#changes.until(() => mesh.latest !== record, signal, retryMs)
        retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)
        continue
      }
      retryMs = FIRST_RETRY_MS
      await retention.prune()
      this.#handOver(fetched)
      const served = retention.served.get(record.number)
      if (served !== undefined && !this.#options.once) await patcher.expect(served.model.files)
    }
  }

  /** Makes one version current, from the folder if it is there. It waits for one that may yet appear. */
  async #goTo(parts: FollowerParts, number: number): Promise<void> {
    const { folder, retention, signal } = parts
    for (let retryMs = FIRST_RETRY_MS; ; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      const record = folder.recordOf(number) ?? (await this.#search(parts, number))
      const fetched = record instanceof TensorSwapError ? record : await this.#fetchVersion(parts, record)
      if (!(fetched instanceof TensorSwapError)) return retention.prune().then(() => this.#handOver(fetched))
      if (retryMs > FIRST_RETRY_MS || fetched === record) this.#failedAgain(number, fetched)
      await this.#changes.until(() => false, signal, retryMs)
    }
  }

  /** Returns a failure that may pass, and throws any other. */
  async #search({ mesh, signal }: FollowerParts, number: number): Promise<VersionRecord | TensorSwapError> {
    const search = new VersionSearch(number)
    this.#meshes.join(mesh.channel, search)
    try {
      return await search.run(mesh, { signal, waitMs: this.#listenMs, isFollower: true })
    } catch (thrown) {
      throwIfAborted(signal)
      const error = asTensorSwapError(thrown)
      if (error.retryable || TRANSIENT_CODES.test(error.code)) return error
      throw error
    } finally {
      this.#meshes.leave(search)
    }
  }

  #failedAgain(number: number, error: TensorSwapError): void {
    if (this.#options.once) throw error
    const message = `version ${number} is not here yet: ${error.message}; still trying`
    this.#peer.warnOnce(`${this.#parts?.folder.dir} ${number} ${error.code}`, message)
  }

  /** Waits for the condition. Meanwhile it checks and serves the versions from earlier runs that peers ask for. */
  async #serveUntil(parts: FollowerParts, holds: () => boolean): Promise<void> {
    const { mesh, folder, retention, signal } = parts
    for (;;) {
      await this.#changes.until(() => holds() || this.#requested.size > 0, signal)
      const [number] = this.#requested
      if (number === undefined) return
      const record = retention.served.has(number) ? undefined : folder.recordOf(number)
      if (record !== undefined) {
        retention.checking = number
        const served = await serveKept(this.#peer, mesh.channel, record, folder.pathOf(number), signal)
        if (served instanceof TensorSwapError) {
          this.#unservable.add(number)
          this.#peer.settings.onWarning(`version ${number} is not served to the peer that asked: ${served.message}`)
        } else retention.served.set(number, served)
        retention.checking = undefined
        mesh.sendStanding()
      }
      this.#requested.delete(number)
    }
  }

  /** Makes a version whole and current. Returns a failure that may pass, and throws any other. */
  async #fetchVersion(
    { mesh, folder, retention, patcher, signal }: FollowerParts,
    record: VersionRecord,
  ): Promise<Version | TensorSwapError> {
    const { number } = record
    await retention.served.get(number)?.model.close()
    retention.served.delete(number)
    await retention.makeRoomFor(number)
    const headStart = await patcher.handOver(record)
    const others = folder.versions.map((each) => each.number).filter((each) => each !== number)
    // A rollback may have only newer versions to take blocks from.
    const base = others.findLast((each) => each < number) ?? others.at(0)
    const attempt = new VersionFetch(this.#peer, mesh, record, base, folder.pinned !== undefined, headStart)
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
      const isRoomToCome = /^(DISK_FULL|OVER_DISK_CAP)$/.test(error.code) && folder.hasOpenLeftovers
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
}
