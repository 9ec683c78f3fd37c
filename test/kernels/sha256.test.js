import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import fc from 'fast-check'
import { describe, expect, it } from 'vitest'
import { addon, whyNoAddon } from '../../src/kernels/addon.js'
import { hashBlocksPortable } from '../../src/kernels/sha256.js'
import { AWKWARD_SIZES, seededBytes } from '../support/random.js'

const twins = Object.entries({ portable: hashBlocksPortable, native: addon?.hashBlocks }).filter(([, kernel]) => kernel)

function check(kernel, lengths, misalignment = 0) {
  const total = lengths.reduce((sum, length) => sum + length, 0)
  const data = seededBytes(total + misalignment, lengths.join()).subarray(misalignment)
  const digests = Buffer.alloc(32 * lengths.length + 1, 0xee)
  kernel(data, Uint32Array.from(lengths), digests)
  let end = 0
  const expected = lengths.map((length) => {
    end += length
    return createHash('sha256')
      .update(data.subarray(end - length, end))
      .digest('hex')
  })
  expect(digests.toString('hex')).toBe(`${expected.join('')}ee`)
}

describe.each(twins)('the %s hashBlocks', (_, kernel) => {
  it('hashes awkward sizes alone and side by side', () => {
    for (const size of AWKWARD_SIZES) check(kernel, [size])
    check(kernel, AWKWARD_SIZES)
    check(kernel, AWKWARD_SIZES.toReversed(), 3)
    check(kernel, [])
  })

  it('hashes any mix of lengths at any alignment', () => {
    const property = fc.property(fc.array(fc.nat(400), { maxLength: 9 }), fc.nat(15), (...args) =>
      check(kernel, ...args),
    )
    fc.assert(property, { seed: 1, numRuns: 500 })
  })

  it('reads and writes shared memory', () => {
    const shared = (length) => new Uint8Array(new SharedArrayBuffer(length))
    const digests = shared(32)
    kernel(shared(100), Uint32Array.of(100), digests)
    expect(Buffer.from(digests)).toEqual(createHash('sha256').update(Buffer.alloc(100)).digest())
  })

  it('refuses to read or write out of bounds', () => {
    expect(() => kernel(new Uint8Array(10), Uint32Array.of(6, 5), new Uint8Array(64))).toThrow(RangeError)
    expect(() => kernel(new Uint8Array(10), Uint32Array.of(2 ** 32 - 1, 2), new Uint8Array(64))).toThrow(RangeError)
    expect(() => kernel(new Uint8Array(10), Uint32Array.of(5, 5), new Uint8Array(63))).toThrow(RangeError)
  })
})

// A machine without a compiler is a supported one, so the addon is required only of CI.
describe.runIf(addon !== undefined || process.env.CI)('the addon', () => {
  it('loads, and has the SHA kernel exactly when the CPU can run it', () => {
    expect(whyNoAddon).toBeUndefined()
    const hasShaNi =
      process.platform === 'linux'
        ? /\bsha_ni\b/.test(readFileSync('/proc/cpuinfo', 'utf8'))
        : addon.instructionSets.includes('sha-ni')
    expect(addon.hashBlocks !== undefined).toBe(hasShaNi)
  })

  it('names a wrong argument', () => {
    expect(() => addon.duplicateDescriptor(-1)).toThrow(/fd must be an integer from 0 to \d+, not -1/)
    expect(() => addon.duplicateDescriptor(2 ** 30)).toThrow(/Bad file descriptor/)
  })
})
