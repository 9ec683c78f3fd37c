import '../promise-shim.js'
import { isIP } from 'node:net'
import { noise } from '@chainsafe/libp2p-noise'
import { generateKeyPair, generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import type { Connection, Libp2p, PrivateKey, Stream } from '@libp2p/interface'
import { tcp } from '@libp2p/tcp'
import { yamux } from '@libp2p/yamux'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import { errnoOf, messageOf, TensorSwapError } from '../errors.js'
import { type Contact, hostOf, isLoopback, nameOf, resolveName, withoutId } from './address.js'
import type { Link } from './admission.js'
import { LaneListener } from './lane-listener.js'
import { MessageStream } from './message-stream.js'
import { DEFAULT_LANE_PORT, DEFAULT_PORT, PROTOCOL } from './names.js'
import type { WorkerPool } from './worker-pool.js'

const MAX_CONNECTIONS = 2048
/** libp2p's own limits, 5 a second from one IP and 10 at once, turn away the workers of a single host. */
const MAX_HANDSHAKES = 512

export interface HostOptions {
  /** Undefined for all interfaces, on the default port if it is free. */
  listen: Multiaddr[] | undefined
  announce: Multiaddr[]
  lanes: boolean
  lanePort: number | undefined
  /** Without one, the identity is fresh. */
  identitySeed?: Uint8Array
  pool: WorkerPool
  onLink(link: Link): void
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

/** This process on the network: its libp2p node and its lane port. */
export class Host {
  readonly lanes: LaneListener
  readonly #options: HostOptions
  readonly #linkCounts = new Map<Connection, number>()
  #node!: Libp2p

  private constructor(options: HostOptions) {
    this.#options = options
    this.lanes = new LaneListener(options.pool)
  }

  static async start(options: HostOptions): Promise<Host> {
    const host = new Host(options)
    const { identitySeed, listen } = options
    const key = await (identitySeed ? generateKeyPairFromSeed('Ed25519', identitySeed) : generateKeyPair('Ed25519'))
    const everywhere = (port: number): Multiaddr[] => [
      multiaddr(`/ip4/0.0.0.0/tcp/${port}`),
      multiaddr(`/ip6/::/tcp/${port}`),
    ]
    let addresses = everywhere(0)
    try {
      if (listen !== undefined) addresses = (await Promise.all(listen.map(resolveName))).map(([first]) => first)
      if (listen === undefined)
        await host.#listen(key, everywhere(DEFAULT_PORT)).catch(() => host.#listen(key, addresses))
      else await host.#listen(key, addresses)
    } catch (error) {
      throw cannotListen((listen ?? addresses).map(nameOf).join(' and '), error)
    }
    try {
      if (options.lanes) await host.#listenForLanes([...new Set(addresses.map((address) => hostOf(address) ?? ''))])
    } catch (error) {
      await host.stop()
      throw cannotListen(`the lane port ${options.lanePort ?? ''}`.trim(), error)
    }
    return host
  }

  get id(): string {
    return this.#node.peerId.toString()
  }

  /** What others should dial, each with this peer's id. Loopback is left out unless there is nothing else. */
  get addresses(): Multiaddr[] {
    const all = this.#node.getMultiaddrs()
    const isChosen = this.#options.listen?.some(isLoopback) || this.#options.announce.length > 0
    return isChosen || all.every(isLoopback) ? all : all.filter((address) => !isLoopback(address))
  }

  get contact(): Contact {
    return { id: this.id, addresses: this.addresses.map(withoutId) }
  }

  /** Every link has a connection of its own, so that giving up on a link gives up on its connection too. */
  async dial(address: Multiaddr, signal: AbortSignal): Promise<Link> {
    const connection = await this.#node.dial(address, { signal, force: true })
    try {
      return this.#link(await connection.newStream(PROTOCOL, { signal }), connection)
    } catch (error) {
      if (!this.#linkCounts.has(connection)) connection.abort(error as Error)
      throw error
    }
  }

  async stop(): Promise<void> {
    this.lanes.close()
    await this.#node.stop()
  }

  async #listen(privateKey: PrivateKey, listen: Multiaddr[]): Promise<void> {
    const node = await createLibp2p({
      start: false,
      privateKey,
      addresses: { listen: listen.map(String), announce: this.#options.announce.map(String) },
      transports: [tcp()],
      connectionEncrypters: [noise()],
      streamMuxers: [yamux()],
      connectionManager: {
        maxConnections: MAX_CONNECTIONS,
        inboundConnectionThreshold: MAX_HANDSHAKES,
        maxIncomingPendingConnections: MAX_HANDSHAKES,
      },
      // Sessions have their own pings. One late ping of the monitor's would abort a busy connection.
      connectionMonitor: { enabled: false },
    })
    this.#node = node
    await node.handle(PROTOCOL, (stream, connection) => this.#options.onLink(this.#link(stream, connection)))
    await node.start()
  }

  async #listenForLanes([first, ...others]: string[]): Promise<void> {
    const { lanePort, listen } = this.#options
    if (first === undefined) return
    if (lanePort !== undefined) await this.lanes.listen(first, lanePort)
    else await this.lanes.listen(first, DEFAULT_LANE_PORT).catch(() => this.lanes.listen(first, 0))
    for (const host of others) {
      await this.lanes.listen(host, this.lanes.port).catch((error) => {
        // Unless the user named both, a lane that cannot be dialled here is opened from this side instead.
        if (listen !== undefined && lanePort !== undefined) throw error
      })
    }
  }

  #link(raw: Stream, connection: Connection): Link {
    const stream = new MessageStream(raw)
    const count = (change: number): number => {
      const links = (this.#linkCounts.get(connection) ?? 0) + change
      if (links > 0) this.#linkCounts.set(connection, links)
      else this.#linkCounts.delete(connection)
      return links
    }
    count(1)
    void stream.gone.then(() => {
      if (count(-1) === 0) connection.close().catch((error) => connection.abort(error))
    })
    const host = hostOf(connection.remoteAddr) ?? ''
    return {
      stream,
      localId: this.id,
      remoteId: connection.remotePeer.toString(),
      remoteIp: connection.direct && isIP(host) ? host : undefined,
      name: nameOf(connection.remoteAddr),
      isDialer: raw.direction === 'outbound',
    }
  }
}
