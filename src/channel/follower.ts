import { EventEmitter, once } from 'node:events'
import { checkInteger } from '../arguments.js'
import { asTensorSwapError, type TensorSwapError } from '../errors.js'
import { Lifetime } from '../model/lifetime.js'
import type { ChannelTicket } from '../session/ticket.js'
import type { Following, Version } from './api.js'
import { Changes } from './changes.js'
import { Consumer } from './consumer.js'
import { DEFAULT_KEEP } from './folder.js'
import { type FollowerParts, type FollowerPeer, FollowLoop, type LoopOptions } from './follow-loop.js'
import { FollowerFolder } from './follower-folder.js'
import type { OwnReport } from './follower-reports.js'
import { type ChannelMeshes, NO_STANDING, type Participant } from './mesh.js'
import { type SpelledMetadata, spellMetadata } from './metadata.js'
import type { ListedChanges } from './patch/change-list.js'
import { Patcher, type PatcherOptions } from './patch/patcher.js'
import type { Heading } from './patch/pieces.js'
import type { VersionRecord } from './record.js'
import { Retention } from './retention.js'
import type { ChannelStanding } from './wire.js'

export interface FollowerOptions extends LoopOptions, Pick<PatcherOptions, 'listsChanges'> {
  /** Called as `current` switches, whatever the consumer is doing. */
  onVersion?: (version: Version) => void
  /** Called once the folder is locked. It names a version that an earlier run left in use, which stays until a poll. */
  inherit?: () => Promise<number | undefined>
}

/** Runs a `FollowLoop` in the background, and hands its versions to the consumer. */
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
  #parts: FollowerParts | undefined
  #loop: FollowLoop | undefined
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
    return { ...NO_STANDING, ...this.#loop?.standing, pinned: this.#options.number !== undefined }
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
    this.#loop?.changed()
  }

  asked(number: number): VersionRecord | undefined {
    return this.#loop?.asked(number)
  }

  spoolFolderFor({ number }: Heading['base']): string | undefined {
    return this.#loop?.spoolFolderFor(number)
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
    const changes = new Changes()
    const patcher = new Patcher(this.#peer, folder, this.#options, changes.wake)
    try {
      this.#inherited = await this.#options.inherit?.()
      const mesh = this.#meshes.join(ticket, this)
      const parts = { meshes: this.#meshes, mesh, folder, retention, patcher, changes, signal }
      this.#parts = parts
      this.#loop = new FollowLoop(this.#peer, parts, this.#options, (version) => this.#handOver(version))
      if (folder.seen !== undefined) mesh.advance(folder.seen)
      mesh.sendStanding()
      mesh.dial(ticket.peers)
      this.#news.emit('opened')
      await this.#loop.run()
    } finally {
      this.#meshes.leave(this)
      this.#parts = undefined
      this.#loop = undefined
      await retention.close()
      await patcher.close()
      await folder.close()
    }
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
