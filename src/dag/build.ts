import { grouped, TensorSwapError } from '../errors.js'
import { quoted } from '../safetensors/header.js'
import { type Sliced, sortSliced } from '../slices.js'
import { addressOf, cidOf, keyOf, RAW, sameDigest } from './address.js'
import { balance, fileNode, LINKS_PER_NODE, type NodeSink, seal } from './balance.js'
import { blockAddress } from './block-table.js'
import { ManifestCollector } from './collect.js'
import { BLOCK_BYTES, blockLengths, blocksIn, DIGEST_BYTES } from './cut.js'
import { type Child, encodeDirectory, type NamedChild } from './encode-node.js'
import { buildHamt } from './hamt.js'
import { checkLimit, MAX_LEAVES, MAX_PATHS } from './limits.js'
import type { Manifest } from './manifest.js'
import { checkPath } from './names.js'

/** A folder whose node would be larger than this becomes a HAMT. */
const SHARD_ABOVE_BYTES = 256 * 1024

export interface HashedFile {
  path: string
  parts: number[]
  /** The SHA-256 of each of `blockLengths(parts)`, end to end. */
  digests: Uint8Array
  /** The file's leading whole blocks that go in the manifest: a safetensors header, or a whole index file. */
  keep: Uint8Array | undefined
}

type FolderTree = Map<string, FolderTree | HashedFile>

/** The manifest of these files, whatever their order. */
export function* buildManifest(files: HashedFile[]): Sliced<Manifest> {
  checkLimit(files.length, MAX_PATHS, 'files and folders')
  const leaves = files.reduce((sum, file) => sum + countBlocks(file), 0)
  checkLimit(leaves, MAX_LEAVES, 'leaves')
  const nodes = new Map<string, Uint8Array>()
  const root = yield* buildFolder(arrange(files), (node, bytes) => nodes.set(keyOf(node.address), bytes))
  // Reading the tree back as a peer would means that no model is built which a peer would refuse. A node is first made
  // before any of its parents, so the reverse order puts it after them.
  const collector = new ManifestCollector(cidOf(root.address))
  const kept = new Map<string, Uint8Array>()
  for (const file of files) yield* keepBlocks(file, kept)
  for (const bytes of [...[...nodes.values()].reverse(), ...kept.values()]) {
    collector.add(bytes)
    yield
  }
  return yield* collector.finish()
}

function countBlocks({ path, parts, digests }: HashedFile): number {
  if (!parts.every((part) => Number.isSafeInteger(part) && part > 0)) {
    throw new TensorSwapError('BAD_ARGUMENT', `every part of ${quoted(path)} must be a whole number of bytes above 0`)
  }
  const count = parts.reduce((sum, part) => sum + blocksIn(part), 0)
  if (digests.length !== count * DIGEST_BYTES) {
    const problem = `has ${grouped(count)} blocks but ${grouped(digests.length)} bytes of digests`
    throw new TensorSwapError('BAD_ARGUMENT', `${quoted(path)} ${problem}`)
  }
  return count
}

function arrange(files: HashedFile[]): FolderTree {
  const root: FolderTree = new Map()
  for (const file of files) {
    checkPath(file.path)
    const names = file.path.split('/')
    const last = names.pop() as string
    let folder = root
    for (const name of names) {
      const inner: FolderTree | HashedFile = folder.get(name) ?? new Map()
      if (!(inner instanceof Map)) throw listedTwice(inner.path)
      folder.set(name, inner)
      folder = inner
    }
    if (folder.has(last)) throw listedTwice(file.path)
    folder.set(last, file)
  }
  return root
}

function listedTwice(path: string): TensorSwapError {
  return new TensorSwapError('BAD_PATH', `${quoted(path)} names two things in the model`)
}

function* buildFolder(folder: FolderTree, sink: NodeSink): Sliced<Child> {
  const entries = [...folder].map(([name, entry]) => ({ name: Buffer.from(name), entry }))
  const links: NamedChild[] = []
  for (const { name, entry } of yield* sortSliced(entries, (a, b) => Buffer.compare(a.name, b.name))) {
    links.push({ name, child: yield* entry instanceof Map ? buildFolder(entry, sink) : buildFile(entry, sink) })
    yield
  }
  const bytes = encodeDirectory(links)
  if (bytes.length > SHARD_ABOVE_BYTES) return buildHamt(links, sink)
  const children = links.map((link) => link.child)
  return seal(bytes, children, 0, sink)
}

function* buildFile({ parts, digests }: HashedFile, sink: NodeSink): Sliced<Child> {
  let nextBlock = 0
  const buildPart = (part: number): Child => {
    const leafAt = (index: number): Child => {
      const size = Math.min(BLOCK_BYTES, part - index * BLOCK_BYTES)
      return { address: blockAddress(digests, nextBlock++), size, tsize: size }
    }
    return balance(blocksIn(part), leafAt, sink)
  }
  if (parts.length <= LINKS_PER_NODE) return balance(parts.length, (index) => buildPart(parts[index]), sink)
  // The lowest level is made here, a node at a time, so that a file of very many tensors can pause between them.
  const level: Child[] = []
  for (let first = 0; first < parts.length; first += LINKS_PER_NODE) {
    level.push(fileNode(parts.slice(first, first + LINKS_PER_NODE).map(buildPart), sink))
    yield
  }
  return balance(level.length, (index) => level[index], sink)
}

/** Puts each block of `keep` in `kept`, under its digest. */
function* keepBlocks({ path, parts, digests, keep }: HashedFile, kept: Map<string, Uint8Array>): Sliced<void> {
  if (keep === undefined) return
  const lengths = blockLengths(parts)
  for (let block = 0, start = 0; start < keep.length; start += lengths[block++]) {
    if (block === lengths.length || start + lengths[block] > keep.length) {
      throw new TensorSwapError('BAD_ARGUMENT', `the kept bytes of ${quoted(path)} do not end where a block does`)
    }
    const bytes = keep.subarray(start, start + lengths[block])
    const address = addressOf(RAW, bytes)
    if (!sameDigest(address, blockAddress(digests, block))) {
      throw new TensorSwapError('SOURCE_CHANGED', `${quoted(path)} changed while it was being hashed; try again`)
    }
    kept.set(keyOf(address), bytes)
    yield
  }
}
