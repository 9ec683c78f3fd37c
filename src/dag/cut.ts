import type { Header } from '../safetensors/header.js'

export const BLOCK_BYTES = 1 << 20
export const DIGEST_BYTES = 32

/** The lengths of a file's parts: the header, then each non-empty tensor in data order. A plain file is one part. */
export function partsOf(size: number, header?: Header): number[] {
  if (header === undefined) return size === 0 ? [] : [size]
  const parts = [header.dataStart]
  for (const { byteLength } of header.tensors.values()) if (byteLength > 0) parts.push(byteLength)
  return parts
}

export function blocksIn(partBytes: number): number {
  return Math.ceil(partBytes / BLOCK_BYTES)
}

/** The length of every block of a file, each part being cut from its own first byte. */
export function blockLengths(parts: number[]): Uint32Array {
  const lengths = new Uint32Array(parts.reduce((count, part) => count + blocksIn(part), 0))
  let next = 0
  for (const part of parts) {
    for (let left = part; left > 0; left -= BLOCK_BYTES) lengths[next++] = Math.min(left, BLOCK_BYTES)
  }
  return lengths
}
