import { OriginPlanner } from '../../dist/exchange/origin/planner.js'
import { LEVELS } from '../../dist/exchange/rank.js'
import { SimulatedPeer } from './swarm-simulator-peer.js'

/** A streaming consumer's tensors have this many blocks, and it demands this many tensors ahead. */
const TENSOR_BLOCKS = 4
const TENSORS_AHEAD = 16

/** A member of a provisional swarm. It drives `OriginPlanner` as well, and decides nothing itself. */
export class SimulatedMember extends SimulatedPeer {
  planner
  /** When it had the first tenth of its blocks. */
  frontAt
  #request
  #responses = new Map()
  #known = new Set()
  #hasNews = false
  #wakeAt
  #frontCount = 0
  #demandedCount = 0

  /** `pick` lists the blocks that it wants. `originMbit` is the most that the origin gives it, and 0 with no route. */
  constructor(swarm, { mbit, originMbit, pick, isStreaming }) {
    super(swarm, { role: 'receiver', upMbit: mbit, downMbit: mbit, zone: 0, isDialable: true })
    Object.assign(this, { pick, isStreaming, hasRoute: originMbit > 0 })
    this.#request = swarm.origin.clientFor(this.down, originMbit)
  }

  /** Reads the heads, and then joins. A member with no route is taken to have got them from the others. */
  start() {
    if (!this.hasRoute) return this.#join()
    const response = this.#request(this.swarm.headBytes, () => response.leftBytes === 0 && this.#join())
  }

  exit(how) {
    super.exit(how)
    for (const response of this.#responses.values()) response.abort()
  }

  learn(contacts) {
    super.learn(contacts)
    for (const { id } of contacts) if (id !== this.id) this.#known.add(id)
    this.#hasNews = true
    this.swarm.pollSoon(this)
  }

  demand() {
    if (!this.isStreaming) return super.demand(this.pick)
    const { pick, scheduler } = this
    const isInReach = () => this.#demandedCount < this.#frontCount + TENSORS_AHEAD * TENSOR_BLOCKS
    while (this.#demandedCount < pick.length && isInReach()) {
      const order = this.#demandedCount
      const blocks = pick.slice(order, order + TENSOR_BLOCKS)
      this.#demandedCount += blocks.length
      const rank = { priority: LEVELS.normal, deadline: Number.POSITIVE_INFINITY, order }
      scheduler.demand({ ...rank, blocks, bulk: false }, this.network.now)
    }
  }

  received(source, blocks) {
    super.received(source, blocks)
    while (this.inventory.has[this.pick[this.#frontCount]]) this.#frontCount++
    if (this.#frontCount >= this.pick.length / 10) this.frontAt ??= this.network.now
    if (this.isStreaming) this.demand()
  }

  /** A demand is done. */
  finish() {
    if (!this.isDone && this.#frontCount === this.pick.length) super.finish()
  }

  heardClaims(neighbour, body) {
    this.planner.receive(neighbour, body, this.network.now)
    this.swarm.pollSoon(this)
  }

  startSession(session) {
    super.startSession(session)
    this.planner.addNeighbour(session.neighbour, this.network.now)
    this.swarm.pollSoon(this)
  }

  sessionEnded(session) {
    this.planner.removeNeighbour(session.neighbour)
    super.sessionEnded(session)
  }

  poll() {
    if (this.#hasNews && !this.isGone) this.dialLearned()
    this.#hasNews = false
    super.poll()
    if (this.isGone) return
    const { network, planner } = this
    const pendingPeers = this.plan.dialingCount + Number(this.plan.keptCount > 0 && this.sessions.size === 0)
    for (const action of planner.poll(network.now, { pendingPeers, knownPeers: this.#known.size })) {
      if (action.type === 'send') this.sessions.get(action.neighbour)?.sendClaims(action.body)
      else if (action.type === 'read') this.#read(action.read)
      else this.#end(action.read)
    }
    const { wakeAt } = planner
    if (wakeAt !== undefined && wakeAt !== this.#wakeAt)
      network.after(wakeAt - network.now, () => this.swarm.pollSoon(this))
    this.#wakeAt = wakeAt
  }

  #join() {
    if (this.isGone) return
    const { network, swarm, scheduler } = this
    const { lengths, fileStarts, random } = swarm
    const options = { localId: this.id, lengths, fileStarts, scheduler, random, hasTeam: swarm.peers.length > 1 }
    this.planner = new OriginPlanner(options, network.now)
    this.planner.hasRoute = this.hasRoute
    this.planner.ignoresRanges = swarm.origin.ignoresRanges
    this.startedAt = network.now
    this.adoptManifest()
    swarm.introduce(this)
    this.tick()
  }

  #read(read) {
    const { lengths, fileStarts, origin } = this.swarm
    const { network, planner } = this
    const bytesOf = (first, end) => lengths.subarray(first, end).reduce((sum, length) => sum + length, 0)
    const from = origin.ignoresRanges ? fileStarts.findLast((start) => start <= read.first) : read.first
    let next = read.first
    let heldBytes = -bytesOf(from, read.first)
    const response = this.#request(bytesOf(from, read.end), (bytes) => {
      planner.progressed(read, bytes, network.now)
      const blocks = []
      for (heldBytes += bytes; next < read.end && heldBytes >= lengths[next]; heldBytes -= lengths[next++])
        blocks.push(next)
      if (blocks.length > 0) {
        this.received(planner.source, blocks)
        planner.delivered(read, blocks.length, network.now)
      }
      if (next >= read.end) this.#end(read)
    })
    this.#responses.set(read, response)
  }

  #end(read) {
    this.#responses.get(read).abort()
    this.#responses.delete(read)
    this.planner.ended(read, this.network.now)
    this.swarm.pollSoon(this)
  }
}
