// CRC-32C and CRC-64/NVME, which S3 keeps for objects. native/object-crc.cc is the twin.
import { addon } from './addon.js'

/** Feeds `data` to a register, which is a low word and a high one. The caller inverts it before and after. */
export type CrcKernel = (register: Uint32Array, data: Uint8Array) => void

const STRIDE = 8

/** The 256 entries from `256 * n` give what a byte adds to the register once `n` more bytes have followed it. */
function tablesOf(polynomial: bigint): [Int32Array, Int32Array] {
  const [lows, highs] = [new Int32Array(256 * STRIDE), new Int32Array(256 * STRIDE)]
  for (let byte = 0; byte < 256; byte++) {
    let crc = BigInt(byte)
    for (let at = byte; at < lows.length; at += 256) {
      for (let bit = 0; bit < 8; bit++) crc = (crc >> 1n) ^ (crc & 1n ? polynomial : 0n)
      lows[at] = Number(crc & 0xffffffffn)
      highs[at] = Number(crc >> 32n)
    }
  }
  return [lows, highs]
}

function byTables(polynomial: bigint): CrcKernel {
  let tables: [Int32Array, Int32Array] | undefined
  return (register, data) => {
    tables ??= tablesOf(polynomial)
    const [lows, highs] = tables
    const view = new DataView(data.buffer, data.byteOffset, data.length)
    let low = register[0] | 0
    let high = register[1] | 0
    let at = 0
    for (; at + STRIDE <= data.length; at += STRIDE) {
      low ^= view.getInt32(at, true)
      high ^= view.getInt32(at + 4, true)
      const a = 1792 + (low & 255)
      const b = 1536 + ((low >>> 8) & 255)
      const c = 1280 + ((low >>> 16) & 255)
      const d = 1024 + (low >>> 24)
      const e = 768 + (high & 255)
      const f = 512 + ((high >>> 8) & 255)
      const g = 256 + ((high >>> 16) & 255)
      const h = high >>> 24
      low = lows[a] ^ lows[b] ^ lows[c] ^ lows[d] ^ lows[e] ^ lows[f] ^ lows[g] ^ lows[h]
      high = highs[a] ^ highs[b] ^ highs[c] ^ highs[d] ^ highs[e] ^ highs[f] ^ highs[g] ^ highs[h]
    }
    for (; at < data.length; at++) {
      const index = (low ^ data[at]) & 255
      low = ((low >>> 8) | (high << 24)) ^ lows[index]
      high = (high >>> 8) ^ highs[index]
    }
    register[0] = low
    register[1] = high
  }
}

export const portable = { updateCrc32c: byTables(0x82f63b78n), updateCrc64Nvme: byTables(0x9a6c9329ac4bc9b5n) }

export const { updateCrc32c, updateCrc64Nvme } = addon ?? portable
