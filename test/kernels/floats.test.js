import { describe, expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { portable } from '../../dist/kernels/floats.js'
import { bytesOf, FORMATS } from '../../dist/kernels/formats.js'
import { seededBytes, seededRandom } from '../support/random.js'

const { F32, F16, BF16, INT8 } = FORMATS
const F32_MAX = 3.4028234663852886e38
const twins = Object.entries({ portable, native: addon?.convert && addon }).filter(([, kernels]) => kernels)

const bytes = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength)
const isSame = (a, b) => Buffer.compare(bytes(a), bytes(b)) === 0

/** The value of a positive 16-bit float by its definition, with infinity's bits as the next power of two. */
function valueOfHalf(bits, fractionBits) {
  const exponent = bits >> fractionBits
  const bias = 2 ** (14 - fractionBits) - 1
  const fraction = (bits % 2 ** fractionBits) / 2 ** fractionBits
  return (fraction + Math.sign(exponent)) * 2 ** (Math.max(exponent, 1) - bias)
}

describe.each(twins)('the %s float kernels', (_, { convert, accumulate, quantise }) => {
  function converted(source, from, to, count = source.length, divisor = 1) {
    const target = to === F32 ? new Float32Array(count) : new Uint16Array(count)
    const isAllFinite = convert(bytes(source), 0, from, count, divisor, bytes(target), 0, to)
    return { target, isAllFinite }
  }

  function quantised(values, residual) {
    const codes = new Uint8Array(bytesOf(INT8, values.length))
    const lost = new Float32Array(values.length)
    quantise(bytes(values), 0, F32, values.length, 1, 1, codes, 0, residual && bytes(residual), bytes(lost), 0)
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

  it('round the product before they add it', () => {
    const sum = Float32Array.of(-(1 + 2 ** -11))
    accumulate(bytes(Float32Array.of(1 + 2 ** -12)), 0, F32, 1, 1 + 2 ** -12, bytes(sum), false)
    expect(sum[0]).toBe(0)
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
    expect(() => convert(of(8), 1, F32, 2, 1, of(8), 0, F32)).toThrow(/source needs 8 bytes from 1, but has 8/)
    expect(() => convert(of(8), -1, F32, 1, 1, of(8), 0, F32)).toThrow(RangeError)
    expect(() => convert(of(8), 0, F32, 2, 1, of(3), 0, F16)).toThrow(/target needs/)
    expect(() => accumulate(of(259), 0, INT8, 1, 1, of(4), true)).toThrow(/source needs/)
    expect(() => accumulate(of(8), 0, F16, 4, 1, of(15), true)).toThrow(/sum needs/)
    expect(() => quantise(of(4), 0, F32, 1, 1, 1, of(259), 0, undefined, of(4), 0)).toThrow(/target needs/)
    expect(() => quantise(of(4), 0, F32, 1, 1, 1, of(260), 0, of(4), of(8), 4)).toThrow(/residual needs/)
    expect(() => quantise(of(4), 0, F32, 1, 1, 1, of(260), 0, of(8), of(4), 4)).toThrow(/nextResidual needs/)
  })
})

describe.runIf(addon?.convert)('the addon and its twins', () => {
  const random = seededRandom('twins')
  const pick = (choices) => choices[Math.floor(random() * choices.length)]

  /** Any bits at all, or values of one magnitude, from a byte that is not aligned. */
  function draw(format, count) {
    const data = seededBytes(3 + bytesOf(format, count), random())
    if (format === INT8 || random() < 0.3) return data
    const magnitude = 2 ** pick([-149, -130, -118, -20, 0, 0, 15, 127])
    const values = Float32Array.from({ length: count }, () => pick([0, -0, 1, 1, 1, -1, -1]) * random() * magnitude)
    portable.convert(bytes(values), 0, F32, count, 1, data, 3, format)
    return data
  }

  it('give the same bits, and write nothing else', () => {
    for (let run = 0; run < 1500; run++) {
      const count = pick([0, 1, 7, 8, 33, 255, 256, 257, 518, 1024])
      const [from, to] = [pick([F32, F16, BF16, INT8]), pick([F32, F16, BF16])]
      const [weight, divisor] = [pick([1, 0.1, 32, 1e30]), pick([1, 1, 3, 0.001])]
      const [source, other] = [draw(from, count), draw(F32, count)]
      const [residual, isFirst] = [pick([other, other, undefined]), random() < 0.3]
      const [ours, theirs] = [portable, addon].map((kernels) => {
        const [target, total, codes, lost] = [to, F32, INT8, F32].map((format) =>
          Buffer.alloc(bytesOf(format, count) + 9, 0xee),
        )
        const isAllFinite = kernels.convert(source, 3, from, count, divisor, target, 1, to)
        const sum = Buffer.from(other).subarray(3)
        kernels.accumulate(source, 3, from, count, weight, sum, isFirst)
        kernels.convert(sum, 0, F32, count, 1, total, 0, F32)
        kernels.quantise(source, 3, from, count, weight, divisor, codes, 5, residual, lost, 3)
        return [isAllFinite, ...[target, total, codes, lost].map((array) => array.toString('hex'))]
      })
      expect(theirs, `run ${run}`).toEqual(ours)
    }
  })
})
