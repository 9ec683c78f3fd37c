// How long a connection to an origin may be silent before it counts as stalled.
import { TransientError } from './retry.js'

const TICK_MS = 250
/** TCP has by then sent a lost packet again about four times. */
const STALL_MS = 4000
/** How many times longer than the link's recent silences a stall must be. */
const STALL_FACTOR = 4
const HALF_LIFE_MS = 60_000

export class SilenceError extends TransientError {}

export interface SilenceLimit {
  /** It is asked as the silence goes on, so it may change meanwhile. */
  limitMs(): number
  /** Told of each silence that was ended by bytes. */
  onEnded?(silentMs: number): void
}

/**
 * Times the waits of one request, at no cost for each chunk. It counts ticks and reads no clock, so a process that was
 * frozen or busy does not blame the origin for bytes that it has not looked at yet.
 */
export class SilenceWatch {
  /** Set while the consumer waits for the origin. A consumer that holds the bytes up causes no silence. */
  isWaiting = true
  readonly #limit: SilenceLimit
  readonly #timer: NodeJS.Timeout
  #ticks = 0
  readonly #tickMs: number

  constructor(limit: SilenceLimit, onStall: (limitMs: number) => void) {
    this.#limit = limit
    this.#tickMs = Math.min(TICK_MS, limit.limitMs() / 4)
    this.#timer = setInterval(() => {
      // The first tick may come just after the last bytes, so it does not count.
      if (this.isWaiting && this.#ticks++ * this.#tickMs >= limit.limitMs()) onStall(limit.limitMs())
    }, this.#tickMs).unref()
  }

  onBytes(): void {
    if (this.#ticks > 1) this.#limit.onEnded?.(this.#ticks * this.#tickMs)
    this.#ticks = 0
  }

  stop(): void {
    clearInterval(this.#timer)
  }
}

/**
 * What silences are usual on the link to an origin. Where many connections share a slow uplink, each is silent for
 * seconds at a time, and dropping it would only waste the bytes that are on their way.
 */
export class Patience {
  readonly #timeoutMs: number
  #longestMs = 0
  #longestAt = 0

  constructor(timeoutMs: number) {
    this.#timeoutMs = timeoutMs
  }

  /**
   * The limit for a read that has been dropped `stalls` times. It doubles each time, since a silence that is always
   * cut short is never learned. The last try has the whole timeout, so no shorter silence can fail a read.
   */
  limitFor(stalls: number, isLastTry: boolean): SilenceLimit {
    const leastMs = isLastTry ? this.#timeoutMs : STALL_MS * 2 ** stalls
    return {
      limitMs: () => Math.min(this.#timeoutMs, Math.max(leastMs, STALL_FACTOR * this.#usualMs())),
      onEnded: (silentMs) => {
        this.#longestMs = Math.max(silentMs, this.#usualMs())
        this.#longestAt = performance.now()
      },
    }
  }

  #usualMs(): number {
    return this.#longestMs / 2 ** ((performance.now() - this.#longestAt) / HALF_LIFE_MS)
  }
}
