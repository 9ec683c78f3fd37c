import { grouped } from '../errors.js'
import { type Address, EMPTY_BLOCK, RAW, readAddress, sameDigest } from './address.js'
import { BLOCK_BYTES } from './cut.js'
import { badManifest, checkLimit, unsupported } from './limits.js'
import { Reader } from './protobuf.js'
import { DATA, LINK, MURMUR3, NODE, TYPE } from './unixfs.js'
import { isWrappedLeaf } from './wrapped-leaf.js'

export interface Link {
  address: Address
  name: Uint8Array
  /** Bytes of file content, as the parent claims. Known in a file and for raw blocks; 0 for other links. */
  size: number
  /** Whether it leads to file content, which is fetched as a block, rather than to a node of the manifest. */
  isLeaf: boolean
}

export type DagNode =
  /** `data` is content that the node itself holds, before that of its links. */
  | { kind: 'file'; links: Link[]; size: number; data: Uint8Array }
  | { kind: 'directory'; links: Link[] }
  | { kind: 'shard'; links: Link[]; fanout: number; bitfield: Uint8Array }

/** Decodes the node at an address that a node already read has linked. */
export type NodeSource = (address: Address) => DagNode

interface Data {
  type?: number
  data: Uint8Array
  filesize?: number
  blocksizes: number[]
  hashType?: number
  fanout: number
}

const NO_BYTES = new Uint8Array(0)

/** Decodes an untrusted node, and checks all that can be checked without its children. */
export function decodeNode(bytes: Uint8Array): DagNode {
  const node = new Reader(bytes)
  const links: Link[] = []
  let data = node.take(NODE.data) ? node.delimited() : undefined
  while (node.take(NODE.link)) links.push(readLink(node.delimited()))
  data ??= node.take(NODE.data) ? node.delimited() : undefined
  if (!node.done || data === undefined) throw badManifest('a node is not UnixFS')
  const decoded = interpret(readData(data), links)
  for (const link of links) {
    if (link.isLeaf) checkLeaf(link)
    else if (decoded.kind !== 'file') link.size = 0
  }
  return decoded
}

/** The node that stands for a file which is a single raw block. */
export function rawFile(data: Uint8Array): DagNode {
  checkLeafBytes(data.length)
  return { kind: 'file', links: [], size: data.length, data }
}

/** Leaves the link's `Tsize` in `size`, which for a raw block is the same thing. */
function readLink(link: Reader): Link {
  if (!link.take(LINK.hash)) throw badManifest('a link has no CID')
  const cid = link.delimited()
  const address = readAddress(cid.bytes, cid.at, cid.end)
  const name = link.take(LINK.name) ? link.delimited() : undefined
  const size = link.take(LINK.tsize) ? link.varint() : 0
  if (!link.done) throw badManifest('a link is not dag-pb')
  return {
    address,
    name: name === undefined || name.done ? NO_BYTES : name.rest(),
    size,
    isLeaf: address.codec === RAW,
  }
}

function readData(reader: Reader): Data {
  const data: Data = { data: NO_BYTES, blocksizes: [], fanout: 0 }
  while (!reader.done) {
    const tag = reader.varint()
    if (tag === DATA.blocksize) data.blocksizes.push(reader.varint())
    else if (tag === DATA.type) data.type = reader.varint()
    else if (tag === DATA.data) data.data = reader.delimited().rest()
    else if (tag === DATA.filesize) data.filesize = reader.varint()
    else if (tag === DATA.hashType) data.hashType = reader.varint()
    else if (tag === DATA.fanout) data.fanout = reader.varint()
    else if (tag !== DATA.packedBlocksizes) reader.skipField(tag)
    else for (const packed = reader.delimited(); !packed.done; ) data.blocksizes.push(packed.varint())
  }
  return data
}

function interpret(data: Data, links: Link[]): DagNode {
  switch (data.type) {
    case TYPE.raw:
    case TYPE.file:
      return fileNode(data, links)
    case TYPE.directory:
      return { kind: 'directory', links }
    case TYPE.shard:
      if (data.hashType !== MURMUR3) throw unsupported('a folder is not sharded by murmur3', 'add the model again')
      return { kind: 'shard', links, fanout: data.fanout, bitfield: data.data }
    case TYPE.symlink:
      throw unsupported('the model has a symlink', 'add it again with the file in place of the link')
    case undefined:
      throw badManifest('a node has no UnixFS type')
    default:
      throw unsupported(`the model has a node of UnixFS type ${data.type}`, 'only files and folders are read')
  }
}

function fileNode({ data, filesize, blocksizes }: Data, links: Link[]): DagNode {
  checkLeafBytes(data.length)
  if (blocksizes.length !== links.length) {
    throw badManifest(`a file node has ${grouped(links.length)} links but ${grouped(blocksizes.length)} block sizes`)
  }
  let size = data.length
  for (let i = 0; i < links.length; i++) {
    const link = links[i]
    // Tsize is optional, but some readers go by it, and they must not see other bytes than we do.
    if (link.address.codec === RAW && link.size !== 0 && link.size !== blocksizes[i]) {
      throw badManifest(`a leaf is linked as ${grouped(link.size)} bytes but listed as ${grouped(blocksizes[i])}`)
    }
    link.isLeaf ||= isWrappedLeaf(link.size, blocksizes[i])
    link.size = blocksizes[i]
    size += link.size
  }
  checkLimit(size, Number.MAX_SAFE_INTEGER, 'bytes in one file')
  if (filesize !== undefined && filesize !== size) {
    throw badManifest(`a file node claims ${grouped(filesize)} bytes but its block sizes add up to ${grouped(size)}`)
  }
  return { kind: 'file', links, size, data }
}

function checkLeafBytes(size: number): void {
  if (size > BLOCK_BYTES) {
    throw unsupported(`the model has a leaf of ${grouped(size)} bytes`, 'add it again in chunks of at most 1 MiB')
  }
}

function checkLeaf({ address, size }: Link): void {
  checkLeafBytes(size)
  // An empty leaf is never fetched, so nothing later would hold it to its hash.
  if ((size === 0) !== sameDigest(address, EMPTY_BLOCK)) {
    throw badManifest(`a leaf's hash cannot be that of ${grouped(size)} bytes`)
  }
}
