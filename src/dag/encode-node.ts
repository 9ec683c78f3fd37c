import { encodingLength } from 'uint8-varint'
import { type Address, CID_V1_BYTES, writeAddress } from './address.js'
import { fieldBytes, Writer } from './protobuf.js'
import { DATA, LINK, MURMUR3, NODE, TYPE } from './unixfs.js'

/** A block or a finished tree, as its parent links it. */
export interface Child {
  address: Address
  /** Bytes of file content. */
  size: number
  /** Bytes of the block and of every block under it, repeats included. */
  tsize: number
}

export interface NamedChild {
  name: Uint8Array
  child: Child
}

/** Links in a file carry a name of no bytes rather than no name, as Kubo's do. */
const NO_NAME = new Uint8Array(0)

export function encodeFile(children: Child[], size: number): Uint8Array {
  let dataBytes = 3 + encodingLength(size)
  for (const child of children) dataBytes += 1 + encodingLength(child.size)
  const data = new Writer(dataBytes)
  data.field(DATA.type, TYPE.file)
  data.field(DATA.filesize, size)
  for (const child of children) data.field(DATA.blocksize, child.size)
  const links = children.map((child) => ({ name: NO_NAME, child }))
  return encodeNode(links, data.bytes)
}

export function encodeDirectory(links: NamedChild[]): Uint8Array {
  return encodeNode(links, Uint8Array.of(DATA.type, TYPE.directory))
}

export function encodeShard(links: NamedChild[], bitfield: Uint8Array, fanout: number): Uint8Array {
  const data = new Writer(5 + fieldBytes(bitfield.length) + encodingLength(fanout))
  data.field(DATA.type, TYPE.shard)
  data.field(DATA.data, bitfield.length)
  data.append(bitfield)
  data.field(DATA.hashType, MURMUR3)
  data.field(DATA.fanout, fanout)
  return encodeNode(links, data.bytes)
}

function linkBytes({ name, child }: NamedChild): number {
  return fieldBytes(CID_V1_BYTES) + fieldBytes(name.length) + 1 + encodingLength(child.tsize)
}

function encodeNode(links: NamedChild[], data: Uint8Array): Uint8Array {
  const node = new Writer(links.reduce((sum, link) => sum + fieldBytes(linkBytes(link)), fieldBytes(data.length)))
  for (const link of links) {
    node.field(NODE.link, linkBytes(link))
    node.field(LINK.hash, CID_V1_BYTES)
    writeAddress(link.child.address, node.bytes, node.at)
    node.at += CID_V1_BYTES
    node.field(LINK.name, link.name.length)
    if (link.name.length > 0) node.append(link.name)
    node.field(LINK.tsize, link.child.tsize)
  }
  node.field(NODE.data, data.length)
  node.append(data)
  return node.bytes
}
