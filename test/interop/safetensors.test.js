import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { encodeHeader } from '../../dist/safetensors/encode.js'
import { parseHeader } from '../../dist/safetensors/header.js'
import { ACCEPTED, REFUSED, REPEATED_NAME, UNKNOWN_DTYPE } from '../safetensors/header-cases.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { python } from '../support/tools.js'

const REFERENCE = new URL('./safetensors-reference.py', import.meta.url)

/** Every dtype that Python can write, by the bytes that it stores for an element. */
const WRITABLE = {
  1: 'bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2',
  2: 'int16 uint16 float16 bfloat16',
  4: 'int32 uint32 float32',
  8: 'int64 uint64 float64 complex64',
}

/** The tensors sorted by name, or null if the file is refused. */
function ourReading(file) {
  try {
    const { dataStart, tensors } = parseHeader(file, { fileSize: file.length })
    return [...tensors.keys()].sort().map((name) => {
      const { dtype, shape, offset, byteLength } = tensors.get(name)
      return { name, dtype, shape, hex: file.toString('hex', dataStart + offset, dataStart + offset + byteLength) }
    })
  } catch (error) {
    if (error.code === 'BAD_SAFETENSORS') return null
    throw error
  }
}

function referenceReadings(files) {
  const dir = scratch()
  const paths = files.map((_, i) => join(dir, `${i}.safetensors`))
  for (const [i, path] of paths.entries()) writeFileSync(path, files[i])
  return python(REFERENCE, { read: paths })
}

test('reads every dtype that Python writes', () => {
  const tensors = Object.entries(WRITABLE).flatMap(([width, dtypes]) =>
    dtypes.split(' ').flatMap((dtype) =>
      [[3, 5], [0, 2], [1]].map((shape) => {
        const name = `${dtype}.${shape.join('×')}`
        const bytes = shape.reduce((product, size) => product * size, Number(width))
        return { name, dtype, shape, hex: seededBytes(bytes, name).toString('hex') }
      }),
    ),
  )
  tensors.push({ name: 'scalar', dtype: 'float32', shape: [], hex: '0000803f' })
  const path = join(scratch(), 'model.safetensors')
  const metadata = { format: 'pt', メモ: '"\n' }
  const [expected] = python(REFERENCE, { write: { path, tensors, metadata }, read: [path] })

  const file = readFileSync(path)
  expect(expected).toHaveLength(tensors.length)
  expect(ourReading(file)).toEqual(expected)
  expect(parseHeader(file).metadata).toEqual(metadata)
})

test('accepts and refuses what the reference reader does', () => {
  const cases = [...ACCEPTED, ...REFUSED]
  const readings = referenceReadings(cases.map(([, file]) => file))
  for (const [i, [what, file]] of cases.entries()) expect.soft(ourReading(file), what).toEqual(readings[i])
})

test('differs from it on a repeated name and an unknown dtype', () => {
  const files = [REPEATED_NAME, UNKNOWN_DTYPE]
  expect(referenceReadings(files).map(Boolean)).toEqual([true, false])
  expect(files.map(ourReading).map(Boolean)).toEqual([false, true])
})

test('writes headers that the reference reader takes', () => {
  const tensors = [
    { name: '10', dtype: 'U8', shape: [3], byteLength: 3 },
    { name: '2', dtype: 'F32', shape: [0], byteLength: 0 },
    { name: '__proto__', dtype: 'BF16', shape: [2, 2], byteLength: 8 },
  ]
  const file = Buffer.concat([encodeHeader(tensors, { format: 'pt' }), seededBytes(11, 1)])
  const [reading] = referenceReadings([file])
  expect(reading).toHaveLength(3)
  expect(reading).toEqual(ourReading(file))
})
