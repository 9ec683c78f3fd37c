import type { Readable, Writable } from 'node:stream'
import { grouped, TensorSwapError } from '../errors.js'
import type { FloatDtype } from '../kernels/formats.js'
import { allocate } from '../kernels/memory.js'
import { Assembly, type GradientChunk } from './chunk.js'
import { COLUMNS, copyValues, type Framing, framingOf, writeFraming } from './framing.js'
import { CHUNK_ELEMENTS, HEADER_BYTES, readHeader, writeHeader } from './header.js'
import { type ByteReader, type StreamOptions, withReader, writeAll } from './stream.js'

const MAX_CHUNK_ELEMENTS = 1 << 24
/** Room for the most elements, with another writer's columns beside them. */
const MAX_FILE_BYTES = 256 << 20
/** Chunks are cut from buffers of about this size: enough for huge pages, yet a kept chunk holds on to little. */
const SLAB_BYTES = 16 << 20

const ARRAYS = { F32: Float32Array, F16: Uint16Array, BF16: Uint16Array }

/** 16-bit floats are given and returned as their bits. */
type Values<Dtype extends FloatDtype, Bytes extends ArrayBufferLike = ArrayBufferLike> = Dtype extends 'F32'
  ? Float32Array<Bytes>
  : Uint16Array<Bytes>

/** The options of a `GradientStreamSession`. */
export interface SessionOptions<Dtype extends FloatDtype = FloatDtype> {
  /** The most elements in a chunk that this session writes. It reads chunks of any size. Default: 65,536. */
  chunkElements?: number | undefined
  /** The type of the values: `F32`, `F16` or `BF16`. Default: `F32`. */
  dtype?: Dtype | undefined
}

function badArgument(message: string): TensorSwapError {
  return new TensorSwapError('BAD_ARGUMENT', message)
}

/** Writes the file of `values` into `file`, and returns its checksum. */
function fill(file: Uint8Array, framing: Framing, values: Uint8Array): number {
  writeFraming(framing, file, 0)
  return copyValues(framing, values, file, framing.head.length)
}

/**
 * Cuts gradients into chunks, each an Arrow IPC file under a CRC-32, and joins them again. `Values` is a `Float32Array`
 * in an `F32` session, and a `Uint16Array` of the values' bits in an `F16` or `BF16` one.
 */
export class GradientStreamSession<Dtype extends FloatDtype = 'F32'> {
  /** The id that its chunks carry. */
  readonly sessionId: string
  /** The most elements in a chunk that it writes. */
  readonly chunkElements: number
  /** The type of its values. */
  readonly dtype: Dtype

  /**
   * Makes a session, which accepts only chunks of its own id and dtype.
   *
   * @example
   * ```ts
   * import { GradientStreamSession } from 'tensorswap/gradient'
   *
   * const session = new GradientStreamSession('step-7', { chunkElements: 2 })
   * ```
   */
  constructor(
    sessionId: string,
    { chunkElements = CHUNK_ELEMENTS, dtype = 'F32' as Dtype }: SessionOptions<Dtype> = {},
  ) {
    if (typeof sessionId !== 'string') throw badArgument(`sessionId must be a string, not ${typeof sessionId}`)
    if (!Number.isInteger(chunkElements) || chunkElements < 1 || chunkElements > MAX_CHUNK_ELEMENTS) {
      throw badArgument(
        `chunkElements must be an integer from 1 to ${grouped(MAX_CHUNK_ELEMENTS)}, not ${chunkElements}`,
      )
    }
    if (!Object.hasOwn(ARRAYS, dtype)) throw badArgument(`dtype must be F32, F16 or BF16, not ${dtype}`)
    this.sessionId = sessionId
    this.chunkElements = chunkElements
    this.dtype = dtype
  }

  /**
   * Cuts a gradient into one or more chunks. They hold copies of the values, and may be views of one buffer.
   *
   * @example
   * ```ts
   * session.encode(Float32Array.of(1, 2, 3)).length // 2
   * ```
   */
  encode(values: Values<Dtype>): GradientChunk<ArrayBuffer>[] {
    const { totalChunks, partOf } = this.#cut(values)
    let slab: Uint8Array<ArrayBuffer> = new Uint8Array(0)
    return Array.from({ length: totalChunks }, (_, chunkIndex) => {
      const part = partOf(chunkIndex)
      const framing = framingOf(this.dtype, part.length)
      const room = Math.ceil(framing.fileBytes / 8) * 8
      if (slab.length < room) {
        slab = allocate(room * Math.min(totalChunks - chunkIndex, Math.ceil(SLAB_BYTES / room)))
      }
      const arrowIpcBytes = slab.subarray(0, framing.fileBytes)
      // What lies between the files can be reached through `buffer`, so it must not be stale memory.
      const isLast = chunkIndex === totalChunks - 1
      slab.fill(0, framing.fileBytes, isLast ? slab.length : room)
      slab = slab.subarray(room)
      const checksum = fill(arrowIpcBytes, framing, part)
      return { sessionId: this.sessionId, chunkIndex, totalChunks, arrowIpcBytes, checksum }
    })
  }

  /**
   * Checks and joins all the chunks of one gradient, which may come in any order.
   *
   * @example
   * ```ts
   * const chunks = session.encode(Float32Array.of(1, 2, 3))
   * session.decode(chunks.reverse()) // Float32Array [1, 2, 3]
   * ```
   */
  decode(chunks: Iterable<GradientChunk>): Values<Dtype, ArrayBuffer> {
    if (typeof chunks?.[Symbol.iterator] !== 'function') throw badArgument('chunks must be an array of chunks')
    const assembly = new Assembly(this.sessionId, this.dtype)
    for (const chunk of chunks) assembly.addUnverified(chunk)
    return this.#join(assembly)
  }

  /**
   * Writes one gradient to a stream, and does not end the stream. Each chunk is encoded when the stream is ready for
   * it, so `values` must not change meanwhile.
   *
   * @example
   * ```ts
   * import { createWriteStream } from 'node:fs'
   *
   * const file = createWriteStream('step-7.chunks')
   * await session.streamTo(Float32Array.of(1, 2, 3), file)
   * file.end()
   * ```
   */
  async streamTo(values: Values<Dtype>, writable: Writable, options: StreamOptions = {}): Promise<void> {
    const { totalChunks, partOf } = this.#cut(values)
    const { dtype } = this
    function* framed() {
      for (let chunkIndex = 0; chunkIndex < totalChunks; chunkIndex++) {
        const part = partOf(chunkIndex)
        const framing = framingOf(dtype, part.length)
        const bytes = Buffer.allocUnsafe(HEADER_BYTES + framing.fileBytes)
        const checksum = fill(bytes.subarray(HEADER_BYTES), framing, part)
        writeHeader({ chunkIndex, totalChunks, fileBytes: framing.fileBytes, checksum }, bytes, 0)
        yield bytes
      }
    }
    await writeAll(writable, framed(), `'${this.sessionId}'`, options)
  }

  /**
   * Reads one gradient, and leaves what follows it in the stream. Calls on one stream take turns.
   *
   * @example
   * ```ts
   * import { createReadStream } from 'node:fs'
   *
   * await session.receiveFrom(createReadStream('step-7.chunks')) // Float32Array [1, 2, 3]
   * ```
   */
  receiveFrom(readable: Readable, options: StreamOptions = {}): Promise<Values<Dtype, ArrayBuffer>> {
    return withReader(readable, `'${this.sessionId}'`, options, async (reader) =>
      this.#join(await this.#receive(reader)),
    )
  }

  async #receive(reader: ByteReader): Promise<Assembly> {
    const { sessionId } = this
    const assembly = new Assembly(sessionId, this.dtype)
    const read = async (length: number) => {
      const bytes = await reader.read(length, () => assembly.awaited)
      if (bytes) return bytes
      if (reader.bytesRead === 0) {
        throw new TensorSwapError('END_OF_STREAM', `the stream ended before the first byte of '${sessionId}'`)
      }
      const after = `after ${grouped(reader.bytesRead)} bytes`
      throw new TensorSwapError('MISSING_CHUNK', `the stream ended early, ${after}, without ${assembly.awaited}`)
    }
    while (!assembly.isWhole) {
      const { chunkIndex, totalChunks, fileBytes, checksum } = readHeader(await read(HEADER_BYTES), 0)
      if (fileBytes > MAX_FILE_BYTES) {
        const excess = `${grouped(fileBytes)} bytes, and the limit is ${grouped(MAX_FILE_BYTES)}`
        throw new TensorSwapError('LIMIT_EXCEEDED', `${assembly.nameOf(chunkIndex)} has a length of ${excess}`)
      }
      assembly.expect(chunkIndex, totalChunks)
      assembly.add({ sessionId, chunkIndex, totalChunks, arrowIpcBytes: await read(fileBytes), checksum })
    }
    return assembly
  }

  #cut(values: Values<Dtype>): { totalChunks: number; partOf(chunkIndex: number): Uint8Array } {
    const { name } = ARRAYS[this.dtype]
    // By name, since an array from another context is no instance of our class.
    const given = Object.prototype.toString.call(values).slice('[object '.length, -1)
    if (given !== name) throw badArgument(`${this.dtype} values must be a ${name}, not ${given}`)
    const bytes = new Uint8Array(values.buffer, values.byteOffset, values.byteLength)
    const partBytes = this.chunkElements * COLUMNS[this.dtype].width
    return {
      totalChunks: Math.max(1, Math.ceil(values.length / this.chunkElements)),
      partOf: (chunkIndex) => bytes.subarray(chunkIndex * partBytes, (chunkIndex + 1) * partBytes),
    }
  }

  #join(assembly: Assembly): Values<Dtype, ArrayBuffer> {
    const buffer = assembly.join()
    return (this.dtype === 'F32' ? new Float32Array(buffer) : new Uint16Array(buffer)) as Values<Dtype, ArrayBuffer>
  }
}
