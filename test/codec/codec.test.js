import fc from 'fast-check'
import { describe, expect, it } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { entropyShare, normalFloats, nudged } from '../support/floats.js'
import { MIB } from '../support/folders.js'
import { seededBytes } from '../support/random.js'
import * as reference from './reference.js'

const FORMATS = { BF16: 1, F16: 2, F32: 3, F8_E4M3: 4, F8_E5M2: 4 }
const GUARD = 64

/** The same bytes at an odd address. */
const unaligned = (bytes) => Buffer.concat([Buffer.alloc(1), bytes]).subarray(1)

/** Runs `write` on a buffer between two guards, and checks that it has kept to it. */
function within(length, write) {
  const all = Buffer.alloc(length + 2 * GUARD + 1, 0xa5)
  const inner = all.subarray(GUARD + 1, GUARD + 1 + length)
  const result = write(inner)
  expect([...all.subarray(0, GUARD + 1), ...all.subarray(-GUARD)].every((byte) => byte === 0xa5)).toBe(true)
  return [inner, result]
}

/** Returns the share of the bytes that it takes. With room to spare even noise is coded. */
function roundTrip(plain, format, room = 2 * plain.length + 256) {
  const [coded, length] = within(room, (into) => addon.encodeFloats(unaligned(plain), format, into))
  if (length === 0) return undefined
  const [decoded, isGood] = within(plain.length, (into) => addon.decodeFloats(coded.subarray(0, length), into))
  expect([isGood, decoded.equals(plain), reference.decodeFloats(coded, plain.length).equals(plain)]).toEqual([
    true,
    true,
    true,
  ])
  return length / plain.length
}

describe.each(Object.entries(FORMATS))('%s', (dtype, format) => {
  it('shrinks weights', () => {
    expect(roundTrip(normalFloats(dtype, MIB / 4, dtype), format)).toBeLessThan(
      { BF16: 0.68, F16: 0.87, F32: 0.84, F8_E4M3: 0.83, F8_E5M2: 0.71 }[dtype],
    )
  })

  it('keeps every pattern of sign, exponent and leading bits: NaN payloads, subnormals and signed zeros', () => {
    const all = Buffer.from(Uint16Array.from({ length: 65_536 }, (_, bits) => bits).buffer)
    const low = seededBytes(all.length, 'low')
    const wide = Buffer.from(
      Uint32Array.from({ length: 65_536 }, (_, bits) => (bits << 16) | low.readUInt16LE(2 * bits)).buffer,
    )
    expect(roundTrip(dtype === 'F32' ? wide : all, format)).toBeGreaterThan(0)
    for (const byte of [0, 0x80, 0xff]) expect(roundTrip(Buffer.alloc(MIB / 8, byte), format)).toBeLessThan(0.8)
  })

  it('round-trips any mixture at any length, or says that it does not fit', () => {
    const weights = normalFloats(dtype, 4000, 'mixture')
    const piece = fc.oneof(
      fc.uint8Array({ maxLength: 300, size: 'max' }),
      fc.nat(8000).map((length) => weights.subarray(0, length)),
    )
    const property = fc.property(
      fc.array(piece, { maxLength: 4 }),
      fc.double({ min: 0, max: 1.2, noNaN: true }),
      (pieces, share) => {
        const plain = Buffer.concat(pieces)
        expect(roundTrip(plain, format) === undefined).toBe(plain.length < [16, 16, 32, 8][format - 1])
        roundTrip(plain, format, Math.floor(share * plain.length))
      },
    )
    fc.assert(property, { seed: 7, numRuns: 150 })
  })

  it('gives noise up, and refuses what is cut short or too long', () => {
    expect(addon.encodeFloats(seededBytes(MIB, 'noise'), format, Buffer.alloc(MIB))).toBe(0)
    const [plain, coded] = [normalFloats(dtype, 4096, 1), Buffer.alloc(20_000)]
    const length = addon.encodeFloats(plain, format, coded)
    for (const cut of [0, 5, 200, length - 1, length + 1])
      expect(within(plain.length, (into) => addon.decodeFloats(coded.subarray(0, cut), into))[1]).toBe(false)
  })
})

describe('8-bit floats', () => {
  const weights = normalFloats('F8_E4M3', MIB + 1, 'sizes')

  it.each([8, 9, 15, 16, 39, 40, 41, 4095, 4096, 4097, MIB - 1, MIB])('round-trip in a block of %i bytes', (length) => {
    expect(roundTrip(weights.subarray(0, length), 4)).toBeGreaterThan(0)
  })

  it('are not coded in a block that is too short or too long', () => {
    expect(
      [0, 7, MIB + 1].map((length) => addon.encodeFloats(weights.subarray(0, length), 4, Buffer.alloc(2 * MIB))),
    ).toEqual([0, 0, 0])
  })

  it('keep each bit pattern, both alone and as the rarest of all', () => {
    for (let bits = 0; bits < 256; bits++) expect(roundTrip(Buffer.alloc(43, bits), 4)).toBeGreaterThan(0)
    const all = Uint8Array.from({ length: 256 }, (_, bits) => bits)
    expect(roundTrip(Buffer.concat([all, Buffer.alloc(MIB / 8)]), 4)).toBeLessThan(0.14)
  })

  it.each(['F8_E4M3', 'F8_E5M2'])('of %s come within 1.5% of the entropy of their bytes', (dtype) => {
    const plain = normalFloats(dtype, MIB / 4, 'entropy')
    expect(roundTrip(plain, 4) / entropyShare(plain)).toBeLessThan(1.015)
  })

  it('are refused with escapes, which they never have, or with an unknown format', () => {
    const room = Buffer.alloc(8192)
    const coded = room.subarray(0, addon.encodeFloats(weights.subarray(0, 4096), 4, room))
    const escaped = Buffer.concat([Buffer.from([4, 0, 1, 0, 0, 0, 9]), coded.subarray(6)])
    const unknown = Buffer.concat([Buffer.from([5]), coded.subarray(1)])
    expect([coded, escaped, unknown].map((bytes) => addon.decodeFloats(bytes, Buffer.alloc(4096)))).toEqual([
      true,
      false,
      false,
    ])
    expect(() => addon.encodeFloats(weights, 5, room)).toThrow(/format/)
  })
})

describe('a delta', () => {
  function deltaOf(plain, base, width, room = 4 * plain.length + 16) {
    const [coded, length] = within(room, (into) => addon.encodeDelta(unaligned(plain), base, width, into))
    if (length === 0) return undefined
    const delta = coded.subarray(0, length)
    const [result, isGood] = within(base.length, (into) => base.copy(into) >= 0 && addon.applyDelta(delta, into))
    expect([isGood, result.equals(plain), reference.applyDelta(delta, base).equals(plain)]).toEqual([true, true, true])
    return length
  }

  it('of 1% of bf16 elements takes under 2% of the bytes, and of none takes one', () => {
    const base = normalFloats('BF16', MIB / 2, 'base')
    expect(deltaOf(nudged(base, 2, 0.01, 1), base, 2) / MIB).toBeLessThan(0.02)
    expect([deltaOf(base, base, 2), deltaOf(seededBytes(MIB, 2), base, 2, MIB)]).toEqual([1, undefined])
  })

  it('round-trips at any length, width and density', () => {
    const cases = [fc.nat(70_000), fc.constantFrom(1, 2, 4), fc.constantFrom(0.00002, 0.01, 0.5, 0.999), fc.nat()]
    const property = fc.property(...cases, (length, width, share, seed) => {
      const base = seededBytes(length, seed)
      expect(deltaOf(nudged(base, 1, share, seed), base, width)).toBeGreaterThan(0)
    })
    fc.assert(property, { seed: 7, numRuns: 100 })
  })

  it('is refused if it points past the block or ends in mid-element', () => {
    for (const coded of [[], [3], [2, 4, 1, 1], [2, 0, 1], [1, 128], [1, 128, 128, 128, 0, 1]])
      expect(within(8, (into) => addon.applyDelta(Uint8Array.from(coded), into))[1]).toBe(false)
  })
})
