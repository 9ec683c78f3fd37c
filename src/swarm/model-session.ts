import { type ErrorCode, grouped, messageOf, TensorSwapError } from '../errors.js'
import type { Request } from '../exchange/ledger.js'
import type { Standing } from '../exchange/neighbours.js'
import { decodeRuns } from '../exchange/runs.js'
import { MAX_WANTED_BLOCKS } from '../exchange/send-queue.js'
import type { Source } from '../exchange/source.js'
import { UNHEALTHY_TIER } from '../exchange/source.js'
import { tierOf } from '../exchange/zones.js'
import type { Session } from '../session/admission.js'
import type { Ending } from '../session/contacts.js'
import { Heartbeat } from '../session/heartbeat.js'
import { peerName, spelledDuration } from '../session/peer-errors.js'
import { spelledCap } from '../session/reach.js'
import { Message } from '../session/wire.js'
import type { Delivery } from '../worker/messages.js'
import { Announcer } from './announcer.js'
import { BlockLanes, type Transport } from './block-lanes.js'
import { Coding } from './coding.js'
import type { Content } from './content.js'
import { Downloader } from './downloader.js'
import type { Sink, Supplier } from './fetcher.js'
import { sendManifest } from './manifest-transfer.js'
import type { Neighbourhood } from './neighbourhood.js'
import { type ByteCounts, countSent } from './report.js'
import { Uploader } from './uploader.js'

const PING_EVERY_MS = 5000
/** Far longer than the timeout, because a consumer that computes on its main thread answers no ping meanwhile. */
const IDLE_LIMIT_MS = 300_000
const MAX_EARLY_BYTES = 16 * 2 ** 20
/** What keeping a message costs, beyond its runs. */
const KEEPING_BYTES = 256

type Live = Content & { source: Source<Sink>; uploader: Uploader; downloader: Downloader }

/** One session about one model, in both directions. */
export class ModelSession implements Supplier {
  readonly session: Session
  readonly name: string
  readonly lanes: BlockLanes
  readonly coding: Coding
  /** The blocks whose file, it says, has changed. */
  readonly withdrawn = new Set<number>()
  hasManifest = false
  ending: Ending
  /** Undefined until the manifest is known. */
  announcer: Announcer | undefined
  readonly #heartbeat: Heartbeat
  readonly #swarm: Neighbourhood & { tally: ByteCounts }
  #live: Live | undefined
  /** News of its blocks that came before our manifest. */
  #early: Uint8Array[] = []
  #earlyBytes = 0
  #hasSentManifest = false
  readonly #joinedAt = performance.now()
  /** When a block last moved, either way. */
  #movedAt = this.#joinedAt
  #hasDelivered = false

  constructor(session: Session, swarm: Neighbourhood & { tally: ByteCounts }) {
    const { context, modelId } = swarm
    this.session = session
    this.name = peerName(session.name, session.remoteId)
    this.#swarm = swarm
    this.lanes = new BlockLanes({
      session,
      modelId,
      pool: context.pool,
      listener: context.host.lanes,
      roundTripMs: () => this.#heartbeat.roundTripMs,
      heard: (bytes, transport, delivery) => this.#heard(bytes, transport, delivery),
      sending: (bytes) => this.#sent(bytes),
      ready: (unsent, fault) => {
        if (fault !== undefined) this.#live?.localBlocks.report(fault)
        if (unsent.length > 0) this.#live?.uploader.retry(unsent)
        else this.#live?.uploader.pump()
      },
      fellBack: (reason) => {
        if (!context.settings.lanes) return
        context.warnOnce('lanes', `no lane to ${session.name} (${reason}); using the slower libp2p stream`)
      },
      broke: (reason, badBlock) => this.#laneBroke(reason, badBlock),
    })
    this.#heartbeat = new Heartbeat(session, context, PING_EVERY_MS)
    this.coding = new Coding(session, context)
  }

  /** What it has and how it has performed. Undefined until the manifest is known. */
  get source(): Source<Sink> | undefined {
    return this.#live?.source
  }

  get standing(): Standing {
    const now = performance.now()
    const isSpent = this.#live?.source.hasAll === true && this.#live.fetcher.holdsAll
    return { ageMs: now - this.#joinedAt, idleMs: now - this.#movedAt, isSpent }
  }

  listen(): void {
    this.session.stream.listen({
      message: (message) => this.#receive(message),
      closed: (reason) => {
        this.lanes.close()
        this.#live?.fetcher.removeSupplier(this.#live.source)
        const { cap } = this.session
        this.#swarm.peerErrors.note(this.name, 'UNREACHABLE', reason, false)
        if (cap !== undefined) this.#swarm.peerErrors.note(this.name, 'LIMIT_EXCEEDED', spelledCap(cap))
        this.#swarm.left(this)
      },
    })
  }

  /** Starts the exchange of blocks. */
  start(content: Content): void {
    const { stream } = this.session
    if (!stream.isOpen) return
    const uploader = new Uploader({
      ...content,
      stream,
      lanes: this.lanes,
      plan: () => this.coding.planFor(content.manifest),
    })
    if (content.fetcher.base !== undefined) void this.coding.offer(content.fetcher.base)
    const source = content.fetcher.addSupplier(this, this.#heartbeat.record.health.bytesPerMs)
    this.#live = { ...content, uploader, source, downloader: new Downloader(stream, content.model.lengths) }
    this.rate()
    this.announcer = new Announcer(stream, content, source.has)
    try {
      for (const bytes of this.#early.splice(0)) this.#receive(Message.decode(bytes))
    } catch (error) {
      this.drop('PROTOCOL_ERROR', messageOf(error))
    }
  }

  retract(lost: number[], reason: string): void {
    if (this.#live === undefined || lost.length === 0) return
    this.#live.uploader.cancel(lost)
    this.announcer?.lost(lost, reason)
  }

  request(request: Request<Sink>): void {
    this.#live?.downloader.request(request)
  }

  silent(): void {
    if (this.lanes.count > 0) this.#swarm.laneBroke(this)
    this.drop(
      'TIMEOUT',
      `it took wants and sent nothing for ${spelledDuration(this.#swarm.context.settings.timeoutMs / 2)}, which is half the timeout`,
    )
  }

  tick(now: number, elapsedMs: number): void {
    this.lanes.tick(now)
    this.announcer?.flush()
    this.#heartbeat.tick(now, elapsedMs)
    this.coding.tick(!!this.source?.flights.size)
    if (this.#hasDelivered && this.#live) this.#heartbeat.record.health.delivered(this.#live.source.bytesPerMs)
    this.#hasDelivered = false
    this.rate()
    if (this.#heartbeat.quietMs > IDLE_LIMIT_MS) this.drop('TIMEOUT', 'it answers no ping')
  }

  /** Ends the session because of something that the other side did. */
  drop(code: ErrorCode, problem: string): void {
    this.#swarm.peerErrors.note(this.name, code, problem)
    this.#heartbeat.record.health.failed(performance.now(), code !== 'UNREACHABLE')
    this.leave('the session was dropped')
  }

  leave(reason: string, badBlock?: number): void {
    this.session.stream.send({ goodbye: { reason, badBlock } })
    this.session.stream.close(reason)
  }

  /** Tells the scheduler what is known of the peer as a source. */
  rate(): void {
    if (this.#live === undefined || !this.session.stream.isOpen) return
    const { fetcher, source } = this.#live
    const { health, place } = this.#heartbeat.record
    const isHealthy = health.isHealthy(performance.now())
    // Within a zone, one that can send deltas comes first.
    const lacksBase = fetcher.base !== undefined && !this.coding.otherHasBase
    const penalty = lacksBase ? 0.5 : this.#swarm.spared.has(this.session.remoteId) ? 0.25 : 0
    const tier = isHealthy ? tierOf(place, this.#swarm.context.settings.place) + penalty : UNHEALTHY_TIER
    source.roundTripMs = this.#heartbeat.roundTripMs
    if (tier !== source.tier) fetcher.scheduler.setTier(source, tier)
  }

  #sent(bytes: number): void {
    const { bytes: tally, settings } = this.#swarm.context
    this.#movedAt = performance.now()
    for (const each of [this.#swarm.tally, tally]) countSent(each, bytes, settings.place, this.#heartbeat.record.place)
  }

  #receive(message: Message): void {
    const { stream } = this.session
    if (this.#heartbeat.receive(message) || this.coding.receive(message)) this.rate()
    else if (message.morePeers) this.#swarm.gossip.tellOfOthers(this.session)
    else if (message.laneOffer !== undefined) this.lanes.handlers.laneOffer(message.laneOffer)
    else if (message.noLane !== undefined) this.lanes.handlers.noLane(message.noLane)
    else if (message.frames !== undefined) this.lanes.handlers.frames(message.frames)
    else if (message.manifestPart !== undefined) this.#swarm.manifestPart(this, message.manifestPart)
    else if (message.here !== undefined) this.#swarm.gossip.introduced(this, message.here)
    else if (message.peers !== undefined) this.#swarm.gossip.told(this, message.peers.peers)
    else if (message.release) this.#swarm.departures.releasedBy(this)
    else if (message.leaving) {
      this.#swarm.departures.askedBy(this)
      if (this.#live !== undefined) this.#swarm.departures.review(this.#live)
    } else if (message.goodbye !== undefined) {
      const { reason, badBlock, full } = message.goodbye
      if (full) this.ending = 'full'
      if (badBlock !== undefined && this.#live?.offered[badBlock]) this.#live.fetcher.recheck(badBlock)
      stream.close(`it left: ${reason}`)
    } else if (this.#live !== undefined) this.#receiveAboutBlocks(message, this.#live)
    else if (message.have ?? message.lost ?? message.spread) this.#keepEarly(message)
    if (message.have === undefined || this.hasManifest) return
    this.hasManifest = true
    this.#swarm.met(this)
  }

  #keepEarly({ have, lost, spread }: Message): void {
    const bytes = new Uint8Array(Message.encode({ have, lost, spread }))
    this.#early.push(bytes)
    this.#earlyBytes += KEEPING_BYTES + bytes.length
    if (this.#earlyBytes <= MAX_EARLY_BYTES) return
    throw new TensorSwapError('LIMIT_EXCEEDED', `early haves are over the limit of ${grouped(MAX_EARLY_BYTES)} bytes`)
  }

  #receiveAboutBlocks(message: Message, live: Live): void {
    const { manifest, fetcher, source, uploader } = live
    const blocksOf = ({ runs }: { runs: Uint8Array }): number[] => decodeRuns(runs, manifest.blockCount)
    if (message.want !== undefined) {
      const blocks = decodeRuns(message.want.runs, manifest.blockCount, MAX_WANTED_BLOCKS)
      if (fetcher.holdsAll) this.#swarm.gossip.asked(this, blocks, manifest.blockCount)
      uploader.want({
        ...message.want,
        blocks,
        msLeft: message.want.msLeft ?? Number.POSITIVE_INFINITY,
      })
    } else if (message.cancel !== undefined) {
      uploader.cancel(blocksOf(message.cancel))
    } else if (message.have !== undefined) {
      const blocks = blocksOf(message.have)
      if (this.withdrawn.size > 0) for (const block of blocks) this.withdrawn.delete(block)
      fetcher.scheduler.gained(source, blocks)
      fetcher.pollSoon()
    } else if (message.spread !== undefined) {
      for (const block of blocksOf(message.spread)) source.spread.add(block)
    } else if (message.lost !== undefined) {
      if (message.lost.reason !== '') this.#swarm.peerErrors.note(this.name, 'SOURCE_CHANGED', message.lost.reason)
      const blocks = blocksOf(message.lost)
      if (message.lost.reason !== '') for (const block of blocks) this.withdrawn.add(block)
      fetcher.scheduler.lost(source, blocks)
      fetcher.pollSoon()
      this.announcer?.flush(true)
    } else if (message.manifestRequest && !this.#hasSentManifest) {
      this.#hasSentManifest = true
      void sendManifest(this.session.stream, manifest)
    }
  }

  #heard(bytes: number, transport: Transport, delivery: Delivery | undefined): void {
    this.#heartbeat.heard()
    const wasAsked = this.#live?.downloader.take(bytes) ?? bytes === 0
    if (!wasAsked) this.drop('PROTOCOL_ERROR', 'it sent more than was asked for')
    if (this.#live === undefined) return
    const { fetcher, model, source } = this.#live
    if (bytes > 0) fetcher.scheduler.heard(source, bytes, performance.now())
    if (delivery === undefined) return
    const payloadBytes = delivery.blocks.reduce((sum, block) => sum + model.lengths[block], 0)
    const { bytes: wireBytes = payloadBytes, failedDeltas = [] } = delivery.coded ?? {}
    // The scheduler's windows are in plain bytes, so its rate must be too.
    if (payloadBytes > wireBytes) fetcher.saved(source, payloadBytes - wireBytes)
    this.#swarm.received(this.session.remoteId, transport, wireBytes)
    if (failedDeltas.length > 0 && !this.coding.deltasFailed(failedDeltas))
      this.drop('PROTOCOL_ERROR', 'it sent a delta again that had failed')
    for (const block of failedDeltas) fetcher.scheduler.received(source, block, () => false)
    this.#movedAt = performance.now()
    this.#hasDelivered = true
    if (this.session.stream.isOpen) this.#swarm.peerErrors.forgetPassing()
    fetcher.deliver(source, delivery)
  }

  #laneBroke(reason: string, badBlock: number | undefined): void {
    if (badBlock !== undefined) {
      this.#swarm.sentBadBlock(this, badBlock)
      return
    }
    // A peer that leaves closes its lanes too, and its goodbye, which says why, may be a moment behind.
    const timer = setTimeout(() => {
      if (!this.session.stream.isOpen) return
      this.#swarm.laneBroke(this)
      this.drop('UNREACHABLE', `a lane broke (${reason})`)
    }, 100 + this.#heartbeat.roundTripMs)
    timer.unref()
  }
}
