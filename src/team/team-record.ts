// A team record: a small signed value under a key. Of two under one key every member keeps the same, with no clock.
import type { PrivateKey } from '@libp2p/interface'
import { base58btc } from 'multiformats/bases/base58'
import { isShallow } from '../safetensors/json-reader.js'
import { copyOf } from './catalog-entry.js'
import type { SignedEntry } from './wire.js'

export const MAX_RECORD_BYTES = 8192
const MAX_KIND_LENGTH = 32
/** What precedes an Ed25519 public key in its peer id: the identity multihash's heading, and libp2p's for the key. */
const ID_PREFIX = Buffer.from('002408011220', 'hex')

export interface TeamRecord {
  kind: string
  key: string
  /** Any JSON. It is undefined in a removal. */
  value: unknown
  /** Above the number of every record, of any kind, that the signer had seen. */
  number: number
  /** The peer id of the daemon that signed it. */
  signer: string
}

export interface SignedRecord {
  record: TeamRecord
  signed: SignedEntry
}

export function slotOf({ kind, key }: Pick<TeamRecord, 'kind' | 'key'>): string {
  return JSON.stringify([kind, key])
}

/** The body decides last, because a daemon that has lost its stored records may use a number again. */
export function oldestFirst(a: SignedRecord, b: SignedRecord): number {
  const bySigner = Buffer.compare(Buffer.from(a.record.signer), Buffer.from(b.record.signer))
  return a.record.number - b.record.number || bySigner || Buffer.compare(a.signed.body, b.signed.body)
}

/** `teamTag` is derived from the team's key, so a record that one team signed does not verify in another. */
function signedBytes(body: Uint8Array, teamTag: Uint8Array): Uint8Array {
  return Buffer.concat([Buffer.from('tensorswap/1 team record'), teamTag, body])
}

export async function signRecord(
  fields: Omit<TeamRecord, 'signer'>,
  key: PrivateKey,
  teamTag: Uint8Array,
): Promise<SignedEntry> {
  const body = Buffer.from(JSON.stringify(fields))
  const signature = Buffer.from(await key.sign(signedBytes(body, teamTag)))
  return { body, signer: Buffer.from(key.publicKey.raw), signature }
}

/** Undefined unless it is well formed. The signature is not checked. */
export function readRecord(signed: SignedEntry): SignedRecord | undefined {
  if (signed.body.length > MAX_RECORD_BYTES || signed.signer.length !== 32 || signed.signature.length !== 64) return
  try {
    const { kind, key, value, number } = JSON.parse(Buffer.from(signed.body).toString())
    if (typeof kind !== 'string' || kind.length > MAX_KIND_LENGTH || typeof key !== 'string') return
    if (!Number.isSafeInteger(number) || number < 1 || !isShallow([value])) return
    const signer = base58btc.baseEncode(Buffer.concat([ID_PREFIX, signed.signer]))
    return { record: { kind, key, value, number, signer }, signed: copyOf(signed) }
  } catch {
    return undefined
  }
}

export async function isSignedForTeam({ body, signer, signature }: SignedEntry, teamTag: Uint8Array): Promise<boolean> {
  const { publicKeyFromRaw } = await import('@libp2p/crypto/keys')
  try {
    return await publicKeyFromRaw(signer).verify(signedBytes(body, teamTag), signature)
  } catch {
    return false
  }
}
