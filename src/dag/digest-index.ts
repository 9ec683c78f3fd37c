import { randomFillSync } from 'node:crypto'
import { DIGEST_BYTES } from './cut.js'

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

/** Finds a digest among distinct ones that lie end to end, with no object or string for each. */
export class DigestIndex {
  readonly #digests: Uint8Array
  /** Open addressing, at most half full: a block's number plus one, or 0. */
  readonly #slots: Int32Array

  /** Digests past `count` are room for `insert`. */
  constructor(digests: Uint8Array, count = digests.length / DIGEST_BYTES) {
    this.#digests = digests
    this.#slots = new Int32Array(2 ** Math.ceil(Math.log2(Math.max(1, digests.length / DIGEST_BYTES) * 2)))
    for (let block = 0; block < count; block++) this.insert(block)
  }

  find(source: Uint8Array, at = 0): number | undefined {
    const mask = this.#slots.length - 1
    for (let slot = scatter(source, at) & mask; this.#slots[slot] !== 0; slot = (slot + 1) & mask) {
      const block = this.#slots[slot] - 1
      if (isDigestOf(this.#digests, block, source, at)) return block
    }
    return undefined
  }

  insert(block: number): void {
    const mask = this.#slots.length - 1
    let slot = scatter(this.#digests, block * DIGEST_BYTES) & mask
    while (this.#slots[slot] !== 0) slot = (slot + 1) & mask
    this.#slots[slot] = block + 1
  }
}

const indexes = new WeakMap<Uint8Array, DigestIndex>()

/** The index of a model's blocks. It is kept, since Bitswap and a team's fetches look in the same model many times. */
export function digestIndexOf({ digests }: { digests: Uint8Array }): DigestIndex {
  const index = indexes.get(digests) ?? new DigestIndex(digests)
  indexes.set(digests, index)
  return index
}

/** Whether the digest at `at` in `source` is that of `block`. */
export function isDigestOf(digests: Uint8Array, block: number, source: Uint8Array, at = 0): boolean {
  const start = block * DIGEST_BYTES
  for (let i = 0; i < DIGEST_BYTES; i++) if (digests[start + i] !== source[at + i]) return false
  return true
}
