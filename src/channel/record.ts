// A channel's keys, and the signed record of one version.
import { createPrivateKey, createPublicKey, type KeyObject, sign, verify } from 'node:crypto'
import { CID } from 'multiformats/cid'
import { TensorSwapError } from '../errors.js'
import { deriveKey } from '../session/secrets.js'
import type { ChannelTicket } from '../session/ticket.js'
import type { Version } from './api.js'
import {
  checkMetadata,
  type GivenMetadata,
  MAX_METADATA_BYTES,
  metadataOf,
  type SpelledMetadata,
  spellMetadata,
} from './metadata.js'
import { SignedVersion, VersionBody } from './wire.js'

export { checkMetadata }

/** The keys of numbers are in the body twice. */
const MAX_BODY_BYTES = 2 * MAX_METADATA_BYTES + 256
const SIGNED_AS = 'channel version'
const ABOUT = Buffer.from('channel')
/** The DER that comes before an Ed25519 key's 32 bytes (RFC 8410). */
const PKCS8 = Buffer.from('302e020100300506032b657004220420', 'hex')
const SPKI = Buffer.from('302a300506032b6570032100', 'hex')

/** A channel's secret and public key, as its ticket gives them. */
export type Channel = Omit<ChannelTicket, 'peers'>

export interface OwnChannel extends Channel {
  privateKey: KeyObject
}

export interface VersionRecord {
  number: number
  root: CID
  /** It may hold numbers too. The type is the one that `follow` gives a caller who names no other. */
  metadata: Version['metadata']
  spelledMetadata: SpelledMetadata
  signed: SignedVersion
}

export function ownChannel(key: Uint8Array): OwnChannel {
  const der = Buffer.concat([PKCS8, deriveKey(key, 'signing', ABOUT)])
  const privateKey = createPrivateKey({ key: der, format: 'der', type: 'pkcs8' })
  const spki = createPublicKey(privateKey).export({ format: 'der', type: 'spki' })
  return { privateKey, publicKey: new Uint8Array(spki.subarray(SPKI.length)), secret: deriveKey(key, 'ticket', ABOUT) }
}

/** Names a channel on disk. It reveals neither key. */
export function idOf({ secret, publicKey }: Channel): string {
  return Buffer.from(deriveKey(secret, 'channel', publicKey).subarray(0, 16)).toString('hex')
}

export function modelSecret({ secret }: Channel, root: CID): Uint8Array<ArrayBuffer> {
  return deriveKey(secret, 'ticket', root.bytes)
}

/** `use` is signed with the bytes, so that a signature cannot pass for one of another kind. */
export function signAs({ privateKey }: OwnChannel, use: string, bytes: Uint8Array): Uint8Array<ArrayBuffer> {
  return new Uint8Array(sign(null, withUse(use, bytes), privateKey))
}

export function isSignedBy({ publicKey }: Channel, use: string, bytes: Uint8Array, signature: Uint8Array): boolean {
  const key = createPublicKey({ key: Buffer.concat([SPKI, publicKey]), format: 'der', type: 'spki' })
  return verify(null, withUse(use, bytes), key, signature)
}

function withUse(use: string, bytes: Uint8Array): Buffer {
  return Buffer.concat([Buffer.from(`tensorswap/1 ${use}\0`), bytes])
}

export function signVersion(
  channel: OwnChannel,
  { number, root, metadata }: { number: number; root: CID; metadata: GivenMetadata },
): VersionRecord {
  const spelledMetadata = spellMetadata(metadata)
  const { texts, numberKeys } = spelledMetadata
  const body = new Uint8Array(
    VersionBody.encode({ number, root: root.bytes, metadata: JSON.stringify(texts), numberKeys }),
  )
  const signature = signAs(channel, SIGNED_AS, body)
  return { number, root, metadata: metadataOf(spelledMetadata), spelledMetadata, signed: { body, signature } }
}

/** Undefined unless the channel's key has signed it and it is well formed. */
export function verifyVersion(channel: Channel, signed: SignedVersion): VersionRecord | undefined {
  if (signed.body.length > MAX_BODY_BYTES) return undefined
  try {
    if (!isSignedBy(channel, SIGNED_AS, signed.body, signed.signature)) return undefined
    const { number, root, metadata, numberKeys } = VersionBody.decode(signed.body)
    if (!Number.isSafeInteger(number) || number < 1) return undefined
    const spelledMetadata = { texts: spellMetadata(checkMetadata(JSON.parse(metadata))).texts, numberKeys }
    return { number, root: CID.decode(root), metadata: metadataOf(spelledMetadata), spelledMetadata, signed }
  } catch {
    return undefined
  }
}

export function spellVersion({ signed }: VersionRecord): string {
  return Buffer.from(SignedVersion.encode(signed)).toString('base64')
}

/** Reads what `spellVersion` gave, from the file at `path`. */
export function storedVersion(channel: Channel, text: unknown, path: string): VersionRecord {
  let record: VersionRecord | undefined
  try {
    record = verifyVersion(channel, SignedVersion.decode(Buffer.from(String(text), 'base64')))
  } catch {
    // A record that does not decode gets the same error as one that does not verify.
  }
  if (record !== undefined) return record
  throw new TensorSwapError('DAMAGED', `${path} is damaged: the channel's key has not signed one of its versions`)
}
