import { setTimeout as sleep } from 'node:timers/promises'

/** Bytes go out in pieces that each take about this long, so that every receiver keeps hearing from us. */
const PIECE_MS = 10
const MIN_PIECE_BYTES = 512
/** Time that went unused can be made up for this far back, which covers a late timer. */
const CATCH_UP_NS = 50_000_000n

/** A limit on a rate, as plain data that threads share. */
export interface Pace {
  bytesPerSecond: number
  /** The time, on the monotonic clock, at which all bytes allowed so far will have left at that rate. */
  busyUntilNs: BigInt64Array
}

export function createPace(bytesPerSecond: number): Pace {
  return { bytesPerSecond, busyUntilNs: new BigInt64Array(new SharedArrayBuffer(8)) }
}

/** One thread's use of a pace. Senders take the next free turn, a piece at a time, and so share the rate evenly. */
export class Pacer {
  readonly pieceBytes: number
  readonly #pace: Pace

  constructor(pace: Pace) {
    this.#pace = pace
    this.pieceBytes = Math.max(MIN_PIECE_BYTES, Math.floor((pace.bytesPerSecond * PIECE_MS) / 1000))
  }

  /** Resolves when these bytes may be sent. */
  async wait(bytes: number): Promise<void> {
    const { bytesPerSecond, busyUntilNs } = this.#pace
    const takesNs = BigInt(Math.ceil((bytes * 1e9) / bytesPerSecond))
    for (;;) {
      const [now, busyUntil] = [process.hrtime.bigint(), Atomics.load(busyUntilNs, 0)]
      const turn = busyUntil > now - CATCH_UP_NS ? busyUntil : now - CATCH_UP_NS
      if (Atomics.compareExchange(busyUntilNs, 0, busyUntil, turn + takesNs) !== busyUntil) continue
      if (turn > now) await sleep(Number(turn - now) / 1e6, undefined, { ref: false })
      return
    }
  }
}
