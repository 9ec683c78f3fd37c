import { crc32 } from 'node:zlib'
import { describe, expect, it } from 'vitest'
import { addon } from '../../src/kernels/addon.js'
import { crc32Portable } from '../../src/kernels/crc32.js'
import { AWKWARD_SIZES, seededBytes } from '../support/random.js'

const twins = Object.entries({ portable: crc32Portable, native: addon?.crc32 }).filter(([, kernel]) => kernel)

describe.each(twins)('the %s crc32', (_, kernel) => {
  it('gives the check value of CRC-32/IEEE', () => {
    expect(kernel(Buffer.from('.123456789.'), 1, 10)).toBe(0xcbf4_3926)
  })

  it('agrees with zlib at any length and alignment', () => {
    const data = seededBytes(Math.max(...AWKWARD_SIZES) + 16, 'crc')
    for (const length of [...Array(420).keys(), ...AWKWARD_SIZES]) {
      const start = length % 13
      expect(kernel(data, start, start + length)).toBe(crc32(data.subarray(start, start + length)))
    }
  })

  it('refuses to read out of bounds', () => {
    expect(() => kernel(new Uint8Array(4), 0, 5)).toThrow(RangeError)
    expect(() => kernel(new Uint8Array(4), 3, 2)).toThrow(RangeError)
  })
})
