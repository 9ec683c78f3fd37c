import { addon } from './addon.js'
import { BLOCK_ELEMENTS, bytesOf, type FloatKernels, FORMATS, type Format, INT8_BLOCK_BYTES } from './formats.js'
import { narrowToBf16, narrowToF16, widenF16, withCanonicalNan } from './half.js'

const { fround } = Math

// These and the arithmetic below match `native/floats.h` and `native/quantise.cc`, step for step.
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

/** Fills `block` from element `first` on, and returns how many it holds. */
function load(source: DataView, format: Format, first: number, count: number): number {
  const length = Math.min(BLOCK_ELEMENTS, count - first)
  const at = bytesOf(format, first)
  if (format === FORMATS.F32) {
    for (let i = 0; i < length; i++) blockBits[i] = source.getInt32(at + 4 * i, true)
  } else if (format === FORMATS.F16) {
    for (let i = 0; i < length; i++) blockBits[i] = widenF16(source.getUint16(at + 2 * i, true))
  } else if (format === FORMATS.BF16) {
    for (let i = 0; i < length; i++) blockBits[i] = source.getUint16(at + 2 * i, true) << 16
  } else {
    const scale = source.getFloat32(at, true)
    for (let i = 0; i < length; i++) block[i] = dequantise(source.getInt8(at + 4 + i), scale)
  }
  return length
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
  convert(source, sourceAt, sourceFormat, count, divisor, target, targetAt, targetFormat) {
    const from = viewOf('source', source, sourceAt, sourceFormat, count)
    const to = viewOf('target', target, targetAt, targetFormat, count)
    let isAllFinite = true
    for (let first = 0; first < count; first += BLOCK_ELEMENTS) {
      const length = load(from, sourceFormat, first, count)
      if (divisor !== 1) for (let i = 0; i < length; i++) block[i] /= fround(divisor)
      if (!store(to, targetFormat, first, length)) isAllFinite = false
    }
    return isAllFinite
  },

  accumulate(source, sourceAt, sourceFormat, count, weight, sum, isFirst) {
    const from = viewOf('source', source, sourceAt, sourceFormat, count)
    const to = viewOf('sum', sum, 0, FORMATS.F32, count)
    for (let first = 0; first < count; first += BLOCK_ELEMENTS) {
      const length = load(from, sourceFormat, first, count)
      for (let i = 0, at = 4 * first; i < length; i++, at += 4) {
        const term = fround(fround(weight) * block[i])
        to.setFloat32(at, isFirst ? term : to.getFloat32(at, true) + term, true)
      }
    }
  },

  quantise(source, sourceAt, sourceFormat, count, weight, divisor, target, targetAt, residual, next, residualAt) {
    const from = viewOf('source', source, sourceAt, sourceFormat, count)
    const to = viewOf('target', target, targetAt, FORMATS.INT8, count)
    const owed = residual && viewOf('residual', residual, residualAt, FORMATS.F32, count)
    const lost = viewOf('nextResidual', next, residualAt, FORMATS.F32, count)
    for (let first = 0; first < count; first += BLOCK_ELEMENTS) {
      const length = load(from, sourceFormat, first, count)
      for (let i = 0; i < length; i++) block[i] *= fround(weight)
      if (owed) for (let i = 0; i < length; i++) block[i] += owed.getFloat32(4 * (first + i), true)
      quantiseBlock(length, fround(divisor), to, bytesOf(FORMATS.INT8, first))
      store(lost, FORMATS.F32, first, length)
    }
  },
}

export const convert = addon?.convert ?? portable.convert
export const accumulate = addon?.accumulate ?? portable.accumulate
export const quantise = addon?.quantise ?? portable.quantise
