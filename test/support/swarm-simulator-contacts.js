import { dialsWanted, MAX_PEERS_TOLD, makeRoom, retryMs, SEEK_EVERY_MS } from '../../dist/exchange/neighbours.js'
import { plain, SimulatedNeighbour } from './swarm-simulator-neighbour.js'

/** TCP, multistream, Noise, yamux, identify, the hellos and the close: an estimate of each direction, in whole packets. */
const SESSION = { bytes: 3000, roundTrips: 5 }
/** The offer, TCP and TLS 1.3 with a pre-shared key. */
const LANE = { bytes: 1200, roundTrips: 2.5 }
const DIAL_MS = 10_000
const REDIAL_MS = 2000
const MAX_LEARNED = 512
/** An Ed25519 peer id with two IPv4 addresses. */
const CONTACT = { id: new Uint8Array(38), addresses: [new Uint8Array(8), new Uint8Array(8)] }

/** Whom a peer dials and lets in, as in src/session/contacts.ts and gossip.ts. */
export class SimulatedContacts {
  #peer
  #network
  #learned = new Set()
  #dialing = new Set()
  #soughtAt = 0
  #failures = 0
  /** When the ticket's peer was last lost, and how long to wait if needy and if not. */
  #retry = { from: 0, needyMs: 0, fedMs: 0 }

  constructor(peer) {
    this.#peer = peer
    this.#network = peer.network
  }

  learn(peers) {
    for (const peer of peers)
      if (this.#learned.size < MAX_LEARNED && peer !== this.#peer.swarm.origin) this.#learned.add(peer)
  }

  /** A message that tells of some neighbours, picked at random. */
  introductions(to) {
    const known = [...this.#peer.neighbours].map(({ remote }) => remote).filter((p) => p !== to && p.isDialable)
    const peers = []
    while (known.length > 0 && peers.length < MAX_PEERS_TOLD) peers.push(...known.splice(this.#below(known.length), 1))
    return { ...plain('peers', { peers: peers.map(() => CONTACT) }), peers }
  }

  /** Called while the peer wants blocks. */
  tick(now) {
    const peer = this.#peer
    const { from, needyMs, fedMs } = this.#retry
    if (now >= from + (peer.isNeedy ? needyMs : fedMs)) this.#dial(peer.swarm.origin)
    const wanted = () => dialsWanted(peer.neighbours.size + this.#dialing.size, peer.isNeedy)
    const learned = wanted() > 0 ? [...this.#learned] : []
    while (learned.length > 0 && wanted() > 0) {
      const [other] = learned.splice(this.#below(learned.length), 1)
      this.#learned.delete(other)
      this.#dial(other)
    }
    if (now - this.#soughtAt < SEEK_EVERY_MS || !(peer.isNeedy || wanted() > 0)) return
    this.#soughtAt = now
    const neighbours = [...peer.neighbours]
    neighbours[this.#below(neighbours.length)]?.send(plain('morePeers'))
  }

  /** A session with `other` has ended, or none could be had. */
  lost(other, wasFull) {
    const { origin, random } = this.#peer.swarm
    if (other !== origin) return
    const wait = (isNeedy) => (wasFull ? retryMs(this.#failures, isNeedy, random) : REDIAL_MS * (0.5 + random()))
    if (wasFull) this.#failures++
    this.#retry = { from: this.#network.now, needyMs: wait(true), fedMs: wait(false) }
  }

  #below(count) {
    return Math.floor(this.#peer.swarm.random() * count)
  }

  #isConnected(other) {
    return [...this.#peer.neighbours].some(({ remote }) => remote === other)
  }

  #dial(other) {
    const [peer, network] = [this.#peer, this.#network]
    if (this.#dialing.has(other) || this.#isConnected(other) || peer.banned.has(other)) return
    this.#dialing.add(other)
    const { isNeedy } = peer
    const ms = other.isSilent ? DIAL_MS : 2 * network.delayMs * (other.isGone ? 1 : SESSION.roundTrips)
    network.after(ms, () => {
      this.#dialing.delete(other)
      if (peer.isGone) return
      if (other.isGone) {
        network.spend(peer, other, 2 * 66)
        this.lost(other, false)
      } else this.#knock(other, isNeedy)
    })
  }

  #knock(other, isNeedy) {
    const peer = this.#peer
    peer.swarm.dials++
    this.#spendBothWays(other, SESSION.bytes)
    if (this.#isConnected(other) || other.contacts.#isConnected(peer) || other.banned.has(peer)) return
    const told = other.contacts.introductions(peer)
    this.#network.spend(other, peer, told.bytes)
    this.learn(told.peers)
    const isEitherNeedy = isNeedy || other.isNeedy
    if (!other.contacts.#admits(isEitherNeedy) || !this.#admits(isEitherNeedy)) return this.lost(other, true)
    if (other === peer.swarm.origin) this.#failures = 0
    const ends = [new SimulatedNeighbour(peer, other), new SimulatedNeighbour(other, peer)]
    for (const [index, end] of ends.entries()) {
      end.twin = ends[1 - index]
      end.send(plain('here', CONTACT))
      end.peer.join(end)
      this.#network.after(2 * this.#network.delayMs * LANE.roundTrips, () => {
        end.hasLane = true
        end.pump()
      })
    }
    this.#spendBothWays(other, LANE.bytes)
  }

  #admits(isNeedy) {
    const { admit, evict } = makeRoom([...this.#peer.neighbours], ({ standing }) => standing, isNeedy)
    if (evict !== undefined) {
      evict.send(this.introductions(evict.remote))
      evict.send({
        ...plain('goodbye', { reason: 'it has all the neighbours that it takes', full: true }),
        isEviction: true,
      })
      evict.close()
    }
    return admit
  }

  #spendBothWays(other, bytes) {
    this.#network.spend(this.#peer, other, bytes)
    this.#network.spend(other, this.#peer, bytes)
  }
}
