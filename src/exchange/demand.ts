import type { Rank } from './rank.js'

export interface DemandSpec<Tag> {
  /** In the order that they are needed. A block may be listed twice. */
  blocks: number[]
  priority: number
  /** On the scheduler's clock; infinite if there is none. */
  deadline: number
  order: number
  /** Bulk blocks may come in any order, and go rarest first. The rest go in order to whoever will deliver first. */
  bulk: boolean
  tag: Tag
}

/** A list that is consumed from the front, and whose stale entries are dropped as they are met. */
export class BlockList {
  #blocks: number[]
  #head = 0

  constructor(blocks: number[] = []) {
    this.#blocks = blocks
  }

  get size(): number {
    return this.#blocks.length - this.#head
  }

  at(index: number): number {
    return this.#blocks[this.#head + index]
  }

  /** Removes an entry, and puts the first in its place. */
  remove(index: number): number {
    const block = this.at(index)
    this.#blocks[this.#head + index] = this.#blocks[this.#head++]
    return block
  }

  append(block: number): void {
    if (this.size === 0) {
      this.#blocks = []
      this.#head = 0
    }
    this.#blocks.push(block)
  }

  prepend(block: number): void {
    if (this.#head === 0) {
      // Room is made in bulk, so that prepending stays linear.
      this.#head = this.#blocks.length + 1
      this.#blocks = new Array<number>(this.#head).fill(0).concat(this.#blocks)
    }
    this.#blocks[--this.#head] = block
  }
}

/** One caller's need for a set of blocks. Its `priority` is the caller's, as lifted by the deadline. */
export class Demand<Tag> implements Rank {
  priority: number
  readonly deadline: number
  readonly order: number
  readonly arrival: number
  readonly bulk: boolean
  readonly tag: Tag
  readonly blocks: number[]
  /** For a demand that is not bulk: the blocks that may not have been asked for yet. */
  readonly unasked: BlockList
  /** For a bulk demand: the blocks that may not have been asked for yet, by the `Source` that offers them. */
  readonly offers = new Map<object, BlockList>()
  /** The list of waiters that all blocks share for which only this demand waits. It is never changed. */
  readonly alone: Demand<Tag>[] = [this]
  missingBytes = 0
  /** How long it has waited since it was made or last got a block. */
  waitedMs = 0

  constructor(spec: DemandSpec<Tag>, arrival: number) {
    this.priority = spec.priority
    this.deadline = spec.deadline
    this.order = spec.order
    this.arrival = arrival
    this.bulk = spec.bulk
    this.tag = spec.tag
    // A set of a whole model's blocks would take long to build, and blocks in rising order need none.
    const isRising = spec.blocks.every((block, index) => index === 0 || block > spec.blocks[index - 1])
    this.blocks = isRising ? spec.blocks.slice() : [...new Set(spec.blocks)]
    this.unasked = new BlockList(spec.bulk ? [] : [...this.blocks])
  }

  offer(source: object, block: number): void {
    const list = this.offers.get(source)
    if (list === undefined) this.offers.set(source, new BlockList([block]))
    else list.append(block)
  }
}
