import { grouped } from '../errors.js'
import { type Address, DAG_PB, RAW, textOf } from './address.js'
import { DIGEST_BYTES } from './cut.js'
import { DigestIndex } from './digest-index.js'
import { badManifest, checkLimit, MAX_LEAVES } from './limits.js'

/** Numbers digests in the order in which they first come. */
export class BlockTable {
  count = 0
  /** The arrays have spare room past `count`. */
  digests: Uint8Array
  lengths: Uint32Array
  /** Set for each block whose digest is that of a dag-pb leaf around it. */
  wrapped: Uint8Array
  #index: DigestIndex

  constructor(expectedBlocks = 0) {
    const capacity = 2 ** Math.ceil(Math.log2(expectedBlocks + 1))
    this.digests = new Uint8Array(capacity * DIGEST_BYTES)
    this.lengths = new Uint32Array(capacity)
    this.wrapped = new Uint8Array(capacity)
    this.#index = new DigestIndex(this.digests, 0)
  }

  find({ source, at }: Address): number | undefined {
    return this.#index.find(source, at)
  }

  add(address: Address, length: number): number {
    const isWrapped = Number(address.codec === DAG_PB)
    const known = this.find(address)
    if (known !== undefined) {
      if (this.wrapped[known] !== isWrapped) throw badManifest(`block ${textOf(address)} is listed with two codecs`)
      if (this.lengths[known] === length) return known
      const both = `${grouped(this.lengths[known])} and ${grouped(length)}`
      throw badManifest(`block ${textOf(address)} is listed with two lengths, ${both} bytes`)
    }
    checkLimit(this.count + 1, MAX_LEAVES, 'leaves')
    if (this.count === this.lengths.length) this.#grow()
    const { source, at } = address
    const block = this.count++
    for (let i = 0; i < DIGEST_BYTES; i++) this.digests[block * DIGEST_BYTES + i] = source[at + i]
    this.lengths[block] = length
    this.wrapped[block] = isWrapped
    this.#index.insert(block)
    return block
  }

  #grow(): void {
    const { digests, lengths, wrapped } = this
    this.digests = new Uint8Array(digests.length * 2)
    this.digests.set(digests)
    this.lengths = new Uint32Array(lengths.length * 2)
    this.lengths.set(lengths)
    this.wrapped = new Uint8Array(wrapped.length * 2)
    this.wrapped.set(wrapped)
    this.#index = new DigestIndex(this.digests, this.count)
  }
}

/** The address of one of the digests that lie end to end in `digests`. */
export function blockAddress(digests: Uint8Array, block: number, wrapped?: Uint8Array): Address {
  return { version: 1, codec: wrapped?.[block] ? DAG_PB : RAW, source: digests, at: block * DIGEST_BYTES }
}
