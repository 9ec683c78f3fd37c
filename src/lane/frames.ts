import { grouped, TensorSwapError } from '../errors.js'
import { BATCH_BLOCKS, BATCH_BYTES } from '../store/blocks/block-io.js'

const PLAIN_BLOCKS = 1
const CODED_BLOCKS = 2
const PAUSE = 3
/** The flag of a frame that another follows at once. The receiver may then wait, to hash them together. */
const IS_FOLLOWED = 1
const FIXED_BYTES = 8
const CODED_ENTRY_BYTES = 12
/** Room for the longest heading, rounded up so that the payload after it starts on a page. */
const HEADING_BYTES = Math.ceil((FIXED_BYTES + CODED_ENTRY_BYTES * BATCH_BLOCKS) / 4096) * 4096

/** A delta's method is this plus the number of the base's block. */
export const METHOD = { plain: 0, floats: 1, delta: 2 }

export interface CodedBlock {
  block: number
  /** Its length after coding. */
  length: number
  method: number
}

/** A frame with no blocks, for a sender that has promised another frame and has none. */
export const PAUSE_FRAME: Uint8Array = Uint8Array.of(PAUSE, 0, 0, 0, 0, 0, 0, 0)

export function promiseAnother(frame: Uint8Array): void {
  frame[1] = IS_FOLLOWED
}

export function frameBytesOf(entryWords: number, payloadBytes: number): number {
  return FIXED_BYTES + 4 * entryWords + payloadBytes
}

/** The entries of a coded frame, from their words. */
export function codedBlocksOf(words: number[]): CodedBlock[] {
  return Array.from({ length: words.length / 3 }, (_, index) => ({
    block: words[3 * index],
    length: words[3 * index + 1],
    method: words[3 * index + 2],
  }))
}

function malformed(problem: string): TensorSwapError {
  return new TensorSwapError('PROTOCOL_ERROR', `a frame ${problem}`)
}

/** One outgoing frame. The payload is read into place, and the heading is then written just before it. */
export class FrameBuffer {
  readonly #bytes = Buffer.allocUnsafeSlow(HEADING_BYTES + BATCH_BYTES)
  readonly payload: Uint8Array = this.#bytes.subarray(HEADING_BYTES)

  seal(blocks: number[], payloadBytes: number): Uint8Array {
    return this.#seal(PLAIN_BLOCKS, blocks.length, blocks, payloadBytes)
  }

  sealCoded(entries: CodedBlock[], payloadBytes: number): Uint8Array {
    const words = entries.flatMap(({ block, length, method }) => [block, length, method])
    return this.#seal(CODED_BLOCKS, entries.length, words, payloadBytes)
  }

  #seal(kind: number, count: number, words: number[], payloadBytes: number): Uint8Array {
    const start = HEADING_BYTES - FIXED_BYTES - 4 * words.length
    this.#bytes.writeUInt16LE(kind, start)
    this.#bytes.writeUInt16LE(count, start + 2)
    this.#bytes.writeUInt32LE(payloadBytes, start + 4)
    for (const [index, word] of words.entries()) this.#bytes.writeUInt32LE(word, start + FIXED_BYTES + 4 * index)
    return this.#bytes.subarray(start, HEADING_BYTES + payloadBytes)
  }
}

export interface FrameSink {
  /** The model's block lengths, or undefined while no frame is expected. */
  lengths(): Uint32Array | undefined
  frame(blocks: number[], payload: Uint8Array, coded: CodedBlock[] | undefined): void
  /** A buffer of `BATCH_BYTES`, which comes back as a frame's payload. */
  buffer(): Uint8Array
}

/**
 * Puts frames together from bytes cut anywhere, and checks each heading before it takes the payload. It is the portable
 * twin of native/block-reader.cc.
 */
export class FrameReader {
  readonly #sink: FrameSink
  readonly #heading = Buffer.alloc(HEADING_BYTES)
  #blocks: number[] = []
  #coded: CodedBlock[] | undefined
  #stage: 'fixed' | 'blocks' | 'payload' = 'fixed'
  #target: Uint8Array = this.#heading.subarray(0, FIXED_BYTES)
  #filled = 0

  constructor(sink: FrameSink) {
    this.#sink = sink
  }

  push(bytes: Uint8Array): void {
    for (let at = 0; at < bytes.length; ) {
      const count = Math.min(bytes.length - at, this.#target.length - this.#filled)
      this.#target.set(bytes.subarray(at, at + count), this.#filled)
      at += count
      this.#filled += count
      while (this.#filled === this.#target.length) {
        this.#filled = 0
        this.#target = this.#advance()
      }
    }
  }

  #advance(): Uint8Array {
    const heading = this.#heading
    if (this.#stage === 'payload') {
      this.#sink.frame(this.#blocks, this.#target, this.#coded)
      this.#stage = 'fixed'
      return heading.subarray(0, FIXED_BYTES)
    }
    const [kind, count, payloadBytes] = [heading[0], heading.readUInt16LE(2), heading.readUInt32LE(4)]
    const entryBytes = kind === CODED_BLOCKS ? CODED_ENTRY_BYTES : 4
    if (this.#stage === 'fixed') {
      if (heading[1] > IS_FOLLOWED) throw malformed(`has the unknown flags ${heading[1]}`)
      if (kind === PAUSE && count === 0 && payloadBytes === 0) return heading.subarray(0, FIXED_BYTES)
      if (kind !== PLAIN_BLOCKS && kind !== CODED_BLOCKS) throw malformed(`is of the unknown kind ${kind}`)
      if (count === 0 || count > BATCH_BLOCKS) throw malformed(`has ${grouped(count)} blocks`)
      if (payloadBytes > BATCH_BYTES) throw malformed(`has ${grouped(payloadBytes)} bytes`)
      this.#stage = 'blocks'
      return heading.subarray(FIXED_BYTES, FIXED_BYTES + entryBytes * count)
    }
    const lengths = this.#sink.lengths()
    if (lengths === undefined) throw malformed('came before anything was wanted')
    const words = Array.from({ length: (entryBytes / 4) * count }, (_, at) =>
      heading.readUInt32LE(FIXED_BYTES + 4 * at),
    )
    this.#coded = kind === CODED_BLOCKS ? codedBlocksOf(words) : undefined
    this.#blocks = this.#coded?.map(({ block }) => block) ?? words
    if (this.#blocks.some((block) => block >= lengths.length)) throw malformed('names a block that the model lacks')
    const plainBytes = this.#blocks.reduce((sum, block) => sum + lengths[block], 0)
    const fits = ({ block, length, method }: CodedBlock): boolean =>
      method === METHOD.plain ? length === lengths[block] : length < lengths[block]
    const sentBytes = this.#coded?.reduce((sum, { length }) => sum + length, 0) ?? plainBytes
    if (sentBytes !== payloadBytes || this.#coded?.every(fits) === false)
      throw malformed('is not as long as its blocks')
    if (plainBytes > BATCH_BYTES) throw malformed(`stands for ${grouped(plainBytes)} bytes`)
    this.#stage = 'payload'
    return this.#sink.buffer().subarray(0, payloadBytes)
  }
}
