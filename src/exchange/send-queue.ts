import { grouped, TensorSwapError } from '../errors.js'
import { lifted, type Rank, RankedQueue } from './rank.js'

/** How many blocks one side of a session may have asked for and not yet been sent. */
export const MAX_WANTED_BLOCKS = 65_536

export interface Want {
  blocks: number[]
  priority: number
  /** Infinite if there is no deadline. */
  msLeft: number
  order: number
  /** Changes the rank of those of the blocks that are still queued, and asks for nothing new. */
  rerank: boolean
}

interface Entry extends Rank {
  readonly blocks: number[]
  cursor: number
  /** How many of its blocks are still queued under it. */
  live: number
}

/** The sender's side of one session: what the other side wants, most pressing first. It does no I/O. */
export class SendQueue {
  readonly #lengths: Uint32Array
  readonly #queue = new RankedQueue<Entry>()
  readonly #entryOf = new Map<number, Entry>()
  readonly #withDeadline = new Set<Entry>()
  #arrivals = 0

  constructor(lengths: Uint32Array) {
    this.#lengths = lengths
  }

  /** How many blocks are queued. */
  get size(): number {
    return this.#entryOf.size
  }

  add(want: Want, now: number): void {
    const blocks = [...new Set(want.rerank ? want.blocks.filter((block) => this.#entryOf.has(block)) : want.blocks)]
    if (blocks.length === 0) return
    let arrival = this.#arrivals++
    for (const block of blocks) arrival = Math.min(arrival, this.#entryOf.get(block)?.arrival ?? arrival)
    this.cancel(blocks)
    if (this.size + blocks.length > MAX_WANTED_BLOCKS) {
      throw new TensorSwapError(
        'LIMIT_EXCEEDED',
        `more than ${grouped(MAX_WANTED_BLOCKS)} blocks are wanted at once, which is the limit`,
      )
    }
    const { priority, order, msLeft } = want
    const entry: Entry = { priority, deadline: now + msLeft, order, arrival, blocks, cursor: 0, live: blocks.length }
    for (const block of blocks) this.#entryOf.set(block, entry)
    this.#queue.add(entry)
    if (Number.isFinite(msLeft)) this.#withDeadline.add(entry)
  }

  cancel(blocks: Iterable<number>): void {
    for (const block of blocks) this.#remove(block)
  }

  /** Removes and returns the next blocks to send: as many as fit in `maxBytes`, and at least one if any is queued. */
  take(maxBytes: number, now: number): number[] {
    // The receiver raises priorities too, by reranking, but it cannot while its main thread is busy computing.
    for (const entry of this.#withDeadline) {
      const priority = lifted(entry.priority, entry.deadline - now, 0)
      if (priority !== entry.priority) this.#queue.setPriority(entry, priority)
    }
    const taken: number[] = []
    let bytes = 0
    for (let entry = this.#queue.next; entry !== undefined; entry = this.#queue.next) {
      while (this.#entryOf.get(entry.blocks[entry.cursor]) !== entry) entry.cursor++
      const block = entry.blocks[entry.cursor]
      bytes += this.#lengths[block]
      if (bytes > maxBytes && taken.length > 0) break
      taken.push(block)
      this.#queue.served(entry, this.#lengths[block])
      this.#remove(block)
    }
    return taken
  }

  #remove(block: number): void {
    const entry = this.#entryOf.get(block)
    if (entry === undefined) return
    this.#entryOf.delete(block)
    if (--entry.live > 0) return
    this.#queue.delete(entry)
    this.#withDeadline.delete(entry)
  }
}
