/** The blocks of one model that this peer offers to others. */
export class Inventory {
  /** A flag for each block. */
  readonly has: Uint8Array
  /** The blocks that were offered until their file changed, by the reason that other peers are given. */
  readonly withdrawn = new Map<string, number[]>()
  #count = 0

  constructor(blockCount: number) {
    this.has = new Uint8Array(blockCount)
  }

  get isComplete(): boolean {
    return this.#count === this.has.length
  }

  /** Sets these blocks' flags again, and returns what neighbours must be told. */
  update(blocks: number[], isOffered: (block: number) => boolean, whyLost = ''): InventoryChange {
    const [gained, lost]: number[][] = [[], []]
    for (const block of blocks) {
      const has = Number(isOffered(block))
      // A block that was lost without a reason is reported again once there is one.
      if (has !== this.has[block] || (!has && whyLost !== '')) (has ? gained : lost).push(block)
      this.#count += has - this.has[block]
      this.has[block] = has
    }
    if (whyLost !== '' && lost.length > 0) this.withdrawn.set(whyLost, lost)
    return { gained, lost, whyLost }
  }
}

export interface InventoryChange {
  gained: number[]
  lost: number[]
  /** Empty unless a file has changed or has long been missing. */
  whyLost: string
}
