import { BLOCK_BYTES } from '../dag/cut.js'
import { bytesPerMsOf, LaneGauge } from '../lane/gauge.js'
import type { PortCommand } from '../lane/port.js'
import { BATCH_BYTES } from '../store/blocks/block-io.js'
import type { CodingPlan } from '../worker/messages.js'
import type { LanePort } from '../worker/pool.js'

/** One send is worked on while the next waits. Each is sized to take about `SEND_MS`, so an urgent block waits little. */
const SENDS_IN_FLIGHT = 2
const SEND_MS = 12
/** On a lane that moves more than a frame in that time the processor is the limit, and longer sends take less of it. */
const FAST_SEND_MS = 32
const MAX_SEND_BYTES = 8 * BATCH_BYTES
/** A slow lane gets its next block when its socket has bytes for less than this long. That must outlast a tick. */
const REFILL_MS = 200

/** A lane, or the stream in its place, as a sender sees it. */
export class Outlet {
  /** How much the next send should hold. */
  sendBytes = BLOCK_BYTES
  readonly gauge = new LaneGauge()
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

  /**
   * How long a block that is sent now would take, or infinity if there is no room for one. A socket takes a whole block
   * at once, so on one of many slow lanes, blocks that were handed over early would be stuck there for seconds.
   */
  deliveryMs(isOneOfMany: boolean): number {
    if (this.load >= SENDS_IN_FLIGHT) return Number.POSITIVE_INFINITY
    const tcp = isOneOfMany ? this.gauge.tcp : undefined
    if (tcp === undefined || bytesPerMsOf(tcp) * REFILL_MS > SENDS_IN_FLIGHT * BLOCK_BYTES) return this.load * SEND_MS
    this.sendBytes = BLOCK_BYTES
    const waitMs = tcp.unsentBytes / bytesPerMsOf(tcp)
    return this.load > 0 || waitMs > REFILL_MS ? Number.POSITIVE_INFINITY : waitMs + BLOCK_BYTES / bytesPerMsOf(tcp)
  }

  post(command: PortCommand): void {
    if (command.type === 'feed') this.#onFeed(command.bytes.length)
    this.#port.post(command)
  }

  send(holdingId: number, blocks: number[], bytes: number, coding: CodingPlan | undefined): void {
    if (this.#sends.push(bytes) === 1) this.#startedAt = performance.now()
    this.#port.post({ type: 'send', holdingId, blocks, coding })
  }

  /** The oldest send has ended. */
  sent(): void {
    const bytes = this.#sends.shift() ?? 0
    this.gauge.wrote(bytes)
    const now = performance.now()
    const fitting =
      (bytes * (this.sendBytes > BATCH_BYTES ? FAST_SEND_MS : SEND_MS)) / Math.max(now - this.#startedAt, 0.1)
    if (fitting >= 2 * this.sendBytes) this.sendBytes = Math.min(2 * this.sendBytes, MAX_SEND_BYTES)
    else if (fitting < this.sendBytes / 2) this.sendBytes = Math.max(this.sendBytes / 2, BLOCK_BYTES)
    this.#startedAt = now
  }
}
