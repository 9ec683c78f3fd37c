import { protocolError } from '../collective/envelope.js'
import type { Frame } from '../collective/frame.js'
import { MAX_AHEAD_BYTES, MAX_AHEAD_FRAMES } from './frame-order.js'

export interface LoggedFrame<Path> {
  readonly number: number
  readonly frame: Frame
  /** The bytes of all frames so far, with this one's. */
  readonly endBytes: number
  /** The connection that has it. Undefined while it waits for one. */
  path: Path | undefined
}

/** The frames that a link has been given and the other end has not acknowledged. They are numbered from 0, as given. */
export class FrameLog<Path> {
  /** The number of the oldest. */
  first = 0
  readonly #entries: LoggedFrame<Path>[] = []
  #addedBytes = 0
  #acknowledgedBytes = 0
  /** No frame with a lower number waits for a connection. */
  #firstWaiting = 0

  /** The number that the next frame will get. */
  get end(): number {
    return this.first + this.#entries.length
  }

  get bytes(): number {
    return this.#addedBytes - this.#acknowledgedBytes
  }

  bytesAfter({ endBytes }: LoggedFrame<Path>): number {
    return this.#addedBytes - endBytes
  }

  /** Takes the reference. */
  add(frame: Frame): void {
    this.#addedBytes += frame.bytes.length
    this.#entries.push({ number: this.end, frame, endBytes: this.#addedBytes, path: undefined })
  }

  /** The oldest frame that waits for a connection, if the other end has room for it or no answer can come any more. */
  nextWaiting(isLastChance: boolean): LoggedFrame<Path> | undefined {
    let index = Math.max(0, this.#firstWaiting - this.first)
    while (this.#entries[index]?.path !== undefined) index++
    this.#firstWaiting = this.first + index
    const entry = this.#entries[index]
    if (entry === undefined || isLastChance) return entry
    return index < MAX_AHEAD_FRAMES && entry.endBytes - this.#acknowledgedBytes <= MAX_AHEAD_BYTES ? entry : undefined
  }

  /** Has the frames of a lost connection wait for another, and returns whether there were any. */
  takeBack(path: Path): boolean {
    const lost = this.#entries.filter((entry) => entry.path === path)
    for (const entry of lost) entry.path = undefined
    this.#firstWaiting = this.first
    return lost.length > 0
  }

  /** Releases the frames numbered below `count`, and returns whether there were any. */
  acknowledge(count: number): boolean {
    if (count > this.end) throw protocolError('an acknowledgement of frames that were not sent')
    if (count <= this.first) return false
    for (const { frame, endBytes } of this.#entries.splice(0, count - this.first)) {
      this.#acknowledgedBytes = endBytes
      frame.release()
    }
    this.first = count
    return true
  }

  clear(): void {
    this.acknowledge(this.end)
  }
}
