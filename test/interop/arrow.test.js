import { PassThrough } from 'node:stream'
import { buffer } from 'node:stream/consumers'
import { expect, test } from 'vitest'
import { ENVELOPE_BYTES } from '../../dist/collective/frame.js'
import { GradientStreamSession } from '../../dist/gradient/index.js'
import { operand, Ranks, valuesOf } from '../collective/ranks.js'
import { bytesOf, chunkOf, failure, randomValues } from '../gradient/chunks.js'
import { python } from '../support/tools.js'

const REFERENCE = new URL('./arrow-reference.py', import.meta.url)
const TYPES = { F32: 'float', F16: 'halffloat', BF16: 'uint16', INT8: 'uint8' }
const CASES = ['F32', 'F16', 'BF16'].flatMap((dtype) => [0, 1, 7, 518].map((count) => ({ dtype, count })))

const hex = (values) => bytesOf(values).toString('hex')
const described = (dtype, values) => ({
  place: [0, 1],
  field: `pyarrow.Field<value: ${TYPES[dtype]} not null>`,
  dtype,
  values,
})
const decode = (dtype, file) => new GradientStreamSession('s', { dtype }).decode([chunkOf(Buffer.from(file, 'hex'))])

test('pyarrow reads our chunks with full validation', async () => {
  const cases = [...CASES, { dtype: 'F32', count: 65_536 }]
  const requests = cases.map(async ({ dtype, count }) => {
    const stream = new PassThrough()
    const sent = new GradientStreamSession('s', { dtype }).streamTo(randomValues(count, dtype), stream)
    const [bytes] = await Promise.all([buffer(stream), sent.then(() => stream.end())])
    return { chunk: hex(bytes) }
  })
  expect(python(REFERENCE, await Promise.all(requests))).toEqual(
    cases.map(({ dtype, count }) => described(dtype, hex(randomValues(count, dtype)))),
  )
})

test("pyarrow reads an all-reduce's chunks, and NumPy gets the same values from int8", () => {
  const values = [NaN, Infinity, -Infinity, ...Array.from({ length: 515 }, (_, i) => Math.sin(i))]
  const results = ['exact', 'bf16', 'int8'].map((wire) => {
    const ranks = new Ranks(
      [0, 1].map(() => [operand('w', 'F32', values)]),
      { wire, op: 'mean' },
    ).start()
    ranks.deliver(ranks.messages.pop())
    return { chunk: hex(ranks.messages[0].frame.bytes.subarray(ENVELOPE_BYTES)), output: ranks.outputs[0][0] }
  })
  const [exact, bf16, int8] = results.map(({ output }) => output)
  expect(
    python(
      REFERENCE,
      results.map(({ chunk }) => ({ chunk })),
    ),
  ).toEqual([
    described('F32', hex(exact)),
    described('BF16', hex(operand('w', 'BF16', valuesOf('F32', bf16)).data)),
    described('INT8', hex(int8).padEnd(3 * 256 * 8, '0')),
  ])
})

test("we read pyarrow's files, whatever their other columns, batches and padding", () => {
  const forms = [
    {},
    { before: ['index'], padMagic: true },
    { before: ['index'], padMagic: true, batchRows: 5 },
    { use_legacy_format: true },
    { before: ['null', 'string_view', 'dictionary', 'decoy'], after: ['map'], batchRows: 100 },
  ]
  const requests = CASES.flatMap(({ dtype, count }) =>
    forms.map((form) => ({ dtype, values: hex(randomValues(count, dtype)), ...form })),
  )
  const found = python(REFERENCE, requests).map((file, index) => hex(decode(requests[index].dtype, file)))
  expect(found).toEqual(requests.map(({ values }) => values))
})

test('we step over every type of column that pyarrow writes, and any number of columns and batches', () => {
  const [names] = python(REFERENCE, [{}])
  const placings = [
    ...names.flatMap((name) => [{ before: [name] }, { after: [name] }]),
    { before: names, after: names },
  ]
  const forms = [
    ...['V4', 'V5'].flatMap((version) => placings.map((placing) => ({ ...placing, version, batchRows: 4 }))),
    { before: Array(10_000).fill('index') },
    { noteBytes: 2 << 20 },
    { values: hex(randomValues(10_000)), batchRows: 1 },
  ]
  const requests = forms.map((form) => ({ dtype: 'F32', values: hex(randomValues(7)), ...form }))
  const found = python(REFERENCE, requests).map((file) => hex(decode('F32', file)))
  expect(found).toEqual(requests.map(({ values }) => values))
})

test("we refuse pyarrow's compressed batches by codec, and its nulls", () => {
  const forms = [{ compression: 'zstd' }, { compression: 'lz4' }, { withNull: true }]
  const [zstd, lz4, nulls] = python(
    REFERENCE,
    forms.map((form) => ({ dtype: 'F32', values: hex(randomValues(7)), ...form })),
  )
  expect(() => decode('F32', zstd)).toThrow(failure('UNSUPPORTED_FORMAT', /chunk 0 .* compressed with ZSTD/))
  expect(() => decode('F32', lz4)).toThrow(failure('UNSUPPORTED_FORMAT', /compressed with LZ4_FRAME/))
  expect(() => decode('F32', nulls)).toThrow(failure('BAD_CHUNK', /nulls/))
})
