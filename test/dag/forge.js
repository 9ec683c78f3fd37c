// Trees made by the reference libraries, as another program or a lying peer might make them.
import { hash } from 'node:crypto'
import * as dagPb from '@ipld/dag-pb'
import { murmur364 } from '@multiformats/murmur3'
import { UnixFS } from 'ipfs-unixfs'
import { CID } from 'multiformats/cid'
import * as Digest from 'multiformats/hashes/digest'
import { collect } from './models.js'

const digestOf = (bytes) => Digest.create(0x12, hash('sha256', bytes, 'buffer'))

export function raw(content) {
  const bytes = Buffer.from(content)
  return { cid: CID.createV1(0x55, digestOf(bytes)), bytes, size: bytes.length }
}

export function block(bytes, children = [], size = 0) {
  return { cid: CID.createV1(0x70, digestOf(bytes)), bytes, children, size }
}

/** `links` are `[name, child]` pairs, and `data` is UnixFS's options or its very bytes. */
export function node(data, links = [], size = 0) {
  const Data = data instanceof Uint8Array ? data : new UnixFS(data).marshal()
  // One link at a time, because the library refuses links that are out of order.
  const encoded = links.map(([Name, { cid, children, size }]) =>
    dagPb.encode({ Links: [{ Name, Hash: cid, Tsize: children ? 0 : size }] }),
  )
  const children = links.map(([, child]) => child)
  return block(Buffer.concat([...encoded, dagPb.encode({ Data, Links: [] })]), children, size)
}

export function file(children, sizes = children.map((child) => child.size)) {
  const size = sizes.reduce((sum, each) => sum + each, 0)
  const links = children.map((child) => ['', child])
  return node({ type: 'file', blockSizes: sizes.map(BigInt) }, links, size)
}

export const folder = (entries) => node({ type: 'directory' }, Object.entries(entries))

/** The label of the slot that a name takes at one level of a HAMT. */
export function slotOf(name, level = 0) {
  return murmur364.encode(Buffer.from(name))[level].toString(16).toUpperCase().padStart(2, '0')
}

export function shard(links, overrides) {
  const bits = links.reduce((sum, [name]) => sum | (1n << BigInt(`0x${name.slice(0, 2)}`)), 0n)
  const data = Buffer.from(bits.toString(16).padStart(64, '0'), 'hex')
  return node({ type: 'hamt-sharded-directory', data, hashType: 0x22n, fanout: 256n, ...overrides }, links)
}

/** `wrap` applied `times` times. */
export function nest(times, inner, wrap) {
  return times === 0 ? inner : nest(times - 1, wrap(inner), wrap)
}

/** Sends every inner node under `root`, and then `leaves`, through a collector. */
export function read(root, leaves = []) {
  const nodes = new Map([[String(root.cid.multihash.digest), root]])
  for (const { children } of nodes.values()) {
    for (const child of new Set(children)) if (child.children) nodes.set(String(child.cid.multihash.digest), child)
  }
  const entries = [...nodes.values(), ...leaves].map((entry) => entry.bytes)
  return collect(root.cid, entries)
}
