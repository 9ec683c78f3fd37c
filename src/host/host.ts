import '../promise-shim.js'
import { randomBytes } from 'node:crypto'
import { setMaxListeners } from 'node:events'
import { isIP } from 'node:net'
import {
  type Connection,
  type Libp2p,
  type PeerId,
  type Stream,
  start,
  stop,
  type Transport,
  type Upgrader,
} from '@libp2p/interface'
import type { TransportManager } from '@libp2p/interface-internal'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { base58btc } from 'multiformats/bases/base58'
import { TensorSwapError } from '../errors.js'
import type { LimitLog } from '../limit-log.js'
import { type Contact, hostOf, isLoopback, isRelayed, nameOf, withoutId } from './address.js'
import type { GonePeers } from './gone-peers.js'
import type { ListenOptions } from './listen.js'
import { PROTOCOL } from './names.js'
import type { PeerStream } from './peer-stream.js'
import { UnadmittedConnections } from './unadmitted-connections.js'

const RELEASE_EVERY_MS = 2000
const MAX_STREAMS_PER_CONNECTION = 32
const MAX_CIRCUITS_TAKEN = 1024

/** libp2p's registry of parts, through which a service finds the others. */
type Components = Record<string, unknown> & { transportManager: TransportManager }

/** Reservations are made through its store, because `listen` leaves a listener behind at each reconnection. */
export interface CircuitTransport extends Transport {
  reservationStore: {
    addRelay(relay: PeerId, type: 'configured'): Promise<unknown>
    hasReservation(relay: PeerId): boolean
  }
}

export interface HostOptions extends ListenOptions {
  /** Whether this peer answers DHT queries. Its hello says so to every peer that dials it. */
  isRouter: boolean
  /** It is given each stream of TensorSwap's protocol that another peer opens. */
  onStream(stream: PeerStream): void
  tellOfLimit?: LimitLog
}

/** The entry point of this folder: the libp2p node. The DHT, mDNS and relays are added to it when first needed. */
export class Host {
  readonly unadmitted: UnadmittedConnections
  readonly tellOfLimit: LimitLog
  /** This peer's reservations at relays, each with the address that others dial. */
  readonly reservations: { readonly address: Multiaddr | undefined }[] = []
  node!: Libp2p
  gonePeers!: GonePeers
  readonly #options: HostOptions
  readonly #stopping = new AbortController()
  /** Set only for a host that has no node. */
  #offlineId: string | undefined
  #identifying: Promise<void> | undefined
  #circuits: Promise<CircuitTransport> | undefined

  private constructor(options: HostOptions) {
    this.#options = options
    this.tellOfLimit = options.tellOfLimit ?? (() => {})
    this.unadmitted = new UnadmittedConnections(this.tellOfLimit)
    setMaxListeners(0, this.stopped)
  }

  static async start(options: HostOptions): Promise<Host> {
    const host = new Host(options)
    const { listenOn } = await import('./listen.js')
    await listenOn(host, options, (node, gonePeers) => {
      host.node = node
      host.gonePeers = gonePeers
      // libp2p's own limit resets streams without a warning, so it is set above ours.
      const terms = { runOnLimitedConnection: true, maxInboundStreams: 2 * MAX_STREAMS_PER_CONNECTION }
      return node.handle(PROTOCOL, (stream, connection) => host.#accept(stream, connection), terms)
    })
    return host
  }

  /** A host for a peer that will meet no other. It loads no libp2p and opens no port, so it has an id and no address. */
  static offline(options: HostOptions): Host {
    const host = new Host(options)
    host.#offlineId = base58btc.baseEncode(randomBytes(32))
    return host
  }

  get id(): string {
    return this.#offlineId ?? this.node.peerId.toString()
  }

  get components(): Components {
    return (this.node as Libp2p & { components: Components }).components
  }

  get stopped(): AbortSignal {
    return this.#stopping.signal
  }

  /**
   * The addresses that others should dial, with this peer's id. Loopback ones count only if chosen or if there is no
   * other.
   */
  get addresses(): Multiaddr[] {
    if (this.#offlineId !== undefined) return []
    const all = this.node.getMultiaddrs().filter((address) => !isRelayed(address))
    const isChosen = this.#options.listen?.some(isLoopback) || this.#options.announce.length > 0
    return [
      ...(isChosen || all.every(isLoopback) ? all : all.filter((address) => !isLoopback(address))),
      ...this.reservations.map(({ address }) => multiaddr(`${address}/p2p/${this.id}`)),
    ]
  }

  get contact(): Contact {
    return { id: this.id, addresses: this.addresses.map(withoutId) }
  }

  /**
   * Always makes a new connection, so that dialling again replaces a dead one. An address through a relay needs the
   * `id`.
   */
  async connect(address: Multiaddr, signal: AbortSignal, id?: string): Promise<Connection> {
    if (!isRelayed(address)) return this.node.dial(address, { signal, force: true })
    if (id === undefined) throw new Error("an address through a relay must end in the peer's id")
    const upgrader = this.components.upgrader as Upgrader
    // libp2p's own dial would take any connection to that id that is open or being made.
    return (await this.circuits()).dial(multiaddr(`${address}/p2p/${id}`), { signal, upgrader })
  }

  /** The connection closes once the stream is released. If this fails, the caller must close the connection. */
  async openStream(connection: Connection, signal: AbortSignal): Promise<PeerStream> {
    return this.#describe(await connection.newStream(PROTOCOL, { signal, runOnLimitedConnection: true }), connection)
  }

  /**
   * Starts one of libp2p's optional services, which then stops with the node. They are added to a running node, because
   * loading them all would slow every start.
   */
  async extend<Needs, Service>(name: string, make: (components: Needs) => Service): Promise<Service> {
    const service = make(this.components as Needs)
    this.components[name] = service
    await start(service)
    if (!this.stopped.aborted) return service
    await stop(service)
    throw new TensorSwapError('CLOSED', 'the peer has been stopped')
  }

  /** Starts libp2p's identify and ping, which its other services and other IPFS nodes expect. */
  identify(): Promise<void> {
    this.#identifying ??= (async () => {
      const [{ identify }, { ping }] = await Promise.all([import('@libp2p/identify'), import('@libp2p/ping')])
      await Promise.all([this.extend('identify', identify()), this.extend('ping', ping())])
    })()
    return this.#identifying
  }

  /** Starts the transport that dials through relays, and is dialled through them. */
  circuits(): Promise<CircuitTransport> {
    this.#circuits ??= import('@libp2p/circuit-relay-v2').then(async ({ circuitRelayTransport }) => {
      const make = circuitRelayTransport({ maxInboundStopStreams: MAX_CIRCUITS_TAKEN })
      const transport = await this.extend('circuits', make)
      this.components.transportManager.add(transport)
      return transport as CircuitTransport
    })
    return this.#circuits
  }

  async stop(): Promise<void> {
    this.#stopping.abort()
    this.#options.laneListener?.close()
    if (this.#offlineId === undefined) await this.node.stop()
  }

  /**
   * The DHT and relays use any open connection to a peer, so a connection is closed only once their streams have ended.
   */
  #closeWhenIdle(connection: Connection): void {
    if (connection.status !== 'open') return
    const isInUse = connection.streams.some(({ status }) => status === 'open')
    if (isInUse) setTimeout(() => this.#closeWhenIdle(connection), RELEASE_EVERY_MS).unref()
    else connection.close().catch((error) => connection.abort(error))
  }

  #accept(stream: Stream, connection: Connection): void {
    if (connection.streams.filter(({ protocol }) => protocol === PROTOCOL).length <= MAX_STREAMS_PER_CONNECTION) {
      this.#options.onStream(this.#describe(stream, connection))
      return
    }
    stream.abort(new Error('there are too many streams'))
    this.tellOfLimit(MAX_STREAMS_PER_CONNECTION, 'streams on one connection', 'further ones are reset')
  }

  #describe(raw: Stream, connection: Connection): PeerStream {
    const gone = Promise.withResolvers<void>()
    void gone.promise.then(() => this.#closeWhenIdle(connection))
    const host = hostOf(connection.remoteAddr) ?? ''
    const { limits } = connection
    return {
      raw,
      release: gone.resolve,
      localId: this.id,
      remoteId: connection.remotePeer.toString(),
      remoteIp: !isRelayed(connection.remoteAddr) && isIP(host) ? host : undefined,
      name: nameOf(connection.remoteAddr),
      isDialer: raw.direction === 'outbound',
      isRouter: this.#options.isRouter,
      admitted: () => this.unadmitted.admitted(connection, gone.promise),
      cap: limits && { bytes: limits.bytes === undefined ? undefined : Number(limits.bytes), seconds: limits.seconds },
    }
  }
}
