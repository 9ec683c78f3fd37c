import type { CID } from 'multiformats/cid'
import { grouped } from '../errors.js'
import { type Address, addressOf, cidOf, keyOf, RAW, readAddress } from './address.js'
import { BlockTable } from './block-table.js'
import { decodeNode, type NodeSource } from './decode-node.js'
import { KeptBlocks } from './kept-blocks.js'
import { badManifest, checkLimit, MAX_ENTRIES, MAX_MANIFEST_BYTES, MAX_NODE_BYTES, unsupported } from './limits.js'
import { type HeldNode, Manifest, type ManifestFile } from './manifest.js'
import { allocate } from './protobuf.js'
import { FileWalk, isLeaf } from './walk-files.js'
import { type ListedFile, listFiles } from './walk-folders.js'

const notAFolder = () => unsupported('the root is a single file', 'wrap it in a folder, as `ipfs add -w` does')

/** Puts a manifest together from untrusted entries, holding nothing that the root does not vouch for. */
export class ManifestCollector {
  readonly #root: Address
  /** Nodes that are linked but not yet here. */
  readonly #awaited = new Map<string, Address>()
  readonly #nodes = new Map<string, HeldNode>()
  readonly #linkedLeaves = new BlockTable()
  readonly #leaves = new Map<string, HeldNode>()
  #bytes = 0

  constructor(root: CID) {
    this.#root = readAddress(root.bytes, 0, root.bytes.length)
    if (this.#root.codec === RAW) throw notAFolder()
    this.#awaited.set(keyOf(this.#root), this.#root)
  }

  /** Takes a copy of the next entry. Bytes that are linked both as a node and as a leaf come twice, the node first. */
  add(bytes: Uint8Array): void {
    checkLimit(bytes.length, MAX_NODE_BYTES, 'bytes in one manifest entry')
    checkLimit(this.#bytes + bytes.length, MAX_MANIFEST_BYTES, 'bytes of manifest')
    const copy = allocate(bytes.length)
    copy.set(bytes)
    const asLeaf = addressOf(RAW, copy)
    const key = keyOf(asLeaf)
    const asNode = this.#awaited.get(key)
    if (asNode) this.#addNode(key, { address: asNode, bytes: copy })
    else this.#addLeaf(key, { address: asLeaf, bytes: copy })
    this.#bytes += copy.length
    checkLimit(this.#nodes.size + this.#awaited.size + this.#leaves.size, MAX_ENTRIES, 'manifest entries')
  }

  #addNode(key: string, held: HeldNode): void {
    const node = decodeNode(held.bytes)
    if (held.address === this.#root && node.kind === 'file') throw notAFolder()
    for (const link of node.links) {
      if (isLeaf(link)) {
        this.#linkedLeaves.add(link.address, link.size)
        continue
      }
      const linked = keyOf(link.address)
      if (!this.#nodes.has(linked) && !this.#awaited.has(linked)) this.#awaited.set(linked, link.address)
    }
    this.#awaited.delete(key)
    this.#nodes.set(key, held)
  }

  #addLeaf(key: string, held: HeldNode): void {
    const block = this.#linkedLeaves.find(held.address)
    if (this.#leaves.has(key) || (block === undefined && this.#nodes.has(key))) throw badManifest('an entry came twice')
    if (block === undefined) throw badManifest('an entry is neither the root nor linked from a node before it')
    const listed = this.#linkedLeaves.lengths[block]
    if (listed !== held.bytes.length) {
      throw badManifest(`a block has ${grouped(held.bytes.length)} bytes but is listed as ${grouped(listed)}`)
    }
    this.#leaves.set(key, held)
  }

  /** Checks the tree as a whole. Leaves that cover no header or index are dropped. */
  finish(): Manifest {
    const [missing] = this.#awaited.values()
    if (missing) throw badManifest(`it lacks the node ${cidOf(missing)}`)
    const nodeAt: NodeSource = (address) => decodeNode((this.#nodes.get(keyOf(address)) as HeldNode).bytes)
    const walk = new FileWalk(nodeAt, new BlockTable(this.#linkedLeaves.count))
    const files = listFiles(this.#root, nodeAt, walk).map((file) => expandFile(file, walk))
    const received = new Map<number, Uint8Array>()
    for (const { address, bytes } of this.#leaves.values()) {
      const block = walk.table.find(address)
      if (block !== undefined) received.set(block, bytes)
    }
    return new Manifest([...this.#nodes.values()], files, walk.table, new KeptBlocks(files, received))
  }
}

function expandFile({ path, link }: ListedFile, walk: FileWalk): ManifestFile {
  const blocks = walk.expand(link)
  const { lengths } = walk.table
  const offsets = new Float64Array(blocks.length + 1)
  for (let i = 0; i < blocks.length; i++) offsets[i + 1] = offsets[i] + lengths[blocks[i]]
  return { path, size: offsets[blocks.length], cid: cidOf(link.address), blocks, offsets }
}
