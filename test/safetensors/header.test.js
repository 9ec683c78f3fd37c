import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { dtypeBits } from '../../dist/safetensors/dtypes.js'
import { headerSize } from '../../dist/safetensors/header.js'
import { parseHeader } from '../../dist/safetensors/index.js'
import { seededBytes } from '../support/random.js'
import { rawSafetensorsFile, safetensorsFile } from '../support/safetensors.js'
import { ACCEPTED, REFUSED, REPEATED_NAME, UNKNOWN_DTYPE } from './header-cases.js'

const parseFile = (file) => parseHeader(file, { fileName: 'm.safetensors', fileSize: file.length })
const u8 = (start, end) => `{"dtype":"U8","shape":[${end - start}],"data_offsets":[${start},${end}]}`
const refusal = (pattern) =>
  expect.objectContaining({ code: 'BAD_SAFETENSORS', message: expect.stringMatching(pattern) })

describe('parseHeader', () => {
  test.each(ACCEPTED)('accepts %s', (_, file) => {
    const { dataStart, tensors } = parseFile(file)
    const { __metadata__, ...expected } = JSON.parse(file.toString('utf8', 8, dataStart))
    expect([...tensors.keys()].sort()).toEqual(Object.keys(expected).sort())
    for (const [name, { dtype, shape, data_offsets }] of Object.entries(expected)) {
      const [offset, end] = data_offsets
      expect(tensors.get(name)).toEqual({ dtype, shape, offset, byteLength: end - offset })
    }
  })

  test.each(REFUSED)('refuses %s, naming the file', (_, file, message) => {
    expect(() => parseFile(file)).toThrow(refusal(message))
    expect(() => parseFile(file)).toThrow('m.safetensors')
  })

  test('lists tensors in data order, whatever their names', () => {
    const file = rawSafetensorsFile(`{"1":${u8(2, 3)},"z":${u8(0, 1)},"2":${u8(1, 2)},"empty":${u8(1, 1)}}`)
    expect([...parseHeader(file).tensors.keys()]).toEqual(['z', 'empty', '2', '1'])
  })

  test('refuses a repeated name, however it is spelled', () => {
    const escaped = rawSafetensorsFile(`{"w":${u8(0, 1)},"\\u0077":${u8(1, 2)}}`)
    for (const file of [REPEATED_NAME, escaped]) expect(() => parseHeader(file)).toThrow(refusal(/"w" twice/))
  })

  test('takes a tensor of an unknown dtype at its span', () => {
    expect(parseFile(UNKNOWN_DTYPE).tensors.get('w')).toEqual({
      dtype: 'F3_NEW',
      shape: [100],
      offset: 0,
      byteLength: 7,
    })
    expect(['F3_NEW', 'constructor', 'f32'].map(dtypeBits)).toEqual([undefined, undefined, undefined])
  })

  test('keeps a metadata key named __proto__', () => {
    const { metadata } = parseHeader(rawSafetensorsFile('{"__metadata__":{"__proto__":"a","format":"pt"}}'))
    expect(JSON.stringify(metadata)).toBe('{"__proto__":"a","format":"pt"}')
  })

  test('reads offsets past 2^31 and 2^32 from the header alone', () => {
    const [a, b, c] = [2 ** 31 + 1, 2 ** 32 + 3, 2 ** 50 + 5]
    const header = rawSafetensorsFile(`{"a":${u8(0, a)},"b":${u8(a, b)},"c":${u8(b, c)}}`)
    const { tensors } = parseHeader(header, { fileSize: header.length + c })
    expect([...tensors.values()].map(({ offset }) => offset)).toEqual([0, a, b])
    expect(tensors.get('c').byteLength).toBe(c - b)
  })

  test('reads a view into shared memory', () => {
    const file = safetensorsFile([{ name: 'w', data: seededBytes(3, 1) }])
    const view = new Uint8Array(new SharedArrayBuffer(file.length + 3), 3)
    view.set(file)
    expect(parseHeader(view)).toEqual(parseHeader(file))
  })

  test('says how many bytes it needs', () => {
    expect(() => parseHeader(rawSafetensorsFile('{}  ').subarray(0, 10))).toThrow(refusal(/takes 12 bytes.*only 10/))
  })

  test('accepts no damaged header that is not JSON, and fails in no other way', () => {
    const json = `{"__metadata__":{"a":"\\n"},"a":${u8(0, 12)},"b":{"x":[1.5,{},null],${u8(12, 20).slice(1)}}`
    const edit = fc.tuple(fc.nat(json.length), fc.nat(2), fc.constantFrom('', ...'{}[]",:\\ 019.-enu\0'))
    const property = fc.property(edit, ([at, removed, inserted]) => {
      const text = json.slice(0, at) + inserted + json.slice(at + removed)
      try {
        parseHeader(rawSafetensorsFile(text))
      } catch (error) {
        return error.code === 'BAD_SAFETENSORS'
      }
      return typeof JSON.parse(text) === 'object'
    })
    fc.assert(property, { seed: 1, numRuns: 2000 })
  })
})

describe('headerSize', () => {
  const prefix = (length) => new Uint8Array(BigUint64Array.of(BigInt(length)).buffer)

  test('allows a header up to the limit and no larger', () => {
    expect(headerSize(prefix(100_000_000), 2 ** 40, 'm')).toBe(100_000_008)
    expect(() => headerSize(prefix(100_000_001), 2 ** 40, 'm')).toThrow(refusal(/100,000,001 bytes/))
  })

  test('checks the length against the size of the file', () => {
    expect(headerSize(prefix(92), 100, 'm')).toBe(100)
    expect(() => headerSize(prefix(93), 100, 'm')).toThrow(refusal(/m ends 1 byte before/))
  })
})
