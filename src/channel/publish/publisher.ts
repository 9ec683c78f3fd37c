import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { checkInteger } from '../../arguments.js'
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { Contact } from '../../host/address.js'
import type { CallOptions, FileFilter } from '../../model/api.js'
import { Lifetime } from '../../model/lifetime.js'
import { encodeChannelTicket } from '../../session/ticket.js'
import type { HashedSource, KnownHashes } from '../../store/source/source.js'
import type { Published, PublishOptions } from '../api.js'
import { StateFolder } from '../folder.js'
import { type FollowerStatus, type FollowerWait, statusesOf, waitForFollowers } from '../follower-wait.js'
import { type ChannelMesh, type ChannelMeshes, MAX_STANDING_VERSIONS, NO_STANDING, type Participant } from '../mesh.js'
import * as records from '../record.js'
import type { ChannelStanding } from '../wire.js'
import { type CopiesPeer, type NewCopy, PublishedCopies, type PublishedCopy } from './copies.js'
import { Draft } from './draft.js'
import { drain } from './drain.js'
import type { PassStart } from './pass-listener.js'
import { readPublisherState } from './publisher-folder.js'
import { asUnfinished, snapshot, syncNames } from './snapshot.js'
import { type Comparison, type PassPool, VersionPass } from './version-pass.js'

/** How many old versions stay beyond `keep` for followers: one that is being fetched, and the base of its delta. */
const MAX_SPARED = 2
/**
 * How long to wait for followers to report a higher version. One that has lost its publisher dials within this time.
 */
const LISTEN_MS = 3500
/** How much longer to wait for the other followers, once the first has reported its version. */
const LISTEN_ON_MS = 200

/** What a publisher needs of the local peer. */
export interface PublisherPeer extends CopiesPeer {
  readonly settings: CopiesPeer['settings'] & { readonly timeoutMs: number }
  readonly pool: CopiesPeer['pool'] & PassPool
  readonly host: { readonly contact: Contact }
  /** Scans and hashes a folder, as `share` does. */
  read(
    path: string,
    options: CallOptions & FileFilter & { isFiltered: boolean; written: KnownHashes },
  ): Promise<HashedSource>
  warnOnce(topic: string, message: string): void
}

/** Signs and announces a channel's new versions, and serves its own copies of the latest ones. */
export class Publisher implements Participant {
  /** Its folder in the home. */
  readonly path: string
  readonly #name: string
  readonly #channel: records.OwnChannel
  readonly #peer: PublisherPeer
  readonly #meshes: ChannelMeshes
  readonly #lifetime = new Lifetime()
  readonly #heard = Promise.withResolvers<void>()
  #folder: StateFolder | undefined
  #restored: PublishedCopies | undefined
  #mesh: ChannelMesh | undefined
  #warning: string | undefined
  #listened: Promise<unknown> | undefined
  #queue: Promise<unknown> = Promise.resolve()
  #pruned: Promise<void> | undefined
  #closing: Promise<void> | undefined

  constructor(name: string, channel: records.OwnChannel, peer: PublisherPeer, meshes: ChannelMeshes) {
    this.#name = name
    this.#channel = channel
    this.#peer = peer
    this.#meshes = meshes
    this.path = join(peer.settings.home.path, 'channels', records.idOf(channel))
  }

  get ticket(): string {
    return encodeChannelTicket({ ...this.#channel, peers: [this.#peer.host.contact] })
  }

  get standing(): ChannelStanding {
    return { ...NO_STANDING, publishing: true, holds: this.#copies.served.map(({ number }) => number) }
  }

  get followers(): FollowerStatus[] {
    return statusesOf(this.#mesh?.reports)
  }

  /** Why a version that it keeps is not served, while one is not. */
  get problem(): string | undefined {
    return this.#copies.problem
  }

  /** A warning for each stored version that is served with private files in it. */
  get leaks(): string[] {
    return this.#copies.listed.flatMap(({ leak }) => leak ?? [])
  }

  get #copies(): PublishedCopies {
    if (this.#restored === undefined) throw new TensorSwapError('INTERNAL', 'the publisher has not been opened')
    return this.#restored
  }

  /** `mayHaveMoved`: the key is not this home's alone, so followers may know a higher number than it does. */
  open(mayHaveMoved: boolean): Promise<void> {
    return this.#lifetime.run(undefined, async (signal) => {
      const [name, channel] = [this.#name, this.#channel]
      const busy = (holder: string): string => `${holder} is already publishing '${name}' from this home`
      const folder = await StateFolder.lock(this.path, signal, busy)
      this.#folder = folder
      const state = await readPublisherState(folder, channel)
      this.#restored = new PublishedCopies({ name, channel, folder }, state, this.#peer, () => this.#announce())
      await this.#copies.restore(signal)
      this.#mesh = this.#meshes.join(channel, this)
      this.#announce()
      if (!mayHaveMoved) return
      const heard = this.#heard.promise.then(() => sleep(LISTEN_ON_MS))
      this.#listened = Promise.race([heard, sleep(LISTEN_MS, undefined, { ref: false })])
    })
  }

  /** `onWarning` is told which files are left out. */
  publish(source: string, options: PublishOptions, onWarning = this.#peer.settings.onWarning): Promise<Published> {
    const { home } = this.#peer.settings
    const { include, exclude } = options
    return this.publishWritten((draft) => snapshot(source, draft, { home, onWarning, include, exclude }), options)
  }

  /**
   * `write` fills an empty folder, which then is the publisher's copy. The version is announced before its files are
   * synced. A caller that goes on at `onAnnounced` has a failed sync reported as a warning.
   */
  async publishWritten(
    write: (draft: Draft) => Promise<void>,
    options: PublishOptions,
    onAnnounced?: (published: Published) => void,
  ): Promise<Published> {
    const metadata = records.checkMetadata(options.metadata ?? {})
    const keep =
      options.keep === undefined ? undefined : checkInteger('keep', options.keep, 1, MAX_STANDING_VERSIONS - MAX_SPARED)
    if (options.number !== undefined) checkInteger('number', options.number, 1)
    return this.#inTurn(options.signal, async (signal) => {
      const { onProgress, include, exclude } = options
      const pass = new VersionPass(this.#peer.pool, (files) => this.#compare(files), signal)
      const make = async (dir: string): Promise<[HashedSource, records.VersionRecord]> => {
        await write(new Draft(dir, pass, this.#copies.spares, { signal, onProgress }))
          .then(() => pass.finish())
          .finally(() => pass.settled())
        // The filter says which private files were meant, and which missing shards are no fault.
        const reading = { signal, include, exclude, isFiltered: true, written: pass.hashes }
        const source = await this.#peer.read(dir, reading).catch(asUnfinished)
        await syncNames(dir, source)
        if (options.number === undefined) await this.#listened
        throwIfAborted(signal)
        const { root } = source.manifest
        return [
          source,
          records.signVersion(this.#channel, { number: this.#takeNumber(options.number), root, metadata }),
        ]
      }
      const copy = await this.#copies.add(make, keep, include).catch((error) => {
        pass.listener?.abort()
        throw error
      })
      pass.listener?.finish(copy.record, copy.source.manifest)
      this.#announce()
      const published = { ticket: this.ticket, version: copy.record.number, root: copy.record.root.toString() }
      onAnnounced?.(published)
      await this.#sync(copy, pass.hashes, onAnnounced !== undefined)
      return published
    })
  }

  /** Frees its copies. The highest number is kept, so that the channel can be carried on. */
  empty(): Promise<void> {
    return this.#inTurn(undefined, () => this.#copies.empty().finally(() => this.#mesh?.sendStanding()))
  }

  /** Resolves once every connected follower holds the newest version, or no byte has been sent for the timeout. */
  drain(given: AbortSignal): Promise<void> {
    return this.#inTurn(given, (signal) =>
      drain(this.#peer, this.#mesh as ChannelMesh, () => this.#copies.served, signal),
    )
  }

  /** It takes no turn, so that a publish can run meanwhile. */
  waitForFollowers(wait: FollowerWait, given: AbortSignal): Promise<void> {
    const { reports } = this.#mesh as ChannelMesh
    return this.#lifetime.run(given, (signal) => waitForFollowers(reports, wait, this.#copies.highest, signal))
  }

  heard({ number, root }: records.VersionRecord): void {
    this.#heard.resolve()
    const { highest, listed } = this.#copies
    const own = listed.find(({ record }) => record.number === number)?.record
    if (number < highest || (number === highest && (own?.root.equals(root) ?? true))) return
    const last = listed.at(-1)?.record.number
    const ahead = `a follower of '${this.#name}' is ahead, at a version ${number} that was published elsewhere`
    const ignored = last === undefined ? '' : `, so it ignores version ${last}`
    this.#copies.highest = number
    this.#warning = `${ahead}${ignored}; numbering goes on from ${number + 1}`
    this.#peer.warnOnce(this.#warning, this.#warning)
    void this.#copies.tidy()
  }

  asked(number: number): records.VersionRecord | undefined {
    return this.#copies.served.find((record) => record.number === number)
  }

  /** For a caller in another process, which does not see the peer's warnings. */
  takeWarnings(): string[] {
    const warnings = this.#warning === undefined ? [] : [this.#warning]
    this.#warning = undefined
    return warnings
  }

  changed(): void {
    const surplus = this.#closing === undefined ? this.#surplus() : []
    if (surplus.length === 0) return
    this.#pruned = this.#copies.prune(surplus)
    this.#mesh?.sendStanding()
  }

  close(): Promise<void> {
    this.#closing ??= (async () => {
      await this.#lifetime.end('the publisher has been closed')
      this.#meshes.leave(this)
      await this.#pruned
      await Promise.resolve(this.#restored?.close()).finally(() => this.#folder?.close())
    })()
    return this.#closing
  }

  /** The newest version that is served, if anyone wants a new one's deltas against it as they are made. */
  #compare(files: PassStart['files']): Comparison | undefined {
    const { record, source } = this.#copies.listed.findLast(({ offer }) => offer !== undefined) ?? {}
    if (record === undefined || source === undefined) return undefined
    const listener = this.#mesh?.patches.begin(
      this.#channel,
      { base: { record, manifest: source.manifest }, files },
      this.path,
    )
    return listener && { base: source, listener }
  }

  async #sync(copy: NewCopy, hashes: KnownHashes, isUnawaited: boolean): Promise<void> {
    try {
      await this.#copies.sync(copy, hashes)
    } catch (error) {
      if (isUnawaited) this.#peer.settings.onWarning(messageOf(error))
      this.#mesh?.sendStanding()
      throw error
    }
    this.changed()
    await this.#pruned
    this.#copies.spares.expect(copy.source.manifest.files.map(({ path, size }) => ({ name: path, size })))
  }

  /** This also prunes old versions, because `sendStanding` calls `changed`. */
  #announce(): void {
    const newest = this.#copies.served.at(-1)
    if (newest !== undefined) this.#mesh?.advance(newest)
    this.#mesh?.sendStanding()
  }

  #takeNumber(number = this.#copies.highest + 1): number {
    const { highest } = this.#copies
    if (number <= highest) {
      const message = `'${this.#name}' has reached version ${highest}, so followers would ignore the number ${number}`
      throw new TensorSwapError('BAD_ARGUMENT', message)
    }
    this.#copies.highest = checkInteger('number', number, 1)
    return number
  }

  #surplus(): PublishedCopy[] {
    const { older } = this.#copies
    if (older.length === 0) return []
    const among = (numbers: number[] = []): PublishedCopy[] =>
      older.filter(({ record }) => numbers.includes(record.number))
    // The oldest are spared first: their fetches are the furthest along. Readers come last, since a model may stay open for days.
    const needed = [...among(this.#mesh?.standings.flatMap(({ needs }) => needs)), ...among(this.#mesh?.beingRead)]
    const spared = [...new Set(needed)].slice(0, MAX_SPARED)
    return older.filter((copy) => !spared.includes(copy))
  }

  #inTurn<Result>(given: AbortSignal | undefined, call: (signal: AbortSignal) => Promise<Result>): Promise<Result> {
    const earlier = this.#queue
    const running = this.#lifetime.run(given, async (signal) => {
      await earlier
      throwIfAborted(signal)
      return call(signal)
    })
    this.#queue = Promise.allSettled([earlier, running]).then(() => {})
    return running
  }
}
