import { LANES_FEATURE } from '../host/names.js'
import { LaneCount } from '../lane/lane-count.js'
import type { LaneListener } from '../lane/listener.js'
import { MainThreadLane } from '../lane/main-thread-lane.js'
import { LaneNegotiation } from '../lane/negotiation.js'
import type { OpenCommand, PortEvent } from '../lane/port.js'
import { LaneMessage } from '../lane/wire.js'
import type { Session } from '../session/admission.js'
import type { Handlers } from '../session/message-stream.js'
import type { Fault } from '../store/blocks/block-io.js'
import type { Delivery, LaneEvent } from '../worker/messages.js'
import type { WorkerPool } from '../worker/pool.js'
import { Outlet } from './outlet.js'

/** How long the first blocks of a session wait for a lane before they start on the stream. */
const GRACE_MS = 1000
/** A fast link would leave a thread idle for a whole tick, so the end of a send brings the count forward to this. */
const EARLY_COUNT_MS = 25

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

/**
 * How one session's blocks travel: on lanes, and on the session's stream while there is none. An idle session can let
 * its lanes rest, which closes them until blocks are wanted again.
 */
export class BlockLanes {
  /** The owner of the session registers these with its stream. */
  readonly handlers: Handlers<LaneMessage> = {
    laneOffer: (offer) => this.#negotiate()?.receiveOffer(offer),
    noLane: (reason) => this.#negotiation?.receiveNoLane(reason),
    wantLanes: (count) => this.#negotiation?.receiveWant(count),
    moreLanes: (offer) => this.#negotiation?.receiveMore(offer),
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
  #laneCount: LaneCount
  /** Blocks are waiting for a lane. No event tells when a slow lane's socket has drained, so each tick looks. */
  #isWaiting = false
  #countedAt = performance.now()
  #hasGivenUp: boolean
  #isClosed = false

  constructor(options: BlockLanesOptions) {
    this.#options = options
    this.#laneCount = new LaneCount(options.pool.maxThreads)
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
    const outlets = this.#lanes.length > 0 ? this.#lanes.slice(0, this.#laneCount.wanted) : [this.#useStream().port]
    const times = outlets.map((outlet) => outlet.deliveryMs(outlets.length > 1))
    const soonestMs = Math.min(...times)
    this.#isWaiting = !Number.isFinite(soonestMs)
    return this.#isWaiting ? undefined : outlets[times.indexOf(soonestMs)]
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

  tick(now: number): void {
    this.#countLanes(now)
    if (!this.#isWaiting || Math.min(this.#lanes.length, this.#laneCount.wanted) < 2) return
    this.#isWaiting = false
    this.#options.ready([])
  }

  close(): void {
    this.#isClosed = true
    clearTimeout(this.#grace)
    this.#negotiation?.close()
    for (const lane of [...this.#lanes, ...this.#retired]) lane.post({ type: 'close' })
    this.#stream?.close()
  }

  /** Opens further lanes when those that this end sends on are the limit. */
  #countLanes(now: number): void {
    const laneCount = this.#laneCount
    const readings = this.#lanes.map(({ gauge }) => gauge.read()).slice(0, laneCount.wanted)
    laneCount.tick(now - this.#countedAt, readings, this.#options.roundTripMs())
    this.#countedAt = now
    if (this.#lanes.length > 0 && this.#lanes.length < laneCount.wanted) this.#negotiation?.grow(laneCount.wanted)
  }

  #negotiate(): LaneNegotiation<Outlet> | undefined {
    if (this.#negotiation !== undefined || this.#hasGivenUp || this.#isClosed) return this.#negotiation
    const { session, listener, roundTripMs } = this.#options
    this.#negotiation = new LaneNegotiation({
      session,
      listener,
      roundTripMs,
      firstCount: 1,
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
    this.#laneCount = new LaneCount(this.#options.pool.maxThreads)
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
    // Even after the session has ended, these blocks are verified and on the disk.
    const received = (bytes: number, delivery?: Delivery): void => heard(bytes, transport, delivery)
    const port = pool.openLane({ ...command, modelId }, (event: LaneEvent) => {
      if (event.type === 'open') outlet.gauge.fd = event.fd
      else if (event.type === 'closed') outlet.gauge.fd = undefined
      // The main thread counts the bytes that it feeds, so that a flood is seen before it piles up behind a busy worker.
      if (event.type === 'heard') received(command.type === 'mainThread' ? 0 : event.bytes, event.delivery)
      else if (event.type === 'sending') sending(event.bytes)
      else if (event.type === 'sent') {
        outlet.sent()
        const now = performance.now()
        if (this.#laneCount.wanted < pool.maxThreads && now - this.#countedAt >= EARLY_COUNT_MS) this.#countLanes(now)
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
