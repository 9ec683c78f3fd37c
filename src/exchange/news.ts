/** A message costs each end about 0.1 ms, which at one for every block and neighbour rivals the blocks themselves. */
const EVERY_MS = 150

/** Blocks that one neighbour is to be told of. The first go at once, and those that follow closely go together. */
export class News {
  #fresh: number[] = []
  #needless: number[] = []
  #toldAt = Number.NEGATIVE_INFINITY

  add(blocks: readonly number[]): void {
    for (const block of blocks) this.#fresh.push(block)
  }

  /** What to tell it now, in order. Blocks that it has itself are no news to it, and are kept for `takeAll`. */
  takeDue(now: number, has: Uint8Array): number[] {
    if (this.#fresh.length === 0 || now - this.#toldAt < EVERY_MS) return []
    const due: number[] = []
    for (const block of this.#fresh.splice(0)) (has[block] ? this.#needless : due).push(block)
    if (due.length > 0) this.#toldAt = now
    return due.sort((a, b) => a - b)
  }

  takeAll(): number[] {
    return [...this.#needless.splice(0), ...this.#fresh.splice(0)].sort((a, b) => a - b)
  }
}
