// A claim tells the other members that one of them is reading a run of blocks from the origin.
// docs/internals/origins.md says how claims are made and settled.
import { grouped, TensorSwapError } from '../../errors.js'

export const MAX_CLAIMS_PER_MESSAGE = 4096
export const MAX_LIFETIME_MS = 20_000
const MAX_TOLD = 64
/** The `version` of a done claim that only sums up which blocks somebody has read. It has no owner. */
export const SUMMARY_VERSION = 0

export interface Claim {
  /** The tag of the member that reads. With `serial` it names the claim. */
  owner: number
  /** Above that of every claim that the owner had heard of, so that an earlier claim usually has a lower one. */
  serial: number
  /** Counts from 1, and rises with each change or renewal. */
  version: number
  first: number
  /** Zero withdraws the claim. */
  count: number
  /** How much longer the claim holds, unless it is done. */
  msLeft: number
  /** The owner has read these blocks, and offers them. */
  isDone: boolean
}

export interface ClaimsBody {
  claims: Claim[]
  /** The tags of the sender's neighbours, which hear these claims without the receiver's help. */
  told: number[]
}

/** The blocks from `first` up to `end`. */
export interface Span {
  first: number
  end: number
}

export type ClaimName = Pick<Claim, 'owner' | 'serial'>

export function keyOf({ owner, serial }: ClaimName): string {
  return `${owner}/${serial}`
}

/** A short name for a member: the FNV-1a hash of its id. Two members with one tag only risk reading a block twice. */
export function tagOf(peerId: string): number {
  let hash = 0x811c9dc5
  for (let at = 0; at < peerId.length; at++) hash = Math.imul(hash ^ peerId.charCodeAt(at), 0x01000193)
  return hash >>> 0
}

/** Whether `a` keeps the blocks that both claim. Every member gets the same answer. */
export function beats(a: ClaimName, b: ClaimName): boolean {
  return a.serial === b.serial ? a.owner < b.owner : a.serial < b.serial
}

function isUint32(value: number): boolean {
  return value >>> 0 === value
}

/** Throws if the message breaks the protocol or a limit. */
export function checkClaims({ claims, told }: ClaimsBody, blockCount: number): void {
  if (claims.length > MAX_CLAIMS_PER_MESSAGE || told.length > MAX_TOLD) {
    const limits = `${grouped(MAX_CLAIMS_PER_MESSAGE)} claims and ${MAX_TOLD} members`
    throw new TensorSwapError('LIMIT_EXCEEDED', `a list of claims is over the limit of ${limits}`)
  }
  for (const { owner, serial, version, first, count, msLeft, isDone } of claims) {
    if (![owner, serial, version, first, count, msLeft].every(isUint32) || (version === SUMMARY_VERSION && !isDone))
      throw new TensorSwapError('PROTOCOL_ERROR', 'a claim is malformed')
    if (first + count > blockCount)
      throw new TensorSwapError('PROTOCOL_ERROR', `a claim goes past the model's ${grouped(blockCount)} blocks`)
  }
}
