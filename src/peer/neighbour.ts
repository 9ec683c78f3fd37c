import type { Manifest } from '../dag/manifest.js'
import { type ErrorCode, TensorSwapError } from '../errors.js'
import type { Request } from '../exchange/ledger.js'
import { decodeRuns, encodeRuns, flagged } from '../exchange/runs.js'
import type { Source } from '../exchange/source.js'
import type { Session } from '../net/admission.js'
import { Lanes, type Transport } from '../net/lanes.js'
import { MAX_MESSAGE_BYTES } from '../net/message-stream.js'
import { contactToWire } from '../net/ticket.js'
import type { ManifestPart, Message } from '../net/wire.js'
import type { Delivery } from '../net/worker-messages.js'
import type { ModelTable } from '../store/holding.js'
import type { Context } from './context.js'
import type { Departures } from './departures.js'
import type { Fetcher, Sink, Supplier } from './fetcher.js'
import type { Gossip } from './gossip.js'
import { sendManifest } from './manifest-transfer.js'
import type { Stock } from './stock.js'
import { peerName, spelledDuration, type Troubles } from './troubles.js'
import { Uploader } from './uploader.js'

const PING_EVERY_MS = 5000
/** Far longer than the timeout, because a consumer that computes on its main thread answers no ping meanwhile. */
const IDLE_LIMIT_MS = 300_000
/** The most that a frame adds to each of its blocks. */
const FRAMING_BYTES = 12
/** So many blocks fit in one message however they are scattered. */
const BLOCKS_PER_MESSAGE = 262_144
const MAX_MS_LEFT = 2 ** 31 - 1

/** What a swarm has once its manifest is known. */
export interface Content {
  manifest: Manifest
  model: ModelTable
  stock: Stock
  fetcher: Fetcher
  /** Set for each block that is served. */
  offered: Uint8Array
}

/** The swarm, as a neighbour sees it. */
export interface Neighbourhood {
  readonly context: Context
  readonly modelId: number
  readonly troubles: Troubles
  readonly gossip: Gossip
  readonly departures: Departures
  /** The neighbour has shown that it has the manifest. */
  met(neighbour: Neighbour): void
  manifestPart(neighbour: Neighbour, part: ManifestPart): void
  sentBadBlock(neighbour: Neighbour, block: number): void
  laneBroke(neighbour: Neighbour): void
  left(neighbour: Neighbour): void
}

/** One session about one model, in both directions. */
export class Neighbour implements Supplier {
  readonly session: Session
  readonly name: string
  readonly lanes: Lanes
  hasManifest = false
  readonly #swarm: Neighbourhood
  #live: (Content & { source: Source<Sink>; uploader: Uploader }) | undefined
  /** News of its blocks that came before our manifest. */
  #early: Message[] = []
  #earlyBytes = 0
  #unannounced: number[] = []
  #hasSentManifest = false
  /** How much it may still send. */
  #creditBytes = 0
  #roundTripMs: number | undefined
  #ping = { id: 0, sentAt: 0 }
  #idleMs = 0

  constructor(session: Session, swarm: Neighbourhood) {
    const { context, modelId } = swarm
    this.session = session
    this.name = peerName(session.name, session.remoteId)
    this.#swarm = swarm
    this.lanes = new Lanes({
      session,
      modelId,
      pool: context.pool,
      listener: context.host.lanes,
      roundTripMs: () => this.#roundTripMs ?? 0,
      heard: (bytes, transport, delivery) => this.#heard(bytes, transport, delivery),
      ready: (unsent, fault) => {
        if (fault !== undefined) this.#live?.stock.report(fault)
        if (unsent.length > 0) this.#live?.uploader.retry(unsent)
        else this.#live?.uploader.pump()
      },
      fellBack: (reason) => {
        if (!context.settings.lanes) return
        context.warnOnce('lanes', `no lane to ${session.name} (${reason}); using the slower libp2p stream`)
      },
      broke: (reason, badBlock) => this.#laneBroke(reason, badBlock),
    })
    this.#sendPing(performance.now())
    session.stream.send({ here: contactToWire(context.host.contact) })
  }

  /** What it has and how it has performed. Undefined until the manifest is known. */
  get source(): Source<Sink> | undefined {
    return this.#live?.source
  }

  listen(): void {
    this.session.stream.listen({
      message: (message) => this.#receive(message),
      closed: (reason) => {
        this.lanes.close()
        this.#live?.fetcher.removeSupplier(this.#live.source)
        this.#swarm.troubles.note(this.name, 'UNREACHABLE', reason)
        this.#swarm.left(this)
      },
    })
  }

  /** Starts the exchange of blocks. The first `have`, even an empty one, says that we have the manifest. */
  start(content: Content): void {
    const { stream } = this.session
    if (!stream.isOpen) return
    const uploader = new Uploader({ ...content, context: this.#swarm.context, stream, lanes: this.lanes })
    this.#live = { ...content, uploader, source: content.fetcher.addSupplier(this) }
    this.#live.source.roundTripMs = this.#roundTripMs ?? 0
    this.sendRuns(flagged(content.offered), (runs) => ({ have: { runs } }))
    try {
      for (const message of this.#early.splice(0)) this.#receive(message)
    } catch (error) {
      this.drop('PROTOCOL_ERROR', (error as Error).message)
    }
  }

  /** A peer that has everything is not told: it will ask for nothing. */
  announce(gained: number[]): void {
    if (this.#live === undefined) return
    for (const block of gained) this.#unannounced.push(block)
    if (this.#unannounced.length === 0 || this.#live.source.hasAll) return
    const { offered } = this.#live
    const blocks = this.#unannounced.splice(0).filter((block) => offered[block])
    this.sendRuns(
      blocks.sort((a, b) => a - b),
      (runs) => ({ have: { runs } }),
    )
  }

  retract(lost: number[], reason: string): void {
    if (this.#live === undefined || lost.length === 0) return
    this.#live.uploader.cancel(lost)
    this.sendRuns(lost, (runs) => ({ lost: { runs, reason } }))
  }

  request(request: Request<Sink>): void {
    const { stream } = this.session
    if (request.type === 'cancel') {
      stream.send({ cancel: { runs: encodeRuns(request.blocks) } })
      return
    }
    const { blocks, priority, msLeft, order, rerank } = request.want
    if (!rerank)
      for (const block of blocks) this.#creditBytes += (this.#live?.model.lengths[block] ?? 0) + FRAMING_BYTES
    const left = Number.isFinite(msLeft) ? Math.max(-1, Math.min(Math.floor(msLeft), MAX_MS_LEFT)) : undefined
    stream.send({ want: { runs: encodeRuns(blocks), priority, msLeft: left, order, rerank } })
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
    this.#idleMs += elapsedMs
    if (now - this.#ping.sentAt > PING_EVERY_MS) this.#sendPing(now)
    if (this.#idleMs > IDLE_LIMIT_MS) this.drop('TIMEOUT', 'it answers no ping')
  }

  /** Ends the session because of something that the other side did. */
  drop(code: ErrorCode, problem: string, badBlock?: number): void {
    this.#swarm.troubles.note(this.name, code, problem)
    this.leave('the session was dropped', badBlock)
  }

  leave(reason: string, badBlock?: number): void {
    this.session.stream.send({ goodbye: { reason, badBlock } })
    this.session.stream.close(reason)
  }

  sendRuns(blocks: number[], message: (runs: Uint8Array<ArrayBuffer>) => Partial<Message>): void {
    for (let at = 0; at === 0 || at < blocks.length; at += BLOCKS_PER_MESSAGE) {
      this.session.stream.send(message(encodeRuns(blocks.slice(at, at + BLOCKS_PER_MESSAGE))))
    }
  }

  #sendPing(now: number): void {
    this.#ping = { id: this.#ping.id + 1, sentAt: now }
    this.session.stream.send({ ping: this.#ping.id })
  }

  /** Queues only ever add to a round trip, so a low sample is believed at once and a high one slowly. */
  #receivePong(id: number): void {
    if (id !== this.#ping.id) return
    const sampleMs = performance.now() - this.#ping.sentAt
    this.#roundTripMs = Math.min(sampleMs, (this.#roundTripMs ?? sampleMs) * 1.25 + 0.1)
    if (this.#live !== undefined) this.#live.source.roundTripMs = this.#roundTripMs
  }

  #receive(message: Message): void {
    const { stream } = this.session
    this.#idleMs = 0
    if (message.ping !== undefined) stream.send({ pong: message.ping })
    else if (message.pong !== undefined) this.#receivePong(message.pong)
    else if (message.laneOffer !== undefined) this.lanes.receiveOffer(message.laneOffer)
    else if (message.noLane !== undefined) this.lanes.receiveNoLane(message.noLane.slice(0, 200))
    else if (message.frames !== undefined) this.lanes.receiveFrames(message.frames)
    else if (message.manifestPart !== undefined) this.#swarm.manifestPart(this, message.manifestPart)
    else if (message.here !== undefined) this.#swarm.gossip.introduced(this, message.here)
    else if (message.peers !== undefined) this.#swarm.gossip.told(this, message.peers.peers)
    else if (message.release) this.#swarm.departures.releasedBy(this)
    else if (message.leaving) {
      this.#swarm.departures.askedBy(this)
      if (this.#live !== undefined) this.#swarm.departures.review(this.#live)
    } else if (message.goodbye !== undefined) {
      const { reason, badBlock } = message.goodbye
      if (badBlock !== undefined && this.#live?.offered[badBlock]) this.#live.fetcher.recheck(badBlock)
      stream.close(`it left: ${reason}`)
    } else if (this.#live !== undefined) this.#receiveAboutBlocks(message, this.#live)
    else if (message.have ?? message.lost ?? message.spread) {
      this.#earlyBytes += FRAMING_BYTES + ((message.have ?? message.lost ?? message.spread)?.runs.length ?? 0)
      if (this.#earlyBytes > 4 * MAX_MESSAGE_BYTES) throw new TensorSwapError('LIMIT_EXCEEDED', 'too many haves')
      this.#early.push(message)
    }
    if (message.have === undefined || this.hasManifest) return
    this.hasManifest = true
    this.#swarm.met(this)
  }

  #receiveAboutBlocks(message: Message, live: Content & { source: Source<Sink>; uploader: Uploader }): void {
    const { manifest, fetcher, source, uploader } = live
    const blocksOf = ({ runs }: { runs: Uint8Array }): number[] => decodeRuns(runs, manifest.blockCount)
    if (message.want !== undefined) {
      const blocks = blocksOf(message.want)
      if (fetcher.holdsAll) this.#swarm.gossip.asked(this, blocks, manifest.blockCount)
      uploader.want({
        ...message.want,
        blocks,
        msLeft: message.want.msLeft ?? Number.POSITIVE_INFINITY,
      })
    } else if (message.cancel !== undefined) {
      uploader.cancel(blocksOf(message.cancel))
    } else if (message.have !== undefined) {
      fetcher.scheduler.gained(source, blocksOf(message.have))
      fetcher.pollSoon()
    } else if (message.spread !== undefined) {
      for (const block of blocksOf(message.spread)) source.spread.add(block)
    } else if (message.lost !== undefined) {
      if (message.lost.reason !== '') this.#swarm.troubles.note(this.name, 'SOURCE_CHANGED', message.lost.reason)
      fetcher.scheduler.lost(source, blocksOf(message.lost))
      fetcher.pollSoon()
      this.announce([])
    } else if (message.manifestRequest && !this.#hasSentManifest) {
      this.#hasSentManifest = true
      void sendManifest(this.session.stream, manifest)
    }
  }

  #heard(bytes: number, transport: Transport, delivery: Delivery | undefined): void {
    this.#creditBytes -= bytes
    if (this.#creditBytes < 0) this.drop('PROTOCOL_ERROR', 'it sent more than was asked for')
    if (this.#live === undefined) return
    const { fetcher, model, source } = this.#live
    if (bytes > 0) fetcher.scheduler.heard(source, bytes, performance.now())
    if (delivery === undefined) return
    const payloadBytes = delivery.blocks.reduce((sum, block) => sum + model.lengths[block], 0)
    fetcher.wireBytes[transport] += payloadBytes
    this.#swarm.context.bytes.received += payloadBytes
    if (this.session.stream.isOpen) this.#swarm.troubles.forgetPassing()
    fetcher.deliver(source, delivery)
  }

  #laneBroke(reason: string, badBlock: number | undefined): void {
    if (badBlock !== undefined) {
      this.#swarm.sentBadBlock(this, badBlock)
      return
    }
    // A peer that leaves closes its lanes too, and its goodbye, which says why, may be a moment behind.
    const timer = setTimeout(
      () => {
        if (!this.session.stream.isOpen) return
        this.#swarm.laneBroke(this)
        this.drop('UNREACHABLE', `a lane broke (${reason})`)
      },
      100 + (this.#roundTripMs ?? 0),
    )
    timer.unref()
  }
}
