import { expect, it, vi } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { createFileHasher, isFileHash } from '../../dist/kernels/file-hash.js'
import { portable } from '../../dist/kernels/object-crc.js'
import { awsChecksum, compositeChecksum } from '../support/aws-checksum.js'
import { seededBytes } from '../support/random.js'

const MIB = 2 ** 20
const hex = (base64) => Buffer.from(base64.split('-')[0], 'base64').toString('hex')
vi.stubEnv('AWS_EC2_METADATA_DISABLED', 'true')
vi.stubEnv('AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED', 'true')

function matches(hash, bytes, step) {
  const hasher = createFileHasher(hash, bytes.length)
  for (let at = 0; at < bytes.length; at += step) hasher.update(bytes.subarray(at, at + step))
  return hasher.matches()
}

it.each(['sha256', 'sha1', 'crc32', 'crc32c', 'crc64nvme'])("computes %s as AWS's library does", async (algorithm) => {
  for (const size of [0, 1, 15, 16, 17, 4099]) {
    const bytes = seededBytes(size, size)
    const hash = { algorithm, value: hex(await awsChecksum(algorithm, bytes)) }
    expect(isFileHash(hash)).toBe(true)
    for (const step of [1, 37, 5000]) expect(matches(hash, bytes, step)).toBe(true)
    expect(matches(hash, Buffer.concat([bytes, Buffer.of(0)]), 37)).toBe(false)
  }
})

it.each([
  ['sha256', [MIB, MIB]],
  ['crc32', [MIB, MIB, 1]],
  ['crc32c', [MIB]],
])('computes %s over the parts %j', async (algorithm, sizes) => {
  const bytes = seededBytes(
    sizes.reduce((sum, size) => sum + size),
    1,
  )
  const hash = { algorithm, value: hex(await compositeChecksum(algorithm, bytes, sizes)), partBytes: MIB }
  for (const step of [MIB, 70_001, 3 * MIB]) expect(matches(hash, bytes, step)).toBe(true)
  bytes[5] ^= 1
  expect(matches(hash, bytes, MIB)).toBe(false)
})

it.runIf(addon).each(Object.keys(portable))('gives the same bits from %s with and without the addon', (name) => {
  const bytes = seededBytes(300, 2)
  const registers = [addon, portable].map((kernels) => {
    const register = Uint32Array.of(~0, name === 'updateCrc32c' ? 0 : ~0)
    for (let length = 0; length < 100; length++) kernels[name](register, bytes.subarray(length, 2 * length))
    return register
  })
  expect(registers[0]).toEqual(registers[1])
  expect(() => addon[name](new Uint32Array(1), bytes)).toThrow('register must have 2 words')
})

it.each([
  null,
  'crc32',
  { algorithm: 'toString', value: '' },
  { algorithm: ['crc32'], value: '00000000' },
  { algorithm: 'crc32', value: '0000000' },
  { algorithm: 'crc32', value: '0000000A' },
  { algorithm: 'crc32', value: '00000000', partBytes: 0 },
  { algorithm: 'crc32', value: '00000000', partBytes: null },
])('does not take %j for a hash', (value) => expect(isFileHash(value)).toBe(false))
