import { hash } from 'node:crypto'
import { CID } from 'multiformats/cid'
import { Digest } from 'multiformats/hashes/digest'
import { DIGEST_BYTES } from './cut.js'
import { badManifest, unsupported } from './limits.js'
import { allocate } from './protobuf.js'

export const RAW = 0x55
export const DAG_PB = 0x70
const IDENTITY = 0x00
const SHA2_256 = 0x12
const CID_V0_BYTES = 2 + DIGEST_BYTES
export const CID_V1_BYTES = 4 + DIGEST_BYTES

/** A sha2-256 CID whose digest stays in the buffer that it came in. A `CID` object for each leaf is too slow. */
export interface Address {
  version: 0 | 1
  codec: typeof RAW | typeof DAG_PB
  source: Uint8Array
  /** Where the digest starts in `source`. */
  at: number
}

export function addressOf(codec: Address['codec'], bytes: Uint8Array): Address {
  // Asking for a buffer would make an ArrayBuffer for each digest, which takes longer than hashing a small node.
  return { version: 1, codec, source: Buffer.from(hash('sha256', bytes, 'hex'), 'hex'), at: 0 }
}

export const EMPTY_BLOCK = addressOf(RAW, new Uint8Array(0))

/** Reads the binary CID that fills `source` from `start` to `end`. */
export function readAddress(source: Uint8Array, start: number, end: number): Address {
  if (end - start === CID_V0_BYTES && source[start] === SHA2_256 && source[start + 1] === DIGEST_BYTES) {
    return { version: 0, codec: DAG_PB, source, at: start + 2 }
  }
  const codec = source[start + 1]
  const isV1 = end - start === CID_V1_BYTES && source[start] === 1
  const isSha256 = source[start + 2] === SHA2_256 && source[start + 3] === DIGEST_BYTES
  if (isV1 && isSha256 && (codec === RAW || codec === DAG_PB)) return { version: 1, codec, source, at: start + 4 }
  throw refusalOf(source.subarray(start, end))
}

/** The length of the binary CID at `start`, if it is one that `readAddress` takes. */
export function addressBytes(source: Uint8Array, start: number): number {
  return source[start] === SHA2_256 ? CID_V0_BYTES : CID_V1_BYTES
}

function refusalOf(bytes: Uint8Array): Error {
  let cid: CID
  try {
    cid = CID.decode(bytes)
  } catch (cause) {
    return badManifest('a link is not a CID', { cause })
  }
  const { code, size } = cid.multihash
  if (code === SHA2_256 && size === DIGEST_BYTES) {
    return unsupported(`the model has a block of codec 0x${cid.code.toString(16)}`, 'only UnixFS is read')
  }
  if (code === IDENTITY) return unsupported('the model has a block inside its own CID', 'add it again without --inline')
  return unsupported(`the model uses the ${size}-byte hash 0x${code.toString(16)}`, 'add it again with sha2-256')
}

/** Writes the binary CIDv1 of `address`. */
export function writeAddress(address: Address, target: Uint8Array, start: number): void {
  const { source, at } = address
  target[start] = 1
  target[start + 1] = address.codec
  target[start + 2] = SHA2_256
  target[start + 3] = DIGEST_BYTES
  for (let i = 0; i < DIGEST_BYTES; i++) target[start + 4 + i] = source[at + i]
}

export function cidOf(address: Address): CID {
  const bytes = allocate(CID_V1_BYTES)
  writeAddress(address, bytes, 0)
  const multihash = new Digest(SHA2_256, DIGEST_BYTES, bytes.subarray(-DIGEST_BYTES), bytes.subarray(-CID_V0_BYTES))
  return new CID(address.version, address.codec, multihash, address.version === 0 ? multihash.bytes : bytes)
}

/** The digest as a key for a `Map`. */
export function keyOf({ source, at }: Address): string {
  return Buffer.from(source.buffer, source.byteOffset + at, DIGEST_BYTES).toString('latin1')
}

export function sameDigest(a: Address, b: Address): boolean {
  for (let i = 0; i < DIGEST_BYTES; i++) if (a.source[a.at + i] !== b.source[b.at + i]) return false
  return true
}

const BASE32 = Buffer.from('abcdefghijklmnopqrstuvwxyz234567')
const binary = new Uint8Array(CID_V1_BYTES + 1)
const text = Buffer.alloc(1 + Math.ceil((CID_V1_BYTES * 8) / 5), 'b')

/** The CIDv1 in base32. multiformats appends a character at a time, which is slow and leaves a rope for each CID. */
export function textOf(address: Address): string {
  writeAddress(address, binary, 0)
  for (let i = 1, bit = 0; i < text.length; i++, bit += 5) {
    const pair = (binary[bit >> 3] << 8) | binary[(bit >> 3) + 1]
    text[i] = BASE32[(pair >> (11 - (bit & 7))) & 31]
  }
  return text.toString('latin1')
}
