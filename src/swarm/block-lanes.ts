import { BLOCK_BYTES } from '../dag/cut.js'
import { LANES_FEATURE } from '../host/names.js'
import type { Invitation, LaneListener } from '../lane/listener.js'
import { laneAddress } from '../lane/offer.js'
import type { Session } from '../session/admission.js'
import type { LaneKey, LaneOffer } from '../session/wire.js'
import { BATCH_BYTES, type Fault } from '../store/blocks/block-io.js'
import { laneOverSocket, type MainThreadLane, openMainThreadLane } from '../worker/main-thread-lane.js'
import type { CodingPlan, Delivery, LaneEvent } from '../worker/messages.js'
import type { LanePort, WorkerPool } from '../worker/pool.js'

/** How long blocks wait for a lane before they start on the stream. */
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
  readonly port: LanePort
  readonly #sends: number[] = []
  #startedAt = 0

  constructor(port: LanePort) {
    this.port = port
  }

  get load(): number {
    return this.#sends.length
  }

  send(holdingId: number, blocks: number[], bytes: number, coding: CodingPlan | undefined): void {
    if (this.#sends.push(bytes) === 1) this.#startedAt = performance.now()
    this.port.post({ type: 'send', holdingId, blocks, coding })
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

/** How one session's blocks travel: it opens lanes in whichever direction works, and uses the stream until one does. */
export class BlockLanes {
  readonly #options: BlockLanesOptions
  readonly #lanes: Outlet[] = []
  /** Lanes whose handshake is under way, from either end. */
  readonly #dialing = new Set<LanePort>()
  #stream: { lane: MainThreadLane; outlet: Outlet } | undefined
  #ownKeys: LaneKey[] | undefined
  #offer: LaneOffer | undefined
  #failure: string | undefined
  #grace: NodeJS.Timeout | undefined
  #movedBytes = 0
  #tickedAt = performance.now()
  #hasGivenUp = false
  #isClosed = false

  constructor(options: BlockLanesOptions) {
    this.#options = options
    if (!options.session.features.has(LANES_FEATURE)) {
      this.#hasGivenUp = true
      this.#failure = 'they are off, or have kept breaking'
      return
    }
    this.#grace = setTimeout(() => this.#endGrace(), GRACE_MS)
    // The side that was dialled is known to be reachable, so its port is tried first.
    if (!options.session.isDialer) this.#makeOffer()
  }

  get count(): number {
    return this.#lanes.length
  }

  get failure(): string | undefined {
    return this.#failure
  }

  /** Whether a lane is open, or both directions have been given up. */
  get isSettled(): boolean {
    return this.#lanes.length > 0 || this.#hasGivenUp
  }

  /** Where the next blocks should go. Undefined until `ready`, if all are busy. */
  freeOutlet(): Outlet | undefined {
    if (this.#isClosed || (this.#lanes.length === 0 && this.#grace !== undefined)) return undefined
    const outlets = this.#lanes.length > 0 ? this.#lanes : [this.#useStream().outlet]
    const outlet = outlets.reduce((best, other) => (other.load < best.load ? other : best))
    return outlet.load < SENDS_IN_FLIGHT ? outlet : undefined
  }

  receiveOffer(offer: LaneOffer): void {
    if (this.#offer !== undefined || !this.#options.session.features.has(LANES_FEATURE)) return
    this.#offer = offer
    this.#dial()
  }

  receiveNoLane(reason: string): void {
    this.#failure = this.#failure === undefined ? reason : `${this.#failure}, and from the other end ${reason}`
    this.#hasGivenUp = true
    this.#endGrace()
  }

  receiveFrames(bytes: Uint8Array): void {
    this.#useStream().lane.feed(bytes)
  }

  /** Opens a further lane when those that are open are the limit. */
  tick(now: number): void {
    const perLane = this.#movedBytes / (now - this.#tickedAt) / this.#lanes.length
    this.#movedBytes = 0
    this.#tickedAt = now
    const canWiden = this.#lanes.length > 0 && this.#lanes.length < this.#options.pool.maxThreads
    if (!canWiden || this.#dialing.size > 0 || !this.#offer?.keys.length) return
    if (perLane > BUSY_LANE_BYTES_PER_MS || perLane * this.#options.roundTripMs() > FULL_PIPE_BYTES) this.#dial()
  }

  close(): void {
    this.#isClosed = true
    clearTimeout(this.#grace)
    this.#options.listener.revoke(this.#ownKeys ?? [])
    const ports = [...this.#dialing, ...this.#lanes.map(({ port }) => port), this.#stream?.lane]
    for (const port of ports) port?.post({ type: 'close' })
  }

  #makeOffer(): void {
    const { listener, modelId, pool, session } = this.#options
    const count = listener.port === 0 ? 0 : pool.maxThreads
    const invitation: Invitation = {
      take: (accepted, redeem) => {
        const lane = pool.openLane({ type: 'accept', modelId, ...accepted }, ({ type }) => {
          this.#dialing.delete(lane)
          if (type !== 'open') return
          if (redeem() && !this.#isClosed) this.#add(lane)
          else lane.post({ type: 'close' })
        })
        this.#dialing.add(lane)
      },
      takeHere: (socket) => (this.#isClosed ? socket.destroy() : this.#add(laneOverSocket(pool, modelId, socket))),
    }
    this.#ownKeys = Array.from({ length: count }, () => listener.invite(invitation))
    session.stream.send({ laneOffer: { port: listener.port, keys: this.#ownKeys } })
  }

  #dial(): void {
    const { modelId, pool, session, roundTripMs } = this.#options
    const address = laneAddress(session, this.#offer?.port ?? 0, this.#offer?.keys.pop(), roundTripMs())
    if (typeof address === 'string') {
      this.#dialFailed(address)
      return
    }
    const { host, port } = address
    const lane = pool.openLane({ type: 'dial', modelId, address }, (event) => {
      this.#dialing.delete(lane)
      if (this.#isClosed) return
      if (event.type === 'open') this.#add(lane)
      else this.#dialFailed(`port ${port} of ${host} gave ${event.type === 'closed' ? event.reason : 'no handshake'}`)
    })
    this.#dialing.add(lane)
  }

  #dialFailed(reason: string): void {
    if (this.#offer !== undefined) this.#offer.keys = []
    if (this.#lanes.length > 0) return
    this.#failure = reason
    if (this.#ownKeys === undefined) {
      this.#makeOffer()
      return
    }
    this.#options.session.stream.send({ noLane: reason })
    this.#hasGivenUp = true
    this.#endGrace()
  }

  #add(port: LanePort): void {
    this.#lanes.push(this.#outletFor(port, 'lane'))
    this.#failure = undefined
    this.#endGrace()
  }

  #endGrace(): void {
    clearTimeout(this.#grace)
    this.#grace = undefined
    this.#options.ready([])
  }

  #outletFor(port: LanePort, transport: Transport): Outlet {
    const outlet = new Outlet(port)
    port.onEvent = (event: LaneEvent): void => {
      if (event.type === 'heard') {
        this.#movedBytes += event.bytes
        // Even after the session has ended, these blocks are verified and on the disk.
        this.#options.heard(event.bytes, transport, event.delivery)
      } else if (event.type === 'sending') this.#options.sending(event.bytes)
      else if (event.type === 'sent') {
        this.#movedBytes += outlet.sent()
        this.#options.ready(event.unsent, event.fault)
      } else if (event.type === 'closed' && (!this.#isClosed || event.badBlock !== undefined)) {
        this.#options.broke(event.reason, event.badBlock)
      }
    }
    return outlet
  }

  #useStream(): { lane: MainThreadLane; outlet: Outlet } {
    const { modelId, pool, session, fellBack } = this.#options
    if (this.#lanes.length === 0) fellBack(this.#failure ?? 'none has opened yet')
    const write = (bytes: Uint8Array, done: () => void): void => void session.stream.sendFrames(bytes).then(done)
    if (this.#stream === undefined) {
      const lane = openMainThreadLane(pool, modelId, { write, close: () => {} })
      this.#stream = { lane, outlet: this.#outletFor(lane, 'stream') }
    }
    return this.#stream
  }
}
