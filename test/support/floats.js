import { seededRandom } from './random.js'

function halfOf(value) {
  const exponent = Math.max(-14, Math.floor(Math.log2(Math.abs(value))))
  return (value < 0 ? 0x8000 : 0) + (exponent + 14) * 1024 + Math.round(Math.abs(value) * 2 ** (10 - exponent))
}

/** The bytes of seeded, roughly normal weights. */
export function normalFloats(dtype, count, seed) {
  const random = seededRandom(seed)
  const values = Float32Array.from({ length: count }, () => 0.03 * (random() + random() + random() + random() - 2))
  if (dtype === 'F32') return Buffer.from(values.buffer)
  const bits =
    dtype === 'F16'
      ? Uint16Array.from(values, halfOf)
      : Uint16Array.from(new Uint32Array(values.buffer), (word) => word >>> 16)
  return Buffer.from(bits.buffer)
}

/** A copy in which this share of the elements, picked at random, has moved to a neighbouring value. */
export function nudged(bytes, width, share, seed) {
  const [copy, random] = [Buffer.from(bytes), seededRandom(seed)]
  const gap = () => 1 + Math.floor(Math.log(random()) / Math.log(1 - share))
  for (let element = gap() - 1; (element + 1) * width <= copy.length; element += gap()) copy[element * width] ^= 1
  return copy
}
