// The signed parts of a patch. Its root is not known while it travels, so the channel's key vouches for each piece.
import { createHash } from 'node:crypto'
import { CID } from 'multiformats/cid'
import { type Channel, isSignedBy, type OwnChannel, signAs } from '../record.js'
import { PatchHeading, PieceBody, type SignedBody } from '../wire.js'

/** The most bytes of deltas in one piece. Pings get through between two, and a slow link still shows progress. */
export const PIECE_BYTES = 512 * 1024
const HEADING_AS = 'channel patch'
const PIECE_AS = 'channel patch piece'

/** What a patch is made against. */
export interface Heading {
  /** When the publisher began it. This names the patch, and orders those that have one base. */
  id: number
  base: { number: number; root: CID }
  signed: SignedBody
}

export interface Piece {
  body: PieceBody
  signed: SignedBody
}

export function isLater(heading: Heading, other: Heading | undefined): boolean {
  return other === undefined || (heading.base.number - other.base.number || heading.id - other.id) > 0
}

export function signHeading(channel: OwnChannel, id: number, { number, root }: Heading['base']): Heading {
  const body = new Uint8Array(PatchHeading.encode({ id, baseNumber: number, baseRoot: root.bytes }))
  return { id, base: { number, root }, signed: { body, signature: signAs(channel, HEADING_AS, body) } }
}

/** Undefined unless the channel's key has signed it. */
export function verifyHeading(channel: Channel, { body, signature }: SignedBody): Heading | undefined {
  if (!isSignedBy(channel, HEADING_AS, body, signature)) return undefined
  const signed = { body: new Uint8Array(body), signature: new Uint8Array(signature) }
  const { id, baseNumber, baseRoot } = PatchHeading.decode(signed.body)
  return { id, base: { number: baseNumber, root: CID.decode(baseRoot) }, signed }
}

/** Ties a piece to its patch, its place there and its deltas. */
function signedBytes(heading: Heading, index: number, body: Uint8Array, deltas: Uint8Array): Uint8Array {
  const place = Buffer.alloc(4)
  place.writeUInt32LE(index)
  return Buffer.concat([heading.signed.signature, place, createHash('sha256').update(deltas).digest(), body])
}

export function signPiece(
  channel: OwnChannel,
  heading: Heading,
  index: number,
  fields: Partial<PieceBody>,
  deltas: Uint8Array,
): Piece {
  const body = new Uint8Array(PieceBody.encode(fields))
  const signature = signAs(channel, PIECE_AS, signedBytes(heading, index, body, deltas))
  return { body: PieceBody.decode(body), signed: { body, signature } }
}

/** Undefined unless the channel's key has signed it as that piece of that patch. */
export function verifyPiece(
  channel: Channel,
  heading: Heading,
  index: number,
  { body, signature }: SignedBody,
  deltas: Uint8Array,
): Piece | undefined {
  if (!isSignedBy(channel, PIECE_AS, signedBytes(heading, index, body, deltas), signature)) return undefined
  // The copies let go of the message, which holds the deltas too.
  const signed = { body: new Uint8Array(body), signature: new Uint8Array(signature) }
  return { body: PieceBody.decode(signed.body), signed }
}
