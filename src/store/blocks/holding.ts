import type { Manifest } from '../../dag/manifest.js'

/** What it takes to verify some blocks. */
export type BlockChecks = Pick<Manifest, 'digests' | 'lengths' | 'wrapped'>

/** What worker threads need to verify a model's blocks. The arrays are shared with the main thread. */
export interface ModelTable extends BlockChecks {
  id: number
  /** Set for each block that a consumer wants in memory. */
  toMemory: Uint8Array
  /** Where in a client's window each block is awaited. See `Reservations`. */
  reservations: Int32Array
  /** One number: the holding that deltas are applied to, or 0. */
  base: Int32Array
}

export interface HeldFile {
  /** As messages name it. */
  name: string
  path: string
  /** Where an unfinished file goes when it is whole. */
  finalPath?: string
  /** A descriptor of an unfinished file that all threads write through, and that the main thread closes. */
  descriptor?: number
  /** The file's stamp when its blocks were last known to be right. Under any other, each read is hashed. */
  stamp?: string
}

/** A set of files, and where a model's blocks lie in them. It is plain data, and its arrays are shared between threads. */
export interface Holding {
  id: number
  modelId: number
  /**
   * `whole` files are served. `unfinished` ones are served too, and take the blocks that they lack. `old` ones are
   * only thought to hold their blocks, so they are copied from and never served.
   */
  kind: 'whole' | 'unfinished' | 'old'
  files: HeldFile[]
  /** A place is a file and an offset, and a block may have several: those from `firstPlace[block]` up to `firstPlace[block + 1]`. */
  firstPlace: Uint32Array
  placeFile: Uint32Array
  placeOffset: Float64Array
  /** Set for each block that is at all its places. */
  has: Uint8Array
}

/** A file's blocks and the offset of each. A block number of -1 is a gap. */
export interface FileLayout {
  file: HeldFile
  blocks: ArrayLike<number>
  offsets: ArrayLike<number>
}

export const RESERVATION_WORDS = 3

let lastId = 0
let lastModelId = 0

export function newModelId(): number {
  return ++lastModelId
}

function sharedFlags(count: number): Uint8Array {
  return new Uint8Array(new SharedArrayBuffer(count))
}

export function tableOf({ digests, lengths, wrapped, blockCount }: Manifest, id: number): ModelTable {
  return {
    id,
    digests,
    lengths,
    wrapped,
    toMemory: sharedFlags(blockCount),
    reservations: new Int32Array(new SharedArrayBuffer(4 * RESERVATION_WORDS * blockCount)),
    base: new Int32Array(new SharedArrayBuffer(4)),
  }
}

export function placeCount(holding: Holding, block: number): number {
  return holding.firstPlace[block + 1] - holding.firstPlace[block]
}

export function lacks(holding: Holding, block: number): boolean {
  return holding.has[block] === 0 && placeCount(holding, block) > 0
}

/** The holding starts out with every block that has a place. */
export function createHolding(model: ModelTable, kind: Holding['kind'], layouts: FileLayout[]): Holding {
  const blockCount = model.lengths.length
  const firstPlace = new Uint32Array(new SharedArrayBuffer(4 * (blockCount + 1)))
  const has = sharedFlags(blockCount)
  const eachPlace = (visit: (block: number, file: number, offset: number) => void): void => {
    for (const [file, { blocks, offsets }] of layouts.entries()) {
      for (let leaf = 0; leaf < blocks.length; leaf++) if (blocks[leaf] >= 0) visit(blocks[leaf], file, offsets[leaf])
    }
  }
  eachPlace((block) => firstPlace[block + 1]++)
  for (let block = 0; block < blockCount; block++) firstPlace[block + 1] += firstPlace[block]
  const placeFile = new Uint32Array(new SharedArrayBuffer(4 * firstPlace[blockCount]))
  const placeOffset = new Float64Array(new SharedArrayBuffer(8 * firstPlace[blockCount]))
  const nextPlace = Uint32Array.from(firstPlace)
  eachPlace((block, file, offset) => {
    has[block] = 1
    placeFile[nextPlace[block]] = file
    placeOffset[nextPlace[block]++] = offset
  })
  const files = layouts.map((layout) => layout.file)
  return { id: ++lastId, modelId: model.id, kind, files, firstPlace, placeFile, placeOffset, has }
}

/** The index of the file that a block is read from. */
export function fileWith(holding: Holding, block: number): number {
  return holding.placeFile[holding.firstPlace[block]]
}

/** The blocks that the holding has, and reads from this file. */
export function blocksIn(holding: Holding, file: number): number[] {
  const blocks: number[] = []
  for (let block = 0; block < holding.has.length; block++)
    if (holding.has[block] && fileWith(holding, block) === file) blocks.push(block)
  return blocks
}
