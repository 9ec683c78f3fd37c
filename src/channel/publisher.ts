import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { checkInteger } from '../arguments.js'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import { Lifetime } from '../model/lifetime.js'
import { encodeChannelTicket } from '../session/ticket.js'
import type { ChannelStanding } from '../session/wire.js'
import type { HashedSource } from '../store/source/source.js'
import type { Published, PublishOptions } from './api.js'
import type { Seat, Surroundings } from './channels.js'
import { Copies, type Copy, readPublisherState } from './copies.js'
import { StateFolder } from './folder.js'
import { MAX_LISTED, type Party } from './mesh.js'
import * as records from './record.js'
import { asUnfinished, snapshot, syncFiles } from './snapshot.js'

/** Beyond `keep`: a version that a follower is fetching, and its base. */
const MAX_SPARED = 2
/** A follower that has lost its publisher dials again within this time. */
const LISTEN_MS = 3500
/** Once one follower has spoken, those that were dialled with it have this long. */
const LISTEN_ON_MS = 200
const DRAIN_TICK_MS = 50

/** The one who advances a channel. It serves its own copies of the latest versions. */
export class Publisher implements Party {
  /** Its folder in the home. */
  readonly path: string
  readonly #name: string
  readonly #channel: records.OwnChannel
  readonly #around: Surroundings
  readonly #lifetime = new Lifetime()
  readonly #heard = Promise.withResolvers<void>()
  #folder: StateFolder | undefined
  #restored: Copies | undefined
  #seat: Seat | undefined
  #warning: string | undefined
  #listened: Promise<unknown> | undefined
  #queue: Promise<unknown> = Promise.resolve()
  #pruned: Promise<void> | undefined
  #closing: Promise<void> | undefined

  constructor(name: string, channel: records.OwnChannel, around: Surroundings) {
    this.#name = name
    this.#channel = channel
    this.#around = around
    this.path = join(around.context.settings.home.path, 'channels', records.idOf(channel))
  }

  get ticket(): string {
    return encodeChannelTicket({ ...this.#channel, peers: [this.#around.context.host.contact] })
  }

  get standing(): ChannelStanding {
    return { publishing: true, holds: this.#copies.served.map(({ number }) => number), needs: [] }
  }

  get followerCount(): number {
    return this.#seat?.circle.standings.filter(({ publishing }) => !publishing).length ?? 0
  }

  /** Why a version that it keeps is not served, while one is not. */
  get problem(): string | undefined {
    return this.#copies.problem
  }

  /** A warning for each stored version that is served with private files in it. */
  get leaks(): string[] {
    return this.#copies.listed.flatMap(({ leak }) => leak ?? [])
  }

  get #copies(): Copies {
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
      this.#restored = new Copies({ name, channel, folder }, state, this.#around, () => this.#announce())
      await this.#copies.restore(signal)
      this.#seat = this.#around.sit(channel, this)
      this.#announce()
      if (!mayHaveMoved) return
      const heard = this.#heard.promise.then(() => sleep(LISTEN_ON_MS))
      this.#listened = Promise.race([heard, sleep(LISTEN_MS, undefined, { ref: false })])
    })
  }

  /** `onWarning` is told which files are left out. */
  publish(
    source: string,
    options: PublishOptions,
    onWarning = this.#around.context.settings.onWarning,
  ): Promise<Published> {
    const { home } = this.#around.context.settings
    return this.publishWritten((dir, signal) => snapshot(source, dir, signal, { home, onWarning }), options)
  }

  /** `write` fills an empty folder, which then is the publisher's copy. */
  async publishWritten(
    write: (dir: string, signal: AbortSignal) => Promise<void>,
    options: PublishOptions,
  ): Promise<Published> {
    const metadata = records.checkMetadata(options.metadata ?? {})
    const keep = options.keep === undefined ? undefined : checkInteger('keep', options.keep, 1, MAX_LISTED - MAX_SPARED)
    if (options.number !== undefined) checkInteger('number', options.number, 1)
    return this.#inTurn(options.signal, async (signal) => {
      const make = async (dir: string): Promise<[HashedSource, records.VersionRecord]> => {
        await write(dir, signal)
        const source = await this.#around.peer.read(dir, { signal, onProgress: options.onProgress }).catch(asUnfinished)
        await syncFiles(
          dir,
          source.layouts.map(({ file }) => file),
        )
        if (options.number === undefined) await this.#listened
        throwIfAborted(signal)
        const { root } = source.manifest
        return [source, records.signVersion(this.#channel, { number: this.#take(options.number), root, metadata })]
      }
      const { number, root } = await this.#copies.add(make, keep)
      this.#announce()
      await this.#pruned
      return { ticket: this.ticket, version: number, root: root.toString() }
    })
  }

  /** Frees its copies. The highest number is kept, so that the channel can be carried on. */
  empty(): Promise<void> {
    return this.#inTurn(undefined, () => this.#copies.empty().finally(() => this.#seat?.circle.restate()))
  }

  /** Resolves once no connected follower lacks the newest version, or none of its versions has been sent for the timeout. */
  drain(given: AbortSignal): Promise<void> {
    const { timeoutMs } = this.#around.context.settings
    return this.#inTurn(given, async (signal) => {
      const newest = this.#copies.served.at(-1)?.number ?? 0
      const isLacking = ({ holds }: ChannelStanding): boolean => Math.max(0, ...holds) < newest
      let [sentBytes, movedAt] = [this.#sentBytes(), performance.now()]
      while (
        !signal.aborted &&
        performance.now() - movedAt < timeoutMs &&
        this.#seat?.circle.standings.some(isLacking)
      ) {
        await sleep(DRAIN_TICK_MS)
        if (this.#sentBytes() > sentBytes) movedAt = performance.now()
        sentBytes = this.#sentBytes()
      }
    })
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
    this.#around.context.warnOnce(this.#warning, this.#warning)
    void this.#copies.tidy()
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
    this.#pruned = this.#copies.drop(surplus).then(() => this.#copies.tidy())
    this.#seat?.circle.restate()
  }

  close(): Promise<void> {
    this.#closing ??= (async () => {
      await this.#lifetime.end('the publisher has been closed')
      this.#seat?.leave()
      await this.#pruned
      await Promise.resolve(this.#restored?.close()).finally(() => this.#folder?.close())
    })()
    return this.#closing
  }

  /** Restating also prunes, since it tells every party of a change. */
  #announce(): void {
    const newest = this.#copies.served.at(-1)
    if (newest !== undefined) this.#seat?.circle.advance(newest)
    this.#seat?.circle.restate()
  }

  /** The peer may be a daemon, whose other traffic is no sign that this channel's followers are getting on. */
  #sentBytes(): number {
    const secrets = this.#copies.served.map(({ root }) => Buffer.from(records.modelSecret(this.#channel, root)))
    const own = this.#around.swarms.all.filter((swarm) => secrets.some((secret) => secret.equals(swarm.secret)))
    return own.reduce((sum, { tally }) => sum + tally.sent, 0)
  }

  #take(number = this.#copies.highest + 1): number {
    const { highest } = this.#copies
    if (number <= highest) {
      const message = `'${this.#name}' has reached version ${highest}, so followers would ignore the number ${number}`
      throw new TensorSwapError('BAD_ARGUMENT', message)
    }
    this.#copies.highest = checkInteger('number', number, 1)
    return number
  }

  #surplus(): Copy[] {
    const { older } = this.#copies
    if (older.length === 0) return []
    const needed = new Set(this.#seat?.circle.standings.flatMap(({ needs }) => needs))
    // The oldest are spared first: their fetches are the furthest along.
    const spared = older.filter(({ record }) => needed.has(record.number)).slice(0, MAX_SPARED)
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
