// Makes the libp2p node, and binds its port and the lane port.

import { once } from 'node:events'
import { type AddressInfo, createServer } from 'node:net'
import { generateKeyPair, generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import type { Libp2p } from '@libp2p/interface'
import { tcp } from '@libp2p/tcp'
import { yamux } from '@libp2p/yamux'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import { errnoOf, messageOf, TensorSwapError } from '../errors.js'
import type { LimitLog } from '../limit-log.js'
import { hostOf, MAX_ADDRESS_BYTES, nameOf, portOf, resolveName } from './address.js'
import { GonePeers } from './gone-peers.js'
import { DEFAULT_LANE_PORT, DEFAULT_PORT } from './names.js'
import { noise } from './noise.js'
import type { UnadmittedConnections } from './unadmitted-connections.js'

const MAX_CONNECTIONS = 8192

/** The parts of the host that limit inbound connections. */
interface ConnectionLimits {
  unadmitted: UnadmittedConnections
  tellOfLimit: LimitLog
}

/** What the host needs of the lane listener to bind it to the same interfaces as libp2p. */
export interface LaneServer {
  readonly port: number
  listen(host: string, port: number): Promise<void>
  close(): void
}

/** Lets a peer that may choose its port come back on the one that it had. */
export interface PortMemory {
  /** They are tried in this order, before any other port. */
  earlier: number[]
  remember(port: number): Promise<void>
}

export interface ListenOptions {
  /** The seed of the peer's key. Without one, a new identity is made. */
  identitySeed?: Uint8Array
  /** If it is undefined, the host listens on all interfaces, and on the default port if that is free. */
  listen: Multiaddr[] | undefined
  announce: Multiaddr[]
  ports?: PortMemory
  /** Without one there is no lane port. The host closes it when it stops. */
  laneListener?: LaneServer
  lanePort: number | undefined
}

function cannotListen(where: string, error: unknown): TensorSwapError {
  const causes: Record<string, string> = {
    EADDRINUSE: 'the port is taken',
    EADDRNOTAVAIL: 'this machine has no such address',
    EACCES: 'permission denied',
  }
  const code = errnoOf(error) ?? /\bE[A-Z]{4,}\b/.exec(messageOf(error))?.[0]
  const message = `cannot listen on ${where}: ${causes[code ?? ''] ?? code ?? messageOf(error)}`
  return new TensorSwapError('ADDRESS_UNAVAILABLE', message, { cause: error })
}

function everywhere(port: number): Multiaddr[] {
  return [multiaddr(`/ip4/0.0.0.0/tcp/${port}`), multiaddr(`/ip6/::/tcp/${port}`)]
}

function withPort(address: Multiaddr, port: number): Multiaddr {
  return multiaddr(String(address).replace(/\/tcp\/0(?=\/|$)/, `/tcp/${port}`))
}

async function freePort([address]: Multiaddr[]): Promise<number> {
  const server = createServer()
  await once(server.listen(0, address && hostOf(address)), 'listening')
  const { port } = server.address() as AddressInfo
  await once(server.close(), 'close')
  return port
}

/** The node's own list has the announced addresses in place of these, if there are any. */
function boundAddresses(node: Libp2p): Multiaddr[] {
  type Parts = { components: { transportManager: { getAddrs(): Multiaddr[] } } }
  return (node as Libp2p & Parts).components.transportManager.getAddrs()
}

async function listenForLanes(lanes: LaneServer, [first, ...others]: string[], options: ListenOptions): Promise<void> {
  const { lanePort, listen } = options
  if (first === undefined) return
  if (lanePort !== undefined) await lanes.listen(first, lanePort)
  else await lanes.listen(first, DEFAULT_LANE_PORT).catch(() => lanes.listen(first, 0))
  for (const host of others) {
    await lanes.listen(host, lanes.port).catch((error) => {
      // This is an error only if the user named the address and the port. Otherwise this side dials such lanes itself.
      if (listen !== undefined && lanePort !== undefined) throw error
    })
  }
}

/**
 * `prepare` is given the node before it listens. If a preferred port is taken, it is called again with another node.
 */
export async function listenOn(
  { unadmitted, tellOfLimit }: ConnectionLimits,
  options: ListenOptions,
  prepare: (node: Libp2p, gonePeers: GonePeers) => Promise<void>,
): Promise<void> {
  const { listen, announce, laneListener, identitySeed, ports } = options
  const privateKey = await (identitySeed
    ? generateKeyPairFromSeed('Ed25519', identitySeed)
    : generateKeyPair('Ed25519'))
  const start = async (addresses: Multiaddr[]): Promise<Libp2p> => {
    const node = await createLibp2p({
      start: false,
      privateKey,
      addresses: { listen: addresses.map(String), announce: announce.map(String) },
      transports: [tcp()],
      connectionEncrypters: [noise()],
      streamMuxers: [yamux()],
      connectionManager: {
        maxConnections: MAX_CONNECTIONS,
        // These two limits silently refuse the newest connection. `UnadmittedConnections` closes the oldest instead.
        inboundConnectionThreshold: Number.MAX_SAFE_INTEGER,
        maxIncomingPendingConnections: Number.MAX_SAFE_INTEGER,
      },
      connectionGater: {
        denyInboundConnection: (socket) => {
          unadmitted.accepted(socket)
          return false
        },
        filterMultiaddrForPeer: (_, address) => address.bytes.length <= MAX_ADDRESS_BYTES,
      },
      // Sessions have their own pings. One late ping of the monitor's would abort a busy connection.
      connectionMonitor: { enabled: false },
    })
    node.addEventListener('connection:open', () => {
      if (node.getConnections().length >= MAX_CONNECTIONS)
        tellOfLimit(MAX_CONNECTIONS, 'connections', 'further ones are closed')
    })
    await prepare(node, new GonePeers(node))
    await node.start()
    return node
  }
  let addresses = listen ?? everywhere(0)
  let node: Libp2p | undefined
  const mayChoose = addresses.length > 0 && addresses.every((address) => portOf(address) === 0)
  try {
    if (listen !== undefined) addresses = (await Promise.all(listen.map(resolveName))).map(([first]) => first)
    const tryPort = (port: number): Promise<Libp2p | undefined> =>
      start(addresses.map((address) => withPort(address, port))).catch(() => undefined)
    const preferred = mayChoose ? new Set([...(ports?.earlier ?? []), ...(listen ? [] : [DEFAULT_PORT])]) : []
    for (const port of preferred) node ??= await tryPort(port)
    // With port 0 each address would get a port of its own, and only one is remembered.
    if (ports && mayChoose && addresses.length > 1) node ??= await freePort(addresses).then(tryPort)
    node ??= await start(addresses)
  } catch (error) {
    throw cannotListen((listen ?? addresses).map(nameOf).join(' and '), error)
  }
  const [bound] = boundAddresses(node)
  if (mayChoose && bound) await ports?.remember(portOf(bound))
  try {
    const hosts = new Set(addresses.map((address) => hostOf(address) ?? ''))
    if (laneListener) await listenForLanes(laneListener, [...hosts], options)
  } catch (error) {
    laneListener?.close()
    await node.stop()
    throw cannotListen(`the lane port ${options.lanePort ?? ''}`.trim(), error)
  }
}
