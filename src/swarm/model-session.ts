import type { Manifest } from '../dag/manifest.js'
import { type ErrorCode, TensorSwapError } from '../errors.js'
import type { Ending } from '../exchange/dial-plan.js'
import type { Exchange } from '../exchange/exchange.js'
import type { Request } from '../exchange/ledger.js'
import type { Message, MessageBodies, MessageKind, Runs } from '../exchange/messages.js'
import type { Neighbour } from '../exchange/neighbour.js'
import { IDLE_MS } from '../exchange/neighbours.js'
import { encodeRuns } from '../exchange/runs.js'
import { type Source, UNHEALTHY_TIER } from '../exchange/source.js'
import { tierOf } from '../exchange/zones.js'
import type { Contact } from '../host/address.js'
import type { LaneListener } from '../lane/listener.js'
import { LaneMessage } from '../lane/wire.js'
import type { Session } from '../session/admission.js'
import { Heartbeat, type HeartbeatPeer } from '../session/heartbeat.js'
import { type PeerErrors, peerName, spelledDuration } from '../session/peer-errors.js'
import { onPeers } from '../session/peer-lists.js'
import { spelledCap } from '../session/reach.js'
import { type Goodbye, GoodbyeMessage, PeersMessage } from '../session/wire.js'
import type { Delivery } from '../worker/messages.js'
import type { Base } from './bases.js'
import { BlockLanes, type Transport } from './block-lanes.js'
import { Coding, type CodingPeer } from './coding.js'
import type { Content } from './content.js'
import type { Sink, Supplier } from './fetcher.js'
import { byHolding } from './local-blocks.js'
import { sendManifest } from './manifest-transfer.js'
import type { Provisional } from './provisional/provisional.js'
import type { Traffic } from './report.js'
import { type IdleStream, QUIET_LIMIT_MS, STANDBY_FEATURE } from './standby.js'
import {
  CodingMessage,
  ExchangeMessage,
  ManifestMessage,
  type ManifestPart,
  OriginMessage,
  StandbyMessage,
} from './wire.js'

const PING_EVERY_MS = 5000

/** What a session needs of the local peer. */
export type SessionPeer = HeartbeatPeer &
  CodingPeer & {
    readonly settings: { readonly lanes: boolean; readonly timeoutMs: number }
    readonly lanes: LaneListener
    warnOnce(topic: string, message: string): void
  }

/** What all the sessions of one model share. */
export interface SessionModel {
  readonly modelId: number
  readonly isProvisional: boolean
  readonly exchange: Exchange<Contact>
  readonly peerErrors: PeerErrors
  readonly traffic: Traffic
  readonly bases: ReadonlySet<Base>
  /** The ids of peers that are asked only for what no other peer of their zone has. */
  readonly spared: ReadonlySet<string>
}

export interface SessionEvents {
  /** The exchange has been told of something, and may have actions to carry out. */
  changed(): void
  learned(contact: Contact): void
  manifestPart(part: ManifestPart): void
  badBlock(block: number): void
  laneFailed(): void
  /** The other peer has parked the model with this tag, and keeps this session's stream as its standby link. */
  parked(tag: string): void
  ended(): void
}

/** Joins one neighbour in the exchange to its stream and its lanes, in both directions. */
export class ModelSession implements Supplier {
  readonly session: Session
  readonly neighbour: Neighbour
  readonly name: string
  readonly lanes: BlockLanes
  readonly coding: Coding
  readonly #peer: SessionPeer
  readonly #model: SessionModel
  readonly #events: SessionEvents
  readonly #heartbeat: Heartbeat
  readonly #ended = Promise.withResolvers<Ending>()
  /** Undefined until the manifest is known. */
  #started: (Content & { source: Source<Sink> }) | undefined
  #contact: Contact | undefined
  #ending: Ending
  #hasEnded = false
  #hasDelivered = false

  constructor(session: Session, neighbour: Neighbour, peer: SessionPeer, model: SessionModel, events: SessionEvents) {
    this.session = session
    this.neighbour = neighbour
    this.name = peerName(session.name, session.remoteId)
    this.#peer = peer
    this.#model = model
    this.#events = events
    this.lanes = new BlockLanes({
      session,
      modelId: model.modelId,
      pool: peer.pool,
      listener: peer.lanes,
      roundTripMs: () => this.#heartbeat.roundTripMs,
      heard: (bytes, transport, delivery) => this.#heard(bytes, transport, delivery),
      sending: (bytes) => {
        neighbour.moved(performance.now())
        model.traffic.sent(bytes, this.#heartbeat.record.place)
      },
      ready: (unsent, fault) => {
        if (fault !== undefined) this.#started?.localBlocks.report(fault)
        if (unsent.length > 0) neighbour.retryUploads(unsent, performance.now())
        this.upload()
        events.changed()
      },
      fellBack: (reason) => {
        if (!peer.settings.lanes) return
        peer.warnOnce('lanes', `no lane to ${session.name} (${reason}); using the slower libp2p stream`)
      },
      broke: (reason, badBlock) => (badBlock === undefined ? this.#laneBroke(reason) : events.badBlock(badBlock)),
    })
    this.#heartbeat = new Heartbeat(session, peer, PING_EVERY_MS, {
      changed: () => this.rate(),
      located: (contact) => {
        this.#contact ??= contact
        model.exchange.located(neighbour, contact)
        events.changed()
      },
    })
    this.coding = new Coding(session, peer, model, () => this.rate())
  }

  get isOpen(): boolean {
    return !this.#hasEnded && this.session.stream.isOpen
  }

  /** Whether this end should park the session. That is up to the end that dialled, which can dial again. */
  isParkable(now: number): boolean {
    const { isDialer, features } = this.session
    return isDialer && features.has(STANDBY_FEATURE) && this.neighbour.isSpent && this.#isIdle(now) && this.isOpen
  }

  /** Starts to read messages, and resolves when the session has ended. */
  listen(): Promise<Ending> {
    const { session, neighbour } = this
    const { stream } = session
    const pass =
      <Kind extends MessageKind>(kind: Kind) =>
      (body: MessageBodies[Kind]): void => {
        this.#model.exchange.receive(neighbour, kind, body, performance.now())
        this.#events.changed()
      }
    const have = pass('have')
    stream.on(ExchangeMessage, {
      manifestRequest: pass('manifestRequest'),
      have: (body) => {
        if (this.#model.isProvisional && body.runs.length > 0)
          throw new TensorSwapError('PROTOCOL_ERROR', 'it announced blocks without their hashes')
        have(body)
        this.#started?.provisional?.meet(neighbour)
      },
      lost: pass('lost'),
      spread: pass('spread'),
      want: pass('want'),
      cancel: pass('cancel'),
      leaving: pass('leaving'),
      release: pass('release'),
      morePeers: pass('morePeers'),
    })
    if (this.#model.isProvisional) this.#listenForVouchers(have)
    stream.on(LaneMessage, this.lanes.handlers)
    stream.on(ManifestMessage, { manifestPart: this.#events.manifestPart })
    stream.on(CodingMessage, this.coding.handlers)
    stream.on(GoodbyeMessage, { goodbye: (goodbye) => this.#receiveGoodbye(goodbye) })
    onPeers(session, this.#events.learned)
    if (!session.isDialer && session.features.has(STANDBY_FEATURE))
      stream.on(StandbyMessage, { park: this.#events.parked, wake: () => {} })
    stream.listen((reason) => {
      const { peerErrors } = this.#model
      peerErrors.note(this.name, 'UNREACHABLE', reason, false)
      if (session.cap !== undefined) peerErrors.note(this.name, 'LIMIT_EXCEEDED', spelledCap(session.cap))
      this.#end(stream.gone.then(() => this.#ending))
    })
    return this.#ended.promise
  }

  /** Starts the exchange of blocks. */
  start(content: Content): void {
    if (!this.isOpen) return
    if (content.fetcher.base !== undefined) void this.coding.offer(content.fetcher.base)
    const source = content.fetcher.addSupplier(this, this.#heartbeat.record.health.bytesPerMs)
    this.#started = { ...content, source }
    this.rate()
    content.provisional?.addNeighbour(this.neighbour, this.session.stream, this.name)
    this.#model.exchange.startNeighbour(this.neighbour, source)
    content.provisional?.meet(this.neighbour)
  }

  send(message: Message): void {
    const provisional = this.#started?.provisional
    if (provisional !== undefined && 'have' in message) provisional.sendHave(this.neighbour, message.have.runs)
    else this.session.stream.send(ExchangeMessage, message)
  }

  sendManifest(): void {
    void sendManifest(this.session.stream, this.#started?.manifest as Manifest)
  }

  /** Hands the lanes as many of the wanted blocks as they have room for. */
  upload(): void {
    if (this.#started === undefined) return
    const { manifest, model: table, localBlocks } = this.#started
    while (this.neighbour.hasUploads) {
      const outlet = this.lanes.freeOutlet()
      if (outlet === undefined) return
      const taken = this.neighbour.takeUploads(outlet.sendBytes, performance.now())
      for (const [holding, blocks] of byHolding(taken, (block) => localBlocks.servedFrom(block))) {
        const bytes = blocks.reduce((sum, block) => sum + table.lengths[block], 0)
        if (holding === undefined) this.neighbour.retract(blocks, '')
        else outlet.send(holding.id, blocks, bytes, this.coding.planFor(manifest))
      }
    }
  }

  request(request: Request<Sink>): void {
    this.lanes.wake()
    this.neighbour.request(request, performance.now())
    this.#events.changed()
  }

  silent(): void {
    if (this.lanes.count > 0) this.#events.laneFailed()
    const waited = spelledDuration(this.#peer.settings.timeoutMs / 2)
    this.drop('TIMEOUT', `it took wants and sent nothing for ${waited}, which is half the timeout`)
  }

  tick(now: number, elapsedMs: number): void {
    const source = this.#started?.source
    if (this.#isIdle(now)) this.lanes.rest()
    this.lanes.tick(now)
    this.#heartbeat.tick(now, elapsedMs)
    this.coding.tick(!!source?.flights.size, source?.hasAll === false && !this.#isIdle(now) && this.isOpen)
    if (this.#hasDelivered && source) this.#heartbeat.record.health.delivered(source.bytesPerMs)
    this.#hasDelivered = false
    this.rate()
    if (this.#heartbeat.quietMs > QUIET_LIMIT_MS) this.drop('TIMEOUT', 'it answers no ping')
  }

  /** Tells the scheduler how good a source the other peer is. */
  rate(): void {
    if (this.#started === undefined || !this.isOpen) return
    const { fetcher, source } = this.#started
    const { health, place } = this.#heartbeat.record
    const isHealthy = health.isHealthy(performance.now())
    // Within a zone, a peer that can send deltas comes first.
    const lacksBase = fetcher.base !== undefined && !this.coding.otherHasBase
    const penalty = lacksBase ? 0.5 : this.#model.spared.has(this.session.remoteId) ? 0.25 : 0
    source.laneCount = this.lanes.count
    source.roundTripMs = this.#heartbeat.roundTripMs
    fetcher.scheduler.setTier(source, isHealthy ? tierOf(place, this.#peer.settings.place) + penalty : UNHEALTHY_TIER)
  }

  /** Ends the session because of something that the other peer did. */
  drop(code: ErrorCode, problem: string): void {
    this.#model.peerErrors.note(this.name, code, problem)
    this.#heartbeat.record.health.failed(performance.now(), code !== 'UNREACHABLE')
    this.leave('the session was dropped')
  }

  leave(reason: string, badBlock?: number): void {
    if (this.#hasEnded) return
    this.session.stream.send(GoodbyeMessage, { goodbye: { reason, badBlock } })
    this.session.stream.close(reason)
  }

  /** Ends the session, but leaves its stream open for `take`. `listen` then resolves with what `take` returns. */
  handOver(take: (idle: IdleStream) => Promise<Ending> | undefined): void {
    const { session } = this
    const families = [
      ExchangeMessage,
      LaneMessage,
      ManifestMessage,
      CodingMessage,
      GoodbyeMessage,
      PeersMessage,
      OriginMessage,
    ]
    for (const family of families) session.stream.off(family)
    this.#heartbeat.listener = {}
    this.#end(take({ session, heartbeat: this.#heartbeat, contact: this.#contact }))
  }

  #listenForVouchers(have: (body: Runs) => void): void {
    const provisional = (): Provisional => {
      if (this.#started?.provisional !== undefined && this.neighbour.hasManifest) return this.#started.provisional
      throw new TensorSwapError('PROTOCOL_ERROR', 'it named blocks before both ends had the manifest')
    }
    this.session.stream.on(OriginMessage, {
      vouch: (vouch) => have({ runs: encodeRuns(provisional().receiveVouch(this.neighbour, vouch)) }),
      claims: (claims) => provisional().receiveClaims(this.neighbour, claims),
    })
  }

  #isIdle(now: number): boolean {
    return this.neighbour.quietMs(now) >= IDLE_MS
  }

  #end(ending: Promise<Ending> | undefined): void {
    if (this.#hasEnded) return
    this.#hasEnded = true
    this.lanes.close()
    this.coding.close()
    this.#started?.provisional?.removeNeighbour(this.neighbour)
    this.#started?.fetcher.removeSupplier(this.#started.source)
    this.#events.ended()
    this.#ended.resolve(ending)
  }

  #receiveGoodbye({ reason, badBlock, full }: Goodbye): void {
    if (full) this.#ending = 'full'
    if (badBlock !== undefined && this.#started?.inventory.has[badBlock]) this.#started.fetcher.recheck(badBlock)
    this.session.stream.close(`it left: ${reason}`)
  }

  #heard(bytes: number, transport: Transport, delivery: Delivery | undefined): void {
    const now = performance.now()
    this.#heartbeat.heard()
    if (!this.neighbour.heard(bytes, now)) this.drop('PROTOCOL_ERROR', 'it sent more than was asked for')
    if (this.#started === undefined || delivery === undefined) return
    const { fetcher, model: table, source } = this.#started
    const payloadBytes = delivery.blocks.reduce((sum, block) => sum + table.lengths[block], 0)
    const { bytes: wireBytes = payloadBytes, failedDeltas = [] } = delivery.coded ?? {}
    // The scheduler's windows are in plain bytes, so its rate must be too.
    if (payloadBytes > wireBytes) fetcher.saved(source, payloadBytes - wireBytes)
    this.#model.traffic.received(transport, wireBytes, this.#heartbeat.record.place)
    if (failedDeltas.length > 0 && !this.coding.deltasFailed(failedDeltas))
      this.drop('PROTOCOL_ERROR', 'it sent a delta again that had failed')
    for (const block of failedDeltas) fetcher.scheduler.received(source, block, () => false)
    this.neighbour.moved(now)
    this.#hasDelivered = true
    if (this.isOpen) this.#model.peerErrors.forgetPassing()
    fetcher.deliver(source, delivery)
  }

  #laneBroke(reason: string): void {
    // A peer that leaves closes its lanes too, and its goodbye, which says why, may be a moment behind.
    const timer = setTimeout(() => {
      if (!this.isOpen) return
      this.#events.laneFailed()
      this.drop('UNREACHABLE', `a lane broke (${reason})`)
    }, 100 + this.#heartbeat.roundTripMs)
    timer.unref()
  }
}
