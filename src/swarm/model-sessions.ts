import { LRUCache } from 'lru-cache'
import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, type ErrorCode } from '../errors.js'
import type { Ending } from '../exchange/dial-plan.js'
import type { ExchangeAction, NeighbourAction } from '../exchange/exchange.js'
import type { Neighbour } from '../exchange/neighbour.js'
import type { Contact } from '../host/address.js'
import { LANES_FEATURE } from '../host/names.js'
import type { Session } from '../session/admission.js'
import { tell } from '../session/peer-lists.js'
import { GoodbyeMessage } from '../session/wire.js'
import type { Base } from './bases.js'
import { codingFeatures } from './coding.js'
import { type Content, fileOf } from './content.js'
import { ManifestDownload } from './manifest-transfer.js'
import { ModelSession, type SessionModel, type SessionPeer } from './model-session.js'
import type { SessionReport } from './report.js'
import { STANDBY_FEATURE, type Standby } from './standby.js'
import type { ManifestPart } from './wire.js'

/** A peer's new session may come before its old one is known to be dead. Past this many, the oldest is ended. */
const MAX_SESSIONS_PER_PEER = 4
/** After this many lanes to one peer have broken or gone silent, its blocks take the stream. */
const MAX_LANE_FAILURES = 2
/** In a provisional swarm the sender may have changed its mind about a block's hash while the want was on its way. */
const EXCUSED_BAD_BLOCKS = 4
/** Ids cost nothing to make, so only the latest peers that were banned or lost lanes are remembered. */
const MAX_MARKED_PEERS = 4096

export interface ModelSessionsOptions {
  root: CID
  peer: SessionPeer & { readonly settings: { onWarning(message: string): void } }
  model: SessionModel
  standby: Standby
  /** What standby links call this model. */
  tag: string
  /** Something has happened, so the timer is needed for a while. */
  active(): void
  /** A neighbour has shown that it has the manifest. */
  met(): void
  learned(contact: Contact): void
  gotManifest(manifest: Manifest): void
  sessionEnded(): void
}

/** Drives one model's exchange with real sessions: it admits them, and carries out the exchange's actions on them. */
export class ModelSessions {
  readonly #options: ModelSessionsOptions
  readonly #sessions = new Map<Neighbour, ModelSession>()
  readonly #marks = new LRUCache<string, { isBanned?: true; laneFailures?: number; badBlocks?: number }>({
    maxSize: MAX_MARKED_PEERS,
    sizeCalculation: () => 1,
  })
  #content: Content | undefined
  #download: { from: ModelSession; manifest: ManifestDownload } | undefined
  #released: PromiseWithResolvers<void> | undefined

  constructor(options: ModelSessionsOptions) {
    this.#options = options
  }

  get size(): number {
    return this.#sessions.size
  }

  /** How much has come of the manifest that is on its way. */
  get manifestBytes(): number {
    return this.#download?.manifest.receivedBytes ?? 0
  }

  has(peerId: string): boolean {
    return this.#with(peerId).length > 0
  }

  hasReaders(withinMs: number): boolean {
    const now = performance.now()
    return [...this.#sessions.keys()].some((each) => !each.source?.hasAll && each.quietMs(now) < withinMs)
  }

  isBanned(peerId: string): boolean {
    return !!this.#marks.peek(peerId)?.isBanned
  }

  featuresFor(peerId: string): string[] {
    const { peer, standby } = this.#options
    const mayUseLanes = peer.settings.lanes && (this.#marks.peek(peerId)?.laneFailures ?? 0) < MAX_LANE_FAILURES
    return [
      ...(mayUseLanes ? [LANES_FEATURE] : []),
      ...codingFeatures(peer.settings.compress),
      ...(standby.hasRoomFor(peerId) ? [STANDBY_FEATURE] : []),
    ]
  }

  report(): SessionReport[] {
    return [...this.#sessions].map(([{ source }, { name, lanes }]) => ({
      name,
      roundTripMs: source?.roundTripMs ?? 0,
      has: source?.has,
      heldBlocks: source?.count ?? 0,
      lanes: { count: lanes.count, isSettled: lanes.isSettled, failure: lanes.failure },
    }))
  }

  /** Resolves when the session has ended or, if this peer has parked it, when it is woken. */
  async join(session: Session, isNeedy: boolean): Promise<Ending> {
    const { peer, model, standby, learned, sessionEnded } = this.#options
    const id = session.remoteId
    const same = this.#with(id).filter(({ isOpen }) => isOpen)
    if (same.length >= MAX_SESSIONS_PER_PEER) {
      same[0].leave(`it takes ${MAX_SESSIONS_PER_PEER} sessions with one peer, which is the limit`)
      model.exchange.remove(same[0].neighbour)
    }
    const neighbour = model.exchange.add(id, isNeedy || session.remote.isNeedy, performance.now())
    if (neighbour === undefined) {
      this.#sendAway(session)
      return 'full'
    }
    const joined: ModelSession = new ModelSession(session, neighbour, peer, model, {
      changed: () => this.changed(),
      learned,
      manifestPart: (part) => void this.#receiveManifestPart(joined, part),
      badBlock: (block) => this.#receivedBadBlock(joined, block),
      laneFailed: () => {
        const marks = this.#marks.peek(id)
        this.#marks.set(id, { ...marks, laneFailures: (marks?.laneFailures ?? 0) + 1 })
      },
      parked: (tag) => joined.handOver((idle) => standby.accept(tag, idle)),
      ended: () => {
        this.#sessions.delete(neighbour)
        model.exchange.remove(neighbour)
        if (this.#download?.from === joined) this.#download = undefined
        sessionEnded()
        this.changed()
      },
    })
    this.#sessions.set(neighbour, joined)
    if (this.#content !== undefined) joined.start(this.#content)
    this.changed()
    return joined.listen()
  }

  /** Starts the exchange of blocks, with the sessions that there are and with later ones. */
  start(content: Content): void {
    const { model, inventory, fetcher } = content
    this.#content = content
    this.#download = undefined
    this.#options.model.exchange.start({ lengths: model.lengths, inventory, scheduler: fetcher.scheduler })
    for (const session of this.#sessions.values()) session.start(content)
    this.changed()
  }

  /** Asks a neighbour for the manifest, unless one has been asked already. */
  seekManifest(): void {
    const { model, root } = this.#options
    const asked = model.exchange.seekManifest()
    const from = asked && this.#sessions.get(asked)
    if (from === undefined) return
    this.#download = { from, manifest: new ManifestDownload(from.session.stream, root, model.isProvisional) }
    this.changed()
  }

  /** Tells every neighbour which base this peer can apply deltas to. Resolves once all have answered. */
  async offerBase(base: Base | undefined): Promise<void> {
    await Promise.all([...this.#sessions.values()].map(({ coding }) => coding.offer(base)))
  }

  /** Tells the scheduler again how good a source each neighbour is. */
  rate(): void {
    for (const session of this.#sessions.values()) session.rate()
  }

  askToLeave(): Promise<void> {
    this.#released ??= Promise.withResolvers()
    const { promise } = this.#released
    this.#options.model.exchange.askToLeave()
    this.changed()
    return promise
  }

  /** Ends the sessions with a peer, and takes no more from it. `badBlock` is the block that it should check. */
  ban(id: string, name: string, code: ErrorCode, problem: string, badBlock?: number): void {
    const { peer, model } = this.#options
    this.#marks.set(id, { isBanned: true })
    model.peerErrors.note(name, code, problem)
    const record = peer.roster.get(id)
    record?.health.failed(performance.now(), true)
    if (record !== undefined) record.isBanned = true
    for (const session of this.#with(id)) session.leave('the session was dropped', badBlock)
  }

  /** Call it after the exchange has been told of something, to carry out what follows. */
  changed(): void {
    this.#options.active()
    this.#act()
  }

  tick(now: number, elapsedMs: number): void {
    const { model, standby, tag } = this.#options
    if (this.#download?.manifest.hasGrown()) model.exchange.manifestProgressed(false)
    model.exchange.tick(now, elapsedMs)
    this.#act()
    for (const session of this.#sessions.values()) {
      const mayPark = session.isParkable(now) && standby.hasRoomFor(session.session.remoteId)
      if (mayPark) session.handOver((idle) => standby.park(tag, idle))
      else session.tick(now, elapsedMs)
    }
  }

  /** Resolves when every session has closed. */
  async close(): Promise<void> {
    const sessions = [...this.#sessions.values()]
    for (const session of sessions) session.leave('it no longer has the model open')
    await Promise.all(sessions.map(({ session }) => session.stream.gone))
  }

  #with(peerId: string): ModelSession[] {
    return [...this.#sessions.values()].filter(({ session }) => session.remoteId === peerId)
  }

  #act(): void {
    const { exchange } = this.#options.model
    for (let action = exchange.nextAction(); action !== undefined; action = exchange.nextAction())
      this.#carryOut(action)
  }

  #carryOut(action: ExchangeAction<Contact>): void {
    if (action.type === 'schedule') this.#content?.fetcher.pollSoon()
    else if (action.type === 'met') this.#options.met()
    else if (action.type === 'released') {
      this.#released?.resolve()
      this.#released = undefined
    } else {
      const session = this.#sessions.get(action.neighbour)
      if (session !== undefined) this.#carryOutOn(session, action)
    }
  }

  #carryOutOn(to: ModelSession, action: NeighbourAction<Contact>): void {
    if (action.type === 'send') to.send(action.message)
    else if (action.type === 'upload') to.upload()
    else if (action.type === 'introduce') tell(to.session, action.contacts)
    else if (action.type === 'sendManifest') to.sendManifest()
    else if (action.type === 'evict') this.#sendAway(to.session)
    else if (action.type === 'drop') to.drop(action.code, action.problem)
    else this.#options.model.peerErrors.note(to.name, 'SOURCE_CHANGED', action.reason)
  }

  /** Ends a session for which there is no room, and says where else to go. */
  #sendAway(session: Session): void {
    tell(session, this.#options.model.exchange.contactsFor(session.remoteId))
    session.stream.send(GoodbyeMessage, { goodbye: { reason: 'it has all the neighbours that it takes', full: true } })
    session.stream.close('there was no room for it')
  }

  async #receiveManifestPart(from: ModelSession, part: ManifestPart): Promise<void> {
    const download = this.#download
    if (download?.from !== from) return
    try {
      const checking = download.manifest.take(part)
      if (checking === undefined) return
      const manifest = await checking
      if (this.#download !== download) return
      this.#download = undefined
      this.#options.model.exchange.manifestProgressed(true)
      this.#options.gotManifest(manifest)
    } catch (error) {
      const { code, message } = asTensorSwapError(error)
      this.ban(from.session.remoteId, from.name, code, message)
    }
  }

  #receivedBadBlock(from: ModelSession, block: number): void {
    const { session, name } = from
    const marks = this.#marks.peek(session.remoteId)
    const vouchers = this.#content?.provisional?.vouchers
    const badBlocks = (marks?.badBlocks ?? 0) + Number(!vouchers?.wasDoubted(block))
    if (vouchers !== undefined && badBlocks <= EXCUSED_BAD_BLOCKS) {
      this.#marks.set(session.remoteId, { ...marks, badBlocks })
      from.leave('one of its blocks had another hash here', block)
      return
    }
    const file = this.#content && fileOf(this.#content.manifest, block)
    const problem = `it sent a block of ${file} that failed its hash, and was dropped`
    this.#options.peer.settings.onWarning(`${name}: ${problem}`)
    this.ban(session.remoteId, name, 'BAD_BLOCK', problem, block)
  }
}
