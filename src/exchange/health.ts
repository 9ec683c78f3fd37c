const FAILURE_WEIGHT = 0.3
const SUCCESS_WEIGHT = 0.1
const RATE_WEIGHT = 0.2
/** Two failures in a row are enough to reach this. */
const UNHEALTHY_ERROR_RATE = 0.5
const FORGIVEN_ERROR_RATE = 0.05
const FIRST_REST_MS = 10_000
const LONGEST_REST_MS = 300_000

/** How reliable and how fast one peer has been, over all its sessions. */
export class Health {
  /** Undefined until it has sent blocks. */
  bytesPerMs: number | undefined
  delayMs: number | undefined
  /** The smoothed share of pings and transfers that failed. */
  errorRate = 0
  #restMs = 0
  #restsUntil = Number.NEGATIVE_INFINITY

  /** An unhealthy peer is left out for a time that doubles with each relapse, and is then tried again. */
  isHealthy(now: number): boolean {
    return now >= this.#restsUntil
  }

  answered(delayMs: number): void {
    this.delayMs = this.delayMs === undefined ? delayMs : this.delayMs + RATE_WEIGHT * (delayMs - this.delayMs)
    this.#succeeded()
  }

  delivered(bytesPerMs: number): void {
    this.bytesPerMs = (this.bytesPerMs ?? bytesPerMs) * (1 - RATE_WEIGHT) + bytesPerMs * RATE_WEIGHT
    this.#succeeded()
  }

  /** A single grave failure makes the peer unhealthy. */
  failed(now: number, isGrave = false): void {
    this.errorRate += FAILURE_WEIGHT * (1 - this.errorRate)
    if (isGrave) this.errorRate = Math.max(this.errorRate, UNHEALTHY_ERROR_RATE)
    if (this.errorRate < UNHEALTHY_ERROR_RATE) return
    if (this.isHealthy(now)) this.#restMs = Math.min(Math.max(2 * this.#restMs, FIRST_REST_MS), LONGEST_REST_MS)
    this.#restsUntil = now + this.#restMs
  }

  #succeeded(): void {
    this.errorRate *= 1 - SUCCESS_WEIGHT
    if (this.errorRate < FORGIVEN_ERROR_RATE) this.#restMs = 0
  }
}
