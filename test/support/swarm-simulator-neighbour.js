import { BLOCK_BYTES } from '../../dist/dag/cut.js'
import { News } from '../../dist/exchange/news.js'
import { encodeRuns, flagged } from '../../dist/exchange/runs.js'
import { SendQueue } from '../../dist/exchange/send-queue.js'
import { wireBytes } from './swarm-simulator-network.js'

const PING_EVERY_MS = 5000
const HEARD_EVERY_MS = 50
/** Two sends in a lane and one in the socket's buffer. No cancel reaches these. */
const COMMITTED_BLOCKS = 3
/** A block's CID and size in its parent node. */
const MANIFEST_BYTES_PER_BLOCK = 52

/** A message about blocks. It is encoded once, for its size, however many are sent it. */
export function about(type, blocks) {
  return { type, blocks, bytes: wireBytes({ [type]: { runs: encodeRuns(blocks) } }) }
}

export function plain(type, value = true) {
  return { type, bytes: wireBytes({ [type]: value }) }
}

/** One end of a session, as in src/swarm/model-session.ts and uploader.ts. It is also the flow of blocks to the other end. */
export class SimulatedNeighbour {
  /** The other end. */
  twin
  source
  isOpen = true
  hasManifest = false
  hasLane = false
  unsentBytes = 0
  grantedBytes = 0
  #news = new News()
  #queue
  #committed = []
  #headBytes = 0
  #unheardBytes = 0
  #heardAt = 0
  #early = []
  #pingedAt = Number.NEGATIVE_INFINITY

  constructor(peer, remote) {
    this.peer = peer
    this.remote = remote
    this.network = peer.network
    this.up = peer.up
    this.down = remote.down
    this.#queue = new SendQueue(peer.swarm.lengths)
    this.joinedAt = this.network.now
    this.movedAt = this.network.now
  }

  get standing() {
    const { now } = this.network
    const isSpent = this.peer.isDone && this.source.hasAll
    return { ageMs: now - this.joinedAt, idleMs: now - this.movedAt, isSpent }
  }

  send(message) {
    if (!this.isOpen) return
    this.network.spend(this.peer, this.remote, message.bytes)
    this.network.after(this.network.delayMs, () => this.twin.receive(message))
  }

  announce(gained = []) {
    if (this.source === undefined) return
    this.#news.add(gained)
    const blocks = this.peer.isDone ? this.#news.takeAll() : this.#news.takeDue(this.network.now, this.source.has)
    if (blocks.length > 0) this.send(about('have', blocks))
  }

  spread(asked) {
    const blocks = asked.filter((block) => !this.source.has[block])
    if (blocks.length > 0) this.send(about('spread', blocks))
  }

  start() {
    const { peer, remote } = this
    this.source = peer.addSupplier(this, peer.swarm.prefersZones && remote.zone !== peer.zone ? 1 : 0)
    this.source.roundTripMs = 2 * this.network.delayMs
    this.send(about('have', flagged(peer.role === 'mute' ? peer.has.map(() => 1) : peer.has)))
    for (const message of this.#early.splice(0)) this.receive(message)
  }

  request(request) {
    if (request.type === 'cancel') return this.send(about('cancel', request.blocks))
    const { blocks, priority, order } = request.want
    const bytes = wireBytes({ want: { runs: encodeRuns(blocks), priority, order } })
    this.send({ type: 'want', want: request.want, bytes })
  }

  tick(now) {
    if (now - this.#pingedAt <= PING_EVERY_MS) return
    this.#pingedAt = now
    this.send(plain('ping', 1))
  }

  leave() {
    this.send(plain('goodbye', { reason: 'it no longer has the model open' }))
    this.close()
  }

  close() {
    if (!this.isOpen) return
    this.isOpen = false
    this.unsentBytes = 0
    this.peer.left(this)
  }

  receive(message) {
    if (!this.isOpen) return
    const { peer } = this
    const { type, blocks } = message
    if (type === 'ping') this.send(plain('pong', 1))
    else if (type === 'goodbye') {
      this.wasEvicted = message.isEviction
      this.close()
    } else if (type === 'peers') peer.contacts.learn(message.peers)
    else if (type === 'morePeers') this.send(peer.contacts.introductions(this.remote))
    else if (type === 'manifestPart') peer.adopt()
    else if (type === 'leaving') peer.askedToLeaveBy(this)
    else if (type === 'release') peer.releasedBy(this)
    else if (this.source === undefined) this.#early.push(message)
    else if (type === 'have') peer.gained(this.source, blocks)
    else if (type === 'spread') for (const block of blocks) this.source.spread.add(block)
    else if (type === 'cancel') this.#queue.cancel(blocks)
    else if (type === 'want') {
      peer.asked(this, message.want.blocks)
      this.#queue.add(message.want, this.network.now)
      this.pump()
    } else if (type === 'manifestRequest') {
      const entries = [new Uint8Array(MANIFEST_BYTES_PER_BLOCK * peer.has.length)]
      this.send(plain('manifestPart', { entries, last: true }))
    }
    if (type !== 'have' || this.hasManifest) return
    this.hasManifest = true
    peer.seekManifest()
  }

  pump() {
    if (!this.isOpen || !this.hasLane || this.peer.role === 'mute') return
    while (this.#queue.size > 0 && this.#committed.length < COMMITTED_BLOCKS) {
      this.#committed.push(...this.#queue.take(BLOCK_BYTES, this.network.now))
      this.unsentBytes += BLOCK_BYTES
      this.network.start(this)
    }
  }

  moved(bytes) {
    const { network, peer, twin } = this
    peer.sentBytes += bytes
    if (peer.zone !== this.remote.zone) peer.swarm.crossZoneBytes += bytes
    this.unsentBytes -= bytes
    this.#headBytes += bytes
    this.#unheardBytes += bytes
    if (this.#headBytes < BLOCK_BYTES && network.now - this.#heardAt <= HEARD_EVERY_MS) return
    const blocks = this.#committed.splice(0, Math.floor(this.#headBytes / BLOCK_BYTES))
    const heardBytes = this.#unheardBytes
    this.#headBytes %= BLOCK_BYTES
    this.#unheardBytes = 0
    this.#heardAt = network.now
    if (blocks.length > 0) this.movedAt = network.now
    network.after(network.delayMs, () => twin.isOpen && twin.peer.heard(twin, heardBytes, blocks))
    this.pump()
  }
}
