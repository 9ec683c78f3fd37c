import { randomFillSync } from 'node:crypto'
import { grouped } from '../errors.js'
import { type Address, RAW, textOf } from './address.js'
import { DIGEST_BYTES } from './cut.js'
import { badManifest, checkLimit, MAX_LEAVES } from './limits.js'

/** A peer may list any digests that it likes, so slots come from a keyed hash of all their bytes. */
const KEYS = randomFillSync(new Int32Array(DIGEST_BYTES / 2))

function scatter(source: Uint8Array, at: number): number {
  let sum = 0
  for (let i = 0; i < KEYS.length; i++) {
    sum = (sum + Math.imul(KEYS[i], source[at + 2 * i] | (source[at + 2 * i + 1] << 8))) | 0
  }
  sum = Math.imul(sum ^ (sum >>> 16), 0x85ebca6b)
  return sum ^ (sum >>> 15)
}

/** Numbers digests in the order in which they first come, with no object or string for each. */
export class BlockTable {
  count = 0
  /** Both arrays have spare room past `count`. */
  digests: Uint8Array
  lengths: Uint32Array
  /** Open addressing, at most half full: a block's number plus one, or 0. */
  #slots: Int32Array

  constructor(expectedBlocks = 0) {
    const capacity = 2 ** Math.ceil(Math.log2(expectedBlocks + 1))
    this.digests = new Uint8Array(capacity * DIGEST_BYTES)
    this.lengths = new Uint32Array(capacity)
    this.#slots = new Int32Array(capacity * 2)
  }

  find({ source, at }: Address): number | undefined {
    const held = this.#slots[this.#slotOf(source, at)]
    return held === 0 ? undefined : held - 1
  }

  add(address: Address, length: number): number {
    if (this.count === this.lengths.length) this.#grow()
    const { source, at } = address
    const slot = this.#slotOf(source, at)
    if (this.#slots[slot] !== 0) {
      const block = this.#slots[slot] - 1
      if (this.lengths[block] === length) return block
      const both = `${grouped(this.lengths[block])} and ${grouped(length)}`
      throw badManifest(`block ${textOf(address)} is listed with two lengths, ${both} bytes`)
    }
    checkLimit(this.count + 1, MAX_LEAVES, 'leaves')
    const block = this.count++
    for (let i = 0; i < DIGEST_BYTES; i++) this.digests[block * DIGEST_BYTES + i] = source[at + i]
    this.lengths[block] = length
    this.#slots[slot] = block + 1
    return block
  }

  /** The slot that holds this digest, or else the free one where it belongs. */
  #slotOf(source: Uint8Array, at: number): number {
    const mask = this.#slots.length - 1
    for (let slot = scatter(source, at) & mask; ; slot = (slot + 1) & mask) {
      if (this.#slots[slot] === 0) return slot
      const start = (this.#slots[slot] - 1) * DIGEST_BYTES
      let same = 0
      while (same < DIGEST_BYTES && this.digests[start + same] === source[at + same]) same++
      if (same === DIGEST_BYTES) return slot
    }
  }

  #grow(): void {
    const { digests, lengths } = this
    this.digests = new Uint8Array(digests.length * 2)
    this.digests.set(digests)
    this.lengths = new Uint32Array(lengths.length * 2)
    this.lengths.set(lengths)
    this.#slots = new Int32Array(this.#slots.length * 2)
    const mask = this.#slots.length - 1
    for (let block = 0; block < this.count; block++) {
      let slot = scatter(digests, block * DIGEST_BYTES) & mask
      while (this.#slots[slot] !== 0) slot = (slot + 1) & mask
      this.#slots[slot] = block + 1
    }
  }
}

/** The address of one of the digests that lie end to end in `digests`. */
export function blockAddress(digests: Uint8Array, block: number): Address {
  return { version: 1, codec: RAW, source: digests, at: block * DIGEST_BYTES }
}
