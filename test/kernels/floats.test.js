import { describe, expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { native, portable } from '../../dist/kernels/floats.js'
import { bytesOf, FORMATS } from '../../dist/kernels/formats.js'
import { floatCalls, resultsOf } from './float-calls.js'

const { F32, F16, BF16, INT8 } = FORMATS
const F32_MAX = 3.4028234663852886e38

const bytes = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength)
const term = (array, format, weight = 1, at = 0) => ({ bytes: bytes(array), at, format, weight })
const isSame = (a, b) => Buffer.compare(bytes(a), bytes(b)) === 0

/** The value of a positive 16-bit float by its definition, with infinity's bits as the next power of two. */
function valueOfHalf(bits, fractionBits) {
  const exponent = bits >> fractionBits
  const bias = 2 ** (14 - fractionBits) - 1
  const fraction = (bits % 2 ** fractionBits) / 2 ** fractionBits
  return (fraction + Math.sign(exponent)) * 2 ** (Math.max(exponent, 1) - bias)
}

describe.each(Object.entries({ portable, ...native }))('the %s float kernels', (_, { sum, quantiseSum }) => {
  function converted(source, from, to, count = source.length, divisor = 1) {
    const target = to === F32 ? new Float32Array(count) : new Uint16Array(count)
    const isAllFinite = sum([term(source, from)], count, divisor, bytes(target), 0, to)
    return { target, isAllFinite }
  }

  function quantised(values, residual) {
    const codes = new Uint8Array(bytesOf(INT8, values.length))
    const lost = new Float32Array(values.length)
    quantiseSum([term(values, F32)], values.length, 1, codes, 0, residual && bytes(residual), 1, bytes(lost), 0)
    return { codes, lost: [...lost], back: [...converted(codes, INT8, F32, values.length).target] }
  }

  describe.each([
    ['f16', F16, 10, 0x7c00, 0x7e00],
    ['bf16', BF16, 7, 0x7f80, 0x7fc0],
  ])('for %s', (_, format, fractionBits, infinity, nan) => {
    const finite = Uint16Array.from({ length: infinity }, (_, bits) => bits)

    it.each([1, -1])('widen every value of sign %i, and round to nearest even around every midpoint', (sign) => {
      const signed = (halves) => halves.map((bits) => (sign < 0 ? bits | 0x8000 : bits))
      const exact = Float32Array.from(finite, (bits) => sign * valueOfHalf(bits, fractionBits))
      expect(isSame(converted(signed(finite), format, F32).target, exact)).toBe(true)
      const midpoints = exact.map((value, bits) => (value + sign * valueOfHalf(bits + 1, fractionBits)) / 2)
      const narrows = (nudge, expected) => {
        const nudged = new Uint32Array(midpoints.buffer).map((bits) => bits + nudge)
        return isSame(converted(nudged, F32, format).target, signed(finite.map(expected)))
      }
      expect(narrows(-1, (bits) => bits)).toBe(true)
      expect(narrows(0, (bits) => bits + (bits & 1))).toBe(true)
      expect(narrows(1, (bits) => bits + 1)).toBe(true)
    })

    it('give one NaN, and report what is not finite after rounding', () => {
      const odd = Uint32Array.of(0x7f80_0001, 0xffff_ffff, 0x7f80_0000, 0xff80_0000)
      expect([...converted(odd, F32, format).target]).toEqual([nan, nan, infinity, infinity | 0x8000])
      expect(converted(finite, format, format).isAllFinite).toBe(true)
      expect(converted(Float32Array.of(1, F32_MAX), F32, format).isAllFinite).toBe(false)
    })
  })

  function summed(pairs, divisor = 1) {
    const terms = pairs.map(([value, weight]) => term(Float32Array.of(value), F32, weight))
    const total = Float32Array.of(7)
    sum(terms, 1, divisor, bytes(total), 0, F32)
    return total[0]
  }

  it('round the product before they add it', () => {
    expect(summed([[-(1 + 2 ** -11)], [1 + 2 ** -12, 1 + 2 ** -12]])).toBe(0)
  })

  it('add the terms in their order, and divide last', () => {
    expect(summed([[2 ** 24], [1], [1]], 2)).toBe(2 ** 23)
    expect(summed([[1], [1], [2 ** 24]], 2)).toBe(2 ** 23 + 1)
    expect(summed([[5]], 3)).toBe(Math.fround(5 / 3))
    expect(summed([[2 ** -140]], 2 ** -130)).toBe(2 ** -10)
  })

  it('keep the sign of a zero, and sum no terms to +0', () => {
    expect([summed([[-0], [-0]]), summed([[-0], [0]]), summed([])]).toEqual([-0, 0, 0])
  })

  it('write over an input of the same format', () => {
    const values = Float32Array.from({ length: 300 }, (_, i) => i / 7)
    const [doubled, residual] = [values.slice(), values.slice()]
    sum([term(values, F32), term(doubled, F32)], 300, 1, bytes(doubled), 0, F32)
    expect(doubled).toEqual(values.map((value) => 2 * value))
    const codes = new Uint8Array(bytesOf(INT8, 300))
    quantiseSum([term(values, F32)], 300, 1, codes, 0, bytes(residual), 1, bytes(residual), 0)
    expect(quantised(doubled)).toMatchObject({ codes, lost: [...residual] })
  })

  it('quantise to the nearest even code, keep the rest, and reserve three codes', () => {
    const values = Float32Array.of(252, 1, 3, -5, NaN, Infinity, -Infinity, 8)
    const { codes, lost, back } = quantised(values, Float32Array.of(0, 0, 0, 0, 1, 1, 1, 1.5))
    expect(new Float32Array(codes.buffer, 0, 1)[0]).toBe(2)
    expect([...new Int8Array(codes.buffer, 4, 9)]).toEqual([126, 0, 2, -2, -128, 127, -127, 5, 0])
    expect(back).toEqual([252, 0, 4, -4, NaN, Infinity, -Infinity, 10])
    expect(lost).toEqual([0, 1, -1, -1, 0, 0, 0, -0.5])
  })

  it('quantise the extremes without making an infinity or a NaN', () => {
    expect(quantised(Float32Array.of(F32_MAX, -F32_MAX)).back).toEqual([F32_MAX, -F32_MAX])
    expect(quantised(Float32Array.of(0, 2 ** -140))).toMatchObject({ back: [0, 0], lost: [0, 2 ** -140] })
  })

  it('refuse to read or write out of bounds', () => {
    const of = (length) => new Uint8Array(length)
    const one = [term(of(4), F32)]
    expect(() => sum([term(of(8), F32, 1, 1)], 2, 1, of(8), 0, F32)).toThrow(/source needs 8 bytes from 1, but has 8/)
    expect(() => sum([term(of(8), F32, 1, -1)], 1, 1, of(8), 0, F32)).toThrow(RangeError)
    expect(() => sum(one, 1, 1, of(1), 0, F16)).toThrow(/target needs/)
    expect(() => sum([...one, term(of(259), INT8)], 1, 1, of(4), 0, F32)).toThrow(/source needs/)
    expect(() => quantiseSum(one, 1, 1, of(259), 0, undefined, 1, of(4), 0)).toThrow(/target needs/)
    expect(() => quantiseSum(one, 1, 1, of(260), 0, of(4), 1, of(8), 4)).toThrow(/residual needs/)
    expect(() => quantiseSum(one, 1, 1, of(260), 0, of(8), 1, of(4), 4)).toThrow(/nextResidual needs/)
  })
})

it.runIf(addon)('the addon has float kernels for the vectors of this CPU', () => {
  const hasVectors = process.arch === 'arm64' || addon.instructionSets.includes('avx2')
  expect(Object.keys(native).length > 0).toBe(hasVectors)
})

it.runIf(addon)('every float kernel of the addon gives the bits of its twin, and writes nothing else', () => {
  for (const [run, call] of floatCalls('twins', 1000).entries()) {
    const expected = resultsOf(portable, call)
    for (const [name, kernels] of Object.entries(native)) {
      expect(resultsOf(kernels, call), `${name}, run ${run}`).toEqual(expected)
    }
  }
})
