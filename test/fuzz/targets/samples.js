import { hash } from 'node:crypto'
import { multiaddr } from '@multiformats/multiaddr'
import { blockLengths, partsOf } from '../../../dist/dag/cut.js'
import { parseHeader } from '../../../dist/safetensors/header.js'
import { buildManifest } from '../../support/at-once.js'
import { seededBytes } from '../../support/random.js'
import { safetensorsFile } from '../../support/safetensors.js'

export const json = (value) => JSON.stringify(value)
export const isCount = (value) => Number.isSafeInteger(value) && value >= 0
export const isText = (value) => typeof value === 'string'

export const WEIGHTS = safetensorsFile(
  [
    { name: 'layers.0.w', dtype: 'F32', shape: [2, 3], data: seededBytes(24, 1) },
    { name: 'layers.1.é', dtype: 'BF16', shape: [4], data: seededBytes(8, 2) },
    { name: 'none', dtype: 'F4', shape: [0, 2], data: Buffer.alloc(0) },
  ],
  { format: 'pt' },
)

const header = parseHeader(WEIGHTS)
const parts = partsOf(WEIGHTS.length, header)
let end = 0
const digests = [...blockLengths(parts)].map((length) => {
  end += length
  return hash('sha256', WEIGHTS.subarray(end - length, end), 'buffer')
})
export const MANIFEST = buildManifest([
  { path: 'a/model.safetensors', parts, digests: Buffer.concat(digests), keep: WEIGHTS.subarray(0, header.dataStart) },
  { path: 'config.json', parts: [10], digests: seededBytes(32, 3) },
])

export const SECRET = new Uint8Array(seededBytes(32, 4))
export const CONTACT = {
  id: '12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN',
  addresses: [multiaddr('/ip4/127.0.0.1/tcp/7447'), multiaddr('/dns/localhost/tcp/1/p2p-circuit')],
}
