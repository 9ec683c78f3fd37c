// Spells out deltas as plain arrays, which a GPU can scatter. docs/formats/coding.md has the format of a delta.
import { TensorSwapError } from '../errors.js'

/** The changed elements of some blocks that lie back to back. */
export interface ElementChanges {
  /** The bytes of one element. */
  width: number
  /** Counted in elements, from the start of the first block. */
  positions: Uint32Array
  /** The new bits of each. */
  values: Uint8Array
}

/** A delta is empty for an unchanged block. Throws on one that is malformed, or of another width than the first. */
export function changesIn(blocks: { length: number; delta: Uint8Array }[]): ElementChanges {
  const width = blocks.find(({ delta }) => delta.length > 0)?.delta[0] ?? 1
  const most = Math.ceil(blocks.reduce((sum, { delta }) => sum + delta.length, 0) / (1 + width))
  const [positions, values] = [new Uint32Array(most), new Uint8Array(most * width)]
  let [count, first] = [0, 0]
  for (const { length, delta } of blocks) {
    let [at, element] = [1, 0]
    for (; at < delta.length; element++, count++) {
      for (let shift = 0, more = 1; more !== 0; shift += 7) {
        element += (delta[at] & 0x7f) << shift
        more = delta[at++] >> 7
      }
      positions[count] = first + element
      for (let byte = 0; byte < width; byte++) values[count * width + byte] = delta[at++]
    }
    const isWellFormed = delta.length === 0 || (delta[0] === width && at === delta.length && element * width <= length)
    if (!isWellFormed || length % width !== 0) throw new TensorSwapError('PROTOCOL_ERROR', 'a delta is malformed')
    first += length / width
  }
  return { width, positions: positions.subarray(0, count), values: values.subarray(0, count * width) }
}
