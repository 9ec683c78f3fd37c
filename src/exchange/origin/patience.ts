import { MAX_TICK_MS } from '../scheduler.js'

/** With no block and no offer for between one and two times this, blocks that others have read are given up on. */
const LAPSE_MS = { few: 1500, crowd: 5000 }
/** With no block for this long, the other members are not relied on for as long again. */
const SELF_RELIANCE_MS = 120_000

interface WaitState {
  isWanting: boolean
  /** Whether this member has a read of its own under way. */
  isReading: boolean
  /** Whether a dependable source has a wanted block. */
  isOffered: boolean
  isCrowd: boolean
  receivedCount: number
}

/** Decides when a member has waited for the others long enough. Time counts only while it wants blocks. */
export class Patience {
  readonly #random: () => number
  /** Members lapse at different times, so that the first one's claim stops the rest. */
  #luck: number
  #checkedAt: number
  #receivedCount = 0
  #unfedMs = 0
  #blockAgoMs = 0
  #selfReliantUntil = Number.NEGATIVE_INFINITY
  #lapseAt = Number.POSITIVE_INFINITY

  constructor(random: () => number, now: number) {
    this.#random = random
    this.#luck = random()
    this.#checkedAt = now
  }

  /** Whether the others' claims and offers have led to nothing for so long that they are ignored. */
  get isSelfReliant(): boolean {
    return this.#checkedAt < this.#selfReliantUntil
  }

  /** Has the done claims lapse by then, whatever comes meanwhile. */
  lapseBy(at: number): void {
    this.#lapseAt = Math.min(this.#lapseAt, at)
  }

  /** Returns whether the done claims lapse now. */
  check(state: WaitState, now: number): boolean {
    const elapsedMs = Math.min(now - this.#checkedAt, MAX_TICK_MS)
    const isWaiting = state.isWanting && state.receivedCount === this.#receivedCount
    this.#checkedAt = now
    this.#receivedCount = state.receivedCount
    // If its own reads bring nothing either, the origin is at fault, and must not be rushed when it is back.
    this.#blockAgoMs = isWaiting && !state.isReading ? this.#blockAgoMs + elapsedMs : 0
    this.#unfedMs = isWaiting && !state.isOffered ? this.#unfedMs + elapsedMs : 0
    if (this.#blockAgoMs >= SELF_RELIANCE_MS) this.#selfReliantUntil = now + SELF_RELIANCE_MS
    if (now < this.#lapseAt && this.#unfedMs < LAPSE_MS[state.isCrowd ? 'crowd' : 'few'] * (1 + this.#luck))
      return false
    this.#unfedMs = 0
    this.#luck = this.#random()
    this.#lapseAt = Number.POSITIVE_INFINITY
    return true
  }
}
