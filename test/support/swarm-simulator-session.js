import { BLOCK_BYTES } from '../../dist/dag/cut.js'
import { decodeRuns } from '../../dist/exchange/runs.js'
import { GoodbyeMessage, HeartbeatMessage, PeersMessage } from '../../dist/session/wire.js'
import { ExchangeMessage, ManifestMessage, OriginMessage } from '../../dist/swarm/wire.js'
import { wireBytes } from './swarm-simulator-network.js'

const PING_EVERY_MS = 5000
const HEARD_EVERY_MS = 50
/** Two sends in a lane and one in the socket's buffer. A cancel comes too late for these. */
const COMMITTED_BYTES = 3 * BLOCK_BYTES
const DIGEST_BYTES = 32
/** A block's CID and size in its parent node. */
const MANIFEST_BYTES_PER_BLOCK = 52
/** An Ed25519 peer id with two IPv4 addresses. */
const CONTACT = { id: new Uint8Array(38), addresses: [new Uint8Array(8), new Uint8Array(8)] }

export function introductionBytes(contacts) {
  return wireBytes(PeersMessage, { peers: { peers: contacts.map(() => CONTACT) } })
}

/** One end of a session: the stream that carries its messages, and the lane that carries its blocks as a flow. */
export class SimulatedSession {
  /** The other end. */
  twin
  /** How it ended, for the dial plan. */
  ending
  isOpen = true
  hasLane = false
  unsentBytes = 0
  grantedBytes = 0
  #committed = []
  #headBytes = 0
  #unheardBytes = 0
  #heardAt = 0
  #pingedAt = Number.NEGATIVE_INFINITY

  constructor(peer, remote, neighbour) {
    Object.assign(this, { peer, remote, neighbour, network: peer.network, up: peer.up, down: remote.down })
  }

  send(message) {
    const [[kind, body]] = Object.entries(message)
    const bytes = kind === 'have' && this.peer.planner ? this.#vouchBytes(body) : wireBytes(ExchangeMessage, message)
    this.#post(bytes, ({ peer, neighbour }) => peer.exchange.receive(neighbour, kind, body, this.network.now))
  }

  sendClaims(claims) {
    this.peer.swarm.claimMessages++
    this.#post(wireBytes(OriginMessage, { claims }), ({ peer, neighbour }) => peer.heardClaims(neighbour, claims))
  }

  sendAddresses() {
    this.#post(wireBytes(HeartbeatMessage, { here: CONTACT }), ({ peer, neighbour }) =>
      peer.exchange.located(neighbour, this.peer.contact),
    )
  }

  introduce(contacts) {
    if (contacts.length > 0) this.#post(introductionBytes(contacts), ({ peer }) => peer.learn(contacts))
  }

  sendManifest() {
    const entries = [new Uint8Array(MANIFEST_BYTES_PER_BLOCK * this.peer.swarm.lengths.length)]
    this.#post(wireBytes(ManifestMessage, { manifestPart: { entries, last: true } }), ({ peer }) =>
      peer.adoptManifest(),
    )
  }

  tick(now) {
    if (now - this.#pingedAt <= PING_EVERY_MS) return
    this.#pingedAt = now
    const bytes = wireBytes(HeartbeatMessage, { ping: 1 })
    this.#post(bytes, (twin) => twin.#post(bytes, () => {}))
  }

  leave(ending) {
    const goodbye = { reason: 'it no longer has the model open' }
    this.#post(wireBytes(GoodbyeMessage, { goodbye }), (twin) => {
      twin.ending = ending
      twin.close()
    })
    this.close()
  }

  close() {
    if (!this.isOpen) return
    this.isOpen = false
    this.unsentBytes = 0
    this.peer.sessionEnded(this)
  }

  upload() {
    if (!this.isOpen || !this.hasLane || this.peer.role === 'mute') return
    while (this.neighbour.hasUploads && this.#headBytes + this.unsentBytes < COMMITTED_BYTES) {
      for (const block of this.neighbour.takeUploads(BLOCK_BYTES, this.network.now)) {
        this.#committed.push(block)
        this.unsentBytes += this.peer.swarm.lengths[block]
      }
      this.network.start(this)
    }
  }

  /** The network has carried so many bytes of the flow. */
  moved(bytes) {
    const { network, peer } = this
    peer.sentBytes += bytes
    if (peer.zone !== this.remote.zone) peer.swarm.crossZoneBytes += bytes
    this.unsentBytes -= bytes
    this.#headBytes += bytes
    this.#unheardBytes += bytes
    const blocks = []
    while (this.#headBytes >= peer.swarm.lengths[this.#committed[0]]) {
      blocks.push(this.#committed.shift())
      this.#headBytes -= peer.swarm.lengths[blocks.at(-1)]
    }
    if (blocks.length === 0 && network.now - this.#heardAt <= HEARD_EVERY_MS) return
    const heardBytes = this.#unheardBytes
    this.#unheardBytes = 0
    this.#heardAt = network.now
    if (blocks.length > 0) this.neighbour.moved(network.now)
    this.#post(0, (twin) => twin.peer.heard(twin, heardBytes, blocks))
    this.upload()
  }

  /** In a provisional swarm a have carries the hash of each block. */
  #vouchBytes({ runs }) {
    const digests = new Uint8Array(DIGEST_BYTES * decodeRuns(runs, this.peer.swarm.lengths.length).length)
    return wireBytes(OriginMessage, { vouch: { runs, digests } })
  }

  /** Spends control bytes, and calls `arrive` with the other end once they are there. */
  #post(bytes, arrive) {
    if (!this.isOpen) return
    this.network.spend(this.peer, this.remote, bytes)
    this.network.after(this.network.delayMs, () => {
      if (!this.twin.isOpen) return
      arrive(this.twin)
      this.remote.act()
    })
  }
}
