// Relaying for others. A place, or reservation, makes a peer reachable, and by default only the team gets one. Anyone
// may dial a peer that has a place, because a ticket's holder need not be of the team.
import { type CircuitRelayServerComponents, circuitRelayServer, RELAY_V2_HOP_CODEC } from '@libp2p/circuit-relay-v2'
import type { Connection, ConnectionGater, PeerId } from '@libp2p/interface'
import type { Multiaddr } from '@multiformats/multiaddr'
import type { Admitter, Session } from '../session/admission.js'
import { networkOf } from './address.js'
import { keepOpen, relayAdmitter } from './relay-admitter.js'
import type { ServiceHost } from './services.js'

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

/** The library's gater is not told the address, and has one status for every refusal. Its store has both. */
interface ServerWithStore extends Server {
  reservationStore: { reserve(peer: PeerId, address: Multiaddr): { status: string } }
}

export interface RelayOptions {
  teamKey?: Uint8Array | undefined
  isMember?(peerId: string): boolean
  /** Whether peers outside the team get places too. */
  isOpen: boolean
  limits?: typeof LIMITS
}

/** A circuit keeps its dialer's request open, so these include the ones being asked for. */
function circuitsFrom(connections: Connection[]): number {
  return connections.flatMap(({ streams }) => streams.filter(({ protocol }) => protocol === RELAY_V2_HOP_CODEC)).length
}

/** The relay, and the door at which members of its team prove the key. */
export class RelayService implements Admitter {
  readonly keys: Uint8Array[]
  readonly #host: ServiceHost
  readonly #hasMember: (id: string) => boolean
  readonly #limits: typeof LIMITS
  readonly #server: ServerWithStore
  /** How many sessions each member has open, by its id. */
  readonly #members = new Map<string, number>()

  constructor(host: ServiceHost, { teamKey, isMember, isOpen, limits = LIMITS }: RelayOptions) {
    this.#hasMember = isMember ?? ((id) => this.#members.has(id))
    this.keys = relayAdmitter(teamKey).keys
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

  featuresFor(): string[] {
    return []
  }

  async join(session: Session): Promise<void> {
    const count = (change: number): void => {
      const sessions = (this.#members.get(session.remoteId) ?? 0) + change
      if (sessions === 0) this.#members.delete(session.remoteId)
      else this.#members.set(session.remoteId, sessions)
    }
    count(1)
    keepOpen(session, () => count(-1))
  }

  #isMember(peer: PeerId): boolean {
    return this.#hasMember(peer.toString())
  }

  /** Whether the peer may have a place. A member is not held to its address's share, and may displace an outsider. */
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

  /** Its connections are closed, so that it knows that it has no place. */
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
