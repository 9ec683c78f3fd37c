import { DialPlan } from '../../dist/exchange/dial-plan.js'
import { Exchange } from '../../dist/exchange/exchange.js'
import { Inventory } from '../../dist/exchange/inventory.js'
import { LEVELS, UNORDERED } from '../../dist/exchange/rank.js'
import { Scheduler } from '../../dist/exchange/scheduler.js'
import { introductionBytes, SimulatedSession } from './swarm-simulator-session.js'

const TICK_MS = 100
const CREDIT_BYTES = 2 ** 28
const DIAL_MS = 10_000
/** TCP, multistream, Noise, yamux, identify, the hellos and the close: an estimate of each direction, in whole packets. */
const SESSION = { bytes: 3000, roundTrips: 5 }
/** The offer, TCP and TLS 1.3 with a pre-shared key. */
const LANE = { bytes: 1200, roundTrips: 2.5 }
/** A SYN and its reset. */
const REFUSED_BYTES = 2 * 66

/** A `share` or a `get`. It drives the machines of src/exchange over the simulated network, and decides nothing itself. */
export class SimulatedPeer {
  banned = new Set()
  sentBytes = 0
  mostNeighbours = 0
  doneAt
  isGone = false
  isSilent = false
  hasFailed = false
  scheduler
  plan
  /** By neighbour. */
  sessions = new Map()
  #suppliers = new Map()
  #hasManifest = false

  /** `role` is 'seed', 'receiver', 'liar', whose blocks fail their hash, or 'mute', which claims all and sends none. */
  constructor(swarm, { role, upMbit, downMbit, zone, isDialable }) {
    const { network, lengths, timeoutMs, random } = swarm
    const id = String(swarm.peers.push(this) - 1)
    Object.assign(this, { swarm, network, role, zone, id, isDone: role === 'seed' })
    this.contact = { id, addresses: isDialable ? [id] : [] }
    this.up = network.addLink(upMbit)
    this.down = network.addLink(downMbit)
    this.inventory = new Inventory(lengths.length)
    if (role === 'seed' || role === 'mute') this.inventory.update([...lengths.keys()], () => true)
    this.exchange = new Exchange({ timeoutMs, random, otherContacts: () => [] }, 0)
    this.scheduler = new Scheduler({ lengths, credit: { limitBytes: CREDIT_BYTES, usedBytes: 0 }, timeoutMs, random })
    const isBanned = (other) => this.banned.has(other)
    const isConnected = (other) => [...this.sessions.keys()].some(({ peerId }) => peerId === other)
    this.plan = new DialPlan({ localId: id, random, isBanned, isConnected })
  }

  get isNeedy() {
    return !this.isDone && (!this.#hasManifest || this.sessions.size === 0 || this.scheduler.isStarved)
  }

  start() {
    this.startedAt = this.network.now
    if (this.role === 'seed') this.adoptManifest()
    else this.dial(this.plan.keep(this.swarm.origin.contact))
    this.tick()
  }

  /** The process ends. If the machine goes with it, nobody is told. */
  exit({ isSilent = false } = {}) {
    if (this.isGone) return
    this.isGone = true
    this.isSilent = isSilent
    for (const session of this.sessions.values()) isSilent ? session.close() : session.leave()
  }

  learn(contacts) {
    for (const contact of contacts) this.plan.learn(contact)
  }

  adoptManifest() {
    const { lengths } = this.swarm
    this.#hasManifest = true
    this.exchange.start({ lengths, inventory: this.inventory, scheduler: this.scheduler })
    for (const session of this.sessions.values()) this.startSession(session)
    if (!this.inventory.isComplete) this.demand()
  }

  demand(blocks = [...this.swarm.lengths.keys()]) {
    const rank = { priority: LEVELS.normal, deadline: Number.POSITIVE_INFINITY, order: UNORDERED }
    this.scheduler.demand({ ...rank, blocks, bulk: true }, this.network.now)
    this.swarm.pollSoon(this)
  }

  heard(session, bytes, blocks) {
    const { neighbour, remote } = session
    const { now } = this.network
    if (blocks.length > 0 && remote.role === 'liar') {
      this.banned.add(remote.id)
      return session.leave()
    }
    neighbour.heard(bytes, now)
    if (blocks.length === 0) return
    neighbour.moved(now)
    this.received(neighbour.source, blocks)
  }

  received(source, blocks) {
    for (const block of blocks) this.scheduler.received(source, block, () => true)
    const change = this.inventory.update(blocks, () => true)
    this.exchange.inventoryChanged(change, this.network.now)
    this.swarm.pollSoon(this)
  }

  sessionEnded({ neighbour, remote, dial, ending }) {
    this.sessions.delete(neighbour)
    if (this.isGone) return
    this.exchange.remove(neighbour)
    if (this.#suppliers.delete(neighbour.source)) this.scheduler.removeSource(neighbour.source)
    if (dial !== undefined) this.plan.ended(dial, remote.id, ending, this.network.now)
    this.#seekManifest()
    this.swarm.pollSoon(this)
  }

  /** Carries out the scheduler's actions. */
  poll() {
    if (this.isGone) return
    for (const action of this.scheduler.poll(this.network.now)) {
      if (action.type === 'done') this.finish()
      else if (action.type === 'stuck') this.#fail()
      else if (action.type === 'silent') this.#suppliers.get(action.source)?.leave()
      else this.#suppliers.get(action.source)?.neighbour.request(action, this.network.now)
    }
    this.act()
  }

  /** Carries out the exchange's actions. */
  act() {
    for (let action = this.exchange.nextAction(); action !== undefined; action = this.exchange.nextAction()) {
      const session = this.sessions.get(action.neighbour)
      if (action.type === 'schedule') this.swarm.pollSoon(this)
      else if (action.type === 'met') this.#seekManifest()
      else if (action.type === 'released') this.exit()
      else if (session === undefined) continue
      else if (action.type === 'send') session.send(action.message)
      else if (action.type === 'upload') session.upload()
      else if (action.type === 'introduce') session.introduce(action.contacts)
      else if (action.type === 'sendManifest') session.sendManifest()
      else if (action.type === 'drop') session.leave()
      else if (action.type === 'evict') this.#sendAway(session)
    }
  }

  #seekManifest() {
    if (!this.#hasManifest) this.exchange.seekManifest()
  }

  #sendAway(session) {
    session.introduce(this.exchange.contactsFor(session.remote.id))
    session.leave('full')
  }

  startSession(session) {
    const source = this.scheduler.addSource(this.swarm.prefersZones && session.remote.zone !== this.zone ? 1 : 0)
    source.roundTripMs = 2 * this.network.delayMs
    this.#suppliers.set(source, session)
    this.exchange.startNeighbour(session.neighbour, source)
  }

  #fail() {
    this.hasFailed = true
    this.exit()
  }

  finish() {
    this.isDone = true
    this.doneAt = this.network.now
    this.network.after(this.swarm.seedForMs, () => {
      this.exchange.askToLeave()
      this.act()
      this.network.after(this.swarm.timeoutMs, () => this.exit())
    })
  }

  tick() {
    if (this.isGone) return
    const { now } = this.network
    this.network.after(TICK_MS, () => this.tick())
    for (const dial of this.plan.takeDue(now, this.isNeedy)) this.dial(dial)
    this.dialLearned()
    for (const session of this.sessions.values()) session.tick(now)
    this.exchange.tick(now, TICK_MS)
    if (!this.#hasManifest && now - this.startedAt >= this.swarm.timeoutMs) this.#fail()
    this.scheduler.tick(now)
    this.swarm.pollSoon(this)
  }

  dialLearned() {
    const count = this.isDone ? 0 : this.exchange.seekPeers(this.plan.dialingCount, this.isNeedy, this.network.now)
    for (const dial of this.plan.takeLearned(count)) this.dial(dial)
  }

  dial(dial) {
    const { network, isNeedy } = this
    const other = this.swarm.peers[dial.contact.id]
    const ms = other.isSilent ? DIAL_MS : 2 * network.delayMs * (other.isGone ? 1 : SESSION.roundTrips)
    network.after(ms, () => {
      if (this.isGone) return
      if (!other.isGone && other.startedAt !== undefined) return this.#connect(dial, other, isNeedy)
      network.spend(this, other, REFUSED_BYTES)
      this.plan.failed(dial, false, this.isNeedy, network.now)
    })
  }

  /** Both ends have had the other's hello. */
  #connect(dial, other, wasNeedy) {
    const { network } = this
    const { now } = network
    this.swarm.dials++
    network.spendBothWays(this, other, SESSION.bytes)
    if (!this.plan.reached(dial, other.id, now)) return
    if (other.banned.has(this.id)) return this.plan.ended(dial, other.id, undefined, now)
    const isNeedy = wasNeedy || other.isNeedy
    const theirs = other.#admit(this, isNeedy)
    const ours = theirs && this.#admit(other, isNeedy)
    if (ours === undefined) {
      const contacts = other.exchange.contactsFor(this.id)
      network.spend(other, this, introductionBytes(contacts))
      this.learn(contacts)
      theirs?.close()
      return this.plan.ended(dial, other.id, 'full', now)
    }
    Object.assign(ours, { twin: theirs, dial })
    theirs.twin = ours
    network.spendBothWays(this, other, LANE.bytes)
    for (const session of [ours, theirs]) {
      session.sendAddresses()
      if (session.peer.#hasManifest) session.peer.startSession(session)
      session.peer.act()
      network.after(2 * network.delayMs * LANE.roundTrips, () => {
        session.hasLane = true
        session.upload()
      })
    }
  }

  #admit(other, isNeedy) {
    const neighbour = this.exchange.add(other.id, isNeedy, this.network.now)
    this.act()
    if (neighbour === undefined) return undefined
    this.sessions.set(neighbour, new SimulatedSession(this, other, neighbour))
    this.mostNeighbours = Math.max(this.mostNeighbours, this.sessions.size)
    return this.sessions.get(neighbour)
  }
}
