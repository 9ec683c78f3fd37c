import { BLOCK_BYTES } from '../dag/cut.js'
import { LANES_FEATURE } from '../host/names.js'
import type { LaneListener } from '../lane/listener.js'
import { MainThreadLane } from '../lane/main-thread-lane.js'
import { LaneNegotiation } from '../lane/negotiation.js'
import type { OpenCommand, PortCommand, PortEvent } from '../lane/port.js'
import { LaneMessage } from '../lane/wire.js'
import type { Session } from '../session/admission.js'
import type { Handlers } from '../session/message-stream.js'
import { BATCH_BYTES, type Fault } from '../store/blocks/block-io.js'
import type { CodingPlan, Delivery, LaneEvent } from '../worker/messages.js'
import type { LanePort, WorkerPool } from '../worker/pool.js'

/** How long the first blocks of a session wait for a lane before they start on the stream. */
const GRACE_MS = 1000
/** A further lane is opened when each carries this much, which is a fair share of a core... */
const BUSY_LANE_BYTES_PER_MS = 150_000
/** ...or has this much in flight, which nears the limit of one TCP connection's buffers. */
const FULL_PIPE_BYTES = 1.5 * BLOCK_BYTES
/** One send is worked on while the next waits. Each is sized to take about `SEND_MS`, so an urgent block waits little. */
const SENDS_IN_FLIGHT = 2
const SEND_MS = 12
const MAX_SEND_BYTES = 4 * BATCH_BYTES

export type Transport = 'lane' | 'stream' | 'bitswap'

export interface BlockLanesOptions {
  session: Session
  modelId: number
  pool: WorkerPool
  listener: LaneListener
  roundTripMs(): number
  heard(bytes: number, transport: Transport, delivery: Delivery | undefined): void
  sending(bytes: number): void
  /** There is room to send more. `unsent` are blocks of the last send that could not be read. */
  ready(unsent: number[], fault?: Fault): void
  /** Blocks are going over the stream although this side would use lanes. */
  fellBack(reason: string): void
  /** A lane has ended, perhaps with blocks inside, so the session must end too. */
  broke(reason: string, badBlock: number | undefined): void
}

/** A lane, or the stream in its place, as a sender sees it. */
class Outlet {
  /** How much the next send should hold. */
  sendBytes = BLOCK_BYTES
  readonly #port: LanePort
  readonly #onFeed: (bytes: number) => void
  readonly #sends: number[] = []
  #startedAt = 0

  constructor(port: LanePort, onFeed: (bytes: number) => void) {
    this.#port = port
    this.#onFeed = onFeed
  }

  get load(): number {
    return this.#sends.length
  }

  post(command: PortCommand): void {
    if (command.type === 'feed') this.#onFeed(command.bytes.length)
    this.#port.post(command)
  }

  send(holdingId: number, blocks: number[], bytes: number, coding: CodingPlan | undefined): void {
    if (this.#sends.push(bytes) === 1) this.#startedAt = performance.now()
    this.#port.post({ type: 'send', holdingId, blocks, coding })
  }

  /** Returns the bytes of the send that has ended. */
  sent(): number {
    const bytes = this.#sends.shift() ?? 0
    const now = performance.now()
    const fitting = (bytes * SEND_MS) / Math.max(now - this.#startedAt, 0.1)
    if (fitting >= 2 * this.sendBytes) this.sendBytes = Math.min(2 * this.sendBytes, MAX_SEND_BYTES)
    else if (fitting < this.sendBytes / 2) this.sendBytes = Math.max(this.sendBytes / 2, BLOCK_BYTES)
    this.#startedAt = now
    return bytes
  }
}

/**
 * How one session's blocks travel: on lanes, and on the session's stream while there is none. An idle session can let
 * its lanes rest, which closes them until blocks are wanted again.
 */
export class BlockLanes {
  /** The owner of the session registers these with its stream. */
  readonly handlers: Handlers<LaneMessage> = {
    laneOffer: (offer) => this.#negotiate()?.receiveOffer(offer),
    noLane: (reason) => this.#negotiation?.receiveNoLane(reason),
    frames: (bytes) => this.#isClosed || this.#useStream().feed(bytes),
    restLanes: (count) => this.#receiveRest(count),
  }
  readonly #options: BlockLanesOptions
  /** Undefined while the lanes rest, or are off. */
  #negotiation: LaneNegotiation<Outlet> | undefined
  readonly #lanes: Outlet[] = []
  /** Lanes that have been put to rest. They may still deliver blocks, and their end is no failure. */
  readonly #retired = new Set<Outlet>()
  #restCount = 0
  #stream: MainThreadLane<Outlet> | undefined
  #grace: NodeJS.Timeout | undefined
  #movedBytes = 0
  #tickedAt = performance.now()
  #hasGivenUp: boolean
  #isClosed = false

  constructor(options: BlockLanesOptions) {
    this.#options = options
    this.#hasGivenUp = !options.session.features.has(LANES_FEATURE)
    if (this.#negotiate() !== undefined) this.#grace = setTimeout(() => this.#endGrace(), GRACE_MS)
  }

  get count(): number {
    return this.#lanes.length
  }

  get failure(): string | undefined {
    if (this.#negotiation !== undefined) return this.#negotiation.failure
    return this.#hasGivenUp ? 'they are off, or have kept breaking' : undefined
  }

  /** Whether a lane has opened, or both directions have been given up. */
  get isSettled(): boolean {
    return this.#lanes.length > 0 || this.#restCount > 0 || this.#hasGivenUp
  }

  /** Where the next blocks should go. Undefined until `ready`, if all are busy. */
  freeOutlet(): Outlet | undefined {
    this.wake()
    if (this.#isClosed || (this.#lanes.length === 0 && this.#grace !== undefined)) return undefined
    const outlets = this.#lanes.length > 0 ? this.#lanes : [this.#useStream().port]
    const outlet = outlets.reduce((best, other) => (other.load < best.load ? other : best))
    return outlet.load < SENDS_IN_FLIGHT ? outlet : undefined
  }

  /**
   * Closes the lanes. Call it only while this end awaits no block. The other end first answers that it has stopped
   * using them, so that it does not take their end for a failure.
   */
  rest(): void {
    if (this.#isClosed || this.#lanes.length === 0 || this.#lanes.some(({ load }) => load > 0)) return
    this.#retire()
  }

  /** Starts to open lanes again after a rest. Blocks take the stream until one is open. */
  wake(): void {
    this.#negotiate()
  }

  /** Opens a further lane when those that are open are the limit. */
  tick(now: number): void {
    const perLane = this.#movedBytes / (now - this.#tickedAt) / this.#lanes.length
    this.#movedBytes = 0
    this.#tickedAt = now
    if (this.#lanes.length === 0 || this.#lanes.length >= this.#options.pool.maxThreads) return
    if (perLane > BUSY_LANE_BYTES_PER_MS || perLane * this.#options.roundTripMs() > FULL_PIPE_BYTES)
      this.#negotiation?.addLane()
  }

  close(): void {
    this.#isClosed = true
    clearTimeout(this.#grace)
    this.#negotiation?.close()
    for (const lane of [...this.#lanes, ...this.#retired]) lane.post({ type: 'close' })
    this.#stream?.close()
  }

  #negotiate(): LaneNegotiation<Outlet> | undefined {
    if (this.#negotiation !== undefined || this.#hasGivenUp || this.#isClosed) return this.#negotiation
    const { session, listener, pool, roundTripMs } = this.#options
    this.#negotiation = new LaneNegotiation({
      session,
      listener,
      roundTripMs,
      keyCount: pool.maxThreads,
      open: (command, onEvent) => this.#open('lane', command, onEvent),
      opened: (lane) => {
        this.#lanes.push(lane)
        this.#endGrace()
      },
      failed: () => {
        this.#hasGivenUp = true
        this.#endGrace()
      },
    })
    return this.#negotiation
  }

  #retire(): void {
    this.#closeRetired()
    for (const lane of this.#lanes.splice(0)) this.#retired.add(lane)
    this.#negotiation?.close()
    this.#negotiation = undefined
    this.#hasGivenUp = false
    this.#options.session.stream.send(LaneMessage, { restLanes: ++this.#restCount })
  }

  /** A count above this end's is a request. The same count is the answer, or a request that has crossed this end's. */
  #receiveRest(count: number): void {
    if (count === this.#restCount) this.#closeRetired()
    else if (count > this.#restCount && this.#negotiation !== undefined && !this.#isClosed) this.#retire()
  }

  #closeRetired(): void {
    for (const lane of this.#retired) lane.post({ type: 'close' })
  }

  #endGrace(): void {
    clearTimeout(this.#grace)
    this.#grace = undefined
    this.#options.ready([])
  }

  #open(transport: Transport, command: OpenCommand, onEvent: (event: PortEvent) => void): Outlet {
    const { pool, modelId, heard, sending, ready, broke } = this.#options
    const received = (bytes: number, delivery?: Delivery): void => {
      this.#movedBytes += bytes
      // Even after the session has ended, these blocks are verified and on the disk.
      heard(bytes, transport, delivery)
    }
    const port = pool.openLane({ ...command, modelId }, (event: LaneEvent) => {
      // The main thread counts the bytes that it feeds, so that a flood is seen before it piles up behind a busy worker.
      if (event.type === 'heard') received(command.type === 'mainThread' ? 0 : event.bytes, event.delivery)
      else if (event.type === 'sending') sending(event.bytes)
      else if (event.type === 'sent') {
        this.#movedBytes += outlet.sent()
        ready(event.unsent, event.fault)
      } else onEvent(event)
      if (event.type !== 'closed') return
      const wasInUse = !this.#isClosed && (transport === 'stream' || this.#lanes.includes(outlet))
      this.#retired.delete(outlet)
      if (wasInUse || event.badBlock !== undefined) broke(event.reason, event.badBlock)
    })
    const outlet = new Outlet(port, received)
    return outlet
  }

  #useStream(): MainThreadLane<Outlet> {
    const { session, fellBack } = this.#options
    const isWaking = this.#restCount > 0 && !this.#hasGivenUp
    if (this.#lanes.length === 0 && !isWaking) fellBack(this.failure ?? 'none has opened yet')
    this.#stream ??= new MainThreadLane((command, onEvent) => this.#open('stream', command, onEvent), {
      write: (bytes) => session.stream.sendFrames(bytes),
      close: () => {},
    })
    return this.#stream
  }
}
