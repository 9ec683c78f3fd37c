import { protocolError } from '../collective/envelope.js'
import type { Frame } from '../collective/frame.js'

/** How far a sender may go past its first unacknowledged frame, and so the most that waits for one on a slower lane. */
export const MAX_AHEAD_FRAMES = 8192
export const MAX_AHEAD_BYTES = 64 * 2 ** 20

/** Puts the frames that a link receives on its connections back in order, and drops those that come twice. */
export class FrameOrder {
  /** How many frames have been passed on. */
  count = 0
  readonly #early = new Map<number, Frame>()
  #earlyBytes = 0

  /** Takes the reference, even if it throws. Returns the frame if it is due, after which `next` may have more. */
  add(number: number, frame: Frame): Frame | undefined {
    if (number === this.count) {
      this.count++
      return frame
    }
    if (number < this.count || this.#early.has(number)) frame.release()
    else {
      this.#early.set(number, frame)
      this.#earlyBytes += frame.bytes.length
    }
    if (number >= this.count + MAX_AHEAD_FRAMES || this.#earlyBytes > MAX_AHEAD_BYTES)
      throw protocolError('frames too far ahead of one that is missing')
    return undefined
  }

  next(): Frame | undefined {
    const frame = this.#early.get(this.count)
    if (frame === undefined) return undefined
    this.#early.delete(this.count++)
    this.#earlyBytes -= frame.bytes.length
    return frame
  }

  clear(): void {
    for (const frame of this.#early.values()) frame.release()
    this.#early.clear()
    this.#earlyBytes = 0
  }
}
