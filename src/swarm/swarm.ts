import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Ending } from '../exchange/dial-plan.js'
import { Exchange } from '../exchange/exchange.js'
import type { InventoryChange } from '../exchange/inventory.js'
import { NOWHERE } from '../exchange/zones.js'
import type { Contact } from '../host/address.js'
import type { Admitter, Session } from '../session/admission.js'
import { Contacts } from '../session/contacts.js'
import { PeerErrors } from '../session/peer-errors.js'
import { Search } from '../session/search.js'
import { deriveKey, isPublic } from '../session/secrets.js'
import { type Holding, newModelId } from '../store/blocks/holding.js'
import type { BaseVersion } from '../store/fetched/base-version.js'
import { ActivityTimer } from './activity-timer.js'
import { type Base, baseKeyOf } from './bases.js'
import type { PublicSwarm } from './bitswap-peer.js'
import { BitswapPeers } from './bitswap-peers.js'
import type { Transport } from './block-lanes.js'
import { type Content, makeContent } from './content.js'
import { ModelSessions } from './model-sessions.js'
import type { SwarmsOptions } from './options.js'
import { Introductions } from './provisional/introductions.js'
import type { ProvisionalHooks } from './provisional/provisional.js'
import { type ByteCounts, type ModelReport, type SessionReport, Traffic } from './report.js'
import { SourceWait } from './source-wait.js'
import type { Standby } from './standby.js'
import { useBase } from './use-base.js'

/** A fetch that is over sooner would only leave a stale record in the DHT. */
const ANNOUNCE_AFTER_MS = 5000
/** How long the peers of parked sessions are given to dial again, before a fetch may fail for lack of sources. */
const WAKING_MS = 10_000

/** What the swarms of one peer have in common. */
export interface SharedBySwarms {
  /** The versions on this machine that deltas can be made against. */
  readonly bases: Set<Base>
  readonly standby: Standby
  teamSecret(root: CID): Uint8Array | undefined
}

/** Marks a swarm as provisional: its model is still coming from an origin, and its root stands only for a listing. */
export interface ProvisionalSpec {
  /** The Hub repo or S3 prefix. */
  repo: string
  hasTeam: boolean
}

/** One model under one secret: its blocks on this machine, the search for its peers, and the sessions with them. */
export class Swarm implements Admitter, PublicSwarm {
  readonly root: CID
  readonly secret: Uint8Array<ArrayBuffer>
  readonly keys: Uint8Array[]
  /** What standby links call this model. Only a peer that has the secret can tell what it stands for. */
  readonly tag: string
  readonly peerErrors: PeerErrors
  readonly contacts: Contacts
  readonly introductions: Introductions
  /** The ids of peers that are asked only for what no other peer of their zone has. */
  readonly spared = new Set<string>()
  readonly bitswapPeers: BitswapPeers
  content: Content | undefined
  /**
   * While this is set, no peer is told what this one has. A root alone does not say that a model is public, so the
   * copy on this disk may be private. It is cleared when another peer shows the manifest, or by `show`.
   */
  isWithheld = false
  readonly #peer: SwarmsOptions
  readonly #shared: SharedBySwarms
  readonly #provisional: ProvisionalSpec | undefined
  readonly #modelId = newModelId()
  readonly #traffic: Traffic
  readonly #exchange: Exchange<Contact>
  readonly #sessions: ModelSessions
  readonly #search: Search
  readonly #wait: SourceWait
  readonly #timer = new ActivityTimer((now, elapsedMs) => this.#tick(now, elapsedMs))
  readonly #madeAt = performance.now()
  #wokenAt = Number.NEGATIVE_INFINITY
  #adopting: Promise<Content> | undefined
  #asBase: Base | undefined
  #hasMetAnyone = false
  #isClosed = false

  constructor(
    peer: SwarmsOptions,
    shared: SharedBySwarms,
    root: CID,
    secret: Uint8Array<ArrayBuffer>,
    provisional?: ProvisionalSpec,
  ) {
    const { settings, events, finder } = peer
    const { bases, standby } = shared
    const tag = Buffer.from(deriveKey(secret, 'standby', root.bytes)).toString('hex')
    const peerErrors = new PeerErrors((code, _, isError) => isError && events.emit('trouble', code))
    const otherContacts = (): Contact[] => standby.peersOf(tag)
    const exchange = new Exchange({ timeoutMs: settings.timeoutMs, random: Math.random, otherContacts }, this.#madeAt)
    this.root = root
    this.secret = secret
    this.keys = [deriveKey(secret, 'proof', root.bytes)]
    this.tag = tag
    this.peerErrors = peerErrors
    this.bitswapPeers = new BitswapPeers(this, peer)
    this.#peer = peer
    this.#shared = shared
    this.#provisional = provisional
    this.#traffic = new Traffic(peer.bytes, settings.place)
    this.#exchange = exchange
    this.#sessions = new ModelSessions({
      root,
      peer,
      model: {
        modelId: this.#modelId,
        isProvisional: provisional !== undefined,
        exchange,
        peerErrors,
        traffic: this.#traffic,
        bases,
        spared: this.spared,
      },
      standby,
      tag,
      active: () => this.#timer.touch(),
      met: () => {
        this.#hasMetAnyone = true
        this.#advance()
      },
      learned: (contact) => this.contacts.learn(contact),
      gotManifest: (manifest) => {
        this.adopt(manifest).catch((error) => this.#wait.settle(asTensorSwapError(error)))
        this.show()
      },
      sessionEnded: () => this.#advance(),
    })
    this.contacts = new Contacts({
      dialer: peer,
      admitter: this,
      peerErrors,
      isBanned: (id) => this.#sessions.isBanned(id),
      isConnected: (id) => this.#sessions.has(id) || otherContacts().some((parked) => parked.id === id),
      join: (session) => this.join(session),
      joinForeign: isPublic(secret) ? (stranger) => this.bitswapPeers.join(stranger) : undefined,
    })
    this.introductions = new Introductions(this.contacts, () =>
      this.#isClosed ? 0 : exchange.seekPeers(this.contacts.dialingCount, false, performance.now()),
    )
    this.#search = new Search(finder, this.contacts, secret, root.bytes)
    this.#wait = new SourceWait(peer, root, peerErrors)
  }

  /** The block bytes that have been received and sent for this model. */
  get tally(): ByteCounts {
    return this.#traffic.counts
  }

  /** The number of peers that this model is exchanged with now, over either protocol. */
  get sessionCount(): number {
    return this.#sessions.size + this.bitswapPeers.size
  }

  get isNeedy(): boolean {
    return (this.#isWanting && this.#isAlone) || this.#wait.isAwaited || !!this.content?.fetcher.scheduler.isStarved
  }

  get #isAlone(): boolean {
    return this.sessionCount === 0 && this.#shared.standby.peersOf(this.tag).length === 0
  }

  get #isWanting(): boolean {
    return this.#wait.isAwaited || !!this.content?.fetcher.scheduler.demands.size
  }

  get #hasSource(): boolean {
    return this.content !== undefined && this.#hasMetAnyone && !this.isWithheld
  }

  /** Whether a connected peer that still lacks blocks has asked for some within this time, or has joined in it. */
  hasReaders(withinMs: number): boolean {
    return this.#sessions.hasReaders(withinMs)
  }

  sessions(): SessionReport[] {
    return this.#sessions.report()
  }

  /** Undefined until the manifest is known. */
  report(): ModelReport | undefined {
    if (this.content === undefined) return undefined
    const { model, inventory, fetcher } = this.content
    return {
      root: this.root.toString(),
      repo: this.#provisional?.repo,
      sessions: this.sessionCount,
      heldBytes: model.lengths.reduce((sum, length, block) => sum + length * inventory.has[block], 0),
      totalBytes: model.lengths.reduce((sum, length) => sum + length, 0),
      wants: fetcher.scheduler.census(),
    }
  }

  featuresFor(peerId: string): string[] {
    return this.#sessions.featuresFor(peerId)
  }

  async join(session: Session): Promise<Ending> {
    if (this.#isClosed || this.#sessions.isBanned(session.remoteId)) return void session.stream.close('not wanted')
    return this.#sessions.join(session, this.isNeedy)
  }

  /** Takes the manifest from this machine or from a peer, whichever has it first. */
  adopt(manifest: Manifest): Promise<Content> {
    this.#adopting ??= this.#makeContent(manifest)
    return this.#adopting
  }

  /** Resolves once the manifest is here and some peer has been met. */
  async firstSource(signal: AbortSignal | undefined, isQuiet = false): Promise<void> {
    throwIfAborted(signal)
    if (this.#hasSource) return
    this.#timer.touch()
    await this.#wait.wait(signal, isQuiet)
  }

  /** Ends `isWithheld`. */
  show(): void {
    if (!this.isWithheld) return
    this.isWithheld = false
    if (this.content !== undefined) this.#sessions.start(this.content)
    this.#advance()
  }

  /** Asks for deltas against an older version, until the returned function is called. */
  useBase(content: Content, older: BaseVersion): Promise<() => Promise<void>> {
    return useBase({ ...this.#shared, pool: this.#peer.pool, sessions: this.#sessions }, content, older)
  }

  /** Resolves once no neighbour has this peer as its only source. The caller bounds the wait. */
  askToLeave(): Promise<void> {
    return this.#sessions.askToLeave()
  }

  /** Another peer has parked its session for this model. Returns false if that peer must dial again. */
  confirmParking(): boolean {
    const isComplete = !this.#isClosed && !this.isWithheld && !!this.content?.inventory.isComplete
    if (!isComplete) this.#wokenAt = performance.now()
    return isComplete
  }

  /** Call it about once a second. It keeps up pings and the DHT's record while the swarm has no timer of its own. */
  tickIfIdle(now: number, elapsedMs: number): void {
    if (!this.#timer.isRunning && !this.#isClosed) this.#tick(now, elapsedMs)
  }

  async close(): Promise<void> {
    this.#isClosed = true
    this.#shared.bases.delete(this.#asBase as Base)
    for (const part of [this.#timer, this.contacts, this.#search, this.bitswapPeers]) part.close()
    // The peers that were parked go back to dialling, in case the model is opened here again.
    this.#shared.standby.wake(this.tag)
    const closed = new TensorSwapError('CLOSED', 'the model has been closed')
    this.#wait.settle(closed)
    this.content?.provisional?.close()
    this.content?.fetcher.failAll(closed)
    await Promise.all([
      this.#sessions.close(),
      this.content?.localBlocks.clear(),
      this.#peer.pool.dropModel(this.#modelId),
    ])
  }

  met(): void {
    this.#hasMetAnyone = true
    this.show()
    this.#advance()
  }

  received(id: string, transport: Transport, bytes: number): void {
    this.#traffic.received(transport, bytes, this.#peer.roster.get(id)?.place ?? NOWHERE)
  }

  ban(id: string, name: string, code: ErrorCode, problem: string): void {
    this.#sessions.ban(id, name, code, problem)
    this.bitswapPeers.dismiss(id)
  }

  async #makeContent(manifest: Manifest): Promise<Content> {
    const content = await makeContent(manifest, {
      peer: this.#peer,
      modelId: this.#modelId,
      peerErrors: this.peerErrors,
      changed: (change) => this.#inventoryChanged(change),
      demanded: () => this.#timer.touch(),
      hooks: this.#provisional && this.#hooksFor(this.#provisional),
    })
    this.content = content
    const holding = (): Holding | undefined => (this.isWithheld ? undefined : content.localBlocks.wholes[0])
    this.#asBase = { manifest, keys: [baseKeyOf(this.secret, this.root)], holding }
    if (!this.#isClosed) this.#shared.bases.add(this.#asBase)
    this.bitswapPeers.start(content)
    if (this.isWithheld) return content
    this.#sessions.start(content)
    this.#advance()
    return content
  }

  #hooksFor({ hasTeam }: ProvisionalSpec): ProvisionalHooks {
    return {
      hasTeam,
      localId: this.#peer.host.id,
      company: () => this.introductions.counts,
      heard: (bytes) => this.#traffic.readFromOrigin(bytes),
      ban: (id, name, problem) => {
        this.#peer.settings.onWarning(`${name}: ${problem}`)
        this.ban(id, name, 'BAD_BLOCK', problem)
      },
    }
  }

  #inventoryChanged(change: InventoryChange): void {
    const now = performance.now()
    if (change.lost.length > 0 && this.#shared.standby.wake(this.tag)) this.#wokenAt = now
    this.#exchange.inventoryChanged(change, now)
    this.#sessions.changed()
  }

  /** Resolves the calls that wait for a first source, or else asks for the manifest if it is still needed. */
  #advance(): void {
    if (this.#hasSource) this.#wait.settle()
    else if (this.#adopting === undefined || this.isWithheld) this.#sessions.seekManifest()
  }

  #tick(now: number, elapsedMs: number): void {
    const { pool, finder } = this.#peer
    if (this.#isWanting && this.#provisional?.hasTeam !== false) this.#seek(now)
    if (this.#isWanting || this.bitswapPeers.size > 0) this.#timer.touch()
    this.#sessions.tick(now, elapsedMs)
    this.bitswapPeers.tick(now, pool.isHeldUp ? 0 : elapsedMs)
    const isExhausted = this.#search.isExhausted && now - this.#wokenAt > WAKING_MS
    const isHopeless = isExhausted && this.contacts.areHopeless && this.#isAlone
    this.#wait.tick(elapsedMs, {
      manifestBytes: Math.max(this.#sessions.manifestBytes, this.bitswapPeers.manifestBytes),
      hasMetAnyone: this.#hasMetAnyone,
      knowsAnyone: this.contacts.size + finder.nearby.size > 0 || finder.hasRouters,
      isHopeless,
    })
    if (this.content === undefined) return
    const { fetcher, provisional } = this.content
    provisional?.tick()
    const isWorthFinding = fetcher.holdsAll || (fetcher.holdsAny && now - this.#madeAt > ANNOUNCE_AFTER_MS)
    if (isWorthFinding && !this.isWithheld) this.#search.announce(now)
    fetcher.scheduler.tick(now, pool.isHeldUp)
    if (isHopeless) fetcher.scheduler.giveUpOnLost()
    else if (isExhausted && fetcher.scheduler.isStarved && this.bitswapPeers.size === 0 && this.contacts.areAllTried)
      this.#exchange.giveUpOnWithdrawn()
    fetcher.pollSoon()
  }

  #seek(now: number): void {
    const { isNeedy } = this
    const count = this.#exchange.seekPeers(this.contacts.dialingCount, isNeedy, now)
    if (count === 0) return
    this.#search.seek(now, isNeedy)
    this.contacts.widen(count)
  }
}
