import type { PeerDiscovery, PeerId, Stream } from '@libp2p/interface'
import type { Registrar } from '@libp2p/interface-internal'
import { type KadDHT, type KadDHTComponents, kadDHT, passthroughMapper } from '@libp2p/kad-dht'
import { peerIdFromString } from '@libp2p/peer-id'
import { CID } from 'multiformats/cid'
import { create as createDigest } from 'multiformats/hashes/digest'
import { RAW } from '../dag/address.js'
import { type Contact, withoutId } from './address.js'
import { DhtRecords } from './dht-records.js'
import type { Host } from './host.js'
import { DHT_PROTOCOL } from './names.js'
import { withTicketAddresses } from './ticket-addresses.js'

const SHA2_256 = 0x12
const QUERY_MS = 10_000
/** How long a provider record lasts. Live providers renew theirs well within this time. */
const RECORD_MS = 30 * 60_000
const MAX_STREAMS = 256
/** Each request has a stream of its own, on which the library would accept 4 MiB. */
const MAX_REQUEST_BYTES = 16 * 1024

/** Left to itself, the library adds a peer some time after it has met it, and a query made meanwhile finds nothing. */
interface RoutingTable {
  size: number
  add(peer: PeerId, options: { signal: AbortSignal }): Promise<void>
  remove(peer: PeerId): Promise<void>
}

type Kad = KadDHT & PeerDiscovery & { routingTable: RoutingTable }

function cidOf(key: Uint8Array): CID {
  return CID.createV1(RAW, createDigest(SHA2_256, key))
}

function limitRequest(stream: Stream, host: Host): void {
  let bytes = 0
  stream.addEventListener('message', ({ data }) => {
    bytes += data.byteLength
    if (bytes <= MAX_REQUEST_BYTES) return
    stream.abort(new Error('the request is too long'))
    host.tellOfLimit(MAX_REQUEST_BYTES, 'bytes in a DHT request', 'its stream is reset')
  })
}

/** Wraps the components to limit the size of requests and the number of records. */
function bounded(parts: KadDHTComponents, host: Host, records: DhtRecords): KadDHTComponents {
  const { registrar } = parts
  const handle: Registrar['handle'] = (protocol, handler, options) =>
    registrar.handle(
      protocol,
      (stream, connection) => {
        limitRequest(stream, host)
        return handler(stream, connection)
      },
      options,
    )
  return Object.create(withTicketAddresses(parts, host), {
    datastore: { value: records },
    registrar: { value: Object.create(registrar, { handle: { value: handle } }) },
  })
}

/** libp2p stores views into Node's buffer pool, so a record of a few bytes would keep 8 KiB for as long as it lasts. */
function storeCopies(datastore: KadDHTComponents['datastore']): void {
  const put = datastore.put.bind(datastore)
  datastore.put = (key, value, options) => put(key, new Uint8Array(value), options)
}

/** Kademlia under our own protocol name, so it never joins a public network. Its keys reveal no model's root. */
export class Dht {
  readonly #host: Host
  readonly #kad: Kad
  readonly #records: DhtRecords

  private constructor(host: Host, kad: KadDHT, records: DhtRecords) {
    this.#records = records
    this.#host = host
    this.#kad = kad as Kad
    host.gonePeers.beforeForgetting = (peer) => this.#forget(peer)
    // libp2p keeps the addresses that a service learns only if the service was there from the start.
    this.#kad.addEventListener('peer', ({ detail }) => {
      this.meet({ id: detail.id.toString(), addresses: detail.multiaddrs }).catch(() => {})
    })
  }

  /** A router stores records and answers queries. Any other peer only asks. */
  static async start(host: Host, isRouter: boolean): Promise<Dht> {
    storeCopies(host.components.datastore as KadDHTComponents['datastore'])
    await host.identify()
    const make = kadDHT({
      protocol: DHT_PROTOCOL,
      clientMode: !isRouter,
      peerInfoMapper: passthroughMapper,
      allowQueryWithZeroPeers: true,
      maxInboundStreams: MAX_STREAMS,
      maxOutboundStreams: MAX_STREAMS,
      reprovide: { validity: RECORD_MS, interval: RECORD_MS / 3, threshold: 0 },
    })
    const records = new DhtRecords(host.node.peerId.toString(), host.tellOfLimit)
    const kad = await host.extend('dht', (parts: KadDHTComponents) => make(bounded(parts, host, records)))
    return new Dht(host, kad, records)
  }

  get routerCount(): number {
    return this.#kad.routingTable.size
  }

  /** Adds a router to the routing table. It rejects if the router has not answered and the table is still empty. */
  async meet({ id, addresses }: Required<Contact>): Promise<void> {
    const peer = peerIdFromString(id)
    await this.#host.node.peerStore.merge(peer, { multiaddrs: addresses })
    await this.#kad.routingTable.add(peer, { signal: this.#signal() })
    if (this.routerCount === 0) throw new Error('no answer')
  }

  async announce(key: Uint8Array): Promise<void> {
    for await (const _ of this.#kad.provide(cidOf(key), { signal: this.#signal() }));
  }

  /** Stops renewing the key's record. The copies that routers hold stay until they expire. */
  withdraw(key: Uint8Array): Promise<void> {
    return this.#kad.cancelReprovide(cidOf(key))
  }

  async *find(key: Uint8Array): AsyncGenerator<Contact> {
    for await (const event of this.#kad.findProviders(cidOf(key), { signal: this.#signal() })) {
      if (event.name !== 'PROVIDER') continue
      for (const { id, multiaddrs } of event.providers)
        yield { id: id.toString(), addresses: multiaddrs.map(withoutId) }
    }
  }

  /** The library fails a whole query if one of the key's providers is not in the peer store. */
  async #forget(peer: PeerId): Promise<void> {
    this.#records.deleteAllOf(peer.toString())
    await this.#kad.routingTable.remove(peer)
  }

  #signal(): AbortSignal {
    const query = new AbortController()
    setTimeout(() => query.abort(), QUERY_MS).unref()
    return query.signal
  }
}
