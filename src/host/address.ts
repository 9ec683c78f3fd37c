import { lookup } from 'node:dns/promises'
import { isIPv4, isIPv6 } from 'node:net'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { errnoOf, messageOf, TensorSwapError } from '../errors.js'

/** Room for a relayed address with two names of full length. */
export const MAX_ADDRESS_BYTES = 1024
const HOST_KINDS = ['ip4', 'ip6', 'dns', 'dns4', 'dns6']

const CAUSES: Record<string, string> = {
  ECONNREFUSED: 'connection refused, so nothing listens there',
  ECONNRESET: 'connection reset',
  EHOSTUNREACH: 'no route to the host',
  ENETUNREACH: 'no route to the network',
  ENOTFOUND: 'the name does not resolve',
  EAI_AGAIN: 'the name does not resolve',
}

/** Why a dial failed, in a user's words. */
export function causeOf(error: unknown): string {
  if (error instanceof Error && /^(Timeout|Abort)Error$/.test(error.name)) return 'no answer'
  if (error instanceof Error && /^(EncryptionFailed|UnexpectedEOF)Error$/.test(error.name))
    return 'what listens there is no libp2p peer, or it hung up in the handshake'
  if (messageOf(error).includes('NO_RESERVATION')) return 'the peer is not connected to the relay'
  if (/status (PERMISSION_DENIED|RESERVATION_REFUSED|RESOURCE_LIMIT_EXCEEDED)/.test(messageOf(error)))
    return 'the relay is at its limit of reservations or circuits, which its log names'
  return CAUSES[errnoOf(error) ?? ''] ?? messageOf(error)
}

/** A peer to dial. */
export interface Contact {
  /** The id from a ticket or an address. A dial does not check it, since peers are admitted by their secret. */
  id?: string
  /** The addresses, without the id at their end. */
  addresses: Multiaddr[]
}

export function hostOf(address: Multiaddr): string | undefined {
  return address.getComponents().find(({ name }) => HOST_KINDS.includes(name))?.value
}

/** Node's test is a regular expression that takes 5 ms to compile, which a command with no such address can save. */
function isIPv6Host(host: string): boolean {
  return host.includes(':') && isIPv6(host)
}

/** What counts as one address in a limit. An IPv6 host may use any address in its /64, so that is the whole /64. */
export function networkOf(address: Multiaddr): string {
  const host = hostOf(address) ?? ''
  if (!isIPv6Host(host) || /^::ffff:/i.test(host)) return host
  const [head, tail = []] = host.split('::').map((half) => half.split(':').filter(Boolean))
  const groups = [...head, ...Array<string>(8 - head.length - tail.length).fill('0'), ...tail]
  return `${groups.slice(0, 4).join(':')}::/64`
}

export function portOf(address: Multiaddr): number {
  return Number(address.getComponents().find(({ name }) => name === 'tcp')?.value)
}

/** It matches whole names only, because a name such as `127.0.0.1.example.com` can lead anywhere. */
export function isLoopbackHost(host = ''): boolean {
  return /^(localhost|::1|\[::1\])$/i.test(host) || (isIPv4(host) && host.startsWith('127.'))
}

export function isLoopback(address: Multiaddr): boolean {
  return isLoopbackHost(hostOf(address))
}

export function isRelayed(address: Multiaddr): boolean {
  return address.getComponents().some(({ name }) => name === 'p2p-circuit')
}

/** `host:port`, as messages show an address. */
export function nameOf(address: Multiaddr): string {
  const host = hostOf(address)
  if (host === undefined) return address.toString()
  return `${isRelayed(address) ? 'the peer behind ' : ''}${isIPv6Host(host) ? `[${host}]` : host}:${portOf(address)}`
}

export function withoutId(address: Multiaddr): Multiaddr {
  const components = address.getComponents()
  return components.at(-1)?.name === 'p2p' ? multiaddr(components.slice(0, -1)) : address
}

/** Reads a multiaddr or `host:port`. `option` names the setting in the error. */
export function parseAddress(text: string, option: string): Multiaddr {
  try {
    let spelled = text.trim()
    if (spelled.length > MAX_ADDRESS_BYTES) throw new Error('it is too long')
    if (!spelled.startsWith('/')) {
      const [, bracketed, plain, port] = /^(?:\[(.+)\]|([\w.-]*)):(\d+)$/.exec(spelled) ?? []
      if (port === undefined) throw new Error('expected host:port or a multiaddr such as /ip4/10.0.0.1/tcp/7447')
      const host = bracketed ?? (plain || '0.0.0.0')
      spelled = `/${isIPv4(host) ? 'ip4' : isIPv6Host(host) ? 'ip6' : 'dns'}/${host}/tcp/${port}`
    }
    const address = multiaddr(spelled)
    // A mistyped id shows only once the address is encoded.
    if (address.bytes.length > MAX_ADDRESS_BYTES) throw new Error('it is too long')
    if (hostOf(address) === undefined || !(portOf(address) >= 0)) throw new Error('it needs a host and a TCP port')
    return address
  } catch (error) {
    throw new TensorSwapError('BAD_ARGUMENT', `${option} '${text}' is not an address: ${messageOf(error)}`)
  }
}

export function contactAt(address: Multiaddr): Contact {
  const last = address.getComponents().at(-1)
  return { id: last?.name === 'p2p' ? last.value : undefined, addresses: [withoutId(address)] }
}

/** The system's resolver, unlike libp2p's, knows /etc/hosts and the search domains. */
export async function resolveName(address: Multiaddr): Promise<Multiaddr[]> {
  const [first, ...rest] = address.getComponents()
  if (!first.name.startsWith('dns')) return [address]
  const found = await lookup(first.value ?? '', { all: true, family: Number(first.name.slice(3)) })
  return found.map((entry) => multiaddr(`/ip${entry.family}/${entry.address}`).encapsulate(multiaddr(rest)))
}
