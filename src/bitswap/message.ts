// The messages of Bitswap 1.2.0. A CID is a string with a character for each of its bytes, which a `Map` can look up.
import * as varint from 'uint8-varint'
import { DAG_PB } from '../dag/address.js'
import { DIGEST_BYTES } from '../dag/cut.js'
import { bytesTag, fieldBytes, numberTag, Reader, Writer } from '../dag/protobuf.js'
import { TensorSwapError } from '../errors.js'

export const BITSWAP_PROTOCOL = '/ipfs/bitswap/1.2.0'
export const MAX_BITSWAP_MESSAGE_BYTES = 4 * 1024 * 1024
export const MAX_PRIORITY = 2 ** 31 - 1
/**
 * The most wants, blocks or presences that are read from one message. Further ones are dropped, and sent again later.
 */
const MAX_ITEMS = 8192
const MAX_CID_BYTES = 128

const MESSAGE = { wantlist: bytesTag(1), payload: bytesTag(3), presence: bytesTag(4) } as const
const WANTLIST = { entry: bytesTag(1), full: numberTag(2) } as const
const ENTRY = {
  cid: bytesTag(1),
  priority: numberTag(2),
  cancel: numberTag(3),
  type: numberTag(4),
  dontHave: numberTag(5),
} as const
const BLOCK = { prefix: bytesTag(1), data: bytesTag(2) } as const
const PRESENCE = { cid: bytesTag(1), type: numberTag(2) } as const
const SHA2_256 = '\x12\x20'

export interface WantEntry {
  cid: string
  /** Higher goes first. */
  priority: number
  /** A `have` asks only whether the block is there. */
  kind: 'block' | 'have' | 'cancel'
  sendDontHave: boolean
}

export interface BitswapMessage {
  wants: WantEntry[]
  /** Whether `wants` replaces all earlier ones. */
  isFull: boolean
  /** `prefix` is the CID without its digest. */
  blocks: { prefix: string; data: Uint8Array }[]
  presences: { cid: string; isHeld: boolean }[]
}

export function binaryText({ buffer, byteOffset, length }: Uint8Array): string {
  return Buffer.from(buffer, byteOffset, length).toString('latin1')
}

/** The digest of a sha2-256 CID of any version and codec, as `keyOf` gives it. */
export function digestIn(cid: string): string | undefined {
  const prefix = cid.slice(0, -DIGEST_BYTES)
  const isSha256 = prefix === SHA2_256 || (prefix.length > 3 && prefix[0] === '\x01' && prefix.endsWith(SHA2_256))
  return isSha256 ? cid.slice(-DIGEST_BYTES) : undefined
}

/** The CID without its digest. A CIDv0 has no bytes for its version and codec, but a block's prefix must state them. */
export function prefixOf(cid: string): string {
  const prefix = cid.slice(0, -DIGEST_BYTES)
  return prefix === SHA2_256 ? String.fromCharCode(0, DAG_PB) + prefix : prefix
}

type Field = [tag: number, value: number | string]

function bytesOf(fields: Field[]): number {
  return fields.reduce(
    (sum, [, value]) => sum + (typeof value === 'string' ? fieldBytes(value.length) : 1 + varint.encodingLength(value)),
    0,
  )
}

function written(fields: Field[]): Uint8Array {
  const writer = new Writer(bytesOf(fields))
  for (const [tag, value] of fields) {
    writer.field(tag, typeof value === 'string' ? value.length : value)
    if (typeof value === 'string') writer.append(Buffer.from(value, 'latin1'))
  }
  return writer.bytes
}

function nested(tag: number, fields: Field[]): Field[] {
  return [[tag, bytesOf(fields)], ...fields]
}

/** Encodes the message with its length prefix, in pieces. The blocks' bytes are not copied. */
export function encodeMessage({
  wants = [],
  isFull,
  blocks = [],
  presences = [],
}: Partial<BitswapMessage>): Uint8Array[] {
  const wantlist = wants.flatMap(({ cid, priority, kind, sendDontHave }) =>
    nested(WANTLIST.entry, [
      [ENTRY.cid, cid],
      [ENTRY.priority, priority],
      [ENTRY.cancel, Number(kind === 'cancel')],
      [ENTRY.type, Number(kind === 'have')],
      [ENTRY.dontHave, Number(sendDontHave)],
    ]),
  )
  if (isFull) wantlist.push([WANTLIST.full, 1])
  const told = presences.flatMap(({ cid, isHeld }) =>
    nested(MESSAGE.presence, [
      [PRESENCE.cid, cid],
      [PRESENCE.type, Number(!isHeld)],
    ]),
  )
  const pieces = [written([...(wantlist.length > 0 ? nested(MESSAGE.wantlist, wantlist) : []), ...told])]
  for (const { prefix, data } of blocks) {
    const heading: Field[] = [
      [BLOCK.prefix, prefix],
      [BLOCK.data, data.length],
    ]
    pieces.push(written([[MESSAGE.payload, bytesOf(heading) + data.length], ...heading]), data)
  }
  const length = pieces.reduce((sum, piece) => sum + piece.length, 0)
  return [varint.encode(length), ...pieces]
}

/** Calls `take` with each tag, and skips the fields for which it returns false. */
function eachField(reader: Reader, take: (tag: number) => unknown): void {
  while (!reader.done) {
    const tag = reader.varint()
    if (take(tag) === false) reader.skipField(tag)
  }
}

/** The fields of a message that has no repeated or nested one. */
function flat(reader: Reader): { number(tag: number): number; bytes(tag: number): Uint8Array } {
  const values = new Map<number, number | Uint8Array>()
  eachField(reader, (tag) => {
    if (tag > ENTRY.dontHave) return false
    if (tag % 8 === numberTag(0)) return values.set(tag, reader.varint())
    return tag % 8 === bytesTag(0) && values.set(tag, reader.delimited().rest())
  })
  return {
    number: (tag) => (values.get(tag) as number | undefined) ?? 0,
    bytes: (tag) => (values.get(tag) as Uint8Array | undefined) ?? reader.bytes.subarray(0, 0),
  }
}

function cidText(bytes: Uint8Array): string {
  if (bytes.length > MAX_CID_BYTES) return ''
  return binaryText(bytes)
}

function readWant(reader: Reader): WantEntry {
  const { number, bytes } = flat(reader)
  return {
    cid: cidText(bytes(ENTRY.cid)),
    // A negative int32 reads as a huge number.
    priority: number(ENTRY.priority) > MAX_PRIORITY ? 0 : number(ENTRY.priority),
    kind: number(ENTRY.cancel) ? 'cancel' : number(ENTRY.type) ? 'have' : 'block',
    sendDontHave: number(ENTRY.dontHave) !== 0,
  }
}

/** The blocks' bytes stay in `bytes`. A CID too long to be one of ours comes out empty. */
export function decodeMessage(bytes: Uint8Array): BitswapMessage {
  const message: BitswapMessage = { wants: [], isFull: false, blocks: [], presences: [] }
  const { wants, blocks, presences } = message
  const readWantlist = (list: Reader): void =>
    eachField(list, (tag) => {
      if (tag === WANTLIST.full) message.isFull = list.varint() !== 0
      else if (tag === WANTLIST.entry && wants.length < MAX_ITEMS) wants.push(readWant(list.delimited()))
      else return false
      return true
    })
  const reader = new Reader(bytes)
  try {
    eachField(reader, (tag) => {
      if (tag === MESSAGE.wantlist) return readWantlist(reader.delimited())
      if (tag === MESSAGE.payload && blocks.length < MAX_ITEMS) {
        const block = flat(reader.delimited())
        return blocks.push({ prefix: cidText(block.bytes(BLOCK.prefix)), data: block.bytes(BLOCK.data) })
      }
      if (tag !== MESSAGE.presence || presences.length >= MAX_ITEMS) return false
      const presence = flat(reader.delimited())
      return presences.push({ cid: cidText(presence.bytes(PRESENCE.cid)), isHeld: !presence.number(PRESENCE.type) })
    })
  } catch (cause) {
    throw new TensorSwapError('PROTOCOL_ERROR', 'a Bitswap message is not protobuf', { cause })
  }
  return message
}
