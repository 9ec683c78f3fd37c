// Finds tensors in the files that this machine holds, so that a client can read them itself.
import { resolve } from 'node:path'
import { BLOCK_BYTES } from '../dag/cut.js'
import { blocksIn, type HeldFile, type Holding } from '../store/blocks/holding.js'
import { sizeIn, watchWrites } from '../store/stamp.js'
import type { LocalBlocks } from '../swarm/local-blocks.js'
import type { WorkerPool } from '../worker/pool.js'
import type { Cover } from './assembly.js'
import type { FlowItem } from './flow.js'

/** Bytes that are read from a file are the model's if the file has its stamp both before the read and after it. */
export interface Located {
  files: { path: string; stamp: string }[]
  /** Each has its `byteLength`, and unless it is empty, the index of its `file` and its `offset` there. */
  items: object[]
}

const vouched = new WeakSet<HeldFile>()

/** Whether the stamp shows every change since the file's blocks were hashed, even one made through a mapping. */
async function isVouchedFor(holding: Holding, index: number, pool: WorkerPool): Promise<boolean> {
  const file = holding.files[index]
  if (vouched.has(file)) return true
  // A file that cannot be opened is left to the flow, which knows how to wait for it or to say what is wrong.
  if (file.stamp === undefined || !(await watchWrites(file.path).catch(() => false))) return false
  // A source's small files were not watched when they were hashed.
  const leaves = sizeIn(file.stamp) > BLOCK_BYTES ? [] : await pool.readLeaves(holding, blocksIn(holding, index))
  if (leaves.every((leaf) => leaf instanceof Uint8Array)) vouched.add(file)
  return vouched.has(file)
}

/** Whether the holding has the block at this offset of this file. */
function isAt(
  { firstPlace, placeFile, placeOffset, has }: Holding,
  block: number,
  index: number,
  offset: number,
): boolean {
  // A block of zeros can have very many places. They are listed in the order of files and then of offsets.
  for (let [low, high] = [firstPlace[block], firstPlace[block + 1]]; low < high; ) {
    const middle = (low + high) >>> 1
    const order = placeFile[middle] - index || placeOffset[middle] - offset
    if (order === 0) return has[block] === 1
    if (order < 0) low = middle + 1
    else high = middle
  }
  return false
}

/** A file and an offset at which all of a cover's bytes lie in a row, if there are any. */
function placeOf(holding: Holding, { file, leaves, start }: Cover): { index: number; offset: number } | undefined {
  if (start === undefined) return undefined
  const first = file.blocks[leaves[0]]
  for (let place = holding.firstPlace[first]; place < holding.firstPlace[first + 1]; place++) {
    const [index, shift] = [holding.placeFile[place], holding.placeOffset[place] - file.offsets[leaves[0]]]
    if (leaves.every((leaf) => isAt(holding, file.blocks[leaf], index, file.offsets[leaf] + shift)))
      return { index, offset: start + shift }
  }
  return undefined
}

/** Undefined unless one holding has every item, in files that their stamps vouch for. */
export async function locate(
  items: () => Iterable<FlowItem>,
  localBlocks: LocalBlocks,
  pool: WorkerPool,
): Promise<Located | undefined> {
  const locateIn = async (holding: Holding): Promise<Located | undefined> => {
    const located: Located = { files: [], items: [] }
    const numbers = new Map<number, number>()
    for (const { about, cover } of items()) {
      const { byteLength } = cover
      const place = byteLength === 0 ? undefined : placeOf(holding, cover)
      if (byteLength > 0 && place === undefined) return undefined
      if (place !== undefined && !numbers.has(place.index)) {
        if (!(await isVouchedFor(holding, place.index, pool))) return undefined
        const { path, stamp } = holding.files[place.index]
        numbers.set(place.index, located.files.push({ path: resolve(path), stamp: stamp as string }) - 1)
      }
      located.items.push({ ...about, byteLength, file: place && numbers.get(place.index), offset: place?.offset })
    }
    return located
  }
  for (const holding of localBlocks.wholes) {
    const located = await locateIn(holding)
    if (located !== undefined) return located
  }
  return undefined
}
