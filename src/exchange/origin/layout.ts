import type { Span } from './claim.js'

/** Where a model's blocks lie in its files. */
export class Layout {
  readonly lengths: Uint32Array
  readonly #fileStarts: Uint32Array
  /** The bytes that precede each block, and then the total. */
  readonly #offsets: Float64Array

  /** `fileStarts` holds the first block of each file, and then the number of blocks. */
  constructor(lengths: Uint32Array, fileStarts: Uint32Array) {
    this.lengths = lengths
    this.#fileStarts = fileStarts
    this.#offsets = new Float64Array(lengths.length + 1)
    for (let block = 0; block < lengths.length; block++)
      this.#offsets[block + 1] = this.#offsets[block] + lengths[block]
  }

  bytesOf({ first, end }: Span): number {
    return this.#offsets[end] - this.#offsets[first]
  }

  /** All the blocks of the file that holds this one. */
  fileOf(block: number): Span {
    let [low, high] = [0, this.#fileStarts.length - 1]
    while (high - low > 1) {
      const middle = (low + high) >> 1
      if (this.#fileStarts[middle] <= block) low = middle
      else high = middle
    }
    return { first: this.#fileStarts[low], end: this.#fileStarts[high] }
  }
}

/** Returns a test for whether any of the spans holds a block. They may overlap. */
export function coverOf(spans: Span[]): (block: number) => boolean {
  const merged: Span[] = []
  for (const { first, end } of spans.toSorted((a, b) => a.first - b.first)) {
    const last = merged.at(-1)
    if (last !== undefined && first <= last.end) last.end = Math.max(last.end, end)
    else merged.push({ first, end })
  }
  return (block) => {
    let [low, high] = [0, merged.length]
    while (low < high) {
      const middle = (low + high) >> 1
      if (merged[middle].end <= block) low = middle + 1
      else high = middle
    }
    return low < merged.length && merged[low].first <= block
  }
}
