import { expect, test } from 'vitest'
import { toFloat32 } from '../../dist/safetensors/index.js'

test.each([
  ['F32', new Uint8Array(Float32Array.of(1.5, -0).buffer), [1.5, -0]],
  ['F64', new Uint8Array(Float64Array.of(0.1, 1e300).buffer), [Math.fround(0.1), Number.POSITIVE_INFINITY]],
  ['F16', [0x00, 0x3c, 0x01, 0x80], [1, -(2 ** -24)]],
  // The smallest and largest values are those of the OCP's Microscaling Formats.
  ['F4', [0x71, 0xf8], [0.5, 6, -0, -6]],
  ['F6_E2M3', [0b11_000001, 0b1111_0111, 0b001000_11], [0.125, 7.5, -7.5, 1]],
  ['F6_E3M2', [0b11_000001, 0b1111_0111, 0b001100_11], [0.0625, 28, -28, 1]],
])('reads %s from any alignment, into an array of its own', (dtype, bytes, expected) => {
  const data = Uint8Array.of(9, ...bytes, 9).subarray(1, -1)
  const values = toFloat32({ dtype, data })
  data.fill(0)
  expect([...values]).toEqual(expected)
})

test.each([
  [{ name: 'ids', dtype: 'I32', data: new Uint8Array(4) }, /ids is I32/],
  [{ dtype: 'C64', data: new Uint8Array(8) }, /is C64/],
  [{ dtype: 'constructor', data: new Uint8Array(8) }, /is constructor/],
  [{ dtype: 'BF16', data: new Uint8Array(3) }, /3 bytes/],
  [{ dtype: 'F32', shape: [1] }, /dtype and data/],
])('refuses %o', (tensor, message) => {
  expect(() => toFloat32(tensor)).toThrow(
    expect.objectContaining({ code: 'BAD_ARGUMENT', message: expect.stringMatching(message) }),
  )
})
