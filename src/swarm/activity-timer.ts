import { startTicks } from '../session/ticks.js'

const TICK_MS = 100
const STOP_AFTER_MS = 2000

/** Ticks ten times a second while things happen, and stops soon after they have ceased to. */
export class ActivityTimer {
  readonly #tick: (now: number, elapsedMs: number) => void
  #timer: NodeJS.Timeout | undefined
  #quietMs = 0
  #isClosed = false

  constructor(tick: (now: number, elapsedMs: number) => void) {
    this.#tick = tick
  }

  get isRunning(): boolean {
    return this.#timer !== undefined
  }

  /** Something has happened. */
  touch(): void {
    this.#quietMs = 0
    if (this.#timer !== undefined || this.#isClosed) return
    this.#timer = startTicks(TICK_MS, (now, elapsedMs) => {
      this.#quietMs += elapsedMs
      this.#tick(now, elapsedMs)
      if (this.#quietMs >= STOP_AFTER_MS) this.#stop()
    })
  }

  close(): void {
    this.#isClosed = true
    this.#stop()
  }

  #stop(): void {
    clearInterval(this.#timer)
    this.#timer = undefined
  }
}
