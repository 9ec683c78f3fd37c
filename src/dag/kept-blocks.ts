import { LENGTH_BYTES, MAX_JSON_BYTES } from '../safetensors/header.js'
import { isIndex, isSafetensors } from '../safetensors/index-file.js'
import { checkLimit, MAX_HEADERS_BYTES } from './limits.js'

/** The part of a `ManifestFile` that is read here. */
interface FileBlocks {
  path: string
  size: number
  blocks: Uint32Array
  offsets: Float64Array
}

/** Enough of a file for the parser to say what it is, when it is not safetensors. */
const SNIFFED_BYTES = 256

/** Where a header ends, given a file's first 8 bytes. An impossible length keeps only itself, which is enough to report it. */
export function keptHeaderBytes(start: Uint8Array, fileSize: number): number {
  if (fileSize < LENGTH_BYTES) return fileSize
  const json = Number(new DataView(start.buffer, start.byteOffset, LENGTH_BYTES).getBigUint64(0, true))
  return json <= MAX_JSON_BYTES && LENGTH_BYTES + json <= fileSize ? LENGTH_BYTES + json : LENGTH_BYTES
}

/** The blocks that belong to a manifest: those that cover safetensors headers and index files. */
export class KeptBlocks {
  /** By block number, in the order of the files. */
  readonly blocks = new Map<number, Uint8Array>()
  /** Blocks that have yet to come, each with a file that needs it. Once a header's length is known there may be more. */
  readonly missing = new Map<number, FileBlocks>()
  readonly #headBytes = new Map<FileBlocks, number>()

  /** Takes what `files` need from `received`. */
  constructor(files: FileBlocks[], received: Map<number, Uint8Array>) {
    let total = 0
    for (const file of files) {
      if (!isIndex(file.path) && !isSafetensors(file.path)) continue
      const length = isIndex(file.path) ? file.size : this.#headerBytes(file, received)
      total += length
      checkLimit(total, MAX_HEADERS_BYTES, 'bytes of headers and indexes')
      const covered = this.#keep(file, length, received) ?? 0
      this.#headBytes.set(file, Math.max(length, Math.min(covered, SNIFFED_BYTES)))
    }
  }

  /** The start of a file: by default, at least its header, or all of an index. */
  head(file: FileBlocks, length = this.#headBytes.get(file) ?? 0): Buffer {
    const pieces: Uint8Array[] = []
    for (let i = 0; file.offsets[i] < length; i++) pieces.push(this.blocks.get(file.blocks[i]) as Uint8Array)
    return Buffer.concat(pieces, length)
  }

  #headerBytes(file: FileBlocks, received: Map<number, Uint8Array>): number {
    if (file.size < LENGTH_BYTES) return file.size
    if (this.#keep(file, LENGTH_BYTES, received) === undefined) return LENGTH_BYTES
    return keptHeaderBytes(this.head(file, LENGTH_BYTES), file.size)
  }

  /** Keeps the leaves that cover a file's first `length` bytes, and returns where they end, if all are here. */
  #keep(file: FileBlocks, length: number, received: Map<number, Uint8Array>): number | undefined {
    let leaf = 0
    let isWhole = true
    for (; file.offsets[leaf] < length; leaf++) {
      const bytes = received.get(file.blocks[leaf])
      if (bytes === undefined) this.missing.set(file.blocks[leaf], file)
      else this.blocks.set(file.blocks[leaf], bytes)
      isWhole &&= bytes !== undefined
    }
    return isWhole ? file.offsets[leaf] : undefined
  }
}
