import { constants } from 'node:buffer'
import { grouped, TensorSwapError } from '../errors.js'
import { crc32 } from '../kernels/crc32.js'
import type { FloatDtype } from '../kernels/formats.js'
import { allocate } from '../kernels/memory.js'
import { readValues } from './arrow-file.js'
import { copyValues, type Framing, recognise } from './framing.js'
import { checksumError } from './header.js'

/** One piece of a gradient. */
export interface GradientChunk<Bytes extends ArrayBufferLike = ArrayBufferLike> {
  /** The id of the session that made it. */
  sessionId: string
  /** Its position among the gradient's chunks, from 0. */
  chunkIndex: number
  /** How many chunks the gradient has. */
  totalChunks: number
  /** An Arrow IPC file with its values. */
  arrowIpcBytes: Uint8Array<Bytes>
  /** CRC-32/IEEE of `arrowIpcBytes`. */
  checksum: number
}

function fileOf(chunk: Pick<GradientChunk, 'arrowIpcBytes'>): Uint8Array {
  if (chunk?.arrowIpcBytes instanceof Uint8Array) return chunk.arrowIpcBytes
  throw new TensorSwapError('BAD_ARGUMENT', "a chunk's arrowIpcBytes must be a Uint8Array")
}

function checksumOf(file: Uint8Array): number {
  return crc32(file, 0, file.length, 0)
}

/**
 * Returns whether a chunk's bytes match its checksum. `decode` and `receiveFrom` check this themselves.
 *
 * @example
 * ```ts
 * import { verifyChecksum } from 'tensorswap/gradient'
 *
 * session.encode(Float32Array.of(1, 2, 3)).every(verifyChecksum) // true
 * ```
 */
export function verifyChecksum(chunk: Pick<GradientChunk, 'arrowIpcBytes' | 'checksum'>): boolean {
  return checksumOf(fileOf(chunk)) === chunk.checksum
}

interface Part {
  chunk: GradientChunk
  batches: Uint8Array[]
  /** Its framing, if its checksum is yet to be verified. */
  unverified?: Framing
}

/** The chunks of one gradient, checked as they come, in any order. Nothing is sized by a count that a chunk states. */
export class Assembly {
  readonly #parts = new Map<number, Part>()
  #totalChunks: number | undefined
  #bytes = 0

  constructor(
    readonly sessionId: string,
    readonly dtype: FloatDtype,
  ) {}

  get isWhole(): boolean {
    return this.#parts.size === this.#totalChunks
  }

  /** The first chunk that has not come, for messages. */
  get awaited(): string {
    if (this.#totalChunks === undefined) return `the first chunk of '${this.sessionId}'`
    let index = 0
    while (this.#parts.has(index)) index++
    return `${this.nameOf(index)} (${grouped(this.#parts.size)} of ${grouped(this.#totalChunks)} came)`
  }

  nameOf(chunkIndex: number): string {
    return `chunk ${chunkIndex} of '${this.sessionId}'`
  }

  /** What can be checked before a chunk's bytes are read. */
  expect(chunkIndex: number, totalChunks: number): void {
    const name = this.nameOf(chunkIndex)
    if (
      !(Number.isInteger(chunkIndex) && Number.isInteger(totalChunks) && chunkIndex >= 0 && chunkIndex < totalChunks)
    ) {
      throw new TensorSwapError('BAD_CHUNK', `${name} is out of range for a gradient of ${totalChunks} chunks`)
    }
    this.#totalChunks ??= totalChunks
    if (totalChunks !== this.#totalChunks) {
      throw new TensorSwapError(
        'BAD_CHUNK',
        `${name} says there are ${totalChunks}, but another said ${this.#totalChunks}`,
      )
    }
    if (this.#parts.has(chunkIndex)) throw new TensorSwapError('DUPLICATE_CHUNK', `${name} came twice`)
  }

  add(chunk: GradientChunk): void {
    const file = fileOf(chunk)
    this.#admit(chunk)
    this.#verify(chunk, checksumOf(file))
    this.#keep({ chunk, batches: readValues(file, this.dtype, this.nameOf(chunk.chunkIndex)) })
  }

  /** Leaves the checksum of a chunk in our own framing to `join`, which then reads its values only once. */
  addUnverified(chunk: GradientChunk): void {
    const file = fileOf(chunk)
    const framing = recognise(this.dtype, file)
    if (framing === undefined) {
      this.add(chunk)
      return
    }
    this.#admit(chunk)
    this.#keep({ chunk, batches: [file.subarray(framing.head.length, -framing.tail.length)], unverified: framing })
  }

  /** All values, in a buffer of their own. */
  join(): ArrayBuffer {
    const joined = allocate(this.#bytes)
    let at = 0
    for (const [, { chunk, batches, unverified }] of [...this.#parts].sort(([a], [b]) => a - b)) {
      for (const batch of batches) {
        if (unverified) this.#verify(chunk, copyValues(unverified, batch, joined, at))
        else joined.set(batch, at)
        at += batch.length
      }
    }
    if (!this.isWhole) throw new TensorSwapError('MISSING_CHUNK', `${this.awaited} is missing`)
    return joined.buffer
  }

  #admit({ sessionId, chunkIndex, totalChunks }: GradientChunk): void {
    if (sessionId !== this.sessionId) {
      throw new TensorSwapError('BAD_CHUNK', `chunk ${chunkIndex} belongs to '${sessionId}', not '${this.sessionId}'`)
    }
    this.expect(chunkIndex, totalChunks)
  }

  #verify({ chunkIndex, checksum }: GradientChunk, found: number): void {
    if (found !== checksum) throw checksumError(this.nameOf(chunkIndex), checksum, found)
  }

  #keep(part: Part): void {
    for (const { length } of part.batches) this.#bytes += length
    if (this.#bytes > constants.MAX_LENGTH) {
      const limit = `the ${grouped(constants.MAX_LENGTH)} bytes of one array`
      throw new TensorSwapError('TOO_LARGE', `'${this.sessionId}' has more than ${limit}`)
    }
    this.#parts.set(part.chunk.chunkIndex, part)
  }
}
