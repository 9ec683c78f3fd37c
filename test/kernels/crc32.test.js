import { crc32 } from 'node:zlib'
import { describe, expect, it } from 'vitest'
import { native, portable } from '../../dist/kernels/crc32.js'
import { AWKWARD_SIZES, seededBytes } from '../support/random.js'

describe.each(Object.entries({ portable, ...native }))('the %s crc32', (_, { crc32: kernel, copyWithCrc32 }) => {
  it('gives the check value of CRC-32/IEEE', () => {
    expect(kernel(Buffer.from('.123456789.'), 1, 10, 0)).toBe(0xcbf4_3926)
  })

  it('agrees with zlib at any length and alignment', () => {
    const data = seededBytes(Math.max(...AWKWARD_SIZES) + 16, 'crc')
    for (const length of [...Array(1700).keys(), ...AWKWARD_SIZES]) {
      const start = length % 13
      const [before, whole] = [start, start + length].map((end) => crc32(data.subarray(0, end)))
      expect(kernel(data, start, start + length, before)).toBe(whole)
      const [part, target] = [data.subarray(start, start + length), Buffer.alloc(length + 2)]
      expect(copyWithCrc32(part, target, 1, before)).toBe(whole)
      expect(target.equals(Buffer.concat([Buffer.alloc(1), part, Buffer.alloc(1)]))).toBe(true)
    }
  })

  it('refuses to go out of bounds', () => {
    expect(() => kernel(new Uint8Array(4), 0, 5, 0)).toThrow(RangeError)
    expect(() => kernel(new Uint8Array(4), 3, 2, 0)).toThrow(RangeError)
    expect(() => copyWithCrc32(new Uint8Array(4), new Uint8Array(4), 1, 0)).toThrow(RangeError)
  })
})
