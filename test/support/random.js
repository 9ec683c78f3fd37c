import { createCipheriv, createHash } from 'node:crypto'

/** Bytes that are the same for one seed on every machine, and differ from block to block. */
export function seededBytes(length, seed) {
  const key = createHash('sha256').update(String(seed)).digest().subarray(0, 16)
  return createCipheriv('aes-128-ctr', key, Buffer.alloc(16)).update(Buffer.alloc(length))
}

const MIB = 1024 * 1024

/** Sizes just under, at and over SHA-256's padding edges, a page, a block and a frame. */
export const AWKWARD_SIZES = [0, 1, 55, 56, 63, 64, 65, 4095, 4096, MIB - 1, MIB, MIB + 1, 2 * MIB, 2 * MIB + 1]

/** A stand-in for `Math.random` that repeats for one seed. */
export function seededRandom(seed) {
  let state = seededBytes(4, seed).readUInt32LE() || 1
  return () => {
    state ^= state << 13
    state ^= state >>> 17
    state ^= state << 5
    return (state >>> 0) / 2 ** 32
  }
}
