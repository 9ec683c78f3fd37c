import { constants } from 'node:buffer'
import { grouped, TensorSwapError } from '../errors.js'
import { crc32 } from '../kernels/crc32.js'
import type { FloatDtype } from '../kernels/formats.js'
import { allocate } from '../kernels/memory.js'
import { readValues } from './arrow-file.js'
import { checksumError } from './header.js'

export interface GradientChunk {
  sessionId: string
  chunkIndex: number
  totalChunks: number
  arrowIpcBytes: Uint8Array
  /** CRC-32/IEEE of `arrowIpcBytes`. */
  checksum: number
}

export function checksumOf(file: Uint8Array): number {
  return crc32(file, 0, file.length)
}

export function verifyChecksum(chunk: Pick<GradientChunk, 'arrowIpcBytes' | 'checksum'>): boolean {
  if (!(chunk?.arrowIpcBytes instanceof Uint8Array)) {
    throw new TensorSwapError('BAD_ARGUMENT', "a chunk's arrowIpcBytes must be a Uint8Array")
  }
  return checksumOf(chunk.arrowIpcBytes) === chunk.checksum
}

/** The chunks of one gradient, checked as they come, in any order. Nothing is sized by a count that a chunk states. */
export class Assembly {
  readonly #values = new Map<number, Uint8Array[]>()
  #totalChunks: number | undefined
  #bytes = 0

  constructor(
    readonly sessionId: string,
    readonly dtype: FloatDtype,
  ) {}

  get isWhole(): boolean {
    return this.#values.size === this.#totalChunks
  }

  /** The first chunk that has not come, for messages. */
  get awaited(): string {
    if (this.#totalChunks === undefined) return `the first chunk of '${this.sessionId}'`
    let index = 0
    while (this.#values.has(index)) index++
    return `${this.nameOf(index)} (${grouped(this.#values.size)} of ${grouped(this.#totalChunks)} came)`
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
    if (this.#values.has(chunkIndex)) throw new TensorSwapError('DUPLICATE_CHUNK', `${name} came twice`)
  }

  add(chunk: GradientChunk): void {
    const isSound = verifyChecksum(chunk)
    const { sessionId, chunkIndex, totalChunks, arrowIpcBytes, checksum } = chunk
    const name = this.nameOf(chunkIndex)
    if (sessionId !== this.sessionId) {
      throw new TensorSwapError('BAD_CHUNK', `chunk ${chunkIndex} belongs to '${sessionId}', not '${this.sessionId}'`)
    }
    this.expect(chunkIndex, totalChunks)
    if (!isSound) throw checksumError(name, checksum, checksumOf(arrowIpcBytes))
    const batches = readValues(arrowIpcBytes, this.dtype, name)
    for (const { length } of batches) this.#bytes += length
    if (this.#bytes > constants.MAX_LENGTH) {
      throw new TensorSwapError(
        'TOO_LARGE',
        `'${sessionId}' has more than the ${grouped(constants.MAX_LENGTH)} bytes of one array`,
      )
    }
    this.#values.set(chunkIndex, batches)
  }

  /** All values, in a buffer of their own. */
  join(): ArrayBufferLike {
    if (!this.isWhole) throw new TensorSwapError('MISSING_CHUNK', `${this.awaited} is missing`)
    const joined = allocate(this.#bytes)
    let at = 0
    for (let index = 0; index < this.#values.size; index++) {
      for (const batch of this.#values.get(index) ?? []) {
        joined.set(batch, at)
        at += batch.length
      }
    }
    return joined.buffer
  }
}
