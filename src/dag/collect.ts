import type { CID } from 'multiformats/cid'
import { grouped } from '../errors.js'
import { parseHeaderSliced, quoted } from '../safetensors/header.js'
import { ifWellFormedSliced } from '../safetensors/weight-files.js'
import type { Sliced } from '../slices.js'
import { type Address, addressOf, cidOf, DAG_PB, keyOf, RAW, readAddress } from './address.js'
import { BlockTable, blockAddress } from './block-table.js'
import { type DagNode, decodeNode, type NodeSource, rawFile } from './decode-node.js'
import { KeptBlocks } from './kept-blocks.js'
import {
  badManifest,
  checkLimit,
  MAX_ENTRIES,
  MAX_INLINE_BYTES,
  MAX_MANIFEST_BYTES,
  MAX_NODE_BYTES,
  unsupported,
} from './limits.js'
import { type HeldNode, Manifest, type ManifestFile } from './manifest.js'
import { allocate } from './protobuf.js'
import { FileWalk } from './walk-files.js'
import { type ListedFile, listFiles } from './walk-folders.js'
import { unusualLeaf, unwrap } from './wrapped-leaf.js'

/** The name of a root that is a single safetensors file. Any other single file is named after its CID. */
const LONE_NAME = 'model.safetensors'

interface WalkedTree {
  files: ManifestFile[]
  walk: FileWalk
}

/** Puts a manifest together from untrusted entries, holding nothing that the root does not vouch for. */
export class ManifestCollector {
  readonly #root: Address
  /** Nodes that are linked but not yet here. */
  readonly #awaited = new Map<string, Address>()
  readonly #nodes = new Map<string, HeldNode>()
  readonly #linkedLeaves = new BlockTable()
  readonly #leaves = new Map<string, HeldNode & { content: Uint8Array }>()
  #tree: WalkedTree | undefined
  #isLoneFile = false
  #bytes = 0
  #inlineBytes = 0

  constructor(root: CID) {
    this.#root = readAddress(root.bytes, 0, root.bytes.length)
    this.#awaited.set(keyOf(this.#root), this.#root)
  }

  /**
   * Takes a copy of the next entry, and returns the nodes that it is the first to link. Bytes that are linked both as
   * a node and as a leaf come twice, the node first.
   */
  add(bytes: Uint8Array): Address[] {
    checkLimit(bytes.length, MAX_NODE_BYTES, 'bytes in one manifest entry')
    checkLimit(this.#bytes + bytes.length, MAX_MANIFEST_BYTES, 'bytes of manifest')
    const copy = allocate(bytes.length)
    copy.set(bytes)
    const asLeaf = addressOf(RAW, copy)
    const key = keyOf(asLeaf)
    const asNode = this.#awaited.get(key)
    const linked = asNode ? this.#addNode(key, { address: asNode, bytes: copy }) : []
    if (!asNode) this.#addLeaf(key, asLeaf, copy)
    this.#bytes += copy.length
    checkLimit(this.#nodes.size + this.#awaited.size + this.#leaves.size, MAX_ENTRIES, 'manifest entries')
    return linked
  }

  /** The leaves that `finish` still needs. Call it once every node is here, and again until it gives none. */
  *missingLeaves(): Sliced<Address[]> {
    const tree = yield* this.#readTree()
    const { digests, wrapped } = tree.walk.table
    return [...this.#keep(tree).missing.keys()].map((block) => blockAddress(digests, block, wrapped))
  }

  /** Checks the tree as a whole. Leaves that cover no header or index are dropped. */
  *finish(): Sliced<Manifest> {
    const { files, walk } = yield* this.#readTree()
    const kept = this.#keep({ files, walk })
    yield
    const [lacking] = kept.missing.values()
    if (lacking) throw badManifest(`it lacks a block from the start of ${quoted(lacking.path)}`)
    const leaves = new Map<number, HeldNode>()
    for (const block of kept.blocks.keys()) {
      if (walk.inline.has(block)) continue
      const { address, bytes } = this.#leaves.get(keyOf(blockAddress(walk.table.digests, block))) as HeldNode
      leaves.set(block, { address, bytes })
    }
    const isUnnamed =
      this.#isLoneFile &&
      !(yield* ifWellFormedSliced(parseHeaderSliced(kept.head(files[0]), { fileSize: files[0].size })))
    const named = isUnnamed ? [{ ...files[0], path: cidOf(this.#root).toString() }] : files
    return new Manifest({ nodes: [...this.#nodes.values()], leaves, inline: walk.inline }, named, walk.table, kept)
  }

  #addNode(key: string, held: HeldNode): Address[] {
    const node = nodeOf(held)
    if (node.kind === 'file') {
      this.#isLoneFile ||= held.address === this.#root
      this.#inlineBytes += node.data.length
      if (this.#inlineBytes > MAX_INLINE_BYTES) {
        const what = `the model has over ${grouped(MAX_INLINE_BYTES)} bytes in small or unusual dag-pb leaves`
        throw unsupported(what, 'add it again with --raw-leaves')
      }
    }
    const added: Address[] = []
    for (const link of node.links) {
      if (link.isLeaf) {
        this.#linkedLeaves.add(link.address, link.size)
        continue
      }
      const linked = keyOf(link.address)
      if (this.#nodes.has(linked) || this.#awaited.has(linked)) continue
      this.#awaited.set(linked, link.address)
      added.push(link.address)
    }
    this.#awaited.delete(key)
    this.#nodes.set(key, held)
    return added
  }

  #addLeaf(key: string, address: Address, bytes: Uint8Array): void {
    const { lengths, wrapped } = this.#linkedLeaves
    const block = this.#linkedLeaves.find(address)
    if (this.#leaves.has(key) || (block === undefined && this.#nodes.has(key))) throw badManifest('an entry came twice')
    if (block === undefined) throw badManifest('an entry is neither the root nor linked from a node before it')
    const content = wrapped[block] ? unwrap(bytes, lengths[block]) : bytes
    if (content === undefined) throw unusualLeaf()
    if (lengths[block] !== content.length) {
      throw badManifest(`a block has ${grouped(content.length)} bytes but is listed as ${grouped(lengths[block])}`)
    }
    this.#leaves.set(key, { address: { ...address, codec: wrapped[block] ? DAG_PB : RAW }, bytes, content })
  }

  *#readTree(): Sliced<WalkedTree> {
    if (this.#tree !== undefined) return this.#tree
    const [missing] = this.#awaited.values()
    if (missing) throw badManifest(`it lacks the node ${cidOf(missing)}`)
    const nodeAt: NodeSource = (address) => nodeOf(this.#nodes.get(keyOf(address)) as HeldNode)
    const walk = new FileWalk(nodeAt, new BlockTable(this.#linkedLeaves.count))
    const link = { address: this.#root, name: new Uint8Array(0), size: 0, isLeaf: false }
    const listed = this.#isLoneFile ? [{ path: LONE_NAME, link }] : yield* listFiles(this.#root, nodeAt, walk)
    const files: ManifestFile[] = []
    for (const file of listed) files.push(yield* expandFile(file, walk))
    this.#tree = { walk, files }
    return this.#tree
  }

  #keep({ files, walk }: WalkedTree): KeptBlocks {
    const received = new Map(walk.inline)
    for (const { address, content } of this.#leaves.values()) {
      const block = walk.table.find(address)
      if (block !== undefined) received.set(block, content)
    }
    return new KeptBlocks(files, received)
  }
}

/** A raw block is held as a node only if it is the root. */
function nodeOf({ address, bytes }: HeldNode): DagNode {
  return address.codec === RAW ? rawFile(bytes) : decodeNode(bytes)
}

function* expandFile({ path, link }: ListedFile, walk: FileWalk): Sliced<ManifestFile> {
  yield
  const blocks = yield* walk.expand(link)
  const { lengths } = walk.table
  const offsets = new Float64Array(blocks.length + 1)
  for (let i = 0; i < blocks.length; i++) offsets[i + 1] = offsets[i] + lengths[blocks[i]]
  return { path, size: offsets[blocks.length], cid: cidOf(link.address), blocks, offsets }
}
