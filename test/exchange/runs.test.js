import fc from 'fast-check'
import { expect, it } from 'vitest'
import { decodeRuns, encodeRuns } from '../../dist/exchange/runs.js'

it('writes a run as two varints', () => {
  expect([...encodeRuns([300, 301, 302, 7])]).toEqual([0xac, 0x02, 3, 7, 1])
})

it('keeps any blocks in their order', () => {
  const blocks = fc.array(fc.oneof(fc.nat(6), fc.nat(2 ** 23 - 1)))
  fc.assert(
    fc.property(blocks, (list) => void expect(decodeRuns(encodeRuns(list), 2 ** 23)).toEqual(list)),
    { seed: 1 },
  )
})

it.each([
  ['a block past the end', [9, 2]],
  ['a count of four billion', [0, 0xff, 0xff, 0xff, 0xff, 0x0f]],
  ['more blocks than the model has', [0, 10, 0, 1]],
  ['a missing count', [3]],
  ['an endless varint', [0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0, 1]],
])('refuses %s', (_, bytes) => {
  expect(() => decodeRuns(Uint8Array.from(bytes), 10)).toThrow(expect.objectContaining({ code: 'PROTOCOL_ERROR' }))
})
