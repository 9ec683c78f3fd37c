import type { Clock } from '../../collective/member-types.js'

/** Clocks drift apart, so a sample counts for between one and two of these. */
const WINDOW_MS = 30_000

/** Estimates the clock at the other end of a link, from the ping that came soonest after it was sent. */
export class ClockOffset {
  /** The least of arrival less departure, in this window and in the one before. */
  #least = Number.POSITIVE_INFINITY
  #earlier = Number.POSITIVE_INFINITY
  #windowEnd = 0

  /** `sentAt` is on the other's clock, and `now` on this one. */
  note(sentAt: number, now: number): void {
    if (!Number.isFinite(sentAt)) return
    if (now >= this.#windowEnd) {
      this.#earlier = this.#least
      this.#least = Number.POSITIVE_INFINITY
      this.#windowEnd = now + WINDOW_MS
    }
    this.#least = Math.min(this.#least, now - sentAt)
  }

  /** How far the other's clock is ahead, if the two directions are equally long. NaN before the first ping. */
  aheadMs(roundTripMs: number): number {
    const least = Math.min(this.#least, this.#earlier)
    return Number.isFinite(least) ? roundTripMs / 2 - least : Number.NaN
  }
}

type LinkOf = (seat: string) => { roundTripMs: number; clockOffset: ClockOffset } | undefined

export function clockOver(linkOf: LinkOf): Clock {
  const roundTripMs = (seat: string): number => {
    const least = linkOf(seat)?.roundTripMs ?? 0
    return Number.isFinite(least) ? least : 0
  }
  const aheadMs = (seat: string): number => linkOf(seat)?.clockOffset.aheadMs(roundTripMs(seat)) ?? Number.NaN
  return { now: () => performance.now(), aheadMs, roundTripMs }
}
