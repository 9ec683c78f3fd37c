import { addon } from './addon.js'
import {
  BLOCK_ELEMENTS,
  bytesOf,
  type FloatKernels,
  FORMATS,
  type Format,
  INT8_BLOCK_BYTES,
  type Term,
} from './formats.js'
import { narrowToBf16, narrowToF16, widenF16, withCanonicalNan } from './half.js'

const { fround } = Math

// These and the arithmetic below match `native/floats-sum.h` and `native/floats-quantise.h`, step for step.
const MAX_CODE = 126
const INFINITY_CODE = 127
const NAN_CODE = -128
/** Below this, `MAX_CODE / peak` nears overflow. Such a block is sent as zeros, and stays in the residual. */
const LEAST_PEAK = 2 ** -118
/** The largest scale whose product with `MAX_CODE` is finite. */
const MAX_SCALE = 0x82_0820 * 2 ** 98
/** Adding this in f32 and taking it off again rounds to the nearest even integer. */
const ROUNDER = 1.5 * 2 ** 23

const block = new Float32Array(BLOCK_ELEMENTS)
const blockBits = new Int32Array(block.buffer)
const addend = new Float32Array(BLOCK_ELEMENTS)
const addendBits = new Int32Array(addend.buffer)

function viewOf(name: string, bytes: Uint8Array, at: number, format: Format, count: number): DataView {
  const length = bytesOf(format, count)
  if (!(at >= 0 && at + length <= bytes.length)) {
    throw new RangeError(`${name} needs ${length} bytes from ${at}, but has ${bytes.length}`)
  }
  return new DataView(bytes.buffer, bytes.byteOffset + at, length)
}

function dequantise(code: number, scale: number): number {
  if (code === NAN_CODE) return Number.NaN
  return Math.abs(code) === INFINITY_CODE ? code * Number.POSITIVE_INFINITY : code * scale
}

/** Fills `addend` with `length` elements, from element `first` on. */
function load(source: DataView, format: Format, first: number, length: number): void {
  const at = bytesOf(format, first)
  if (format === FORMATS.F32) {
    for (let i = 0; i < length; i++) addendBits[i] = source.getInt32(at + 4 * i, true)
  } else if (format === FORMATS.F16) {
    for (let i = 0; i < length; i++) addendBits[i] = widenF16(source.getUint16(at + 2 * i, true))
  } else if (format === FORMATS.BF16) {
    for (let i = 0; i < length; i++) addendBits[i] = source.getUint16(at + 2 * i, true) << 16
  } else {
    const scale = source.getFloat32(at, true)
    for (let i = 0; i < length; i++) addend[i] = dequantise(source.getInt8(at + 4 + i), scale)
  }
}

/** Sums the terms a block at a time, and calls `use` while `block` holds each. */
function eachBlock(terms: Term[], count: number, use: (first: number, length: number) => void): void {
  const views = terms.map(({ bytes, at, format }) => viewOf('source', bytes, at, format, count))
  for (let first = 0; first < count; first += BLOCK_ELEMENTS) {
    const length = Math.min(BLOCK_ELEMENTS, count - first)
    // Adding to -0 changes no value, but adding to +0 would lose the sign of a zero.
    block.fill(terms.length === 0 ? 0 : -0)
    for (let term = 0; term < terms.length; term++) {
      const weight = fround(terms[term].weight)
      load(views[term], terms[term].format, first, length)
      for (let i = 0; i < length; i++) block[i] += fround(weight * addend[i])
    }
    use(first, length)
  }
}

/** Writes `block` from element `first` on, and returns whether all that it wrote is finite. */
function store(target: DataView, format: Format, first: number, length: number): boolean {
  const at = bytesOf(format, first)
  let isAllFinite = true
  if (format === FORMATS.F32) {
    for (let i = 0; i < length; i++) {
      target.setInt32(at + 4 * i, withCanonicalNan(blockBits[i]), true)
      isAllFinite &&= Number.isFinite(block[i])
    }
    return isAllFinite
  }
  const exponent = format === FORMATS.F16 ? 0x7c00 : 0x7f80
  for (let i = 0; i < length; i++) {
    const half = format === FORMATS.F16 ? narrowToF16(blockBits[i]) : narrowToBf16(blockBits[i])
    target.setUint16(at + 2 * i, half, true)
    isAllFinite &&= (half & exponent) !== exponent
  }
  return isAllFinite
}

/** Codes `block` into `target`, and leaves in it what the rounding lost. */
function quantiseBlock(length: number, divisor: number, target: DataView, at: number): void {
  let peak = 0
  for (let i = 0; i < length; i++) if (Number.isFinite(block[i])) peak = Math.max(peak, Math.abs(block[i]))
  const scale = peak < LEAST_PEAK ? 0 : Math.min(fround(peak / MAX_CODE), MAX_SCALE)
  const inverse = peak < LEAST_PEAK ? 0 : fround(MAX_CODE / peak)
  target.setFloat32(at, Math.min(fround(scale / divisor), MAX_SCALE), true)
  for (let i = 0; i < length; i++) {
    const value = block[i]
    if (Number.isFinite(value)) {
      const code = fround(fround(value * inverse) + ROUNDER) - ROUNDER
      target.setInt8(at + 4 + i, code)
      block[i] = value - fround(code * scale)
    } else {
      target.setInt8(at + 4 + i, Number.isNaN(value) ? NAN_CODE : Math.sign(value) * INFINITY_CODE)
      block[i] = 0
    }
  }
  for (let i = 4 + length; i < INT8_BLOCK_BYTES; i++) target.setInt8(at + i, 0)
}

export const portable: FloatKernels = {
  sum(terms, count, divisor, target, targetAt, targetFormat) {
    const to = viewOf('target', target, targetAt, targetFormat, count)
    let isAllFinite = true
    eachBlock(terms, count, (first, length) => {
      if (divisor !== 1) for (let i = 0; i < length; i++) block[i] /= fround(divisor)
      if (!store(to, targetFormat, first, length)) isAllFinite = false
    })
    return isAllFinite
  },

  quantiseSum(terms, count, divisor, target, targetAt, residual, residualDivisor, nextResidual, residualAt) {
    const to = viewOf('target', target, targetAt, FORMATS.INT8, count)
    const owed = residual && viewOf('residual', residual, residualAt, FORMATS.F32, count)
    const lost = viewOf('nextResidual', nextResidual, residualAt, FORMATS.F32, count)
    const shrinkBy = fround(residualDivisor)
    eachBlock(terms, count, (first, length) => {
      if (owed) for (let i = 0; i < length; i++) block[i] += fround(owed.getFloat32(4 * (first + i), true) / shrinkBy)
      quantiseBlock(length, fround(divisor), to, bytesOf(FORMATS.INT8, first))
      store(lost, FORMATS.F32, first, length)
    })
  },
}

/** The addon takes terms as plain arguments, which it reads several times faster than properties. */
function spread(terms: Term[]): (Uint8Array | number)[] {
  const all = []
  for (const { bytes, at, format, weight } of terms) all.push(bytes, at, format, weight)
  return all
}

/** The kernels that this CPU can run, by instruction set, with the fastest first. */
export const native: Record<string, FloatKernels> = {}
for (const name of ['Avx512', 'Avx2', 'Neon'] as const) {
  const [sumBy, quantiseBy] = [addon?.[`sumBy${name}`], addon?.[`quantiseBy${name}`]]
  if (sumBy === undefined || quantiseBy === undefined) continue
  native[name] = {
    sum: (terms, ...rest) => sumBy(...rest, ...spread(terms)),
    quantiseSum: (terms, ...rest) => quantiseBy(...rest, ...spread(terms)),
  }
}

export const { sum, quantiseSum } = Object.values(native)[0] ?? portable

/** `target = source / divisor`: the `sum` of one term. */
export function convert(
  source: Uint8Array,
  sourceAt: number,
  sourceFormat: Format,
  count: number,
  divisor: number,
  target: Uint8Array,
  targetAt: number,
  targetFormat: Format,
): boolean {
  const term = { bytes: source, at: sourceAt, format: sourceFormat, weight: 1 }
  return sum([term], count, divisor, target, targetAt, targetFormat)
}
