// One attempt to get a session with a peer, over all its addresses.
import { setTimeout as sleep } from 'node:timers/promises'
import type { Connection } from '@libp2p/interface'
import type { Multiaddr } from '@multiformats/multiaddr'
import { type ErrorCode, grouped, messageOf, TensorSwapError } from '../errors.js'
import { sample } from '../exchange/sample.js'
import { type Contact, causeOf, isRelayed, nameOf, resolveName } from '../host/address.js'
import type { Host } from '../host/host.js'
import { BATCH_BYTES } from '../store/blocks/block-io.js'
import {
  type Admitter,
  linkOf,
  type PeerLink,
  Refusal,
  requestAdmission,
  type Session,
  VersionMismatch,
} from './admission.js'
import { type PeerErrors, peerName } from './peer-errors.js'

const DIAL_MS = 10_000
/** A peer's addresses are tried side by side, this far apart, so that a dead one costs little. */
const STAGGER_MS = 100
/** A relay is slow and carries no lane, so direct addresses get this head start. */
const RELAY_LATER_MS = 500
const MAX_DIALS_PER_NAME = 8
/** Under this, a circuit may end before it has carried one frame. */
const MIN_CAP_BYTES = 4 * BATCH_BYTES

/** A peer that speaks libp2p and not our protocol. */
export interface ForeignPeer {
  connection: Connection
  remoteId: string
  name: string
}

/** What dialling needs of the local peer. */
export interface Dialer {
  readonly host: Host
  readonly finder: { met(router: Required<Contact>): void }
}

export interface Attempt {
  dialer: Dialer
  admitter: Admitter
  peerErrors: PeerErrors
  contact: Contact
  /** Whether a `ForeignPeer`, such as an IPFS node, is accepted too. */
  acceptsForeign?: boolean
  signal: AbortSignal
  /** Called when a DNS name resolves to several addresses, since each may be a different peer. */
  onAddresses?(addresses: Multiaddr[]): void
}

/** The peer has refused us, or can never serve us, so dialling again soon is of no use. */
export class DeadEnd extends TensorSwapError {
  readonly peerId: string

  constructor(code: ErrorCode, message: string, peerId: string) {
    super(code, message)
    this.peerId = peerId
  }
}

/** Whether the wanted peer itself refused. A private address in a ticket may lead to another machine from here. */
export function hasRefused({ id }: Contact, errors: unknown[]): boolean {
  return errors.some((error) => error instanceof DeadEnd && error.peerId === (id ?? error.peerId))
}

/** A DNS name for a whole fleet resolves to this peer too. */
export function isSelfDial(error: unknown): boolean {
  return /dial self/i.test(messageOf(error))
}

export function spelledCap({ bytes, seconds }: NonNullable<PeerLink['cap']>): string {
  const limit = bytes === undefined ? `${seconds} s` : `${grouped(Math.ceil(bytes / 1024))} KiB`
  return `the relay caps a circuit at about ${limit}; use a tensorswap daemon --relay`
}

async function dial(address: Multiaddr, attempt: Attempt, signal: AbortSignal): Promise<Session | ForeignPeer> {
  const { host, finder } = attempt.dialer
  const connection = await host.connect(address, signal, attempt.contact.id)
  const remoteId = connection.remotePeer.toString()
  const link = await host.openStream(connection, signal).then(linkOf, (error: Error) => {
    const isForeign = error.name === 'UnsupportedProtocolError'
    if (isForeign && attempt.acceptsForeign) return undefined
    connection.abort(error)
    throw isForeign ? new DeadEnd('REFUSED', 'it is not a TensorSwap peer', remoteId) : error
  })
  if (link === undefined) return { connection, remoteId, name: peerName(nameOf(address), remoteId) }
  if (link.cap?.bytes !== undefined && link.cap.bytes < MIN_CAP_BYTES) {
    link.stream.close('capped')
    throw new DeadEnd('LIMIT_EXCEEDED', spelledCap(link.cap), remoteId)
  }
  const noteRouter = (isRouter: boolean): void => {
    if (isRouter && !isRelayed(address)) finder.met({ id: remoteId, addresses: [address] })
  }
  const session = await requestAdmission(link, attempt.admitter).catch((error) => {
    if (error instanceof Refusal) noteRouter(error.isRouter)
    else if (!(error instanceof VersionMismatch)) throw error
    throw new DeadEnd(error.code, error.message, remoteId)
  })
  noteRouter(session.remote.isRouter)
  return session
}

export function dismiss(reached: Session | ForeignPeer): void {
  if ('stream' in reached) reached.stream.close('not needed')
  else reached.connection.abort(new Error('not needed'))
}

/** The first peer that any of the addresses gives, or else what went wrong with each. */
export async function reach(attempt: Attempt): Promise<Session | ForeignPeer | unknown[]> {
  const { contact, peerErrors } = attempt
  const over = new AbortController()
  const end = (): void => over.abort()
  const timer = setTimeout(end, DIAL_MS)
  attempt.signal.addEventListener('abort', end)
  const errors: unknown[] = []
  let winner: Session | ForeignPeer | undefined

  const noting = async (address: Multiaddr, action: () => Promise<unknown>): Promise<void> => {
    const name = peerName(nameOf(address), contact.id)
    const waiting = setTimeout(() => peerErrors.note(name, 'UNREACHABLE', 'no answer', false), 2 * STAGGER_MS)
    try {
      await action()
    } catch (error) {
      errors.push(error)
      if (winner === undefined && !attempt.signal.aborted)
        peerErrors.note(name, error instanceof DeadEnd ? error.code : 'UNREACHABLE', causeOf(error))
    } finally {
      clearTimeout(waiting)
    }
  }
  const { promise: won, resolve: win } = Promise.withResolvers<void>()
  const hasDirect = !contact.addresses.every(isRelayed)
  let turn = 0
  const dialInTurn = async (address: Multiaddr): Promise<void> => {
    const delayMs = turn++ * STAGGER_MS + (hasDirect && isRelayed(address) ? RELAY_LATER_MS : 0)
    if (delayMs > 0) await sleep(delayMs, undefined, { signal: over.signal })
    const reached = await dial(address, attempt, over.signal)
    if (winner !== undefined || attempt.signal.aborted) return dismiss(reached)
    winner = reached
    win()
  }
  const all = contact.addresses.map((named) =>
    noting(named, async () => {
      const found = await resolveName(named)
      if (found.length > 1) attempt.onAddresses?.(found)
      await Promise.any(sample(found, MAX_DIALS_PER_NAME).map(dialInTurn)).catch((error: AggregateError) => {
        throw error.errors.find((cause) => cause instanceof DeadEnd) ?? error.errors[0]
      })
    }),
  )
  await Promise.race([won, Promise.all(all)])
  clearTimeout(timer)
  attempt.signal.removeEventListener('abort', end)
  end()
  return winner ?? errors
}
