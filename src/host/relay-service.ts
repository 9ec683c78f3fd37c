// The server side of libp2p's circuit relay v2. A reservation makes a peer reachable, and by default only members of
// the team get one. Anyone may dial a peer that has one, because a ticket's holder need not be in the team.
import { type CircuitRelayServerComponents, circuitRelayServer, RELAY_V2_HOP_CODEC } from '@libp2p/circuit-relay-v2'
import type { Connection, ConnectionGater, PeerId } from '@libp2p/interface'
import type { Multiaddr } from '@multiformats/multiaddr'
import { networkOf } from './address.js'
import type { Host } from './host.js'

const MAX_RESERVATIONS_PER_ADDRESS = 256
const MAX_RESERVATIONS = 2048
const MAX_CIRCUITS_PER_ADDRESS = 1024
const MAX_CIRCUITS = 4096
const LIMITS = {
  reservationsPerAddress: MAX_RESERVATIONS_PER_ADDRESS,
  reservations: MAX_RESERVATIONS,
  circuitsPerAddress: MAX_CIRCUITS_PER_ADDRESS,
  circuits: MAX_CIRCUITS,
}

type Server = ReturnType<ReturnType<typeof circuitRelayServer>>

/**
 * Reservations are limited in the library's store, because its gater is not told the address and cannot set a status.
 */
interface ServerWithStore extends Server {
  reservationStore: { reserve(peer: PeerId, address: Multiaddr): { status: string } }
}

export interface RelayOptions {
  /** Whether the peer has proved the team's key on a connection that is still open. */
  isMember(peerId: string): boolean
  /** Whether peers outside the team get reservations too. */
  isOpen: boolean
  limits?: typeof LIMITS
}

/**
 * Counts open relay requests. A circuit keeps its request open, so this covers circuits both open and being asked for.
 */
function circuitsFrom(connections: Connection[]): number {
  return connections.flatMap(({ streams }) => streams.filter(({ protocol }) => protocol === RELAY_V2_HOP_CODEC)).length
}

/** Relays for other peers, within limits that keep outsiders from crowding out the team. */
export class RelayService {
  readonly #host: Host
  readonly #limits: typeof LIMITS
  readonly #server: ServerWithStore
  readonly #isMember: (peer: PeerId) => boolean

  constructor(host: Host, { isMember, isOpen, limits = LIMITS }: RelayOptions) {
    this.#isMember = (peer) => isMember(peer.toString())
    this.#host = host
    this.#limits = limits
    const gater: ConnectionGater = {
      denyInboundRelayReservation: (peer) => !isOpen && !this.#isMember(peer),
      denyOutboundRelayedConnection: (dialer) => !this.#hasRoomForCircuit(dialer),
    }
    const make = circuitRelayServer({
      // With the library's default limit, every circuit would end at 128 KiB or 2 minutes.
      reservations: { applyDefaultLimit: false, maxReservations: limits.reservations },
      maxInboundHopStreams: MAX_CIRCUITS,
      maxOutboundStopStreams: MAX_CIRCUITS,
    })
    const components: CircuitRelayServerComponents = Object.create(host.components, {
      connectionGater: { value: gater },
    })
    this.#server = make(components) as ServerWithStore
    const store = this.#server.reservationStore
    const reserve = store.reserve.bind(store)
    store.reserve = (peer, address) =>
      this.#makeRoom(peer, address) ? reserve(peer, address) : { status: 'RESERVATION_REFUSED' }
  }

  async start(): Promise<void> {
    await this.#host.extend('relay', () => this.#server)
  }

  /**
   * Says whether the peer may have a reservation. A member has no limit for its address, and may displace an outsider.
   */
  #makeRoom(peer: PeerId, address: Multiaddr): boolean {
    const { reservations } = this.#server
    const { node } = this.#host
    const limits = this.#limits
    const network = networkOf(address)
    if (reservations.has(peer)) return true
    if (reservations.size < Math.min(limits.reservations, limits.reservationsPerAddress)) return true
    // The library keeps a reservation for two hours after its peer has gone.
    for (const holder of [...reservations.keys()]) if (node.getConnections(holder).length === 0) this.#drop(holder)
    const outsiders = [...reservations.entries()].filter(([holder]) => !this.#isMember(holder))
    if (!this.#isMember(peer)) {
      const alike = outsiders.filter(([, { addr }]) => networkOf(addr) === network).length
      if (!this.#isWithin(alike + 1, limits.reservationsPerAddress, 'reservations from one address')) return false
    } else if (reservations.size >= limits.reservations && outsiders.length > 0) this.#drop(outsiders[0][0])
    return this.#isWithin(reservations.size + 1, limits.reservations, 'reservations at the relay')
  }

  /** Ends a reservation. The holder's connections are closed too, because nothing else would tell it. */
  #drop(holder: PeerId): void {
    const { reservations } = this.#server
    reservations.get(holder)?.signal.clear()
    reservations.delete(holder)
    for (const connection of this.#host.node.getConnections(holder)) connection.abort(new Error('the relay is full'))
  }

  #hasRoomForCircuit(dialer: PeerId): boolean {
    const { node } = this.#host
    const networks = new Set(node.getConnections(dialer).map(({ remoteAddr }) => networkOf(remoteAddr)))
    const all = node.getConnections()
    const alike = all.filter(({ remoteAddr }) => networks.has(networkOf(remoteAddr)))
    return (
      this.#isWithin(circuitsFrom(alike), this.#limits.circuitsPerAddress, 'relayed circuits from one address') &&
      this.#isWithin(circuitsFrom(all), this.#limits.circuits, 'relayed circuits')
    )
  }

  #isWithin(count: number, limit: number, what: string): boolean {
    if (count > limit) this.#host.tellOfLimit(limit, what, 'further ones are refused')
    return count <= limit
  }
}
