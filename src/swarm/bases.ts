import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { deriveKey, includesProof, proofOf } from '../session/secrets.js'
import type { Holding } from '../store/blocks/holding.js'

/** A version of a model on this machine, which deltas can be made against. */
export interface Base {
  manifest: Manifest
  /** Whoever has one of these may read it. */
  keys: Uint8Array[]
  /** Where its blocks lie. Undefined while it cannot be used. */
  holding(): Holding | undefined
  /** For an older version that a save was given: stops using it and closes its files, before the save itself is closed. */
  drop?: () => Promise<void>
}

/** The key that proves a right to read a model. It admits to no session, so a fetched folder can store it. */
export function baseKeyOf(secret: Uint8Array, root: CID): Uint8Array<ArrayBuffer> {
  return deriveKey(secret, 'base', root.bytes)
}

/** Proofs that this peer has a base. They name no root, so only a peer that may read the base can tell which it is. */
export function proofsOf({ keys }: Base, proverId: string, verifierId: string): Uint8Array<ArrayBuffer>[] {
  return keys.map((key) => proofOf(key, 'dialer', proverId, verifierId))
}

export function provenBase(
  bases: Iterable<Base>,
  proofs: Uint8Array[],
  proverId: string,
  verifierId: string,
): Base | undefined {
  const isGiven = (proof: Uint8Array): boolean => includesProof(proofs, proof)
  return [...bases].find((base) => base.holding() !== undefined && proofsOf(base, proverId, verifierId).some(isGiven))
}
