// Seeded calls of the float kernels, for comparing one implementation with another.
import { portable } from '../../dist/kernels/floats.js'
import { bytesOf, FORMATS } from '../../dist/kernels/formats.js'
import { seededBytes, seededRandom } from '../support/random.js'

const { F32, F16, BF16, INT8 } = FORMATS
/** Inputs start here, so that none is aligned. */
const AT = 3
const SPECIAL_VALUES = [Number.NaN, Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY]

export function floatCalls(seed, length) {
  const random = seededRandom(seed)
  const pick = (choices) => choices[Math.floor(random() * choices.length)]

  /** Any bits at all, or values of one magnitude, of which one may not be finite. */
  function draw(format, count) {
    const data = seededBytes(AT + bytesOf(format, count), random())
    if (random() < 0.2) return data
    const magnitude = 2 ** pick([-149, -130, -118, -20, 0, 0, 15, 127])
    const values = Float32Array.from({ length: count }, () => pick([0, -0, 1, 1, 1, -1, -1]) * random() * magnitude)
    if (random() < 0.2) values[Math.floor(random() * count)] = pick(SPECIAL_VALUES)
    const terms = [{ bytes: new Uint8Array(values.buffer), at: 0, format: F32, weight: 1 }]
    if (format === INT8) portable.quantiseSum(terms, count, 1, data, AT, undefined, 1, new Uint8Array(4 * count), 0)
    else portable.sum(terms, count, 1, data, AT, format)
    return data
  }

  return Array.from({ length }, () => {
    const count = pick([0, 1, 7, 8, 33, 129, 255, 256, 257, 518, 1024])
    const terms = Array.from({ length: pick([0, 1, 1, 1, 2, 2, 5]) }, () => {
      const format = pick([F32, F16, BF16, INT8])
      return { bytes: draw(format, count), at: AT, format, weight: pick([1, 1, 0.1, 32, 1e30]) }
    })
    return {
      terms,
      count,
      divisor: pick([1, 1, 3, 4, 0.001, 2 ** 127, 2 ** -130]),
      to: pick([F32, F16, BF16]),
      residual: random() < 0.7 ? draw(F32, count) : undefined,
      residualDivisor: pick([1, 1, 2, 1.7, 2 ** 127]),
    }
  })
}

/** What both kernels write for a call, in hex, with the bytes before and after it. */
export function resultsOf(kernels, { terms, count, divisor, to, residual, residualDivisor }) {
  const [total, codes, lost] = [to, INT8, F32].map((format) => Buffer.alloc(bytesOf(format, count) + 2 * AT, 0xee))
  const isAllFinite = kernels.sum(terms, count, divisor, total, AT, to)
  kernels.quantiseSum(terms, count, divisor, codes, AT, residual, residualDivisor, lost, AT)
  return { isAllFinite, total: total.toString('hex'), codes: codes.toString('hex'), lost: lost.toString('hex') }
}
