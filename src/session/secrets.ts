import { createHmac, hkdfSync, timingSafeEqual } from 'node:crypto'

export const SECRET_BYTES = 32
/** Any further proofs in one message are ignored. */
export const MAX_PROOFS = 4

/** The secret of every public model, which anyone who knows a root therefore has. */
export const PUBLIC_SECRET = new Uint8Array(SECRET_BYTES)

export function isPublic(secret: Uint8Array): boolean {
  return secret.every((byte) => byte === 0)
}

/** Each use of a secret has a key of its own, so that none reveals or stands in for another. */
export function deriveKey(
  secret: Uint8Array,
  use:
    | 'channel'
    | 'signing'
    | 'identity'
    | 'ticket'
    | 'team'
    | 'proof'
    | 'dht'
    | 'etcd'
    | 'base'
    | 'standby'
    | 'provisional',
  about: Uint8Array,
): Uint8Array<ArrayBuffer> {
  return new Uint8Array(hkdfSync('sha256', secret, about, `tensorswap/1 ${use}`, SECRET_BYTES))
}

/** Shows that one end of one pair of peers has the key. Noise has already proved both ids, so it cannot be replayed. */
export function proofOf(
  key: Uint8Array,
  prover: 'dialer' | 'listener',
  dialerId: string,
  listenerId: string,
): Uint8Array<ArrayBuffer> {
  return createHmac('sha256', key).update(`${prover} ${dialerId} ${listenerId}`).digest()
}

export function includesProof(proofs: Uint8Array[], proof: Uint8Array): boolean {
  return proofs.slice(0, MAX_PROOFS).some((given) => given.length === proof.length && timingSafeEqual(given, proof))
}
