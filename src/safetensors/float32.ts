import { grouped, TensorSwapError } from '../errors.js'
import { type Dtype, dtypeBits } from './dtypes.js'

/** What the bits of one element mean. */
type Decoder = (bits: number) => number

/** A sign, an exponent with this bias, and a mantissa. `special` gives the value of a pattern that is not a number. */
function float(
  exponentBits: number,
  mantissaBits: number,
  bias: number,
  special: (magnitude: number, sign: number) => number | undefined = () => undefined,
): Decoder {
  const signBit = 1 << (exponentBits + mantissaBits)
  return (bits) => {
    const [sign, magnitude] = [bits & signBit ? -1 : 1, bits & (signBit - 1)]
    const [exponent, fraction] = [magnitude >> mantissaBits, (magnitude % 2 ** mantissaBits) / 2 ** mantissaBits]
    const value = exponent === 0 ? fraction * 2 ** (1 - bias) : (1 + fraction) * 2 ** (exponent - bias)
    return special(magnitude, sign) ?? sign * value
  }
}

/** As in IEEE 754, the highest exponent is infinity, or with any mantissa NaN. */
function ieee(exponentBits: number, mantissaBits: number): Decoder {
  const infinity = (2 ** exponentBits - 1) << mantissaBits
  return float(exponentBits, mantissaBits, 2 ** (exponentBits - 1) - 1, (magnitude, sign) => {
    if (magnitude < infinity) return undefined
    return magnitude === infinity ? sign * Number.POSITIVE_INFINITY : Number.NaN
  })
}

const nanForNegativeZero = (magnitude: number, sign: number): number | undefined =>
  magnitude === 0 && sign < 0 ? Number.NaN : undefined

/** The dtypes that are narrow enough to be looked up in a table of all their values. */
const DECODERS: Partial<Record<string, Decoder>> = {
  BF16: ieee(8, 7),
  F16: ieee(5, 10),
  F8_E5M2: ieee(5, 2),
  F8_E4M3: float(4, 3, 7, (magnitude) => (magnitude === 0x7f ? Number.NaN : undefined)),
  F8_E5M2FNUZ: float(5, 2, 16, nanForNegativeZero),
  F8_E4M3FNUZ: float(4, 3, 8, nanForNegativeZero),
  F8_E8M0: (bits) => (bits === 0xff ? Number.NaN : 2 ** (bits - 127)),
  F6_E3M2: float(3, 2, 3),
  F6_E2M3: float(2, 3, 1),
  F4: float(2, 1, 1),
} satisfies Partial<Record<Dtype, Decoder>>

const tables = new Map<Decoder, Float32Array>()

function tableOf(decode: Decoder, bits: number): Float32Array {
  const table = tables.get(decode) ?? Float32Array.from({ length: 2 ** bits }, (_, pattern) => decode(pattern))
  tables.set(decode, table)
  return table
}

/** Elements of under a byte are packed from the lowest bit up, as PyTorch packs F4. */
function lookUp(table: Float32Array, bits: number, bytes: Uint8Array, values: Float32Array): void {
  if (bits === 16) for (let i = 0; i < values.length; i++) values[i] = table[bytes[2 * i] | (bytes[2 * i + 1] << 8)]
  else if (bits === 8) for (let i = 0; i < values.length; i++) values[i] = table[bytes[i]]
  else {
    for (let i = 0, at = 0, pending = 0, pendingBits = 0; i < values.length; i++) {
      if (pendingBits < bits) {
        pending |= bytes[at++] << pendingBits
        pendingBits += 8
      }
      values[i] = table[pending & (table.length - 1)]
      pending >>= bits
      pendingBits -= bits
    }
  }
}

function allocate(count: number, name: string): Float32Array<ArrayBuffer> {
  try {
    return new Float32Array(count)
  } catch (cause) {
    const message = `${name} has ${grouped(count)} values, more than one array can hold here; convert a slice at a time`
    throw new TensorSwapError('TOO_LARGE', message, { cause })
  }
}

/**
 * Returns a tensor's values in a new array, from any float dtype. Every value is exact, except that F64 is rounded.
 *
 * @example
 * ```ts
 * import { toFloat32 } from 'tensorswap'
 *
 * const values = toFloat32(await model.tensor('model.norm.weight'))
 * console.log(values[0])
 * ```
 */
export function toFloat32(tensor: {
  readonly dtype: Dtype
  readonly data: ArrayBufferView
  readonly name?: string | undefined
}): Float32Array<ArrayBuffer> {
  if (!ArrayBuffer.isView(tensor?.data))
    throw new TensorSwapError(
      'BAD_ARGUMENT',
      'toFloat32 takes a tensor with its dtype and data, as model.tensor() gives',
    )
  const { dtype, data, name = 'the tensor' } = tensor
  const bits = dtypeBits(dtype)
  const decode = DECODERS[dtype]
  if (bits === undefined || (decode === undefined && dtype !== 'F32' && dtype !== 'F64'))
    throw new TensorSwapError('BAD_ARGUMENT', `${name} is ${dtype}, and toFloat32 takes only a float dtype`)
  const count = (data.byteLength * 8) / bits
  if (!Number.isInteger(count)) {
    const message = `${name} has ${grouped(data.byteLength)} bytes, which is not a whole number of ${dtype} values`
    throw new TensorSwapError('BAD_ARGUMENT', message)
  }

  const values = allocate(count, name)
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
  if (decode !== undefined) lookUp(tableOf(decode, bits), bits, bytes, values)
  else if (dtype === 'F32') new Uint8Array(values.buffer).set(bytes)
  else {
    const view = new DataView(data.buffer, data.byteOffset, data.byteLength)
    for (let i = 0; i < count; i++) values[i] = view.getFloat64(8 * i, true)
  }
  return values
}
