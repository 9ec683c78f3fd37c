import { constants } from 'node:buffer'
import { badArgument, checkInteger, checkKeys } from '../arguments.js'
import { blockAt, type ManifestFile } from '../dag/manifest.js'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import { dtypeBits } from '../safetensors/dtypes.js'
import type { ListedTensor } from '../safetensors/tensor-list.js'
import type { TensorOptions } from './api.js'

/** This is 4 GiB on Node 20. Later versions allow more. */
const MAX_ARRAY_BYTES = constants.MAX_LENGTH
/** A shorter run is copied a byte at a time, which beats making a view of it. */
const SHORT_RUN_BYTES = 32

/** Bytes of one file: `count` runs of `runBytes`, which start `strideBytes` apart. */
export interface Region {
  offset: number
  runBytes: number
  strideBytes: number
  count: number
}

function tooLarge(name: string, bytes: number, why: string): TensorSwapError {
  const message = `${name} has ${grouped(bytes)} bytes, and ${why}; read it with chunks(), a slice or save()`
  return new TensorSwapError('TOO_LARGE', message)
}

export function checkFitsInArray(name: string, bytes: number): void {
  if (bytes > MAX_ARRAY_BYTES) throw tooLarge(name, bytes, `one array holds at most ${grouped(MAX_ARRAY_BYTES)}`)
}

export function contiguous(offset: number, length: number): Region {
  return { offset, runBytes: length, strideBytes: length, count: 1 }
}

export function sliced(
  entry: ListedTensor,
  slice: NonNullable<TensorOptions['slice']>,
): { region: Region; shape: number[] } {
  const { name, dtype, shape } = entry
  const bits = dtypeBits(dtype)
  if (bits === undefined || shape.length === 0) {
    throw new TensorSwapError(
      'BAD_ARGUMENT',
      `${name} cannot be sliced: ${bits ? 'it is a scalar' : `its dtype ${dtype} is unknown`}`,
    )
  }
  checkKeys('slice', slice, ['dim', 'start', 'end'])
  const of = `of ${name} [${shape.join(', ')}]`
  const dim = checkInteger(`slice.dim ${of}`, slice.dim, 0, shape.length - 1)
  const start = checkInteger(`slice.start ${of}`, slice.start, 0, shape[dim])
  const end = checkInteger(`slice.end ${of}`, slice.end, start, shape[dim])
  const product = (sizes: number[]): number => sizes.reduce((all, size) => all * size, 1)
  const stepBytes = (product(shape.slice(dim + 1)) * bits) / 8
  const count = product(shape.slice(0, dim))
  const region = {
    offset: entry.offset + start * stepBytes,
    runBytes: (end - start) * stepBytes,
    strideBytes: shape[dim] * stepBytes,
    count,
  }
  if (![region.offset, region.runBytes, count > 1 ? region.strideBytes : 0].every(Number.isInteger)) {
    throw badArgument(`a slice ${of}, whose ${dtype} elements have ${bits} bits,`, 'cut between bytes', slice)
  }
  return { region, shape: shape.with(dim, end - start) }
}

/** The blocks of a file that hold a region, and which of their bytes belong to it. */
export class Cover {
  readonly file: ManifestFile
  readonly byteLength: number
  /** The file's leaves that hold any of the region. */
  readonly leaves: number[] = []
  readonly #region: Region

  constructor(file: ManifestFile, region: Region) {
    this.file = file
    this.#region = region
    this.byteLength = region.runBytes * region.count
    if (this.byteLength === 0) return
    const end = region.offset + (region.count - 1) * region.strideBytes + region.runBytes
    for (let leaf = blockAt(file, region.offset); file.offsets[leaf] < end; leaf++) {
      const runStart = region.offset + this.#firstRun(leaf) * region.strideBytes
      if (runStart < file.offsets[leaf + 1]) this.leaves.push(leaf)
    }
  }

  /** Where the region starts in its file, or undefined if it has gaps. */
  get start(): number | undefined {
    const { offset, runBytes, strideBytes, count } = this.#region
    return count === 1 || runBytes === strideBytes ? offset : undefined
  }

  /** How many of a leaf's bytes belong to the region. */
  bytesIn(leaf: number): number {
    return this.#bytesBefore(leaf + 1) - this.#bytesBefore(leaf)
  }

  /** Those of a block's bytes that belong to the region. They may share its memory. */
  partOf(leaf: number, bytes: Uint8Array): Uint8Array {
    const { start } = this
    if (start !== undefined) {
      const from = Math.max(0, start - this.file.offsets[leaf])
      return bytes.subarray(from, from + this.bytesIn(leaf))
    }
    const part = new Uint8Array(this.bytesIn(leaf))
    this.copy(leaf, bytes, part, this.#bytesBefore(leaf))
    return part
  }

  /** Copies the block's bytes that belong to the region into `data`, which holds the region from `dataStart` on. */
  protected copy(leaf: number, bytes: Uint8Array, data: Uint8Array, dataStart: number): void {
    const { offset, runBytes, strideBytes, count } = this.#region
    const blockStart = this.file.offsets[leaf]
    for (let run = this.#firstRun(leaf); run < count; run++) {
      const runStart = offset + run * strideBytes - blockStart
      if (runStart >= bytes.length) break
      const [from, to] = [Math.max(runStart, 0), Math.min(runStart + runBytes, bytes.length)]
      const shift = run * runBytes - runStart - dataStart
      if (to - from >= SHORT_RUN_BYTES)
        data.set(to - from === bytes.length ? bytes : bytes.subarray(from, to), from + shift)
      else for (let at = from; at < to; at++) data[at + shift] = bytes[at]
    }
  }

  #bytesBefore(leaf: number): number {
    const { offset, runBytes, strideBytes } = this.#region
    const past = Math.max(0, this.file.offsets[leaf] - offset)
    const bytes = Math.floor(past / strideBytes) * runBytes + Math.min(past % strideBytes, runBytes)
    return Math.min(bytes, this.byteLength)
  }

  /** The first run that ends after the leaf begins. */
  #firstRun(leaf: number): number {
    const { offset, runBytes, strideBytes } = this.#region
    return Math.max(0, Math.floor((this.file.offsets[leaf] - offset - runBytes) / strideBytes) + 1)
  }
}

/**
 * Gathers a region's bytes from the blocks that cover it, in any order. Its memory is allocated with the first block.
 */
export class Assembly extends Cover {
  readonly #name: string
  #data: Uint8Array<ArrayBuffer> | undefined

  constructor(name: string, file: ManifestFile, region: Region) {
    checkFitsInArray(name, region.runBytes * region.count)
    super(file, region)
    this.#name = name
  }

  get data(): Uint8Array<ArrayBuffer> {
    try {
      this.#data ??= new Uint8Array(this.byteLength)
    } catch (error) {
      throw tooLarge(this.#name, this.byteLength, `the memory cannot be had (${messageOf(error)})`)
    }
    return this.#data
  }

  /** Copies in the block's bytes that belong to the region, and returns their number. */
  put(leaf: number, bytes: Uint8Array): number {
    this.copy(leaf, bytes, this.data, 0)
    return this.bytesIn(leaf)
  }
}
