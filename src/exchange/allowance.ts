/** What may be saved up. It spans two ticks, so that a late tick loses nothing. */
const BURST_MS = 200
/** A model that has not asked again for this long has been closed. */
const PLACE_KEPT_MS = 500

/**
 * A peer's limit on what it asks of other peers, shared evenly between the models that want more.
 * A block is asked for whole and paid off afterwards, so a rate far below a block a second works too.
 */
export class Allowance {
  readonly bytesPerMs: number
  readonly #burstBytes: number
  /** How far each model has come, on a scale that all share (start-time fair queueing). */
  readonly #served = new WeakMap<object, number>()
  /** When each waiting model was last refused. */
  readonly #waiting = new Map<object, number>()
  /** Where a model that has been idle joins that scale. */
  #floorBytes = 0
  #balanceBytes = 0
  #filledAt: number | undefined

  constructor(bytesPerSecond: number) {
    if (!(bytesPerSecond > 0 && Number.isFinite(bytesPerSecond))) {
      throw new RangeError(`a download limit must be a positive number of bytes a second, not ${bytesPerSecond}`)
    }
    this.bytesPerMs = bytesPerSecond / 1000
    this.#burstBytes = this.bytesPerMs * BURST_MS
  }

  /** Whether the model may ask for a block now. If not, it keeps a place in line while it goes on trying. */
  admits(model: object, now: number): boolean {
    const earnedBytes = (now - (this.#filledAt ?? now)) * this.bytesPerMs
    this.#balanceBytes = Math.min(this.#balanceBytes + earnedBytes, this.#burstBytes)
    this.#filledAt = now
    const served = Math.max(this.#servedOf(model), this.#floorBytes)
    this.#served.set(model, served)
    let leastServed = served
    for (const [other, refusedAt] of this.#waiting) {
      if (now - refusedAt > PLACE_KEPT_MS) this.#waiting.delete(other)
      else leastServed = Math.min(leastServed, this.#servedOf(other))
    }
    if (this.#balanceBytes < 0 || served > leastServed + this.#burstBytes) {
      this.#waiting.set(model, now)
      return false
    }
    this.#waiting.delete(model)
    this.#floorBytes = Math.max(this.#floorBytes, leastServed)
    return true
  }

  /** Negative bytes give back what was asked for and never came. */
  charge(model: object, bytes: number): void {
    this.#balanceBytes -= bytes
    this.#served.set(model, this.#servedOf(model) + bytes)
  }

  #servedOf(model: object): number {
    return this.#served.get(model) ?? 0
  }
}
