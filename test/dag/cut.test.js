import { expect, test } from 'vitest'
import { blockLengths, partsOf } from '../../dist/dag/cut.js'
import { parseHeader } from '../../dist/safetensors/header.js'
import { rawSafetensorsFile } from '../support/safetensors.js'
import { MIB } from './models.js'

test('a plain file is one part, and an empty one has none', () => {
  expect(partsOf(5 * MIB)).toEqual([5 * MIB])
  expect(partsOf(0)).toEqual([])
})

test('a safetensors file is its header and then its non-empty tensors in data order', () => {
  const span = (start, end) => ({ dtype: 'U8', shape: [end - start], data_offsets: [start, end] })
  const bytes = rawSafetensorsFile(JSON.stringify({ b: span(3, 10), e: span(3, 3), a: span(0, 3) }), Buffer.alloc(10))
  expect(partsOf(bytes.length, parseHeader(bytes))).toEqual([bytes.length - 10, 3, 7])
})

test('each part is cut from its own first byte', () => {
  expect([...blockLengths([MIB - 1, MIB, MIB + 1, 2 * MIB])]).toEqual([MIB - 1, MIB, MIB, 1, MIB, MIB])
  expect([...blockLengths([2 ** 32 + 7]).slice(4095)]).toEqual([MIB, 7])
})
