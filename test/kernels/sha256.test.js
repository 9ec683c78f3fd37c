import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import fc from 'fast-check'
import { describe, expect, it } from 'vitest'
import { addon, whyNoAddon } from '../../dist/kernels/addon.js'
import { describeHashing, hashBlocks, hashBlocksPortable, hashWaysFor } from '../../dist/kernels/sha256.js'
import { AWKWARD_SIZES, seededBytes } from '../support/random.js'

const twins = [
  ...Object.entries({ hashBlocks, hashBlocksPortable }),
  ...(addon?.hashKernels ?? []).map(({ name, ways, hashBlocks }) => [`${name} x${ways}`, hashBlocks]),
]

/** A new batch begins at each block in `cuts`. */
function check(kernel, lengths, misalignment = 0, cuts = []) {
  const total = lengths.reduce((sum, length) => sum + length, 0)
  const data = seededBytes(total + misalignment, lengths.join()).subarray(misalignment)
  const digests = Buffer.alloc(32 * lengths.length + 1, 0xee)
  const startOf = (block) => lengths.slice(0, block).reduce((sum, length) => sum + length, 0)
  const starts = [0, ...cuts.toSorted((a, b) => a - b).map(startOf)]
  const batches = starts.map((start, index) => Buffer.from(data.subarray(start, starts[index + 1])))
  kernel(Uint32Array.from(lengths), digests, ...(cuts.length > 0 ? batches : [data]))
  let end = 0
  const expected = lengths.map((length) => {
    end += length
    return createHash('sha256')
      .update(data.subarray(end - length, end))
      .digest('hex')
  })
  expect(digests.toString('hex')).toBe(`${expected.join('')}ee`)
}

describe.each(twins)('%s', (_, kernel) => {
  it('hashes awkward sizes alone and side by side', () => {
    for (const size of AWKWARD_SIZES) check(kernel, [size])
    check(kernel, AWKWARD_SIZES)
    check(kernel, AWKWARD_SIZES.toReversed(), 3)
    check(kernel, [])
  })

  it('hashes long blocks in every way at once', () => {
    // The widest kernel staggers its ways from 64 KiB on.
    for (const size of [65535, 65536, 65536 + 64]) check(kernel, Array(17).fill(size))
    const unequal = Array.from({ length: 19 }, (_, block) => 70_000 * (1 + (block % 3)) + block)
    check(kernel, unequal, 5)
  })

  it('hashes any number of equal blocks', () => {
    for (let count = 1; count <= 50; count++) check(kernel, Array(count).fill(200))
  })

  it('hashes any mix of lengths, at any alignment and in any batches', () => {
    const property = fc.property(
      fc.array(fc.nat(400), { maxLength: 40, size: 'max' }),
      fc.nat(15),
      fc.array(fc.nat(20), { maxLength: 3 }),
      (...args) => check(kernel, ...args),
    )
    fc.assert(property, { seed: 1, numRuns: 200 })
  })

  it('reads and writes shared memory', () => {
    const shared = (length) => new Uint8Array(new SharedArrayBuffer(length))
    const digests = shared(32)
    kernel(Uint32Array.of(100), digests, shared(100))
    expect(Buffer.from(digests)).toEqual(createHash('sha256').update(Buffer.alloc(100)).digest())
  })

  it('refuses to read or write out of bounds', () => {
    expect(() => kernel(Uint32Array.of(6, 5), new Uint8Array(64), new Uint8Array(10), new Uint8Array(5))).toThrow(
      RangeError,
    )
    expect(() => kernel(Uint32Array.of(2 ** 32 - 1, 2), new Uint8Array(64), new Uint8Array(10))).toThrow(RangeError)
    expect(() => kernel(Uint32Array.of(5, 5), new Uint8Array(63), new Uint8Array(10))).toThrow(RangeError)
  })
})

// A machine without a compiler is a supported one, so the addon is required only of CI.
describe.runIf(addon !== undefined || process.env.CI)('the addon', () => {
  it('loads, and has each SHA kernel exactly when the CPU can run it', () => {
    expect(whyNoAddon).toBeUndefined()
    if (process.platform !== 'linux' || process.arch !== 'x64') return
    const cpu = readFileSync('/proc/cpuinfo', 'utf8')
    const names = addon.hashKernels.map(({ name }) => name)
    const flags = { 'sha-ni': /\bsha_ni\b/, avx512: /\bavx512vl\b/, avx2: /\bavx2\b/ }
    for (const [name, flag] of Object.entries(flags)) expect(names.includes(name), name).toBe(flag.test(cpu))
  })

  it('gathers more blocks only for a clear gain, and names its choice', () => {
    const rateWith = (most) =>
      Math.max(0, ...addon.hashKernels.filter(({ ways }) => ways <= most).map(({ bytesPerSecond }) => bytesPerSecond))
    expect(rateWith(addon.hashWays) * 1.25).toBeGreaterThanOrEqual(rateWith(16))
    if (addon.hashWays > 1) expect(rateWith(addon.hashWays)).toBeGreaterThan(rateWith(1) * 1.25)
    const { name, ways } = addon.hashKernels.find(({ bytesPerSecond }) => bytesPerSecond === rateWith(addon.hashWays))
    expect(describeHashing(1)).toMatch(new RegExp(`^${name}, ${ways} blocks? at a time, measured at [\\d.]+ GB/s`))
  })

  it('names a wrong argument', () => {
    expect(() => addon.duplicateDescriptor(-1)).toThrow(/fd must be an integer from 0 to \d+, not -1/)
    expect(() => addon.duplicateDescriptor(2 ** 30)).toThrow(/Bad file descriptor/)
  })
})

it('gathers fewer blocks in each thread where there are many threads', () => {
  expect(hashWaysFor(4)).toBe(addon.hashWays)
  expect(hashWaysFor(5)).toBeLessThanOrEqual(Math.min(8, addon.hashWays))
  expect(hashWaysFor(64)).toBeGreaterThanOrEqual(Math.min(4, addon.hashWays))
})
