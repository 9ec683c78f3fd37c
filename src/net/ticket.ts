import { createHash } from 'node:crypto'
import { multiaddr } from '@multiformats/multiaddr'
import { base32 } from 'multiformats/bases/base32'
import { base58btc } from 'multiformats/bases/base58'
import { CID } from 'multiformats/cid'
import { TensorSwapError } from '../errors.js'
import { cleanWord } from '../store/saved-text.js'
import type { Contact } from './address.js'
import { SECRET_BYTES } from './secrets.js'
import { TicketBody, type TicketPeer } from './wire.js'

const PREFIX = 'tswap1'
const CHECKSUM_BYTES = 4

export interface Ticket {
  root: CID
  /** Undefined where only a root was given. */
  secret: Uint8Array<ArrayBuffer> | undefined
  peers: Contact[]
}

function checksum(body: Uint8Array): Buffer {
  return createHash('sha256').update(body).digest().subarray(0, CHECKSUM_BYTES)
}

export function contactToWire({ id, addresses }: Contact): TicketPeer {
  return { id: base58btc.baseDecode(id ?? ''), addresses: addresses.map((address) => address.bytes) }
}

export function contactFromWire({ id, addresses }: TicketPeer): Contact {
  return {
    id: id.length > 0 ? base58btc.baseEncode(id) : undefined,
    addresses: addresses.map((bytes) => multiaddr(bytes)),
  }
}

export function encodeTicket({ root, secret, peers }: Ticket): string {
  const body = TicketBody.encode({
    root: root.bytes,
    secret,
    peers: peers.map(contactToWire),
  })
  return PREFIX + base32.baseEncode(Buffer.concat([body, checksum(body)]))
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

/** Reads a ticket or a bare root. */
export function parseTicket(text: string): Ticket {
  if (typeof text !== 'string') throw badTicket(`a ticket is a string, not ${typeof text}`)
  const word = cleanWord(text)
  if (word === '') throw badTicket('the ticket is empty')
  if (!word.toLowerCase().startsWith(PREFIX)) {
    if (/^tswap\d/i.test(word)) throw badTicket('the ticket is mistyped, or is from a later release of tensorswap')
    try {
      return { root: CID.parse(word.replace(/^(\/ipfs\/|ipfs:\/\/)|\/$/g, '')), secret: undefined, peers: [] }
    } catch {
      throw badTicket(`this is neither a ticket, which starts with ${PREFIX}, nor a root`)
    }
  }
  const body = checkedBody(word.toLowerCase())
  try {
    const { root, secret, peers } = TicketBody.decode(body)
    if (root === undefined || secret.length !== SECRET_BYTES) throw new Error('not a model ticket')
    return {
      root: CID.decode(root),
      secret,
      peers: peers.map(contactFromWire),
    }
  } catch {
    throw badTicket('the ticket is not for a model, or is from a later release of tensorswap')
  }
}
