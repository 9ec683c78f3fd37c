import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../errors.js'
import { dialsWanted, makeRoom } from '../exchange/neighbours.js'
import { NOWHERE } from '../exchange/zones.js'
import { LANES_FEATURE } from '../host/names.js'
import type { Context } from '../peer/context.js'
import type { Admitter, Session } from '../session/admission.js'
import { Contacts, type Ending } from '../session/contacts.js'
import { Gossip } from '../session/gossip.js'
import { PeerErrors } from '../session/peer-errors.js'
import { Search } from '../session/search.js'
import { deriveKey, isPublic } from '../session/secrets.js'
import { startTicks } from '../session/ticks.js'
import type { ManifestPart } from '../session/wire.js'
import { type Holding, newModelId } from '../store/blocks/holding.js'
import type { OlderVersion } from '../store/fetched/older.js'
import { type Base, baseKeyOf } from './bases.js'
import type { PublicSwarm } from './bitswap-peer.js'
import { BitswapPeers } from './bitswap-peers.js'
import type { Transport } from './block-lanes.js'
import { codingFeatures } from './coding.js'
import { type Content, fileOf, makeContent } from './content.js'
import { Departures } from './departures.js'
import { ManifestRequest } from './manifest-transfer.js'
import { ModelSession } from './model-session.js'
import type { Neighbourhood } from './neighbourhood.js'
import { countReceived, emptyByteCounts, type ModelReport, type SessionReport } from './report.js'
import { SourceWait } from './source-wait.js'
import { useBase } from './use-base.js'
import { giveUpOnWithdrawn } from './withdrawn.js'

const TICK_MS = 100
/** A peer's new session may come before its old one is known to be dead. Past this many, the oldest goes. */
const MAX_SESSIONS_PER_PEER = 4
/** After so many lanes to one peer have broken or gone silent, its blocks take the stream. */
const MAX_LANE_FAILURES = 2
/** Ids cost nothing, so only the latest that were banned or lost lanes are remembered. */
const MAX_MARKED_PEERS = 4096
/** A fetch that is over sooner would only leave a stale record in the DHT. */
const ANNOUNCE_AFTER_MS = 5000

function forgetOldest(marked: Set<string> | Map<string, number>): void {
  if (marked.size > MAX_MARKED_PEERS) marked.delete(marked.keys().next().value as string)
}

/** Everyone that this peer exchanges one model with, under one secret. */
export class Swarm implements Admitter, Neighbourhood, PublicSwarm {
  readonly context: Context
  readonly root: CID
  readonly secret: Uint8Array<ArrayBuffer>
  readonly keys: Uint8Array[]
  readonly modelId = newModelId()
  readonly peerErrors: PeerErrors
  readonly contacts: Contacts
  readonly neighbours = new Set<ModelSession>()
  readonly spared = new Set<string>()
  readonly bitswapPeers = new BitswapPeers(this)
  readonly gossip: Gossip
  readonly departures = new Departures(this.neighbours)
  /** What has been received for this model. */
  readonly tally = emptyByteCounts()
  content: Content | undefined
  /**
   * Nothing is shown to any peer while this is set, and only a peer's copy of the manifest clears it. A root alone
   * does not say that a model is public, so what is already on this disk may be private.
   */
  isWithheld = false
  readonly #search: Search
  readonly #wait: SourceWait
  readonly #banned = new Set<string>()
  readonly #laneFailures = new Map<string, number>()
  readonly #timer: NodeJS.Timeout
  readonly #madeAt = performance.now()
  #adopting: Promise<Content> | undefined
  #request: ManifestRequest | undefined
  #asBase: Base | undefined
  #hasMetAnyone = false
  #isClosed = false

  constructor(context: Context, root: CID, secret: Uint8Array<ArrayBuffer>) {
    this.context = context
    this.root = root
    this.secret = secret
    this.keys = [deriveKey(secret, 'proof', root.bytes)]
    this.peerErrors = new PeerErrors((code, _, isError) => isError && context.events.emit('trouble', code))
    this.contacts = new Contacts({
      context,
      admitter: this,
      peerErrors: this.peerErrors,
      isBanned: (id) => this.#banned.has(id),
      isConnected: (id) => this.#sessionsWith(id).length > 0,
      join: (session) => this.join(session),
      joinForeign: isPublic(secret) ? (stranger) => this.bitswapPeers.join(stranger) : undefined,
    })
    this.gossip = new Gossip(this.neighbours, this.contacts)
    this.#search = new Search(context, this.contacts, secret, root.bytes)
    this.#wait = new SourceWait(context, root, this.peerErrors)
    this.#timer = startTicks(TICK_MS, (now, elapsedMs) => this.#tick(now, elapsedMs))
  }

  /** The number of peers that this model is exchanged with now, over either protocol. */
  get sessionCount(): number {
    return this.neighbours.size + this.bitswapPeers.size
  }

  sessions(): SessionReport[] {
    return [...this.neighbours].map(({ name, source, lanes: { count, isSettled, failure } }) => ({
      name,
      roundTripMs: source?.roundTripMs ?? 0,
      has: source?.has,
      heldBlocks: source?.count ?? 0,
      lanes: { count, isSettled, failure },
    }))
  }

  /** Undefined until the manifest is known. */
  report(): ModelReport | undefined {
    if (this.content === undefined) return undefined
    const { model, offered, fetcher } = this.content
    return {
      root: this.root.toString(),
      sessions: this.sessionCount,
      heldBytes: model.lengths.reduce((sum, length, block) => sum + length * offered[block], 0),
      totalBytes: model.lengths.reduce((sum, length) => sum + length, 0),
      wants: fetcher.scheduler.census(),
    }
  }

  /** Resolves once no neighbour has this peer as its only source. The caller bounds the wait. */
  askToLeave(): Promise<void> {
    return this.departures.askToLeave()
  }

  /** Asks for deltas against an older version, until the returned function is called. */
  useBase(content: Content, older: OlderVersion): Promise<() => Promise<void>> {
    return useBase(this, content, older)
  }

  get isNeedy(): boolean {
    return (this.#isWanting && this.#isAlone) || this.#wait.isAwaited || !!this.content?.fetcher.scheduler.isStarved
  }

  get #isAlone(): boolean {
    return this.neighbours.size + this.bitswapPeers.size === 0
  }

  get #isWanting(): boolean {
    return this.#wait.isAwaited || !!this.content?.fetcher.scheduler.demands.size
  }

  featuresFor(peerId: string): string[] {
    const mayUseLanes = this.context.settings.lanes && (this.#laneFailures.get(peerId) ?? 0) < MAX_LANE_FAILURES
    return [...(mayUseLanes ? [LANES_FEATURE] : []), ...codingFeatures(this.context.settings)]
  }

  /** Resolves when the session has ended. */
  async join(session: Session): Promise<Ending> {
    if (this.#isClosed || this.#banned.has(session.remoteId)) return void session.stream.close('not wanted')
    const same = this.#sessionsWith(session.remoteId).filter((other) => other.session.stream.isOpen)
    if (same.length >= MAX_SESSIONS_PER_PEER)
      same[0].leave(`it takes ${MAX_SESSIONS_PER_PEER} sessions with one peer, which is the limit`)
    const open = [...this.neighbours].filter((other) => other.session.stream.isOpen)
    const { admit, evict } = makeRoom(open, (other) => other.standing, session.remote.isNeedy || this.isNeedy)
    if (!admit || evict !== undefined) this.gossip.sendAway(evict?.session ?? session)
    if (!admit) return 'full'
    const neighbour = new ModelSession(session, this)
    this.neighbours.add(neighbour)
    if (this.content !== undefined && !this.isWithheld) neighbour.start(this.content)
    neighbour.listen()
    await session.stream.gone
    return neighbour.ending
  }

  /** Takes the manifest from this machine or from a peer, whichever has it first. */
  adopt(manifest: Manifest): Promise<Content> {
    this.#adopting ??= this.#makeContent(manifest)
    return this.#adopting
  }

  /** Resolves once the manifest is here and some peer has been met. */
  async firstSource(signal: AbortSignal | undefined, isQuiet = false): Promise<void> {
    throwIfAborted(signal)
    if (!this.#hasSource) await this.#wait.wait(signal, isQuiet)
  }

  /** Ends `isWithheld`. */
  show(): void {
    if (!this.isWithheld) return
    this.isWithheld = false
    if (this.content !== undefined) for (const neighbour of this.neighbours) neighbour.start(this.content)
    this.#advance()
  }

  async close(): Promise<void> {
    this.#isClosed = true
    clearInterval(this.#timer)
    this.context.bases.delete(this.#asBase as Base)
    for (const part of [this.contacts, this.#search, this.bitswapPeers]) part.close()
    const closed = new TensorSwapError('CLOSED', 'the model has been closed')
    this.#wait.settle(closed)
    this.content?.fetcher.failAll(closed)
    const leaving = [...this.neighbours].map((neighbour) => {
      neighbour.leave('it no longer has the model open')
      return neighbour.session.stream.gone
    })
    await Promise.all([...leaving, this.content?.localBlocks.clear(), this.context.pool.dropModel(this.modelId)])
  }

  /** With no neighbour, it is a partner that has shown the root. */
  met(neighbour?: ModelSession): void {
    this.#hasMetAnyone = true
    if (neighbour === undefined) this.show()
    this.#advance()
  }

  received(id: string, transport: Transport, bytes: number): void {
    const from = this.context.roster.get(id)?.place ?? NOWHERE
    for (const tally of [this.tally, this.context.bytes])
      countReceived(tally, transport, bytes, from, this.context.settings.place)
  }

  manifestPart(neighbour: ModelSession, part: ManifestPart): void {
    if (this.#request?.stream !== neighbour.session.stream) return
    try {
      const manifest = this.#request.take(part)
      if (manifest === undefined) return
      this.#request = undefined
      this.adopt(manifest).catch((error) => this.#wait.settle(asTensorSwapError(error)))
      this.show()
    } catch (error) {
      const { code, message } = asTensorSwapError(error)
      this.ban(neighbour.session.remoteId, neighbour.name, code, message)
    }
  }

  sentBadBlock({ session, name }: ModelSession, block: number): void {
    const file = this.content && fileOf(this.content.manifest, block)
    const problem = `it sent a block of ${file} that failed its hash, and was dropped`
    this.context.settings.onWarning(`${name}: ${problem}`)
    this.ban(session.remoteId, name, 'BAD_BLOCK', problem, block)
  }

  ban(id: string, name: string, code: ErrorCode, problem: string, badBlock?: number): void {
    forgetOldest(this.#banned.add(id))
    this.peerErrors.note(name, code, problem)
    const record = this.context.roster.get(id)
    record?.health.failed(performance.now(), true)
    if (record !== undefined) record.isBanned = true
    for (const neighbour of this.#sessionsWith(id)) neighbour.leave('the session was dropped', badBlock)
    this.bitswapPeers.dismiss(id)
  }

  laneBroke({ session: { remoteId } }: ModelSession): void {
    forgetOldest(this.#laneFailures.set(remoteId, (this.#laneFailures.get(remoteId) ?? 0) + 1))
  }

  left(neighbour: ModelSession): void {
    this.neighbours.delete(neighbour)
    this.gossip.left(neighbour)
    this.departures.left(neighbour)
    if (this.#request?.stream === neighbour.session.stream) this.#request = undefined
    this.#advance()
  }

  get #hasSource(): boolean {
    return this.content !== undefined && this.#hasMetAnyone && !this.isWithheld
  }

  #sessionsWith(id: string): ModelSession[] {
    return [...this.neighbours].filter(({ session }) => session.remoteId === id)
  }

  async #makeContent(manifest: Manifest): Promise<Content> {
    const changed = (gained: number[], lost: number[], whyLost: string): void => {
      for (const neighbour of this.neighbours) {
        neighbour.retract(lost, whyLost)
        neighbour.announcer?.gained(gained)
      }
    }
    const { context, modelId, peerErrors } = this
    const content = await makeContent(manifest, { context, modelId, peerErrors, changed })
    this.content = content
    const holding = (): Holding | undefined => (this.isWithheld ? undefined : content.localBlocks.wholes[0])
    this.#asBase = { manifest, keys: [baseKeyOf(this.secret, this.root)], holding }
    if (!this.#isClosed) context.bases.add(this.#asBase)
    this.bitswapPeers.start(content)
    if (this.isWithheld) return content
    this.#request = undefined
    for (const neighbour of this.neighbours) neighbour.start(content)
    this.#advance()
    return content
  }

  /** Asks for the manifest if nobody is sending it, and wakes those who waited for it. */
  #advance(): void {
    if (this.#hasSource) this.#wait.settle()
    else if (this.#request === undefined && (this.#adopting === undefined || this.isWithheld)) {
      const from = [...this.neighbours].find(({ hasManifest, session }) => hasManifest && session.stream.isOpen)
      if (from !== undefined) this.#request = new ManifestRequest(from.session.stream, this.root)
    }
  }

  #tick(now: number, elapsedMs: number): void {
    for (const neighbour of this.neighbours) neighbour.tick(now, elapsedMs)
    const { isHeldUp } = this.context.pool
    this.bitswapPeers.tick(now, isHeldUp ? 0 : elapsedMs)
    if (this.#isWanting) this.#seek(now)
    const isHopeless = this.#isAlone && this.contacts.areHopeless && this.#search.isExhausted
    this.#tickWait(elapsedMs, isHopeless)
    if (this.content === undefined) return
    const { fetcher } = this.content
    const isWorthFinding = fetcher.holdsAll || (fetcher.holdsAny && now - this.#madeAt > ANNOUNCE_AFTER_MS)
    if (isWorthFinding && !this.isWithheld) this.#search.announce(now)
    this.departures.review(this.content)
    fetcher.scheduler.tick(now, isHeldUp)
    if (isHopeless) fetcher.scheduler.giveUpOnLost()
    else if (fetcher.scheduler.isStarved && this.bitswapPeers.size === 0 && this.#search.isExhausted)
      giveUpOnWithdrawn(fetcher, [...this.neighbours], this.contacts)
    fetcher.pollSoon()
  }

  #seek(now: number): void {
    const { isNeedy } = this
    const count = dialsWanted(this.neighbours.size + this.contacts.dialingCount, isNeedy)
    if (count === 0) return
    this.#search.seek(now, isNeedy)
    this.gossip.seek(now)
    this.contacts.widen(count)
  }

  #tickWait(elapsedMs: number, isHopeless: boolean): void {
    const { settings, finder } = this.context
    const request = this.#request
    if (request !== undefined && request.tick(elapsedMs) > settings.timeoutMs / 2) {
      const sender = [...this.neighbours].find(({ session }) => session.stream === request.stream)
      sender?.drop('TIMEOUT', 'it did not send the manifest')
    }
    this.#wait.tick(elapsedMs, {
      manifestBytes: Math.max(request?.receivedBytes ?? 0, this.bitswapPeers.manifestBytes),
      hasMetAnyone: this.#hasMetAnyone,
      knowsAnyone: this.contacts.size + finder.nearby.size > 0 || finder.hasRouters,
      isHopeless,
    })
  }
}
