import { grouped, TensorSwapError } from '../errors.js'

const MAX_VARINT_BYTES = 5

/** Block numbers as pairs of varints, first block and count. Their order is kept. */
export function encodeRuns(blocks: readonly number[]): Uint8Array<ArrayBuffer> {
  const bytes: number[] = []
  const write = (value: number): void => {
    let rest = value
    for (; rest >= 0x80; rest >>>= 7) bytes.push((rest & 0x7f) | 0x80)
    bytes.push(rest)
  }
  for (let start = 0, end = 1; start < blocks.length; start = end++) {
    while (end < blocks.length && blocks[end] === blocks[end - 1] + 1) end++
    write(blocks[start])
    write(end - start)
  }
  return Uint8Array.from(bytes)
}

/** Refuses a block that the model lacks, and more than `most` blocks. */
export function decodeRuns(bytes: Uint8Array, blockCount: number, most = blockCount): number[] {
  let at = 0
  const read = (): number => {
    let value = 0
    for (let index = 0; index < MAX_VARINT_BYTES && at < bytes.length; index++) {
      const byte = bytes[at++]
      value += (byte & 0x7f) * 2 ** (7 * index)
      if (byte < 0x80) return value
    }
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
