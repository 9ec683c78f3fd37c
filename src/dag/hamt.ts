import { murmur364 } from '@multiformats/murmur3'
import { TensorSwapError } from '../errors.js'
import { quoted } from '../safetensors/header.js'
import { groupBy } from '../safetensors/variants.js'
import { DAG_PB } from './address.js'
import { type NodeSink, seal } from './balance.js'
import type { DagNode, Link, NodeSource } from './decode-node.js'
import { type Child, encodeShard, type NamedChild } from './encode-node.js'
import { badManifest } from './limits.js'
import { allocate } from './protobuf.js'

const FANOUT = 256
const HASH_BITS = 64
/** Powers of two that fill whole bytes of a bitfield, up to the most that Kubo takes. */
const FANOUTS = [8, 16, 32, 64, 128, 256, 512, 1024]

type Shard = Extract<DagNode, { kind: 'shard' }>

/** The library's type allows a promise, but this hasher never returns one. */
function hashOf(name: Uint8Array): Uint8Array {
  return murmur364.encode(name) as Uint8Array
}

/** What a link's name starts with: its slot in upper-case hex, as wide as the last slot's. */
function labelOf(slot: number, fanout: number): string {
  const width = (fanout - 1).toString(16).length
  return slot.toString(16).toUpperCase().padStart(width, '0')
}

function withoutLeadingZeros(bytes: Uint8Array): Uint8Array {
  const first = bytes.findIndex((byte) => byte !== 0)
  return bytes.subarray(first < 0 ? bytes.length : first)
}

/** A big-endian number with the bit of each slot set. */
function bitfieldOf(slots: number[], fanout: number): Uint8Array {
  const bytes = allocate(fanout / 8).fill(0)
  for (const slot of slots) bytes[bytes.length - 1 - (slot >> 3)] |= 1 << (slot & 7)
  return withoutLeadingZeros(bytes)
}

export function buildHamt(entries: NamedChild[], sink: NodeSink): Child {
  const hashed = entries.map(({ name, child }) => ({ name, child, hash: hashOf(name) }))
  return buildShard(hashed, 0, sink)
}

function buildShard(entries: (NamedChild & { hash: Uint8Array })[], level: number, sink: NodeSink): Child {
  if (level === HASH_BITS / 8) {
    const [a, b] = entries.map(({ name }) => quoted(Buffer.from(name).toString()))
    throw new TensorSwapError('BAD_PATH', `${a} and ${b} have the same hash in a sharded folder; rename one`)
  }
  const buckets = groupBy(entries, ({ hash }) => hash[level])
  const filled = [...buckets].sort(([a], [b]) => a - b)
  const links = filled.map(([slot, bucket]): NamedChild => {
    const label = Buffer.from(labelOf(slot, FANOUT))
    if (bucket.length > 1) return { name: label, child: buildShard(bucket, level + 1, sink) }
    return { name: Buffer.concat([label, bucket[0].name]), child: bucket[0].child }
  })
  const bitfield = bitfieldOf([...buckets.keys()], FANOUT)
  const children = links.map((link) => link.child)
  return seal(encodeShard(links, bitfield, FANOUT), children, 0, sink)
}

/**
 * The entries of an untrusted HAMT. Each must lie where its name's hash leads, so no name comes twice, a lookup
 * elsewhere finds what we list, and a shard that is linked from two slots fails at its first name.
 */
export function* readHamt(shard: Shard, nodeAt: NodeSource, route: number[] = []): Generator<Link> {
  const { fanout, links } = shard
  if (!FANOUTS.includes(fanout)) throw badManifest(`a sharded folder has a fan-out of ${fanout}`)
  const bits = Math.log2(fanout)
  if ((route.length + 1) * bits > HASH_BITS) throw badManifest('a sharded folder is deeper than its hash is long')
  const width = labelOf(0, fanout).length
  const slots = slotsOf(shard, width)
  for (const [i, link] of links.entries()) {
    const here = [...route, slots[i]]
    if (link.name.length > width) {
      const name = link.name.subarray(width)
      checkRoute(name, here, bits)
      yield { ...link, name }
      continue
    }
    const child = link.address.codec === DAG_PB ? nodeAt(link.address) : undefined
    if (child?.kind !== 'shard' || child.fanout !== fanout || child.links.length === 0) {
      throw badManifest('a link without a name in a sharded folder leads to no shard of that folder')
    }
    yield* readHamt(child, nodeAt, here)
  }
}

function slotsOf({ links, fanout, bitfield }: Shard, width: number): number[] {
  let previous = -1
  const slots = links.map(({ name }) => {
    const label = String.fromCharCode(...name.subarray(0, width))
    const slot = Number.parseInt(label, 16)
    if (!(slot > previous && slot < fanout) || label !== labelOf(slot, fanout)) {
      throw badManifest(`a sharded folder has the slot ${quoted(label)} out of place`)
    }
    previous = slot
    return slot
  })
  if (Buffer.compare(bitfieldOf(slots, fanout), withoutLeadingZeros(bitfield)) !== 0) {
    throw badManifest("a sharded folder's bitfield disagrees with its links")
  }
  return slots
}

function checkRoute(name: Uint8Array, route: number[], bits: number): void {
  const hash = hashOf(name)
  for (let bit = 0; bit < route.length * bits; bit++) {
    const taken = route[Math.floor(bit / bits)] >> (bits - 1 - (bit % bits))
    if ((taken ^ (hash[bit >> 3] >> (7 - (bit & 7)))) & 1) {
      throw badManifest(`${quoted(Buffer.from(name).toString())} is in the wrong slot of a sharded folder`)
    }
  }
}
