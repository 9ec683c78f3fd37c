import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { HashOptions } from '../store/blocks/hasher.js'
import { STATE_FOLDER } from '../store/fetched/folder-state.js'
import type { FollowOptions, Version } from './api.js'
import type { Changes } from './changes.js'
import type { FollowerFolder } from './follower-folder.js'
import { serveKept } from './kept-version.js'
import type { ChannelMesh, ChannelMeshes } from './mesh.js'
import type { PatchingPeer } from './patch/patched-parts.js'
import type { Patcher } from './patch/patcher.js'
import type { VersionRecord } from './record.js'
import type { Retention } from './retention.js'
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

export interface LoopOptions extends FollowOptions {
  /** End after one version, and fail rather than wait for ever on peers that are not there. */
  once?: boolean
  /** Keep `current` at this version, also if it is older than those in the folder. */
  number?: number | undefined
}

/** What a follower has once its folder is open. */
export interface FollowerParts {
  meshes: ChannelMeshes
  mesh: ChannelMesh
  folder: FollowerFolder
  retention: Retention
  patcher: Patcher
  changes: Changes
  signal: AbortSignal
}

/** Decides which version a follower fetches next, makes it current, and serves the versions that the folder keeps. */
export class FollowLoop {
  readonly #peer: FollowerPeer
  readonly #parts: FollowerParts
  readonly #options: LoopOptions
  readonly #onVersion: (version: Version) => void
  /** Kept versions that a peer has asked for, and that are to be checked and served. */
  readonly #requested = new Set<number>()
  /** Kept versions whose check has failed. They are not offered again. */
  readonly #unservable = new Set<number>()
  #activeFetch: VersionFetch | undefined
  #needs: number[] = []
  #hasHandedOver = false

  constructor(peer: FollowerPeer, parts: FollowerParts, options: LoopOptions, onVersion: (version: Version) => void) {
    this.#peer = peer
    this.#parts = parts
    this.#options = options
    this.#onVersion = onVersion
  }

  get standing(): Pick<ChannelStanding, 'holds' | 'keeps' | 'needs'> {
    const holds = [...this.#parts.retention.served.keys()]
    const listed = this.#parts.folder.versions.map(({ number }) => number)
    const keeps = listed.filter((number) => !holds.includes(number) && !this.#unservable.has(number))
    return { holds, keeps, needs: this.#needs }
  }

  get #listenMs(): number {
    const { waitMs } = this.#peer.settings
    return this.#options.once ? waitMs : Math.min(waitMs, LISTEN_MS)
  }

  /** It ends only by throwing, as when the signal aborts. */
  async run(): Promise<void> {
    const { number } = this.#options
    if (number === undefined) {
      await this.#start()
      await this.#keepUp()
    } else await this.#goTo(number)
    // The folder stays locked while the consumer uses the one version.
    await this.#serveUntil(() => false)
  }

  changed(): void {
    const { mesh, folder, retention, changes } = this.#parts
    if (mesh.latest !== undefined) folder.see(mesh.latest).catch(() => retention.prune())
    this.#activeFetch?.review()
    changes.wake()
  }

  asked(number: number): VersionRecord | undefined {
    if (this.standing.keeps.includes(number)) this.#requested.add(number)
    this.#parts.changes.wake()
    return this.#parts.folder.recordOf(number)
  }

  spoolFolderFor(base: number): string | undefined {
    const { folder } = this.#parts
    const newest = this.#needs.at(0) ?? folder.versions.at(-1)?.number
    return folder.pinned === undefined && base === newest ? join(folder.dir, STATE_FOLDER) : undefined
  }

  /** Checks and serves what an earlier run left, and hands it over unless a peer offers a newer version. */
  async #start(): Promise<void> {
    const { mesh, folder, retention, signal } = this.#parts
    const { onWarning } = this.#peer.settings
    const hasHeard = (): boolean => mesh.standings.length > 1
    const newest = folder.versions.at(-1)
    const listenMs = this.#listenMs
    const found = newest && (await this.#fetchVersion(newest))
    if (!(await this.#parts.changes.until(hasHeard, signal, listenMs))) {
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

  async #keepUp(): Promise<void> {
    const { mesh, folder, retention, patcher, signal } = this.#parts
    const isAvailable = (number: number): boolean => folder.recordOf(number) !== undefined || mesh.isOnOffer(number)
    const isCurrent = (number: number): boolean => number === folder.current && retention.served.has(number)
    const isBehind = (): boolean =>
      mesh.latest !== undefined && !isCurrent(mesh.latest.number) && isAvailable(mesh.latest.number)
    const isDue = (): boolean => {
      patcher.review(mesh)
      return !patcher.isBusy && isBehind()
    }
    let retryMs = FIRST_RETRY_MS
    while (!this.#options.once || !this.#hasHandedOver) {
      await this.#serveUntil(isDue)
      // A version that has been patched is nearly here, so it is finished even if there is a newer one.
      const { result } = patcher
      const record = result !== undefined && mesh.isOnOffer(result.number) ? result : (mesh.latest as VersionRecord)
      const fetched = await this.#fetchVersion(record)
      if (fetched instanceof TensorSwapError) {
        if (mesh.latest !== record) continue
        if (retryMs > FIRST_RETRY_MS) this.#failedAgain(record.number, fetched)
        await this.#parts.changes.until(() => mesh.latest !== record, signal, retryMs)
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
  async #goTo(number: number): Promise<void> {
    const { folder, retention, signal } = this.#parts
    for (let retryMs = FIRST_RETRY_MS; ; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      const record = folder.recordOf(number) ?? (await this.#search(number))
      const fetched = record instanceof TensorSwapError ? record : await this.#fetchVersion(record)
      if (!(fetched instanceof TensorSwapError)) return retention.prune().then(() => this.#handOver(fetched))
      if (retryMs > FIRST_RETRY_MS || fetched === record) this.#failedAgain(number, fetched)
      await this.#parts.changes.until(() => false, signal, retryMs)
    }
  }

  /** Returns a failure that may pass, and throws any other. */
  async #search(number: number): Promise<VersionRecord | TensorSwapError> {
    const { meshes, mesh, signal } = this.#parts
    const search = new VersionSearch(number)
    meshes.join(mesh.channel, search)
    try {
      return await search.run(mesh, { signal, waitMs: this.#listenMs, isFollower: true })
    } catch (thrown) {
      throwIfAborted(signal)
      const error = asTensorSwapError(thrown)
      if (error.retryable || TRANSIENT_CODES.test(error.code)) return error
      throw error
    } finally {
      meshes.leave(search)
    }
  }

  #failedAgain(number: number, error: TensorSwapError): void {
    if (this.#options.once) throw error
    const message = `version ${number} is not here yet: ${error.message}; still trying`
    this.#peer.warnOnce(`${this.#parts.folder.dir} ${number} ${error.code}`, message)
  }

  /** Waits for the condition. Meanwhile it checks and serves the versions from earlier runs that peers ask for. */
  async #serveUntil(holds: () => boolean): Promise<void> {
    const { mesh, folder, retention, signal } = this.#parts
    for (;;) {
      await this.#parts.changes.until(() => holds() || this.#requested.size > 0, signal)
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
  async #fetchVersion(record: VersionRecord): Promise<Version | TensorSwapError> {
    const { mesh, folder, retention, patcher, signal } = this.#parts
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
      this.#endFetch()
      await folder.switchTo(record)
      retention.switched()
      return fetched.version
    } catch (thrown) {
      retention.served.delete(number)
      this.#endFetch()
      await fetched?.model.close()
      throwIfAborted(signal)
      const error = asTensorSwapError(thrown)
      // An old version that cannot be deleted yet may be what fills the disk.
      const isRoomToCome = /^(DISK_FULL|OVER_DISK_CAP)$/.test(error.code) && folder.hasOpenLeftovers
      if (attempt.isOvertaken || error.retryable || TRANSIENT_CODES.test(error.code) || isRoomToCome) return error
      throw error
    }
  }

  #endFetch(): void {
    this.#activeFetch = undefined
    this.#needs = []
    this.#parts.mesh.sendStanding()
  }

  #handOver(version: Version): void {
    this.#hasHandedOver = true
    this.#onVersion(version)
  }
}
