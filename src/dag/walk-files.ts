import { grouped } from '../errors.js'
import type { Sliced } from '../slices.js'
import { type Address, addressOf, keyOf, RAW } from './address.js'
import type { BlockTable } from './block-table.js'
import type { Link, NodeSource } from './decode-node.js'
import { badManifest, checkLimit, MAX_FILE_DEPTH, MAX_LEAVES } from './limits.js'

/** What a file, or a sub-tree of one, expands to. */
export interface FileTotals {
  size: number
  /** All leaves, including empty ones. */
  leaves: number
  /** Leaves that are not empty. */
  blocks: number
  /** Levels of inner nodes. */
  height: number
}

/**
 * Reads files in two passes: `measure` finds what a file would expand to, and `expand` lists its blocks once the whole
 * model is known to be within the limits. Each pass decodes a node once, however often it is linked.
 */
export class FileWalk {
  readonly table: BlockTable
  /** Content that was found inside nodes, by block number. Each is a block under its raw digest. */
  readonly inline = new Map<number, Uint8Array>()
  readonly #nodeAt: NodeSource
  readonly #extents = new Map<string, FileTotals>()
  readonly #expanded = new Map<string, { blocks: Uint32Array; start: number; end: number }>()

  constructor(nodeAt: NodeSource, table: BlockTable) {
    this.table = table
    this.#nodeAt = nodeAt
  }

  *measure(link: Link, depth = 0): Sliced<FileTotals> {
    if (link.isLeaf) return totalsOfLeaf(link)
    const key = keyOf(link.address)
    const known = this.#extents.get(key)
    checkLimit(depth + (known?.height ?? 1), MAX_FILE_DEPTH, 'levels in one file')
    if (known) return known
    const extent = yield* this.#measureNode(link.address, depth)
    this.#extents.set(key, extent)
    return extent
  }

  *#measureNode(address: Address, depth: number): Sliced<FileTotals> {
    yield
    const node = this.#nodeAt(address)
    if (node.kind !== 'file') throw badManifest('a file has a folder inside it')
    const blocks = node.data.length > 0 ? 1 : 0
    const extent = { size: node.size, leaves: node.links.length === 0 ? 1 : blocks, blocks, height: 1 }
    for (const link of node.links) {
      const child = link.isLeaf ? totalsOfLeaf(link) : yield* this.measure(link, depth + 1)
      if (child.size !== link.size) {
        throw badManifest(`a piece of a file has ${grouped(child.size)} bytes but is listed as ${grouped(link.size)}`)
      }
      extent.leaves += child.leaves
      extent.blocks += child.blocks
      extent.height = Math.max(extent.height, child.height + 1)
      checkLimit(extent.leaves, MAX_LEAVES, 'leaves')
    }
    return extent
  }

  /** The block number of each non-empty leaf. Blocks not seen before take the next numbers. */
  *expand(link: Link): Sliced<Uint32Array> {
    const blocks = new Uint32Array((yield* this.measure(link)).blocks)
    yield* this.#fill(link, blocks, 0)
    return blocks
  }

  /** Writes the blocks under `link` from `start` on, and returns where they end. */
  *#fill(link: Link, blocks: Uint32Array, start: number): Sliced<number> {
    if (link.isLeaf) return this.#fillLeaf(link, blocks, start)
    yield
    const key = keyOf(link.address)
    const known = this.#expanded.get(key)
    if (known) {
      blocks.set(known.blocks.subarray(known.start, known.end), start)
      return start + known.end - known.start
    }
    let end = start
    const node = this.#nodeAt(link.address)
    if (node.kind === 'file' && node.data.length > 0) {
      blocks[end] = this.table.add(addressOf(RAW, node.data), node.data.length)
      this.inline.set(blocks[end++], node.data)
    }
    for (const child of node.links)
      end = child.isLeaf ? this.#fillLeaf(child, blocks, end) : yield* this.#fill(child, blocks, end)
    this.#expanded.set(key, { blocks, start, end })
    return end
  }

  #fillLeaf({ address, size }: Link, blocks: Uint32Array, start: number): number {
    if (size === 0) return start
    blocks[start] = this.table.add(address, size)
    return start + 1
  }
}

function totalsOfLeaf({ size }: Link): FileTotals {
  return { size, leaves: 1, blocks: size > 0 ? 1 : 0, height: 0 }
}
