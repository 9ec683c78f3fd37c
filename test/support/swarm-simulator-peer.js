import { LEVELS, UNORDERED } from '../../dist/exchange/rank.js'
import { flagged } from '../../dist/exchange/runs.js'
import { Scheduler } from '../../dist/exchange/scheduler.js'
import { SimulatedContacts } from './swarm-simulator-contacts.js'
import { about, plain } from './swarm-simulator-neighbour.js'

const TICK_MS = 100
const CREDIT_BYTES = 2 ** 28

/** A `share` or a `get`, as in src/swarm/swarm.ts, gossip.ts and departures.ts, around the shipping scheduler. */
export class SimulatedPeer {
  neighbours = new Set()
  banned = new Set()
  sentBytes = 0
  mostNeighbours = 0
  doneAt
  isGone = false
  isSilent = false
  hasFailed = false
  #scheduler
  #suppliers = new Map()
  #manifestFrom
  #asked
  /** Neighbours that want to go and have not been let, those that have, and those that have not let us go. */
  #leaving = new Set()
  #released = new Set()
  #holding

  /** `role` is 'seed', 'receiver', 'liar', whose blocks fail their hash, or 'mute', which claims all and sends none. */
  constructor(swarm, { role, upMbit, downMbit, zone, isDialable }) {
    const { network, lengths, timeoutMs, random } = swarm
    Object.assign(this, { swarm, network, role, zone, isDialable })
    this.up = network.addLink(upMbit)
    this.down = network.addLink(downMbit)
    this.has = new Uint8Array(lengths.length).fill(role === 'seed' ? 1 : 0)
    this.hasManifest = role === 'seed'
    this.isDone = role === 'seed'
    this.contacts = new SimulatedContacts(this)
    this.#scheduler = new Scheduler({ lengths, credit: { limitBytes: CREDIT_BYTES, usedBytes: 0 }, timeoutMs, random })
  }

  get isNeedy() {
    return !this.isDone && (!this.hasManifest || this.neighbours.size === 0 || this.#scheduler.isStarved)
  }

  start() {
    this.startedAt = this.network.now
    this.#tick()
  }

  /** The process ends. If the machine goes with it, nobody is told. */
  exit({ isSilent = false } = {}) {
    if (this.isGone) return
    this.isGone = true
    this.isSilent = isSilent
    for (const neighbour of this.neighbours) isSilent ? neighbour.close() : neighbour.leave()
  }

  join(neighbour) {
    this.neighbours.add(neighbour)
    this.mostNeighbours = Math.max(this.mostNeighbours, this.neighbours.size)
    if (this.hasManifest) neighbour.start()
    if (this.#asked !== undefined) neighbour.send(about('spread', flagged(this.#asked)))
  }

  left(neighbour) {
    for (const set of [this.neighbours, this.#leaving, this.#released]) set.delete(neighbour)
    if (this.isGone) return
    if (this.neighbours.size === 0) this.#asked = undefined
    if (this.#suppliers.delete(neighbour.source)) this.#scheduler.removeSource(neighbour.source)
    if (this.#manifestFrom === neighbour) this.#manifestFrom = undefined
    this.contacts.lost(neighbour.remote, neighbour.wasEvicted)
    this.releasedBy(neighbour)
    this.seekManifest()
    this.swarm.pollSoon(this)
  }

  seekManifest() {
    if (this.hasManifest || this.#manifestFrom !== undefined) return
    this.#manifestFrom = [...this.neighbours].find(({ hasManifest }) => hasManifest)
    this.#manifestFrom?.send(plain('manifestRequest'))
    this.manifestAskedAt = this.network.now
  }

  adopt() {
    this.hasManifest = true
    this.#manifestFrom = undefined
    for (const neighbour of this.neighbours) neighbour.start()
    const rank = { priority: LEVELS.normal, deadline: Number.POSITIVE_INFINITY, order: UNORDERED }
    if (this.role === 'mute') return
    this.#scheduler.demand({ ...rank, blocks: [...this.has.keys()], bulk: true }, this.network.now)
    this.swarm.pollSoon(this)
  }

  addSupplier(neighbour, tier) {
    const source = this.#scheduler.addSource(tier)
    this.#suppliers.set(source, neighbour)
    return source
  }

  gained(source, blocks) {
    this.#scheduler.gained(source, blocks)
    if (blocks.some((block) => !this.has[block])) this.swarm.pollSoon(this)
  }

  asked(asker, blocks) {
    if (!this.isDone) return
    this.#asked ??= new Uint8Array(this.has.length)
    const fresh = blocks.filter((block) => !this.#asked[block])
    for (const block of fresh) this.#asked[block] = 1
    for (const neighbour of this.neighbours) if (neighbour !== asker) neighbour.spread(fresh)
  }

  heard(from, bytes, blocks) {
    if (blocks.length > 0 && from.remote.role === 'liar') {
      this.banned.add(from.remote)
      return from.leave()
    }
    this.#scheduler.heard(from.source, bytes, this.network.now)
    for (const block of blocks) {
      from.movedAt = this.network.now
      this.#scheduler.received(from.source, block, () => true)
      if (!this.has[block]) for (const neighbour of this.neighbours) neighbour.announce([block])
      this.has[block] = 1
      this.swarm.pollSoon(this)
    }
  }

  askedToLeaveBy(neighbour) {
    this.#leaving.add(neighbour)
    this.#reviewDepartures()
  }

  releasedBy(neighbour) {
    if (this.#holding?.delete(neighbour) && this.#holding.size === 0) this.exit()
  }

  poll() {
    if (this.isGone) return
    for (const action of this.#scheduler.poll(this.network.now)) {
      if (action.type === 'done') this.#finish()
      else if (action.type === 'stuck') this.#fail()
      else if (action.type === 'silent') this.#suppliers.get(action.source)?.leave()
      else this.#suppliers.get(action.source)?.request(action)
    }
  }

  #fail() {
    this.hasFailed = true
    this.exit()
  }

  #finish() {
    this.isDone = true
    this.doneAt = this.network.now
    for (const neighbour of this.neighbours) neighbour.announce()
    this.network.after(this.swarm.seedForMs, () => {
      for (const neighbour of this.neighbours) neighbour.send(plain('leaving'))
      this.#holding = new Set([...this.neighbours].filter(({ source }) => !source.hasAll))
      this.network.after(this.#holding.size === 0 ? 0 : this.swarm.timeoutMs, () => this.exit())
    })
  }

  #reviewDepartures() {
    for (const leaver of this.#leaving) {
      if (this.#released.has(leaver) || leaver.source === undefined) continue
      const staying = [...this.neighbours].filter((other) => !this.#leaving.has(other))
      const isOnlySource = (has, block) => has && !this.has[block] && !staying.some(({ source }) => source.has[block])
      if (leaver.source.has.some(isOnlySource)) continue
      this.#released.add(leaver)
      leaver.send(plain('release'))
    }
  }

  #tick() {
    if (this.isGone) return
    const { now } = this.network
    const { timeoutMs } = this.swarm
    this.network.after(TICK_MS, () => this.#tick())
    for (const neighbour of this.neighbours) {
      neighbour.tick(now)
      neighbour.announce()
    }
    if (!this.isDone) this.contacts.tick(now)
    if (now - this.manifestAskedAt > timeoutMs / 2) this.#manifestFrom?.leave()
    if (!this.hasManifest && now - this.startedAt >= timeoutMs) this.#fail()
    this.#reviewDepartures()
    this.#scheduler.tick(now)
    this.swarm.pollSoon(this)
  }
}
