// What a model's headers say of its blocks: which hold floats, and which stand in another version's place.
import { posix } from 'node:path'
import { BLOCK_BYTES, blocksIn } from '../dag/cut.js'
import { blockAt, type Manifest, type ManifestFile } from '../dag/manifest.js'
import type { Header, TensorEntry } from '../safetensors/header.js'
import { forEachSliced, type Sliced } from '../slices.js'

/** The addon's number for each float format. One serves all 8-bit floats. A block of anything else has 0. */
const FORMATS: Record<string, number | undefined> = {
  BF16: 1,
  F16: 2,
  F32: 3,
  F8_E4M3: 4,
  F8_E5M2: 4,
  F8_E4M3FNUZ: 4,
  F8_E5M2FNUZ: 4,
}

export function elementBytesOf(format: number): number {
  return [1, 2, 2, 4, 1][format]
}

interface TensorLeaves {
  name: string
  entry: TensorEntry
  file: ManifestFile
  /** The leaves that lie wholly in the tensor, and where the first begins in it. */
  first: number
  end: number
  skipped: number
}

/** A model whose headers cannot be read travels as plain files. */
function* headersOf(manifest: Manifest): Sliced<Map<string, Header>> {
  try {
    yield* manifest.parse()
    return manifest.headers()
  } catch {
    return new Map()
  }
}

function* tensorsOf(manifest: Manifest, headers: Map<string, Header>): Generator<TensorLeaves> {
  for (const [path, { dataStart, tensors }] of headers) {
    const file = manifest.file(path) as ManifestFile
    for (const [name, entry] of tensors) {
      if (entry.byteLength === 0) continue
      const [start, stop] = [dataStart + entry.offset, dataStart + entry.offset + entry.byteLength]
      let [first, end] = [blockAt(file, start), blockAt(file, stop - 1) + 1]
      if (file.offsets[first] < start) first++
      if (file.offsets[end] > stop) end--
      yield { name, entry, file, first, end, skipped: file.offsets[first] - start }
    }
  }
}

function* forEachTensor(manifest: Manifest, visit: (tensor: TensorLeaves) => void): Sliced<void> {
  yield* forEachSliced(tensorsOf(manifest, yield* headersOf(manifest)), visit)
}

/** Each block's format, in shared memory. */
export function* formatsOf(manifest: Manifest): Sliced<Uint8Array> {
  const formats = new Uint8Array(new SharedArrayBuffer(manifest.blockCount))
  yield* forEachTensor(manifest, ({ entry, file, first, end, skipped }) => {
    const format = FORMATS[entry.dtype] ?? 0
    if (skipped % elementBytesOf(format) === 0)
      for (let leaf = first; leaf < end; leaf++) formats[file.blocks[leaf]] = format
  })
  return formats
}

/** A version's tensors, by what makes one of another version the same tensor. */
export type BaseIndex = Map<string, TensorLeaves>

function keyOf(path: string, name: string, { dtype }: TensorEntry): string {
  return `${dtype} ${posix.dirname(path)}/${name}`
}

export function* indexBase(base: Manifest): Sliced<BaseIndex> {
  const index: BaseIndex = new Map()
  yield* forEachTensor(base, (tensor) => index.set(keyOf(tensor.file.path, tensor.name, tensor.entry), tensor))
  return index
}

/** A block of the base, and where one of the base's files has it. */
export interface BaseLeaf {
  block: number
  path: string
  offset: number
  elementBytes: number
}

/** As `baseBlocksOf`, for each leaf of a file that has a header but no hashes yet. */
export function* baseLeavesOf(path: string, header: Header, index: BaseIndex): Sliced<(BaseLeaf | undefined)[]> {
  const leaves: (BaseLeaf | undefined)[] = Array.from({ length: blocksIn(header.dataStart) })
  yield* forEachSliced(header.tensors, ([name, entry]) => {
    const old = index.get(keyOf(path, name, entry))
    const elementBytes = elementBytesOf(FORMATS[entry.dtype] ?? 0)
    const leafAt = (at: number): BaseLeaf | undefined => {
      if (old?.skipped !== 0 || old.first + at >= old.end) return undefined
      const [{ blocks, offsets, path }, leaf] = [old.file, old.first + at]
      const length = Math.min(BLOCK_BYTES, entry.byteLength - at * BLOCK_BYTES)
      if (offsets[leaf + 1] - offsets[leaf] !== length) return undefined
      return { block: blocks[leaf], path, offset: offsets[leaf], elementBytes }
    }
    for (let at = 0; at < blocksIn(entry.byteLength); at++) leaves.push(leafAt(at))
  })
  return leaves
}

/** For each block, the base's block at the same range of the same-named tensor, in whichever shard, or -1. */
export function* baseBlocksOf(manifest: Manifest, base: Manifest): Sliced<Int32Array> {
  const inBase = yield* indexBase(base)
  const found = new Int32Array(manifest.blockCount).fill(-1)
  yield* forEachTensor(manifest, (tensor) => {
    const old = inBase.get(keyOf(tensor.file.path, tensor.name, tensor.entry))
    if (old?.skipped !== tensor.skipped) return
    for (let at = 0; tensor.first + at < tensor.end && old.first + at < old.end; at++) {
      const [block, oldBlock] = [tensor.file.blocks[tensor.first + at], old.file.blocks[old.first + at]]
      if (manifest.lengths[block] === base.lengths[oldBlock]) found[block] = oldBlock
    }
  })
  return found
}
