import { expect, it } from 'vitest'
import { planOf } from '../../dist/collective/operations/plan.js'
import { seededBytes } from '../support/random.js'
import { operand, Ranks, valuesOf } from './ranks.js'

const ARRAYS = { I32: Int32Array, I64: BigInt64Array, F64: Float64Array }
const [MOST, LEAST] = [2n ** 63n - 1n, -(2n ** 63n)]

/** A tensor in a view that is not aligned. */
function tensorOf(dtype, values) {
  if (!ARRAYS[dtype]) return operand(dtype, dtype, values)
  const data = Buffer.concat([Buffer.alloc(1), Buffer.from(ARRAYS[dtype].from(values).buffer)]).subarray(1)
  return { name: dtype, dtype, shape: [values.length], data }
}

const read = (dtype, data) => [
  ...(ARRAYS[dtype] ? new ARRAYS[dtype](new Uint8Array(data).buffer) : valuesOf(dtype, data)),
]

/** Each row is one rank's values. Gives the result that all ranks hold, or else the message of the failure. */
function reduce(dtype, rows, options) {
  const inputs = rows.map((row) => [tensorOf(dtype, row)])
  const ranks = new Ranks(inputs, { chunkElements: 64, ...options }).start()
  const [result] = ranks.finish()
  const failed = ranks.reductions.find(({ failure }) => failure)
  if (failed) for (const reduction of ranks.reductions) reduction.abandon()
  expect(ranks.pools.map(({ usedBytes }) => usedBytes)).toEqual(rows.map(() => 0))
  if (failed) return failed.failure.message
  for (const [output] of ranks.outputs) expect(output.equals(result)).toBe(true)
  return read(dtype, result)
}

it.each(['I32', 'I64'])('reduces %s as BigInts do, at every magnitude', (dtype) => {
  const bits = Number(dtype.slice(1))
  const rows = [0, 1, 2].map((rank) =>
    [...new BigInt64Array(new Uint8Array(seededBytes(8 * 500, rank)).buffer)].map(
      (value, at) => value >> BigInt(64 - bits + 3 + (at % bits)),
    ),
  )
  const given = rows.map((row) => (dtype === 'I32' ? row.map(Number) : row))
  const found = (options) => reduce(dtype, given, options).map(BigInt)
  const columns = rows[0].map((_, at) => rows.map((row) => row[at]))
  const sorted = columns.map((column) => column.toSorted((a, b) => Number(a - b)))
  expect(found({ weights: [1, 2, 3], wire: 'int8' })).toEqual(columns.map(([a, b, c]) => a + 2n * b + 3n * c))
  expect(found({ weights: [1, 0, 1], wire: 'bf16' })).toEqual(columns.map(([a, , c]) => a + c))
  expect(found({ op: 'min' })).toEqual(sorted.map((column) => column[0]))
  expect(found({ op: 'max' })).toEqual(sorted.map((column) => column[2]))
})

it('fails a sum of integers only if the whole of it does not fit', () => {
  expect(reduce('I64', [[MOST], [MOST], [LEAST]])).toEqual([MOST - 1n])
  expect(reduce('I64', [[2n ** 53n + 1n], [-(2n ** 53n)]])).toEqual([1n])
  expect(reduce('I32', [[-(2 ** 31) + 1], [-1]])).toEqual([-(2 ** 31)])
  expect(reduce('I32', [[1]], { weights: [2 ** 24 + 1] })).toEqual([2 ** 24 + 1])
  expect(reduce('I64', [[LEAST], [-1n]])).toBe(`the tensor 'I64' overflows I64: element 0 sums to ${LEAST - 1n}`)
  const rows = [2 ** 31 - 1, 1].map((last) => [...Array(199).fill(0), last])
  expect(reduce('I32', rows)).toBe("the tensor 'I32' overflows I32: element 199 sums to 2147483648")
})

it('takes neither F64 values nor their weights through f32', () => {
  const [a, b] = [1 + 2 ** -50, 1e300]
  const rows = [a, Number.NaN, 3].map((first) => [first, b, -0])
  const mean = (x, y) => (0.1 * x + 0.7 * y) / (0.1 + 0.7)
  expect(reduce('F64', rows, { op: 'mean', weights: [0.1, 0, 0.7], wire: 'int8' })).toEqual([
    mean(a, 3),
    mean(b, b),
    -0,
  ])
})

it.each(['F32', 'F16', 'BF16', 'F64'])('orders %s as IEEE 754 does: a NaN wins, and -0 is below 0', (dtype) => {
  const values = [Number.NEGATIVE_INFINITY, -2, -0.5, -0, 0, 2 ** -20, 3, Number.POSITIVE_INFINITY, Number.NaN]
  const pairs = values.flatMap((a) => values.map((b) => [a, b]))
  const rows = [pairs.map(() => Number.NaN), pairs.map(([a]) => a), pairs.map(([, b]) => b)]
  for (const op of ['max', 'min'])
    expect(reduce(dtype, rows, { op, weights: [0, 1, 1] })).toEqual(pairs.map((pair) => Math[op](...pair)))
})

it('keeps chunks of 8-byte elements within the bytes that a window counts', () => {
  const plan = planOf([{ dtype: 'F64', data: { length: 2 ** 23 } }], 'exact', 2, 65_536)
  expect(Math.max(...plan.map(({ framing }) => framing.valueBytes))).toBe(2 ** 18)
})
