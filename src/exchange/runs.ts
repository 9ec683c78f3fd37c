import * as varint from 'uint8-varint'
import { grouped, TensorSwapError } from '../errors.js'

const MAX_VARINT_BYTES = 5

/** Block numbers as pairs of varints, first block and count. Their order is kept. */
export function encodeRuns(blocks: readonly number[]): Uint8Array<ArrayBuffer> {
  const values: number[] = []
  for (let start = 0, end = 1; start < blocks.length; start = end++) {
    while (end < blocks.length && blocks[end] === blocks[end - 1] + 1) end++
    values.push(blocks[start], end - start)
  }
  const bytes = new Uint8Array(values.reduce((sum, value) => sum + varint.encodingLength(value), 0))
  let at = 0
  for (const value of values) {
    varint.encodeUint8Array(value, bytes, at)
    at += varint.encodingLength(value)
  }
  return bytes
}

/** Throws on a block number that the model does not have, and on more than `most` blocks. */
export function decodeRuns(bytes: Uint8Array, blockCount: number, most = blockCount): number[] {
  let at = 0
  const read = (): number => {
    const start = at
    while (bytes[at] >= 0x80) at++
    if (at++ < Math.min(bytes.length, start + MAX_VARINT_BYTES)) return varint.decodeUint8Array(bytes, start)
    throw new TensorSwapError('PROTOCOL_ERROR', 'a run of blocks is malformed')
  }
  const blocks: number[] = []
  while (at < bytes.length) {
    const first = read()
    const count = read()
    if (first + count > blockCount || blocks.length + count > Math.max(most, blockCount)) {
      throw new TensorSwapError('PROTOCOL_ERROR', `a run of blocks goes past the model's ${grouped(blockCount)}`)
    }
    if (blocks.length + count > most)
      throw new TensorSwapError('LIMIT_EXCEEDED', `a list of blocks is over the limit of ${grouped(most)}`)
    for (let block = first; block < first + count; block++) blocks.push(block)
  }
  return blocks
}

/** The positions of the non-zero flags. */
export function flagged(flags: Uint8Array): number[] {
  const blocks: number[] = []
  for (let block = 0; block < flags.length; block++) if (flags[block] !== 0) blocks.push(block)
  return blocks
}
