import { protocolError } from '../collective/envelope.js'
import type { Frame } from '../collective/frame.js'

/** The frames that a link has sent and the other end has not acknowledged. They are numbered from 0, as sent. */
export class FrameLog {
  readonly frames: Frame[] = []
  /** The number of the first of `frames`. */
  first = 0
  bytes = 0

  /** Takes the reference. */
  add(frame: Frame): void {
    this.frames.push(frame)
    this.bytes += frame.bytes.length
  }

  /** Releases the frames numbered below `count`, and returns whether there were any. */
  acknowledge(count: number): boolean {
    if (count > this.first + this.frames.length) throw protocolError('an acknowledgement of frames that were not sent')
    if (count <= this.first) return false
    for (const frame of this.frames.splice(0, count - this.first)) {
      this.bytes -= frame.bytes.length
      frame.release()
    }
    this.first = count
    return true
  }

  clear(): void {
    this.acknowledge(this.first + this.frames.length)
  }
}
