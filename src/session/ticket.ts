import { createHash } from 'node:crypto'
import { multiaddr } from '@multiformats/multiaddr'
import { base32 } from 'multiformats/bases/base32'
import { base58btc } from 'multiformats/bases/base58'
import { CID } from 'multiformats/cid'
import { TensorSwapError } from '../errors.js'
import { type Contact, MAX_ADDRESS_BYTES } from '../host/address.js'
import { cleanWord } from '../store/saved-text.js'
import { SECRET_BYTES } from './secrets.js'
import { TicketBody, type TicketPeer } from './wire.js'

const PREFIX = 'tswap1'
const CHECKSUM_BYTES = 4
const PUBLIC_KEY_BYTES = 32
/** Base58 takes quadratic time, so lengths are checked before anything is encoded or decoded. */
const MAX_ID_BYTES = 64
const MAX_ROOT_CHARACTERS = 256

export interface Ticket {
  root: CID
  /** Undefined where only a root was given. */
  secret: Uint8Array<ArrayBuffer> | undefined
  peers: Contact[]
}

export interface GroupTicket {
  secret: Uint8Array<ArrayBuffer>
  /** The coordinator, unless that is etcd. */
  peers: Contact[]
  minWorkers: number
  onFailure: 'continue' | 'throw'
  etcd: string[]
}

export interface ChannelTicket {
  secret: Uint8Array<ArrayBuffer>
  publicKey: Uint8Array<ArrayBuffer>
  peers: Contact[]
}

/** `<channel ticket>[@<number>]`. With no number, it means the newest version. */
export interface VersionTicket extends ChannelTicket {
  number: number | undefined
}

function checksum(body: Uint8Array): Buffer {
  return createHash('sha256').update(body).digest().subarray(0, CHECKSUM_BYTES)
}

export function contactToWire({ id, addresses }: Contact): TicketPeer {
  return { id: base58btc.baseDecode(id ?? ''), addresses: addresses.map((address) => address.bytes) }
}

export function contactFromWire({ id, addresses }: TicketPeer): Contact {
  if (id.length > MAX_ID_BYTES || addresses.some(({ length }) => length > MAX_ADDRESS_BYTES))
    throw new TensorSwapError('PROTOCOL_ERROR', "a peer's id or address is too long to be one")
  return {
    id: id.length > 0 ? base58btc.baseEncode(id) : undefined,
    addresses: addresses.map((bytes) => multiaddr(bytes)),
  }
}

function encodeBody(body: Partial<TicketBody>): string {
  const bytes = TicketBody.encode(body)
  return PREFIX + base32.baseEncode(Buffer.concat([bytes, checksum(bytes)]))
}

export function encodeTicket({ root, secret, peers }: Ticket): string {
  return encodeBody({ root: root.bytes, secret, peers: peers.map(contactToWire) })
}

export function encodeGroupTicket({ secret, peers, minWorkers, onFailure, etcd }: GroupTicket): string {
  const group = { minWorkers, throwOnFailure: onFailure === 'throw', etcd }
  return encodeBody({ secret, peers: peers.map(contactToWire), group })
}

export function encodeChannelTicket({ secret, publicKey, peers }: ChannelTicket): string {
  return encodeBody({ secret, peers: peers.map(contactToWire), channel: publicKey })
}

/** The message never shows the text, which may hold most of a secret. */
function badTicket(problem: string): TensorSwapError {
  return new TensorSwapError('BAD_TICKET', problem)
}

function checkedBody(word: string): Uint8Array {
  const stray = /[^a-z2-7]/.exec(word.slice(PREFIX.length))
  if (stray !== null) {
    throw badTicket(`the ticket is mistyped: character ${PREFIX.length + stray.index + 1} cannot be '${stray[0]}'`)
  }
  let bytes: Uint8Array
  try {
    bytes = base32.baseDecode(word.slice(PREFIX.length))
  } catch {
    bytes = new Uint8Array()
  }
  const body = bytes.subarray(0, -CHECKSUM_BYTES)
  if (checksum(body).equals(bytes.subarray(-CHECKSUM_BYTES))) return body
  throw badTicket('the ticket is mistyped or cut short: its checksum does not match; copy it again')
}

function wordOf(text: string): string {
  if (typeof text !== 'string') throw badTicket(`a ticket is a string, not ${typeof text}`)
  const word = cleanWord(text)
  if (word === '') throw badTicket('the ticket is empty')
  if (/^tswap\d/i.test(word) && !word.toLowerCase().startsWith(PREFIX))
    throw badTicket('the ticket is mistyped, or is from a later release of tensorswap')
  return word
}

/** `read` returns undefined for a ticket of another kind. */
function readTicket<Read>(word: string, kind: string, read: (body: TicketBody) => Read | undefined): Read {
  if (!word.toLowerCase().startsWith(PREFIX)) throw badTicket(`this is no ticket, since one starts with ${PREFIX}`)
  const bytes = checkedBody(word.toLowerCase())
  let other: string | undefined
  try {
    const body = TicketBody.decode(bytes)
    const found = body.secret.length === SECRET_BYTES ? read(body) : undefined
    if (found !== undefined) return found
    other = body.group ? 'a training group' : body.channel ? 'a channel' : body.root && 'a model'
  } catch {
    // A body that does not decode gets the error below, for a ticket of an unknown kind.
  }
  if (other !== undefined && other !== kind) throw badTicket(`the ticket is for ${other}, and not for ${kind}`)
  throw badTicket(`the ticket is not for ${kind}, or is from a later release of tensorswap`)
}

export function parseRoot(text: string): CID {
  if (text.length > MAX_ROOT_CHARACTERS) throw badTicket('it is too long to be a root')
  return CID.parse(text)
}

/** Parts a ticket from what follows its `@`. */
function splitNumber(word: string): [ticket: string, number: string | undefined] {
  const at = word.indexOf('@')
  return at < 0 ? [word, undefined] : [cleanWord(word.slice(0, at)), word.slice(at + 1)]
}

/** Reads a model's ticket or a bare root. */
export function parseTicket(text: string): Ticket {
  const word = wordOf(text)
  if (word.toLowerCase().startsWith(PREFIX)) {
    const [ticket, number] = splitNumber(word)
    if (number !== undefined) {
      parseTicket(ticket)
      throw badTicket("the ticket is for one model, and only a channel's ticket takes an @number")
    }
    return readTicket(
      word,
      'a model',
      ({ root, secret, peers }) => root && { root: CID.decode(root), secret, peers: peers.map(contactFromWire) },
    )
  }
  try {
    return { root: parseRoot(word.replace(/^(\/ipfs\/|ipfs:\/\/)|\/$/g, '')), secret: undefined, peers: [] }
  } catch {
    throw badTicket(
      `this is neither a ticket, which starts with ${PREFIX}, nor a root; write a Hub repo as hf://org/name, and a model in S3 as s3://bucket/prefix`,
    )
  }
}

function readChannelTicket(word: string): ChannelTicket {
  return readTicket(word, 'a channel', ({ channel, secret, peers }) =>
    channel?.length === PUBLIC_KEY_BYTES
      ? { secret, publicKey: channel, peers: peers.map(contactFromWire) }
      : undefined,
  )
}

export function parseChannelTicket(text: string): ChannelTicket {
  const [word, number] = splitNumber(wordOf(text))
  const ticket = readChannelTicket(word)
  if (number === undefined) return ticket
  throw badTicket('a channel is followed by its ticket alone; to stay at one version, give follow --number')
}

/** Undefined unless the text starts with a sound ticket of a channel. `parseTicket` says what is wrong with any other. */
export function parseVersionTicket(text: string): VersionTicket | undefined {
  let ticket: ChannelTicket
  let digits: string | undefined
  try {
    const [word, after] = splitNumber(wordOf(text))
    ticket = readChannelTicket(word)
    digits = after
  } catch {
    return undefined
  }
  if (digits === undefined) return { ...ticket, number: undefined }
  const number = Number(digits)
  if (/^\d+$/.test(digits) && Number.isSafeInteger(number) && number >= 1) return { ...ticket, number }
  throw badTicket("after a channel's ticket and @ comes a version's number, from 1; leave both out for the newest")
}

export function parseGroupTicket(text: string): GroupTicket {
  return readTicket(wordOf(text), 'a training group', ({ group, secret, peers }): GroupTicket | undefined => {
    if (group === undefined) return undefined
    const { minWorkers, throwOnFailure, etcd } = group
    return {
      secret,
      peers: peers.map(contactFromWire),
      minWorkers,
      onFailure: throwOnFailure ? 'throw' : 'continue',
      etcd,
    }
  })
}
