import { addon } from '../kernels/addon.js'

/** A block's entry is at its number modulo this, so blocks that are far apart can displace each other. */
const INDEX_ENTRIES = 8192
/** An entry's numbers. `end` counts all the bytes that the ring has ever taken, and so tells what it has overwritten. */
const FIELD = { modelId: 0, block: 1, end: 2, length: 3 }
const ENTRY_FIELDS = 4
/** The lock, the ring's own `end`, and the index. */
const HEADING_BYTES = 16 + 8 * ENTRY_FIELDS * INDEX_ENTRIES
/** A copy takes far less. A thread that would wait longer does without the cache, so none can hold up another. */
const LOCK_WAIT_MS = 2

/** V8's own `set` copies shared memory a byte at a time unless both sides are aligned alike. `fill` is a `memcpy`. */
function copy(from: Uint8Array, to: Uint8Array): void {
  if (from.length > 0) Buffer.from(to.buffer, to.byteOffset, from.length).fill(from)
}

/**
 * One thread's view of the coded blocks that all of a peer's workers share. It is a ring, in which the newest block
 * overwrites the oldest. Memory that is all zeros is an empty cache, and its pages become resident only when used.
 */
export class CodedCache {
  readonly #lock: Int32Array
  readonly #end: Float64Array
  readonly #index: Float64Array
  readonly #ring: Uint8Array

  constructor(memory: SharedArrayBuffer) {
    this.#lock = new Int32Array(memory, 0, 1)
    this.#end = new Float64Array(memory, 8, 1)
    this.#index = new Float64Array(memory, 16, ENTRY_FIELDS * INDEX_ENTRIES)
    this.#ring = new Uint8Array(memory, HEADING_BYTES)
  }

  /** `coded` must be known to decode, on any peer, to bytes that have the block's hash. */
  put(modelId: number, block: number, coded: Uint8Array): void {
    const ring = this.#ring
    if (coded.length > ring.length) return
    this.#locked(() => {
      if (this.#heldEntry(modelId, block) !== undefined) return
      const at = this.#end[0] % ring.length
      this.#end[0] += coded.length
      copy(coded.subarray(0, ring.length - at), ring.subarray(at))
      copy(coded.subarray(ring.length - at), ring)
      this.#entryOf(modelId, block).set([modelId, block, this.#end[0], coded.length])
    })
  }

  /** Copies the block's coded form to `into`, which must be as long as the block. Returns its length, or 0. */
  get(modelId: number, block: number, into: Uint8Array): number {
    const ring = this.#ring
    let length = 0
    this.#locked(() => {
      const entry = this.#heldEntry(modelId, block)
      if (entry === undefined) return
      length = entry[FIELD.length]
      const at = (entry[FIELD.end] - length) % ring.length
      const first = ring.subarray(at, at + length)
      copy(first, into)
      copy(ring.subarray(0, length - first.length), into.subarray(first.length))
    })
    return length
  }

  /** Forgets every block, and gives the ring's pages back to the system. */
  clear(): void {
    this.#locked(() => {
      if (this.#end[0] === 0) return
      this.#end[0] = 0
      this.#index.fill(0)
      addon?.discardPages(this.#ring)
    })
  }

  #entryOf(modelId: number, block: number): Float64Array {
    // The odd factor keeps the first blocks of different models apart.
    const at = ((modelId * 2477 + block) % INDEX_ENTRIES) * ENTRY_FIELDS
    return this.#index.subarray(at, at + ENTRY_FIELDS)
  }

  #heldEntry(modelId: number, block: number): Float64Array | undefined {
    const entry = this.#entryOf(modelId, block)
    const isSame = entry[FIELD.length] > 0 && entry[FIELD.modelId] === modelId && entry[FIELD.block] === block
    return isSame && this.#end[0] - entry[FIELD.end] + entry[FIELD.length] <= this.#ring.length ? entry : undefined
  }

  #locked(action: () => void): void {
    const lock = this.#lock
    const deadline = performance.now() + LOCK_WAIT_MS
    while (Atomics.compareExchange(lock, 0, 0, 1) !== 0) {
      const leftMs = deadline - performance.now()
      if (leftMs <= 0) return
      Atomics.wait(lock, 0, 1, leftMs)
    }
    try {
      action()
    } finally {
      Atomics.store(lock, 0, 0)
      Atomics.notify(lock, 0, 1)
    }
  }
}
