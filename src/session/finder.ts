import { setTimeout as sleep } from 'node:timers/promises'
import type { Multiaddr } from '@multiformats/multiaddr'
import { LRUCache } from 'lru-cache'
import { sample } from '../exchange/sample.js'
import { type Contact, causeOf, nameOf, resolveName, withoutId } from '../host/address.js'
import type { Dht } from '../host/dht.js'
import type { Host } from '../host/host.js'
import type { PeerStream } from '../host/peer-stream.js'
import { isSelfDial } from './reach.js'
import { proveTeamToRelay } from './relay-admitter.js'

const MAX_ROUTERS = 16
const MAX_NEARBY = 512
const DIAL_MS = 10_000
const FIRST_JOIN_MS = 250
/** Daemons that start together miss each other at first, so there is no warning until the wait has grown to this. */
const WARN_FROM_MS = 2000
const LAST_JOIN_MS = 30_000
const LAST_JOIN_ALONE_MS = 2000

export interface FinderSettings {
  /** The peers that the user has named. */
  readonly peers: Contact[]
  /** The relays through which this peer can be dialled. */
  readonly via: Multiaddr[]
  readonly mdns: boolean
  readonly waitMs: number
  onWarning(message: string): void
}

/** The ways of finding peers that all of a peer's models share: the DHT and mDNS. */
export class Finder {
  /** Peers that mDNS has found, by id. */
  readonly nearby = new LRUCache<string, Contact>({ max: MAX_NEARBY })
  readonly isRouter: boolean
  readonly #host: Host
  readonly #settings: FinderSettings
  readonly #teamKey: Uint8Array | undefined
  readonly #routers = new LRUCache<string, Required<Contact>>({ max: MAX_ROUTERS })
  #starting: Promise<Dht> | undefined
  #dht: Dht | undefined
  #metCount = 0

  constructor(host: Host, settings: FinderSettings, teamKey: Uint8Array | undefined, isRouter: boolean) {
    this.#host = host
    this.#settings = settings
    this.#teamKey = teamKey
    this.isRouter = isRouter
  }

  /** Whether there is a DHT to ask. */
  get hasRouters(): boolean {
    return this.#routers.size > 0 || (this.#dht?.routerCount ?? 0) > 0
  }

  /** Whether others have an address at which to dial this peer. */
  get isDialable(): boolean {
    return this.#host.addresses.length > 0
  }

  /**
   * Whether a peer may yet be found. Where the user has named routers or turned on mDNS, one may appear at any time.
   */
  mayFindMore(hasAskedDht: boolean): boolean {
    const { mdns, peers } = this.#settings
    return mdns || (this.hasRouters && (peers.length > 0 || !hasAskedDht))
  }

  /** Changes when the DHT has grown or shrunk so much that records may be in the wrong places. */
  get generation(): number {
    return this.#metCount + Math.floor(2 * Math.log2(1 + (this.#dht?.routerCount ?? 0)))
  }

  async start(signal: AbortSignal): Promise<void> {
    const host = this.#host
    const { via, waitMs, onWarning, mdns } = this.#settings
    if (this.isRouter) void this.#keepJoined(await this.dht())
    const teamKey = this.#teamKey
    const proveTeam = teamKey && ((stream: PeerStream) => proveTeamToRelay(stream, teamKey))
    if (via.length > 0) {
      const { Reservation } = await import('../host/relay-client.js')
      await Promise.all(via.map((relay) => Reservation.make(host, relay, { proveTeam, waitMs, onWarning }, signal)))
    }
    if (!mdns) return
    const { startMdns } = await import('../host/mdns.js')
    await startMdns(host, (contact) => this.nearby.set(contact.id, contact))
  }

  /** Notes a peer that has said that it is a router, which means that it answers DHT queries. */
  met(router: Required<Contact>): void {
    if (!this.#routers.has(router.id)) this.#metCount++
    this.#routers.set(router.id, router)
  }

  /** The DHT is loaded at its first use, since most transfers end without needing it. */
  async dht(): Promise<Dht> {
    this.#starting ??= import('../host/dht.js').then(({ Dht }) => Dht.start(this.#host, this.isRouter))
    const dht = await this.#starting
    this.#dht = dht
    // One router is enough to start with. With none, queries find nothing, and are made again later.
    await Promise.any([...this.#routers.values()].map((router) => dht.meet(router))).catch(() => {})
    return dht
  }

  /**
   * A router keeps dialling the named peers, even with no model. libp2p's identify then adds each to the other's table.
   */
  async #keepJoined(dht: Dht): Promise<void> {
    const { node, stopped } = this.#host
    const { peers, via } = this.#settings
    const warned = new Set<string>()
    const warn = (address: Multiaddr, error: unknown): undefined => {
      if (warned.has(`${address}`) || stopped.aborted || isSelfDial(error)) return
      warned.add(`${address}`)
      this.#settings.onWarning(
        `cannot reach ${nameOf(address)}: ${causeOf(error)}; it is dialled again until it answers`,
      )
    }
    for (let waitMs = FIRST_JOIN_MS; !stopped.aborted; waitMs = Math.min(2 * waitMs, LAST_JOIN_MS)) {
      const named = [...peers, ...this.nearby.values()].flatMap(({ addresses }) => addresses).concat(via.map(withoutId))
      const found = await Promise.all(
        named.map((address) => resolveName(address).catch((error) => warn(address, error) ?? [])),
      )
      const connected = new Set(node.getConnections().map(({ remoteAddr }) => `${withoutId(remoteAddr)}`))
      const others = sample(found.flat(), MAX_ROUTERS).filter((address) => !connected.has(`${address}`))
      for (const address of others) {
        node.dial(address, { signal: AbortSignal.timeout(DIAL_MS) }).catch((error) => {
          if (waitMs >= WARN_FROM_MS && dht.routerCount === 0) warn(address, error)
        })
      }
      await sleep(dht.routerCount > 0 ? waitMs : Math.min(waitMs, LAST_JOIN_ALONE_MS), undefined, {
        signal: stopped,
      }).catch(() => {})
    }
  }
}
