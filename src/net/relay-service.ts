// Relaying for others. It is open to anyone who reaches the port, so what it holds for them is counted.
import { type CircuitRelayServerComponents, circuitRelayServer, RELAY_V2_HOP_CODEC } from '@libp2p/circuit-relay-v2'
import type { Connection, ConnectionGater, PeerId } from '@libp2p/interface'
import { hostOf } from './address.js'
import type { ServiceHost } from './services.js'

const MAX_RESERVATIONS = 2048
const MAX_CIRCUITS_PER_ADDRESS = 1024
const MAX_CIRCUITS = 4096
const LIMITS = { reservations: MAX_RESERVATIONS, circuitsPerAddress: MAX_CIRCUITS_PER_ADDRESS, circuits: MAX_CIRCUITS }

/** A circuit keeps its dialer's request open, so these include the ones being asked for. */
function circuitsFrom(connections: Connection[]): number {
  return connections.flatMap(({ streams }) => streams.filter(({ protocol }) => protocol === RELAY_V2_HOP_CODEC)).length
}

export async function serveRelay(host: ServiceHost, limits = LIMITS): Promise<void> {
  const { node } = host
  const refuses = (count: number, limit: number, what: string): boolean => {
    if (count > limit) host.tellOfLimit(limit, what, 'further ones are refused')
    return count > limit
  }
  const denyInboundRelayReservation = (peer: PeerId): boolean => {
    const { reservations } = relay
    if (reservations.has(peer) || reservations.size < limits.reservations) return false
    // The library keeps a reservation for two hours after its peer has gone.
    for (const [holder, { signal }] of [...reservations.entries()]) {
      if (node.getConnections(holder).length > 0) continue
      signal.clear()
      reservations.delete(holder)
    }
    return refuses(reservations.size + 1, limits.reservations, 'reservations at the relay')
  }
  const denyOutboundRelayedConnection = (dialer: PeerId): boolean => {
    const addresses = new Set(node.getConnections(dialer).map(({ remoteAddr }) => hostOf(remoteAddr)))
    const all = node.getConnections()
    const alike = all.filter(({ remoteAddr }) => addresses.has(hostOf(remoteAddr)))
    return (
      refuses(circuitsFrom(alike), limits.circuitsPerAddress, 'relayed circuits from one address') ||
      refuses(circuitsFrom(all), limits.circuits, 'relayed circuits')
    )
  }
  const gater: ConnectionGater = { denyInboundRelayReservation, denyOutboundRelayedConnection }
  const make = circuitRelayServer({
    // With the library's default limit, every circuit would end at 128 KiB or 2 minutes.
    reservations: { applyDefaultLimit: false, maxReservations: limits.reservations },
    maxInboundHopStreams: MAX_CIRCUITS,
    maxOutboundStopStreams: MAX_CIRCUITS,
  })
  const relay = make(
    Object.create(host.components, { connectionGater: { value: gater } }) as CircuitRelayServerComponents,
  )
  await host.extend('relay', () => relay)
}
