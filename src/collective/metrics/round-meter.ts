import { bodyOf, Kind, type ParsedFrame } from '../envelope.js'
import { ENVELOPE_BYTES, type Frame } from '../frame.js'
import type { Clock, Measures } from '../member-types.js'
import { PathMeter } from './path-meter.js'
import { type Slowest, slowestOf } from './slowest.js'
import { merged, readTiming, type Timing, timingBytes, writeTiming } from './timing.js'

/** Where a chunk's envelope has the time at which it was sent. That wraps, and only differences are used. */
const SENT_AT = 20
const TICKS_PER_MS = 16

const STOPPED: Clock = { now: () => 0, aheadMs: () => 0, roundTripMs: () => 0 }

/** Measures one call of one seat. Bytes and time cover all its attempts, and the links are judged by the last. */
export class RoundMeter {
  readonly #clock: Clock
  readonly #isBroadcast: boolean
  readonly #calledAt: number
  #startedAt: number | undefined
  #bytesSent = 0
  #bytesReceived = 0
  #shard = 0
  /** Those of this shard, in rank order. */
  #seats: string[] = []
  #paths: PathMeter[] = []
  /** From the votes of this site's other seats, and of other sites' heads. */
  readonly #timings = new Map<string, Timing | undefined>()

  constructor(clock = STOPPED, isBroadcast = false) {
    this.#clock = clock
    this.#isBroadcast = isBroadcast
    this.#calledAt = clock.now()
  }

  startAttempt(seats: string[], shard: number): void {
    const now = this.#clock.now()
    this.#startedAt ??= now
    this.#shard = shard
    this.#seats = seats
    this.#paths = seats.map(() => new PathMeter(now))
    this.#timings.clear()
  }

  /** Comes before the frame is sent, since it writes to it. */
  sending({ bytes }: Frame, copies = 1): void {
    this.#bytesSent += copies * bytes.length
    if (bytes[4] === Kind.chunk) bytes.writeInt32LE((this.#clock.now() * TICKS_PER_MS) | 0, SENT_AT)
  }

  /** `rank` is -1 for a seat of another shard. */
  received(seat: string, rank: number, { kind, frame, arrivedAt = 0 }: ParsedFrame): void {
    const clock = this.#clock
    this.#bytesReceived += frame.bytes.length
    if (kind === Kind.vote) this.#timings.set(seat, readTiming(bodyOf(frame), this.#seats.length, clock.aheadMs(seat)))
    if (kind !== Kind.chunk || rank < 0 || frame.bytes.length === ENVELOPE_BYTES) return
    const ticks = ((arrivedAt + clock.aheadMs(seat)) * TICKS_PER_MS - frame.bytes.readInt32LE(SENT_AT)) | 0
    // Without the latency, or a fast and long link would seem busy all the time while chunks trickle over it.
    this.#paths[rank].add(frame.bytes.length, ticks / TICKS_PER_MS - clock.roundTripMs(seat) / 2, arrivedAt)
  }

  /** A vote with this seat's timing, which a head merges with those of its site. */
  vote(compose: (bodyBytes: number) => Frame): Frame {
    const frame = compose(timingBytes(this.#seats.length))
    writeTiming(this.#ofSite(), bodyOf(frame))
    return frame
  }

  /** For the leader, once it has every vote. */
  slowest(): Slowest | undefined {
    const timings = this.#seats.map((seat, rank) => (rank === 0 ? this.#ofSite() : this.#timings.get(seat)))
    return timings.every((timing) => timing !== undefined) ? slowestOf(timings) : undefined
  }

  measures(slowest: Slowest | undefined): Measures {
    const durationMs = this.#clock.now() - this.#calledAt
    return { bytesSent: this.#bytesSent, bytesReceived: this.#bytesReceived, durationMs, slowest }
  }

  #ofSite(): Timing {
    const reading = (ms: number) => ({ ms, shard: this.#shard })
    const ofPaths = (field: 'busyMs' | 'projectedMs') =>
      this.#paths.map((path, rank) => {
        // A broadcast leaves some paths idle, beside which any other would look slow.
        if (this.#isBroadcast && path.bytes === 0) return reading(Number.NaN)
        return reading(path[field] + this.#clock.roundTripMs(this.#seats[rank]))
      })
    const [called, started] = [this.#calledAt, this.#startedAt ?? this.#calledAt].map(reading)
    let timing = { called, started, busy: ofPaths('busyMs'), projected: ofPaths('projectedMs') }
    for (const [seat, other] of this.#timings) if (other && !this.#seats.includes(seat)) timing = merged(timing, other)
    return timing
  }
}
