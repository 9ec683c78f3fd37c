// libp2p's optional services are added to a running node, because loading them all would slow every start.

import type { Connection, Libp2p } from '@libp2p/interface'
import type { AddressManager, TransportManager } from '@libp2p/interface-internal'
import type { Multiaddr } from '@multiformats/multiaddr'
import type { LimitLog } from '../limit-log.js'
import type { GonePeers } from './gone-peers.js'
import type { PeerStream } from './peer-stream.js'

/** libp2p's registry of parts, through which a service finds the others. */
export type Components = Record<string, unknown> & { transportManager: TransportManager }

/** The host, as an optional service sees it. */
export interface ServiceHost {
  readonly node: Libp2p
  readonly gonePeers: GonePeers
  readonly components: Components
  /** The addresses that others should dial. Each ends in this peer's id. */
  readonly addresses: Multiaddr[]
  /** Aborts when the host stops. */
  readonly stopped: AbortSignal
  readonly tellOfLimit: LimitLog
  /** Starts a service, which then stops with the node. */
  extend<Needs, Service>(name: string, make: (components: Needs) => Service): Promise<Service>
  identify(): Promise<void>
  connect(address: Multiaddr, signal: AbortSignal, id?: string): Promise<Connection>
  openStream(connection: Connection, signal: AbortSignal): Promise<PeerStream>
}

/**
 * Wraps the components so that a service advertises the addresses that tickets carry, and not all that libp2p knows.
 */
export function withTicketAddresses<Needs>(components: Needs, host: ServiceHost): Needs {
  const addressManager: Pick<AddressManager, 'getAddresses'> = { getAddresses: () => host.addresses }
  return Object.create(components as object, { addressManager: { value: addressManager } })
}
