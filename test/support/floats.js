import { seededRandom } from './random.js'

function halfOf(value) {
  const exponent = Math.max(-14, Math.floor(Math.log2(Math.abs(value))))
  return (value < 0 ? 0x8000 : 0) + (exponent + 14) * 1024 + Math.round(Math.abs(value) * 2 ** (10 - exponent))
}

/** Each 8-bit format's mantissa bits, its lowest normal exponent, and a scale that brings a weight near its top. */
const FP8 = { F8_E4M3: [3, -6, 4096], F8_E5M2: [2, -14, 524_288] }

function fp8Of(weight, [mantissaBits, lowest, scale]) {
  const magnitude = Math.abs(weight * scale)
  const exponent = Math.max(lowest, Math.floor(Math.log2(magnitude)))
  return (
    (weight < 0 ? 0x80 : 0) +
    ((exponent - lowest) << mantissaBits) +
    Math.round(magnitude * 2 ** (mantissaBits - exponent))
  )
}

/** The bytes of seeded, roughly normal weights. */
export function normalFloats(dtype, count, seed) {
  const random = seededRandom(seed)
  const values = Float32Array.from({ length: count }, () => 0.03 * (random() + random() + random() + random() - 2))
  if (dtype === 'F32') return Buffer.from(values.buffer)
  if (dtype in FP8) return Buffer.from(Uint8Array.from(values, (value) => fp8Of(value, FP8[dtype])))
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

/** The least share of these bytes that any code for single bytes could take. */
export function entropyShare(bytes) {
  const counts = new Float64Array(256)
  for (let at = 0; at < bytes.length; at++) counts[bytes[at]]++
  return counts.reduce((bits, count) => bits + (count && count * Math.log2(bytes.length / count)), 0) / 8 / bytes.length
}
