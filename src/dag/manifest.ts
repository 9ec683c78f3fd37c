import type { CID } from 'multiformats/cid'
import { type Header, parseHeaderSliced } from '../safetensors/header.js'
import { isIndex, isSafetensors, parseIndexSliced } from '../safetensors/index-file.js'
import { ifWellFormedSliced, type ModelFiles, type WeightMap } from '../safetensors/weight-files.js'
import { atOnce, type Sliced } from '../slices.js'
import { type Address, cidOf, EMPTY_BLOCK, textOf } from './address.js'
import { balance } from './balance.js'
import { type BlockTable, blockAddress } from './block-table.js'
import { DIGEST_BYTES } from './cut.js'
import type { KeptBlocks } from './kept-blocks.js'

export interface ManifestFile {
  path: string
  size: number
  cid: CID
  /** The block number of each non-empty leaf, in file order. */
  blocks: Uint32Array
  /** Where each of `blocks` starts in the file, and then the file's size. */
  offsets: Float64Array
}

export interface ManifestEntry {
  cid: CID
  bytes: Uint8Array
}

export interface HeldNode {
  address: Address
  bytes: Uint8Array
}

/** The bytes that a manifest holds. */
export interface ManifestBytes {
  /** The root is first. */
  nodes: HeldNode[]
  /** The leaves that cover headers and indexes, by block number. */
  leaves: Map<number, HeldNode>
  /** The blocks that lie inside `nodes`. */
  inline: Map<number, Uint8Array>
}

/** A model's checked tree. `buildManifest`, `ManifestCollector` and `decodeCar` make one. */
export class Manifest implements ModelFiles {
  readonly root: CID
  /** Sorted by the UTF-8 bytes of the whole path. */
  readonly files: ManifestFile[]
  /** The sum of the files' sizes, so a repeated block counts each time. */
  readonly totalBytes: number
  readonly blockCount: number
  /** The SHA-256 of each block, end to end, in shared memory for workers to read. */
  readonly digests: Uint8Array
  /** The length of each block, in shared memory too. */
  readonly lengths: Uint32Array
  /** Set for each block whose digest is that of a dag-pb leaf around it. Undefined if there is none. Shared too. */
  readonly wrapped: Uint8Array | undefined
  readonly #byPath: Map<string, ManifestFile>
  readonly #held: ManifestBytes
  readonly #kept: KeptBlocks
  #parsing: Sliced<void> | undefined
  #headers: Map<string, Header> | undefined
  #indexes: Map<string, WeightMap> | undefined

  constructor(
    held: ManifestBytes,
    files: ManifestFile[],
    table: Pick<BlockTable, 'count' | 'digests' | 'lengths' | 'wrapped'>,
    kept: KeptBlocks,
  ) {
    this.root = cidOf(held.nodes[0].address)
    this.files = files
    this.totalBytes = files.reduce((sum, file) => sum + file.size, 0)
    this.blockCount = table.count
    this.digests = new Uint8Array(new SharedArrayBuffer(table.count * DIGEST_BYTES))
    this.digests.set(table.digests.subarray(0, this.digests.length))
    this.lengths = new Uint32Array(new SharedArrayBuffer(table.count * Uint32Array.BYTES_PER_ELEMENT))
    this.lengths.set(table.lengths.subarray(0, table.count))
    this.wrapped = table.wrapped.includes(1) ? new Uint8Array(new SharedArrayBuffer(table.count)) : undefined
    this.wrapped?.set(table.wrapped.subarray(0, table.count))
    this.#byPath = new Map(files.map((file) => [file.path, file]))
    this.#held = held
    this.#kept = kept
  }

  file(path: string): ManifestFile | undefined {
    return this.#byPath.get(path)
  }

  /** The inner nodes and then the kept leaves: each once, the root first, each after a node that links it. */
  *entries(): Iterable<ManifestEntry> {
    for (const { address, bytes } of this.#held.nodes) yield { cid: cidOf(address), bytes }
    for (const { address, bytes } of this.#held.leaves.values()) yield { cid: cidOf(address), bytes }
  }

  /** The bytes that have a block's digest, if they came with the manifest. */
  heldLeaf(block: number): Uint8Array | undefined {
    return this.#held.inline.get(block) ?? this.#held.leaves.get(block)?.bytes
  }

  get paths(): string[] {
    return [...this.#byPath.keys()]
  }

  /** Parses the headers and indexes ahead of need, since the four calls below cannot pause. Callers share the work. */
  *parse(): Sliced<void> {
    this.#parsing ??= this.#parseAll()
    while (!this.#parsing.next().done) yield
  }

  *#parseAll(): Sliced<void> {
    this.#indexes ??= yield* this.#parseIndexes()
    this.#headers ??= yield* this.#parseHeaders()
  }

  /** The header of every safetensors file that is well formed, by path. */
  headers(): Map<string, Header> {
    this.#headers ??= atOnce(this.#parseHeaders())
    return this.#headers
  }

  /** The weight map of every index file that is well formed, by path. */
  indexes(): Map<string, WeightMap> {
    this.#indexes ??= atOnce(this.#parseIndexes())
    return this.#indexes
  }

  /** Throws if the file is malformed. */
  header(path: string): Header {
    return this.headers().get(path) ?? atOnce(this.#parseHeader(path))
  }

  /** Throws if the file is malformed. */
  index(path: string): WeightMap {
    return this.indexes().get(path) ?? atOnce(this.#parseIndex(path))
  }

  #parseHeaders(): Sliced<Map<string, Header>> {
    return this.#parseEach(isSafetensors, (path) => this.#parseHeader(path))
  }

  #parseIndexes(): Sliced<Map<string, WeightMap>> {
    return this.#parseEach(isIndex, (path) => this.#parseIndex(path))
  }

  *#parseHeader(path: string): Sliced<Header> {
    const file = this.file(path) as ManifestFile
    const bytes = this.#kept.head(file)
    yield
    return yield* parseHeaderSliced(bytes, { fileName: path, fileSize: file.size })
  }

  *#parseIndex(path: string): Sliced<WeightMap> {
    const bytes = this.#kept.head(this.file(path) as ManifestFile)
    yield
    return yield* parseIndexSliced(bytes, path)
  }

  *#parseEach<Parsed>(
    matches: (path: string) => boolean,
    parse: (path: string) => Sliced<Parsed>,
  ): Sliced<Map<string, Parsed>> {
    const parsed = new Map<string, Parsed>()
    for (const path of this.paths.filter(matches)) {
      const value = yield* ifWellFormedSliced(parse(path))
      if (value !== undefined) parsed.set(path, value)
    }
    return parsed
  }

  /** The CID of a part made of the blocks that cover this range. Undefined unless it is whole raw blocks. */
  rangeCid(file: ManifestFile, offset: number, length: number): string | undefined {
    if (!(offset >= 0 && length >= 0 && offset + length <= file.size)) return undefined
    if (length === 0) return textOf(EMPTY_BLOCK)
    const first = blockAt(file, offset)
    const end = blockAt(file, offset + length - 1) + 1
    if (file.offsets[first] !== offset || file.offsets[end] !== offset + length) return undefined
    if (this.wrapped && file.blocks.subarray(first, end).some((block) => this.wrapped?.[block])) return undefined
    const part = balance(end - first, (index) => {
      const block = file.blocks[first + index]
      return { address: blockAddress(this.digests, block), size: this.lengths[block], tsize: this.lengths[block] }
    })
    return textOf(part.address)
  }
}

/** The index in `file.blocks` of the leaf that holds the byte at `offset`, which must lie in the file. */
export function blockAt(file: Pick<ManifestFile, 'blocks' | 'offsets'>, offset: number): number {
  let low = 0
  let high = file.blocks.length - 1
  while (low < high) {
    const middle = (low + high + 1) >>> 1
    if (file.offsets[middle] <= offset) low = middle
    else high = middle - 1
  }
  return low
}
