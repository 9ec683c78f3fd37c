import { randomBytes } from 'node:crypto'
import { mkdir, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { encodeChannelTicket } from '../../net/ticket.js'
import type { ChannelStanding } from '../../net/wire.js'
import { onDisk } from '../../store/disk-error.js'
import { storeAndFree } from '../../store/durable.js'
import { cacheName, type Source } from '../../store/source.js'
import { Lifetime } from '../lifetime.js'
import { type Offer, offerFiles } from '../offer.js'
import { checkInteger } from '../settings.js'
import type { Published, PublishOptions } from './api.js'
import type { Seat, Surroundings } from './channels.js'
import { MAX_LISTED, type Party } from './circle.js'
import { StateFolder } from './folder.js'
import * as records from './record.js'
import { asUnfinished, snapshot, syncFiles } from './snapshot.js'

export const DEFAULT_KEEP = 2
/** Beyond `keep`: a version that a follower is fetching, and its base. */
const MAX_SPARED = 2
/** A follower that has lost its publisher dials again within this time. */
const LISTEN_MS = 3500
/** Once one follower has spoken, those that were dialled with it have this long. */
const LISTEN_ON_MS = 200
const DRAIN_TICK_MS = 50

interface Kept {
  record: records.VersionRecord
  /** Under `versions`. */
  folder: string
  source: Source
  offer: Offer
}

/** The one who advances a channel. It serves its own copies of the latest versions. */
export class Publisher implements Party {
  readonly #name: string
  readonly #channel: records.OwnChannel
  readonly #around: Surroundings
  readonly #path: string
  readonly #lifetime = new Lifetime()
  readonly #heard = Promise.withResolvers<void>()
  #folder: StateFolder | undefined
  #seat: Seat | undefined
  #kept: Kept[] = []
  #warning: string | undefined
  #keep = DEFAULT_KEEP
  #highest = 0
  #listened: Promise<unknown> | undefined
  #queue: Promise<unknown> = Promise.resolve()
  #closing: Promise<void> | undefined

  constructor(name: string, channel: records.OwnChannel, around: Surroundings) {
    this.#name = name
    this.#channel = channel
    this.#around = around
    this.#path = join(around.context.settings.home.path, 'channels', records.idOf(channel))
  }

  get ticket(): string {
    return encodeChannelTicket({ ...this.#channel, peers: [this.#around.context.host.contact] })
  }

  get standing(): ChannelStanding {
    return { publishing: true, holds: this.#kept.map(({ record }) => record.number), needs: [] }
  }

  get followerCount(): number {
    return this.#seat?.circle.standings.filter(({ publishing }) => !publishing).length ?? 0
  }

  /** `mayHaveMoved`: the key is not this home's alone, so followers may know a higher number than it does. */
  open(mayHaveMoved: boolean): Promise<void> {
    return this.#lifetime.run(undefined, async (signal) => {
      const busy = (holder: string): string => `${holder} is already publishing '${this.#name}' from this home`
      this.#folder = await StateFolder.lock(this.#path, signal, busy)
      await this.#restore(this.#folder, signal)
      this.#seat = this.#around.sit(this.#channel, this)
      const newest = this.#kept.at(-1)
      if (newest !== undefined) this.#seat.circle.advance(newest.record)
      if (!mayHaveMoved) return
      const heard = this.#heard.promise.then(() => sleep(LISTEN_ON_MS))
      this.#listened = Promise.race([heard, sleep(LISTEN_MS, undefined, { ref: false })])
    })
  }

  publish(source: string, options: PublishOptions): Promise<Published> {
    const { onWarning } = this.#around.context.settings
    return this.publishWritten((dir, signal) => snapshot(source, dir, signal, onWarning), options)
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
      const folder = randomBytes(8).toString('hex')
      const dir = this.#dirOf(folder)
      let [source, offer]: [Source?, Offer?] = []
      try {
        await onDisk(`write to ${dir}`, () => mkdir(dir))
        await write(dir, signal)
        source = await this.#around.peer.read(dir, { signal, onProgress: options.onProgress }).catch(asUnfinished)
        await syncFiles(
          dir,
          source.layouts.map(({ file }) => file),
        )
        offer = await this.#offer(source)
        if (options.number === undefined) await this.#listened
        throwIfAborted(signal)
        const { root } = source.manifest
        const record = records.signVersion(this.#channel, { number: this.#take(options.number), root, metadata })
        const kept = [...this.#kept, { record, folder, source, offer }]
        this.#keep = keep ?? this.#keep
        await this.#store(kept)
        this.#kept = kept
      } catch (error) {
        await this.#discard({ folder, source, offer })
        throw error
      }
      const { record } = this.#kept[this.#kept.length - 1]
      this.#seat?.circle.advance(record)
      this.#seat?.circle.restate()
      await this.#prune()
      return { ticket: this.ticket, version: record.number, root: record.root.toString() }
    })
  }

  /** Frees its copies. The highest number is kept, so that the channel can be carried on. */
  empty(): Promise<void> {
    return this.#inTurn(undefined, () => this.#prune(this.#kept))
  }

  /** Resolves once no connected follower lacks the newest version, or nothing has been sent for the timeout. */
  drain(given: AbortSignal): Promise<void> {
    const { bytes, settings } = this.#around.context
    return this.#inTurn(given, async (signal) => {
      const newest = this.#kept.at(-1)?.record.number ?? 0
      const isLacking = ({ holds }: ChannelStanding): boolean => Math.max(0, ...holds) < newest
      let [sent, quietMs] = [bytes.sent, 0]
      while (!signal.aborted && quietMs < settings.timeoutMs && this.#seat?.circle.standings.some(isLacking)) {
        await sleep(DRAIN_TICK_MS)
        quietMs = bytes.sent === sent ? quietMs + DRAIN_TICK_MS : 0
        sent = bytes.sent
      }
    })
  }

  heard({ number, root }: records.VersionRecord): void {
    this.#heard.resolve()
    const own = this.#kept.find(({ record }) => record.number === number)?.record
    if (number < this.#highest || (number === this.#highest && (own?.root.equals(root) ?? true))) return
    const last = this.#kept.at(-1)?.record.number
    const ahead = `a follower of '${this.#name}' is ahead, at a version ${number} that was published elsewhere`
    const ignored = last === undefined ? '' : `, so it ignores version ${last}`
    this.#highest = number
    this.#warning = `${ahead}${ignored}; numbering goes on from ${number + 1}`
    this.#around.context.warnOnce(this.#warning, this.#warning)
    this.#inBackground(() => this.#store(this.#kept))
  }

  /** For a caller in another process, which does not see the peer's warnings. */
  takeWarnings(): string[] {
    const warnings = this.#warning === undefined ? [] : [this.#warning]
    this.#warning = undefined
    return warnings
  }

  changed(): void {
    if (this.#surplus().length > 0) this.#inBackground(() => this.#prune())
  }

  close(): Promise<void> {
    this.#closing ??= (async () => {
      await this.#lifetime.end('the publisher has been closed')
      this.#seat?.leave()
      await Promise.allSettled(this.#kept.map(({ offer }) => offer.close()))
      await this.#folder?.close()
    })()
    return this.#closing
  }

  #dirOf(folder: string): string {
    return join(this.#path, 'versions', folder)
  }

  #take(number = this.#highest + 1): number {
    if (number <= this.#highest) {
      const message = `'${this.#name}' has reached version ${this.#highest}, so followers would ignore the number ${number}`
      throw new TensorSwapError('BAD_ARGUMENT', message)
    }
    this.#highest = checkInteger('number', number, 1)
    return number
  }

  #offer({ manifest, layouts }: Source): Promise<Offer> {
    return offerFiles(this.#around.swarms, manifest, layouts, [records.modelSecret(this.#channel, manifest.root)])
  }

  async #restore(stateFolder: StateFolder, signal: AbortSignal): Promise<void> {
    const { statePath } = stateFolder
    const { highest, keep, versions } = (await stateFolder.read()) ?? { highest: 0, keep: DEFAULT_KEEP, versions: [] }
    if (!Number.isSafeInteger(highest) || !Number.isSafeInteger(keep))
      throw new TensorSwapError('DAMAGED', `${statePath} is damaged: it has no highest number`)
    this.#highest = highest as number
    this.#keep = Math.max(1, keep as number)
    for (const { signed, folder } of versions as { signed: string; folder: string }[]) {
      const record = records.storedVersion(this.#channel, signed, statePath)
      try {
        const source = await this.#around.peer.read(this.#dirOf(folder), { signal })
        if (!source.manifest.root.equals(record.root)) throw new Error('its copy has changed')
        this.#kept.push({ record, folder, source, offer: await this.#offer(source) })
      } catch (error) {
        if (error instanceof TensorSwapError && error.code === 'CLOSED') throw error
        const lost = `version ${record.number} of '${this.#name}' can no longer be served`
        this.#around.context.settings.onWarning(`${lost}: ${messageOf(error)}`)
      }
    }
    await onDisk(`write to ${this.#path}`, async () => {
      await mkdir(this.#dirOf(''), { recursive: true })
      for (const folder of await readdir(this.#dirOf('')))
        if (!this.#kept.some((kept) => kept.folder === folder)) await this.#discard({ folder })
    })
  }

  async #store(kept: Kept[]): Promise<void> {
    const versions = kept.map(({ record, folder }) => ({ signed: records.spellVersion(record), folder }))
    await this.#folder?.store({ name: this.#name, highest: this.#highest, keep: this.#keep, versions })
  }

  #surplus(): Kept[] {
    const older = this.#kept.slice(0, -this.#keep)
    if (older.length === 0) return []
    const needed = new Set(this.#seat?.circle.standings.flatMap(({ needs }) => needs))
    // The oldest are spared first: their fetches are the furthest along.
    const spared = older.filter(({ record }) => needed.has(record.number)).slice(0, MAX_SPARED)
    return older.filter((kept) => !spared.includes(kept))
  }

  async #prune(surplus = this.#surplus()): Promise<void> {
    if (surplus.length === 0) return
    this.#kept = this.#kept.filter((kept) => !surplus.includes(kept))
    this.#seat?.circle.restate()
    await storeAndFree(
      () => this.#store(this.#kept),
      surplus.map((kept) => () => this.#discard(kept)),
    )
  }

  async #discard({ folder, source, offer }: Partial<Kept> & { folder: string }): Promise<void> {
    const dir = this.#dirOf(folder)
    await offer?.close()
    await onDisk(`remove ${dir}`, () => rm(dir, { recursive: true, force: true }))
    for (const { file } of source?.layouts ?? [])
      await this.#around.context.settings.home.forgetDigests(cacheName(file))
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

  #inBackground(call: () => Promise<void>): void {
    this.#inTurn(undefined, call).catch((error) => {
      if (this.#closing === undefined) this.#around.context.settings.onWarning(messageOf(error))
    })
  }
}
