// The 16-bit floats, to and from the bits of an f32. Narrowing rounds to nearest even, and gives one NaN.
const MAGNITUDE = 0x7fff_ffff
const F32_INFINITY = 0x7f80_0000
const F32_NAN = 0x7fc0_0000
/** The difference of the two exponent biases, 127 and 15, in an f32's exponent field. */
const REBIAS = 112 << 23
const F16_LEAST_NORMAL = 0x3880_0000
/** 65,520, halfway from the largest f16 to the next power of two. */
const F16_OVERFLOW = 0x477f_f000

function shiftToEven(bits: number, shift: number): number {
  return (bits + (1 << (shift - 1)) - 1 + ((bits >>> shift) & 1)) >>> shift
}

export function withCanonicalNan(bits: number): number {
  return (bits & MAGNITUDE) > F32_INFINITY ? F32_NAN : bits
}

export function narrowToBf16(bits: number): number {
  return shiftToEven(withCanonicalNan(bits), 16)
}

export function narrowToF16(bits: number): number {
  const sign = (bits >>> 16) & 0x8000
  const magnitude = bits & MAGNITUDE
  if (magnitude > F32_INFINITY) return 0x7e00
  if (magnitude >= F16_OVERFLOW) return sign | 0x7c00
  if (magnitude >= F16_LEAST_NORMAL) return sign | shiftToEven(magnitude - REBIAS, 13)
  const shift = 126 - (magnitude >>> 23)
  return shift > 24 ? sign : sign | shiftToEven((magnitude & 0x7f_ffff) | 0x80_0000, shift)
}

export function widenF16(half: number): number {
  const sign = (half & 0x8000) << 16
  const magnitude = half & 0x7fff
  if (magnitude >= 0x7c00) return sign | F32_INFINITY | (magnitude << 13)
  if (magnitude >= 0x400) return sign | ((magnitude << 13) + REBIAS)
  if (magnitude === 0) return sign
  const shift = Math.clz32(magnitude) - 21
  return sign | ((magnitude << (13 + shift)) + REBIAS - (shift << 23))
}
