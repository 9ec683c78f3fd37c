import { expect, test } from 'vitest'
import { encodeHeader, encodeIndex } from '../../dist/safetensors/encode.js'
import { parseHeader } from '../../dist/safetensors/header.js'
import { parseIndex } from '../../dist/safetensors/index-file.js'

const NAMES = ['z', '10', '2', '__proto__', '', '重み"\n']
const tensor = (name, byteLength = 2) => ({ name, dtype: 'U8', shape: [byteLength], byteLength })

test('lays tensors back to back in the order given', () => {
  const bytes = encodeHeader(
    NAMES.map((name) => tensor(name, 2 ** 31)),
    { format: 'pt' },
  )
  const { dataStart, metadata, tensors } = parseHeader(bytes, { fileSize: bytes.length + NAMES.length * 2 ** 31 })
  expect([dataStart, metadata, [...tensors.keys()]]).toEqual([bytes.length, { format: 'pt' }, NAMES])
})

test('pads to a multiple of 8 bytes', () => {
  for (let length = 0; length < 8; length++) {
    const bytes = encodeHeader([tensor(`é${'x'.repeat(length)}`)], {})
    expect(parseHeader(bytes).dataStart % 8).toBe(0)
  }
})

test('gives the same bytes for the same metadata in any order', () => {
  expect(encodeHeader([], { a: '1', b: '2' })).toEqual(encodeHeader([], { b: '2', a: '1' }))
})

test('refuses a repeated or reserved name', () => {
  expect(() => encodeHeader([tensor('a'), tensor('a')], {})).toThrow('"a"')
  expect(() => encodeHeader([tensor('__metadata__')], {})).toThrow('"__metadata__"')
})

test.each([[NAMES], [[]]])('writes an index of %j that reads back', (names) => {
  const shards = new Map(names.map((name, i) => [name, `${i % 2}.safetensors`]))
  const bytes = encodeIndex(shards, 2 ** 40)
  expect(parseIndex(bytes, 'model.safetensors.index.json')).toEqual(shards)
  expect(JSON.parse(Buffer.from(bytes)).metadata).toEqual({ total_size: 2 ** 40 })
  expect(encodeIndex(new Map([...shards].reverse()), 2 ** 40)).toEqual(bytes)
})
