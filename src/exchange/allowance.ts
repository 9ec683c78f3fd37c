/** Unused allowance is saved up for this long. It spans two ticks, so that a late tick loses nothing. */
const BURST_MS = 200
/** A waiting model that has not asked again for this long is taken to be closed, and loses its place. */
const PLACE_KEPT_MS = 500

/**
 * A peer's limit on what it asks of other peers, shared evenly between the models that want more.
 * A block is asked for whole and leaves the balance in debt, so a rate far below one block a second works too.
 */
export class Allowance {
  readonly bytesPerMs: number
  readonly #burstBytes: number
  /** The bytes that each model has been granted, as virtual time in start-time fair queueing. */
  readonly #served = new WeakMap<object, number>()
  /** When each waiting model was last refused. */
  readonly #waiting = new Map<object, number>()
  /** The virtual time at which a model starts again after it has been idle, so that it saves nothing up. */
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
