// The manifest of a model whose blocks have no hashes yet. The cut depends only on sizes and safetensors headers, so
// the members of a team can agree on block numbers while they are still reading the model from its origin.
import { createHash } from 'node:crypto'
import type { CID } from 'multiformats/cid'
import { parseHeaderSliced } from '../safetensors/header.js'
import { isSafetensors } from '../safetensors/index-file.js'
import { ifWellFormedSliced } from '../safetensors/weight-files.js'
import { mapSliced, type Sliced, sortSliced } from '../slices.js'
import { addressOf, cidOf, RAW } from './address.js'
import { BLOCK_BYTES, blockLengths, blocksIn, DIGEST_BYTES, partsOf } from './cut.js'
import { KeptBlocks } from './kept-blocks.js'
import { badManifest, checkLimit, MAX_LEAVES, MAX_MANIFEST_BYTES, MAX_PATHS } from './limits.js'
import { Manifest, type ManifestEntry, type ManifestFile } from './manifest.js'
import { checkPath } from './names.js'

const LENGTH_BYTES = 4

export interface ProvisionalFile {
  path: string
  size: number
  /** What the origin calls these contents: a hash or an ETag. */
  version: string
  /** The file's leading whole blocks that go in a manifest: a safetensors header, or a whole index file. */
  head: Uint8Array
}

/** A manifest whose `digests` start as zeros, except those of the heads. Its root is the hash of its `encoded` form. */
export class ProvisionalManifest extends Manifest {
  /** The first block of each file, and then the number of blocks. No two files share a block. */
  readonly fileStarts: Uint32Array
  /** The blocks that the heads cover. */
  readonly headBlocks: number[]
  readonly #encoded: Uint8Array
  readonly #heads: Map<string, Uint8Array>

  constructor(encoded: Uint8Array, cut: CutFile[]) {
    const address = addressOf(RAW, encoded)
    const fileStarts = new Uint32Array(cut.length + 1)
    for (const [index, { lengths }] of cut.entries()) fileStarts[index + 1] = fileStarts[index] + lengths.length
    const count = fileStarts[cut.length]
    const table = {
      count,
      digests: new Uint8Array(count * DIGEST_BYTES),
      lengths: new Uint32Array(count),
      wrapped: new Uint8Array(),
    }
    const heads = new Map<number, Uint8Array>()
    const cid = cidOf(address)
    const files = cut.map(({ path, size, head, lengths }, index): ManifestFile => {
      const blocks = lengths.map((_, leaf) => fileStarts[index] + leaf)
      const offsets = new Float64Array(lengths.length + 1)
      for (const [leaf, length] of lengths.entries()) offsets[leaf + 1] = offsets[leaf] + length
      for (let leaf = 0; leaf < blocks.length && offsets[leaf + 1] <= head.length; leaf++)
        heads.set(blocks[leaf], head.subarray(offsets[leaf], offsets[leaf + 1]))
      table.lengths.set(lengths, fileStarts[index])
      return { path, size, cid, blocks, offsets }
    })
    for (const [block, bytes] of heads)
      table.digests.set(createHash('sha256').update(bytes).digest(), block * DIGEST_BYTES)
    const kept = new KeptBlocks(files, heads)
    const [lacking] = kept.missing.values()
    if (lacking !== undefined) throw badManifest(`it lacks the start of ${lacking.path}`)
    super({ nodes: [{ address, bytes: encoded }], leaves: new Map(), inline: heads }, files, table, kept)
    this.fileStarts = fileStarts
    this.headBlocks = [...heads.keys()]
    this.#encoded = encoded
    this.#heads = new Map(cut.map(({ path, head }) => [path, head]))
  }

  /** The encoded form, in pieces. */
  override *entries(): Iterable<ManifestEntry> {
    for (let at = 0; at < this.#encoded.length; at += BLOCK_BYTES)
      yield { cid: this.root, bytes: this.#encoded.subarray(at, at + BLOCK_BYTES) }
  }

  override rangeCid(): undefined {
    return undefined
  }

  headOf(path: string): Uint8Array {
    return this.#heads.get(path) ?? new Uint8Array()
  }

  /** The index in `files` of the one that has the block. */
  fileIndexOf(block: number): number {
    let [low, high] = [0, this.files.length - 1]
    while (low < high) {
      const middle = (low + high + 1) >>> 1
      if (this.fileStarts[middle] <= block) low = middle
      else high = middle - 1
    }
    return low
  }
}

type CutFile = ProvisionalFile & { lengths: Uint32Array }

function* manifestOf(encoded: Uint8Array, files: ProvisionalFile[]): Sliced<ProvisionalManifest> {
  const cut: CutFile[] = []
  let leaves = 0
  for (const file of files) {
    const { path, size, head } = file
    const parsing = isSafetensors(path) ? parseHeaderSliced(head, { fileName: path, fileSize: size }) : undefined
    const parts = partsOf(size, parsing && (yield* ifWellFormedSliced(parsing)))
    leaves += parts.reduce((sum, part) => sum + blocksIn(part), 0)
    checkLimit(leaves, MAX_LEAVES, 'leaves')
    cut.push({ ...file, lengths: blockLengths(parts) })
    yield
  }
  return new ProvisionalManifest(encoded, cut)
}

/** The encoded form is the length of a JSON list of the files, that list, and then the heads end to end. */
export function* buildProvisional(files: ProvisionalFile[]): Sliced<ProvisionalManifest> {
  const keyed = files.map((file) => ({ file, key: Buffer.from(file.path) }))
  const sorted = (yield* sortSliced(keyed, (a, b) => Buffer.compare(a.key, b.key))).map(({ file }) => file)
  const list = Buffer.from(JSON.stringify(sorted.map((file) => [file.path, file.size, file.version, file.head.length])))
  const length = Buffer.alloc(LENGTH_BYTES)
  length.writeUInt32LE(list.length)
  return yield* decode(Buffer.concat([length, list, ...sorted.map(({ head }) => head)]))
}

function* decode(encoded: Buffer): Sliced<ProvisionalManifest> {
  let at = LENGTH_BYTES + (encoded.length < LENGTH_BYTES ? 0 : encoded.readUInt32LE())
  const rows = parseList(encoded.subarray(LENGTH_BYTES, at))
  checkLimit(rows.length, MAX_PATHS, 'files and folders')
  const isCount = (value: unknown): value is number => Number.isSafeInteger(value) && (value as number) >= 0
  let lastKey = Buffer.alloc(0)
  const files = yield* mapSliced(rows, (row): ProvisionalFile => {
    const [path, size, version, headBytes] = Array.isArray(row) ? row : []
    if (typeof path !== 'string' || typeof version !== 'string' || !isCount(size) || !isCount(headBytes))
      throw badManifest('a file in its list is malformed')
    checkPath(path)
    const key = Buffer.from(path)
    if (Buffer.compare(lastKey, key) >= 0) throw badManifest('its files are out of order, or one is listed twice')
    lastKey = key
    at += headBytes
    return { path, size, version, head: encoded.subarray(at - headBytes, at) }
  })
  if (at !== encoded.length) throw badManifest('its heads do not have the lengths that it lists')
  return yield* manifestOf(encoded, files)
}

function parseList(bytes: Buffer): unknown[] {
  try {
    const rows: unknown = JSON.parse(bytes.toString())
    if (Array.isArray(rows)) return rows
  } catch {}
  throw badManifest('it has no list of files')
}

/** Puts a provisional manifest together from the pieces that a peer sends. */
export class ProvisionalCollector {
  readonly #root: CID
  readonly #pieces: Uint8Array[] = []
  #bytes = 0

  constructor(root: CID) {
    this.#root = root
  }

  add(bytes: Uint8Array): void {
    if (bytes.length === 0) throw badManifest('an entry is empty')
    // A small piece is counted as a block, so that very many of them cannot take more memory than the limit.
    this.#bytes += Math.max(bytes.length, BLOCK_BYTES)
    checkLimit(this.#bytes, MAX_MANIFEST_BYTES, 'bytes of manifest')
    this.#pieces.push(new Uint8Array(bytes))
  }

  *finish(): Sliced<ProvisionalManifest> {
    const encoded = Buffer.concat(this.#pieces.splice(0))
    if (!cidOf(addressOf(RAW, encoded)).equals(this.#root)) throw badManifest('it does not have the hash of its root')
    return yield* decode(encoded)
  }
}
