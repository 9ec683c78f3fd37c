import { crc32 } from 'node:zlib'
import { expect } from 'vitest'
import { seededBytes } from '../support/random.js'

/** Any bits, NaNs of every kind among them. */
export function randomValues(count, dtype = 'F32') {
  const Values = dtype === 'F32' ? Float32Array : Uint16Array
  return new Values(Uint8Array.from(seededBytes(count * Values.BYTES_PER_ELEMENT, count)).buffer)
}

export function bytesOf(values) {
  return Buffer.from(values.buffer, values.byteOffset, values.byteLength)
}

export function expectSameBits(found, expected) {
  expect(found.constructor).toBe(expected.constructor)
  expect(bytesOf(found).equals(bytesOf(expected))).toBe(true)
}

/** The only chunk of a gradient of the session 's'. */
export function chunkOf(arrowIpcBytes) {
  return { sessionId: 's', chunkIndex: 0, totalChunks: 1, arrowIpcBytes, checksum: crc32(arrowIpcBytes) }
}

export function framed({ chunkIndex, totalChunks, arrowIpcBytes, checksum, length = arrowIpcBytes.length }) {
  return Buffer.concat([bytesOf(Uint32Array.of(chunkIndex, totalChunks, length, checksum)), arrowIpcBytes])
}

export function failure(code, pattern) {
  return expect.objectContaining({ code, message: expect.stringMatching(pattern) })
}
