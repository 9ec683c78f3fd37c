import { grouped, TensorSwapError } from '../errors.js'

/** The start of every frame. Bytes 0 to 3 are the frame's whole length, u32 LE; the rest is the member's to fill. */
export const ENVELOPE_BYTES = 24
export const MAX_FRAME_BYTES = 1 << 20

const MAX_SPARE_BYTES = 8 << 20
const MAX_SPARES_OF_A_SIZE = 128

export interface Frame {
  /** Exactly the frame, 8-byte aligned. Another frame gets this memory after the last `release`. */
  readonly bytes: Buffer
  retain(): Frame
  release(): void
}

class CountedFrame implements Frame {
  #references = 1

  constructor(
    readonly bytes: Buffer,
    private readonly recycle: (bytes: Buffer) => void,
  ) {}

  retain(): Frame {
    this.#count(1)
    return this
  }

  release(): void {
    this.#count(-1)
    if (this.#references === 0) this.recycle(this.bytes)
  }

  #count(change: number): void {
    if (this.#references === 0) throw new TensorSwapError('INTERNAL', 'a frame was used after its last release')
    this.#references += change
  }
}

/** Frames of nearly one length share buffers, which wastes at most 256 bytes or a thirty-second. */
function capacityOf(length: number): number {
  const step = 1 << Math.max(8, 26 - Math.clz32(length))
  return Math.ceil(length / step) * step
}

export class FramePool {
  readonly #spares = new Map<number, Buffer[]>()
  #spareBytes = 0
  #usedBytes = 0
  #peakBytes = 0

  /** The memory under the frames that are not yet released. */
  get usedBytes(): number {
    return this.#usedBytes
  }

  get peakBytes(): number {
    return this.#peakBytes
  }

  /** A frame with one reference. Its envelope is zero but for the length; the rest has any contents. */
  take(length: number): Frame {
    if (!Number.isInteger(length) || length < ENVELOPE_BYTES || length > MAX_FRAME_BYTES) {
      const range = `${ENVELOPE_BYTES} to ${grouped(MAX_FRAME_BYTES)}`
      throw new TensorSwapError('PROTOCOL_ERROR', `a frame has ${range} bytes, not ${grouped(length)}`)
    }
    const capacity = capacityOf(length)
    let bytes = this.#spares.get(capacity)?.pop()
    if (bytes) this.#spareBytes -= capacity
    else bytes = Buffer.allocUnsafeSlow(capacity)
    if (bytes.length !== length) bytes = Buffer.from(bytes.buffer, 0, length)
    bytes.writeUInt32LE(length, 0)
    for (let at = 4; at < ENVELOPE_BYTES; at++) bytes[at] = 0
    this.#usedBytes += capacity
    this.#peakBytes = Math.max(this.#peakBytes, this.#usedBytes)
    return new CountedFrame(bytes, this.#recycle)
  }

  readonly #recycle = (bytes: Buffer): void => {
    const capacity = capacityOf(bytes.length)
    this.#usedBytes -= capacity
    // Sizes that went out of use must not keep out the ones in use.
    for (const [size, stale] of this.#spares) {
      if (this.#spareBytes + capacity <= MAX_SPARE_BYTES) break
      if (size === capacity) continue
      this.#spareBytes -= size * stale.length
      this.#spares.delete(size)
    }
    const spares = this.#spares.get(capacity) ?? []
    if (spares.length >= MAX_SPARES_OF_A_SIZE || this.#spareBytes + capacity > MAX_SPARE_BYTES) return
    spares.push(bytes)
    this.#spares.set(capacity, spares)
    this.#spareBytes += capacity
  }
}
