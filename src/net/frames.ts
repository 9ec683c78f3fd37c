import { grouped, TensorSwapError } from '../errors.js'
import { BATCH_BLOCKS, BATCH_BYTES } from '../store/block-io.js'

const PLAIN_BLOCKS = 1
const FIXED_BYTES = 8
/** Room for the longest heading, rounded up so that the payload after it starts on a page. */
const HEADING_BYTES = Math.ceil((FIXED_BYTES + 4 * BATCH_BLOCKS) / 4096) * 4096

function malformed(problem: string): TensorSwapError {
  return new TensorSwapError('PROTOCOL_ERROR', `a frame ${problem}`)
}

/** One outgoing frame. The payload is read into place, and the heading is then written just before it. */
export class FrameBuffer {
  readonly #bytes = Buffer.allocUnsafeSlow(HEADING_BYTES + BATCH_BYTES)
  readonly payload: Uint8Array = this.#bytes.subarray(HEADING_BYTES)

  seal(blocks: number[], payloadBytes: number): Uint8Array {
    const start = HEADING_BYTES - FIXED_BYTES - 4 * blocks.length
    this.#bytes.writeUInt16LE(PLAIN_BLOCKS, start)
    this.#bytes.writeUInt16LE(blocks.length, start + 2)
    this.#bytes.writeUInt32LE(payloadBytes, start + 4)
    for (const [index, block] of blocks.entries()) this.#bytes.writeUInt32LE(block, start + FIXED_BYTES + 4 * index)
    return this.#bytes.subarray(start, HEADING_BYTES + payloadBytes)
  }
}

export interface FrameSink {
  /** The model's block lengths, or undefined while no frame is expected. */
  lengths(): Uint32Array | undefined
  /** Returns whether it kept the payload's buffer. If not, the next frame goes into it. */
  frame(blocks: number[], payload: Uint8Array): boolean
  /** A buffer of `BATCH_BYTES`. */
  buffer(): Uint8Array
}

/** Puts frames together from bytes cut anywhere, and checks each heading before it takes the payload. */
export class FrameReader {
  readonly #sink: FrameSink
  readonly #heading = Buffer.alloc(HEADING_BYTES)
  #payload: Uint8Array | undefined
  #blocks: number[] = []
  #stage: 'fixed' | 'blocks' | 'payload' = 'fixed'
  #target: Uint8Array = this.#heading.subarray(0, FIXED_BYTES)
  #filled = 0

  constructor(sink: FrameSink) {
    this.#sink = sink
  }

  push(bytes: Uint8Array): void {
    for (let at = 0; at < bytes.length; ) {
      const count = Math.min(bytes.length - at, this.#target.length - this.#filled)
      this.#target.set(count === bytes.length ? bytes : bytes.subarray(at, at + count), this.#filled)
      at += count
      this.#filled += count
      if (this.#filled < this.#target.length) return
      this.#filled = 0
      this.#target = this.#advance()
    }
  }

  #advance(): Uint8Array {
    const heading = this.#heading
    if (this.#stage === 'payload') {
      if (this.#sink.frame(this.#blocks, this.#target)) this.#payload = undefined
      this.#stage = 'fixed'
      return heading.subarray(0, FIXED_BYTES)
    }
    const [kind, count, payloadBytes] = [heading.readUInt16LE(0), heading.readUInt16LE(2), heading.readUInt32LE(4)]
    if (this.#stage === 'fixed') {
      if (kind !== PLAIN_BLOCKS) throw malformed(`is of the unknown kind ${kind}`)
      if (count === 0 || count > BATCH_BLOCKS) throw malformed(`has ${grouped(count)} blocks`)
      if (payloadBytes > BATCH_BYTES) throw malformed(`has ${grouped(payloadBytes)} bytes`)
      this.#stage = 'blocks'
      return heading.subarray(FIXED_BYTES, FIXED_BYTES + 4 * count)
    }
    const lengths = this.#sink.lengths()
    if (lengths === undefined) throw malformed('came before anything was wanted')
    this.#blocks = Array.from({ length: count }, (_, index) => heading.readUInt32LE(FIXED_BYTES + 4 * index))
    if (this.#blocks.some((block) => block >= lengths.length)) throw malformed('names a block that the model lacks')
    if (this.#blocks.reduce((sum, block) => sum + lengths[block], 0) !== payloadBytes) {
      throw malformed('is not as long as its blocks')
    }
    this.#stage = 'payload'
    this.#payload ??= this.#sink.buffer()
    return this.#payload.subarray(0, payloadBytes)
  }
}
