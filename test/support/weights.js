import { closeSync, mkdirSync, openSync, writeSync } from 'node:fs'
import { dirname } from 'node:path'
import { seededBytes } from './random.js'
import { rawSafetensorsFile } from './safetensors.js'

const PIECE_BYTES = 16 * 2 ** 20

/** 65,536 draws from a normal distribution with the spread of trained weights, as bf16. */
const NORMAL = (() => {
  const uniform = new Uint32Array(new Uint8Array(seededBytes(8 * 65_536, 'normal')).buffer)
  const value = new Float32Array(1)
  const bits = new Uint32Array(value.buffer)
  return Uint16Array.from({ length: 65_536 }, (_, index) => {
    const radius = Math.sqrt(-2 * Math.log((uniform[2 * index] + 1) / 2 ** 32))
    value[0] = 0.02 * radius * Math.cos((2 * Math.PI * uniform[2 * index + 1]) / 2 ** 32)
    return (bits[0] + 0x8000) >>> 16
  })
})()

/**
 * Writes a safetensors file of seeded normal bf16 weights. `tensors` holds pairs of a name and a size in bytes.
 */
export function writeWeights(path, tensors, seed = 0) {
  const header = {}
  let total = 0
  for (const [name, bytes] of tensors) {
    header[name] = { dtype: 'BF16', shape: [bytes / 2], data_offsets: [total, total + bytes] }
    total += bytes
  }
  mkdirSync(dirname(path), { recursive: true })
  const fd = openSync(path, 'w')
  const text = JSON.stringify(header)
  const start = writeSync(fd, rawSafetensorsFile(text.padEnd(Math.ceil(text.length / 8) * 8), Buffer.alloc(0)))
  for (let at = 0; at < total; at += PIECE_BYTES) {
    const values = new Uint16Array(
      new Uint8Array(seededBytes(Math.min(PIECE_BYTES, total - at), `${seed} ${at}`)).buffer,
    )
    for (let index = 0; index < values.length; index++) values[index] = NORMAL[values[index]]
    writeSync(fd, values, 0, values.byteLength, start + at)
  }
  closeSync(fd)
}

/** Equal layers of four tensors each. */
export function layeredTensors(totalBytes, layers = 32) {
  return Array.from({ length: layers }, (_, layer) =>
    ['q', 'k', 'v', 'o'].map((part) => [
      `model.layers.${layer}.self_attn.${part}_proj.weight`,
      totalBytes / layers / 4,
    ]),
  ).flat()
}
