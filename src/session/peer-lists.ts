// How peers tell each other of further peers that they could dial.
import type { Multiaddr } from '@multiformats/multiaddr'
import { MAX_PEERS_TOLD } from '../exchange/neighbours.js'
import { type Contact, hostOf, isLoopback, isLoopbackHost, portOf } from '../host/address.js'
import type { Session } from './admission.js'
import { contactFromWire, contactToWire } from './ticket.js'
import { PeersMessage, type TicketPeer } from './wire.js'

const MAX_ADDRESSES = 8

/** The addresses of a peer that can be dialled from here. A loopback address works only on the host that sent it. */
export function usable(peer: TicketPeer, from: Session): Contact {
  const { id, addresses } = contactFromWire({ ...peer, addresses: peer.addresses.slice(0, MAX_ADDRESSES) })
  const isSameHost = isLoopbackHost(from.remoteIp)
  const isDialable = (address: Multiaddr): boolean =>
    hostOf(address) !== undefined && portOf(address) > 0 && (isSameHost || !isLoopback(address))
  return { id, addresses: addresses.filter(isDialable) }
}

export function tell({ stream }: Session, contacts: Contact[]): void {
  const peers = contacts.filter(({ addresses }) => addresses.length > 0).map(contactToWire)
  if (peers.length > 0) stream.send(PeersMessage, { peers: { peers } })
}

/** Calls `learn` with each peer that the other side tells of. */
export function onPeers(session: Session, learn: (contact: Contact) => void): void {
  session.stream.on(PeersMessage, {
    peers: ({ peers }) => {
      for (const peer of peers.slice(0, MAX_PEERS_TOLD)) learn(usable(peer, session))
    },
  })
}
