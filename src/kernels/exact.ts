// The reductions that never pass through f32: all of those on integers and f64, and `max` and `min` on any dtype.

/** The bytes of one element. */
export const WIDTHS = { F32: 4, F16: 2, BF16: 2, F64: 8, I32: 4, I64: 8 } as const

export type ReducibleDtype = keyof typeof WIDTHS

export const isReducible = (dtype: string): dtype is ReducibleDtype => Object.hasOwn(WIDTHS, dtype)
export const isInteger = (dtype: string): boolean => dtype === 'I32' || dtype === 'I64'
/** Whether the float kernels sum this dtype, so that a wire can narrow it. */
export const isNarrow = (dtype: string): dtype is 'F32' | 'F16' | 'BF16' =>
  dtype === 'F32' || dtype === 'F16' || dtype === 'BF16'

/** One worker's values, which are as long as the target. */
export interface ExactTerm {
  values: DataView
  weight: number
}

/** The bits of infinity, and of the positive quiet NaN, in the most significant 16. */
const SPECIALS = { F16: [0x7c00, 0x7e00], BF16: [0x7f80, 0x7fc0] } as const
const TWO_32 = 2 ** 32

function writeF32(target: DataView, at: number, value: number): void {
  if (Number.isNaN(value)) target.setUint32(at, 0x7fc0_0000, true)
  else target.setFloat32(at, value, true)
}

function writeF64(target: DataView, at: number, value: number): void {
  if (Number.isNaN(value)) target.setBigUint64(at, 0x7ff8_0000_0000_0000n, true)
  else target.setFloat64(at, value, true)
}

/** Writes the weighted sum over `divisor`, adding the terms in their order. There must be at least one. */
export function sumF64(terms: ExactTerm[], divisor: number, target: DataView): void {
  for (let at = 0; at < target.byteLength; at += 8) {
    // Adding to -0 changes no value, while adding to 0 would turn a sum of -0 into 0.
    let sum = -0
    for (const { values, weight } of terms) sum += weight * values.getFloat64(at, true)
    writeF64(target, at, sum / divisor)
  }
}

/** Writes the weighted sum. If one does not fit, it stops, and returns that element's index and its true sum. */
export function sumIntegers(
  terms: ExactTerm[],
  width: number,
  target: DataView,
): { index: number; sum: bigint } | undefined {
  const isLong = width === 8
  const limit = isLong ? Number.MAX_SAFE_INTEGER : 2 ** 31 - 1
  for (let at = 0; at < target.byteLength; at += width) {
    let sum = 0
    let magnitude = 0
    for (const { values, weight } of terms) {
      const high = values.getInt32(at + width - 4, true)
      const product = weight * (isLong ? high * TWO_32 + values.getUint32(at, true) : high)
      sum += product
      magnitude += Math.abs(product)
    }
    // Below the limit, doubles have rounded nothing and the sum fits. BigInts take many times as long.
    if (magnitude <= limit) {
      target.setInt32(at, sum, true)
      if (isLong) target.setInt32(at + 4, Math.floor(sum / TWO_32), true)
      continue
    }
    let exact = 0n
    for (const { values, weight } of terms)
      exact += BigInt(weight) * (isLong ? values.getBigInt64(at, true) : BigInt(values.getInt32(at, true)))
    if (BigInt.asIntN(8 * width, exact) !== exact) return { index: at / width, sum: exact }
    if (isLong) target.setBigInt64(at, exact, true)
    else target.setInt32(at, Number(exact), true)
  }
  return undefined
}

function keepHalves(dtype: 'F16' | 'BF16', isMax: boolean, values: DataView, target: DataView): void {
  const [infinity, nan] = SPECIALS[dtype]
  const orderOf = (bits: number) => (bits < 0 ? bits ^ 0x7fff : bits)
  for (let at = 0; at < target.byteLength; at += 2) {
    const kept = target.getInt16(at, true)
    const other = values.getInt16(at, true)
    if ((kept & 0x7fff) > infinity || (other & 0x7fff) > infinity) target.setInt16(at, nan, true)
    else if (orderOf(other) > orderOf(kept) === isMax) target.setInt16(at, other, true)
  }
}

function keepLongs(isMax: boolean, values: DataView, target: DataView): void {
  for (let at = 0; at < target.byteLength; at += 8) {
    const high = values.getInt32(at + 4, true)
    const low = values.getUint32(at, true)
    const lead = high - target.getInt32(at + 4, true) || low - target.getUint32(at, true)
    if (lead > 0 !== isMax) continue
    target.setUint32(at, low, true)
    target.setInt32(at + 4, high, true)
  }
}

/** Keeps in `target` the larger or the smaller of each pair. As in IEEE 754's `maximum`, a NaN wins, and -0 is below 0. */
export function keepExtremes(dtype: ReducibleDtype, isMax: boolean, values: DataView, target: DataView): void {
  const end = target.byteLength
  const pick = (a: number, b: number) => (isMax ? Math.max(a, b) : Math.min(a, b))
  if (dtype === 'F32') {
    for (let at = 0; at < end; at += 4)
      writeF32(target, at, pick(target.getFloat32(at, true), values.getFloat32(at, true)))
  } else if (dtype === 'F64') {
    for (let at = 0; at < end; at += 8)
      writeF64(target, at, pick(target.getFloat64(at, true), values.getFloat64(at, true)))
  } else if (dtype === 'I32') {
    for (let at = 0; at < end; at += 4)
      target.setInt32(at, pick(target.getInt32(at, true), values.getInt32(at, true)), true)
  } else if (dtype === 'I64') keepLongs(isMax, values, target)
  else keepHalves(dtype, isMax, values, target)
}
