// A pick is a choice of some of a model's tensors, saved as safetensors files of its own.
import { posix } from 'node:path'
import { blockAt, type Manifest, type ManifestFile } from '../../dag/manifest.js'
import { checkPath } from '../../dag/names.js'
import { TensorSwapError } from '../../errors.js'
import { dtypeBits } from '../../safetensors/dtypes.js'
import { encodeHeader, encodeIndex } from '../../safetensors/encode.js'
import type { ListedTensor } from '../../safetensors/tensor-list.js'
import { groupBy } from '../../safetensors/variants.js'
import { type PlannedFile, planPicked } from './planned-file.js'

/** A pick never takes the name of the file that it was cut from, so that no loader mistakes it for the whole. */
const PICK_PREFIX = 'pick-'
const PICK_INDEX = `${PICK_PREFIX}model.safetensors.index.json`

function blocksOf(file: ManifestFile, { name, offset, byteLength }: ListedTensor): number[] {
  if (byteLength === 0) return []
  const [first, end] = [blockAt(file, offset), blockAt(file, offset + byteLength - 1) + 1]
  if (file.offsets[first] === offset && file.offsets[end] === offset + byteLength)
    return [...file.blocks.subarray(first, end)]
  const message = `${name} cannot be saved alone, because ${file.path} is not cut at tensor edges; get the whole file`
  throw new TensorSwapError('UNSUPPORTED_FORMAT', message)
}

/** A safetensors file for each file that the tensors come from, and an index for each folder. */
export function planPick(manifest: Manifest, entries: ListedTensor[]): PlannedFile[] {
  const pickName = (path: string): string => posix.basename(pickedAs(path))
  const planned: PlannedFile[] = []
  for (const [folder, inFolder] of groupBy(entries, ({ file }) => posix.dirname(file))) {
    for (const [path, inFile] of groupBy(inFolder, ({ file }) => file)) {
      // Wider elements come first, which keeps every tensor aligned.
      const tensors = inFile.toSorted(
        (a, b) => (dtypeBits(b.dtype) ?? 0) - (dtypeBits(a.dtype) ?? 0) || a.offset - b.offset,
      )
      const metadata = manifest.header(path).metadata
      const header = encodeHeader(
        tensors.map((tensor) => ({ ...tensor, name: tensor.nameInFile })),
        metadata,
      )
      const blocks = tensors.flatMap((tensor) => blocksOf(manifest.file(path) as ManifestFile, tensor))
      planned.push(planPicked(manifest, pickedAs(path), header, blocks))
    }
    const shards = new Map(inFolder.map(({ nameInFile, file }) => [nameInFile, pickName(file)]))
    const totalBytes = inFolder.reduce((sum, { byteLength }) => sum + byteLength, 0)
    planned.push(planPicked(manifest, posix.join(folder, PICK_INDEX), encodeIndex(shards, totalBytes), []))
  }
  for (const { path } of planned) checkPath(path)
  return planned
}

/** Where a pick keeps the tensors that it takes from one of the model's files. */
export function pickedAs(path: string): string {
  return posix.join(posix.dirname(path), PICK_PREFIX + posix.basename(path))
}

/** The model's file that a file of a pick was cut from. */
export function pickedFrom(path: string): string {
  return posix.join(posix.dirname(path), posix.basename(path).slice(PICK_PREFIX.length))
}
