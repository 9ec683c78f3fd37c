import { BLOCK_BYTES } from '../dag/cut.js'
import type { BlockList, Demand } from './demand.js'
import type { Ledger } from './ledger.js'
import { type Flight, type Source, STALL_MS, UNHEALTHY_TIER } from './source.js'

/** How many blocks of a demand, or whole demands, may be passed over in search of one that can be asked for. */
const LOOKAHEAD = 64
/** Rarest first looks at this many of a source's blocks, picked at random... */
const RARITY_SAMPLE = 24
/** ...or at this many if the source sends `spread` hints, since few blocks may be left that nobody has asked for. */
const HINTED_SAMPLE = 128
/** Added to the time for which a `spread` hint is believed. */
const HINT_MARGIN_MS = 1000
/** A bulk window is refilled once this share of it is free, which spares a message for every block. */
const REFILL_SHARE = 0.25
/** A block moves to a source that would deliver it in half the time, less this margin. */
const MOVE_MARGIN_MS = 200

/** Lowest tier first, then fastest first. */
function byPreference<Tag>(a: Source<Tag>, b: Source<Tag>): number {
  return a.tier - b.tier || b.bytesPerMs - a.bytesPerMs
}

/** One pass that decides whom to ask for what. */
export class Assignment<Tag> {
  /** Whether a block was not asked for because of the download limit. */
  isPaced = false
  readonly #ledger: Ledger<Tag>
  readonly #now: number
  readonly #random: () => number
  /** The sources that have a wanted block. */
  readonly #sources: Source<Tag>[] = []
  /** Those of them whose bulk window is due to be refilled, best first. */
  readonly #refilling: Source<Tag>[] = []
  readonly #hasOneRemote: boolean

  constructor(ledger: Ledger<Tag>, now: number, random: () => number) {
    this.#ledger = ledger
    this.#now = now
    this.#random = random
    let remotes = 0
    for (const source of ledger.sources) {
      if (source.isRemote) remotes++
      if (source.wantedCount === 0) continue
      this.#sources.push(source)
      if (source.bulkBytes <= source.windowBytes(true) * (1 - REFILL_SHARE)) this.#refilling.push(source)
    }
    this.#refilling.sort(byPreference)
    this.#hasOneRemote = remotes === 1
  }

  /** Asks for blocks, a demand at a time in rank order, until the credit or the windows are used up. */
  askForWaiting(): void {
    const { queue } = this.#ledger
    const passed: Demand<Tag>[] = []
    for (let demand = queue.next; demand !== undefined && passed.length < LOOKAHEAD; demand = queue.next) {
      if (!this.#ledger.canAfford(BLOCK_BYTES)) break
      const bytes = demand.bulk ? this.#askRarest(demand) : this.#askInOrder(demand)
      if (bytes > 0) {
        queue.served(demand, bytes)
        continue
      }
      queue.delete(demand)
      if (demand.bulk || demand.unasked.size > 0) passed.push(demand)
    }
    for (const demand of passed) queue.add(demand)
  }

  /** Takes back the wants of unhealthy sources that a healthy one could serve. */
  leaveUnhealthy(): void {
    for (const source of this.#sources) {
      if (source.tier !== UNHEALTHY_TIER) continue
      for (const flight of [...source.flights.values()].reverse()) {
        if (!this.#isShadowed(source, flight.block, flight.demand)) continue
        this.#ledger.withdraw(flight)
        this.#ledger.requeue(flight.block)
      }
    }
  }

  /** Moves wants from slow or silent sources to ones with room that would deliver much sooner. */
  moveLate(): void {
    if (this.#hasOneRemote) return
    this.#sources.sort(byPreference)
    let totalBytesPerMs = 0
    for (const source of this.#sources)
      if (source.isRemote && source.flights.size > 0) totalBytesPerMs += source.bytesPerMs
    for (const from of this.#sources) {
      if (!from.isRemote) continue
      let aheadBytes = 0
      for (const flight of [...from.flights.values()]) {
        const bytes = this.#ledger.lengths[flight.block]
        const expectedMs = Math.max((aheadBytes + bytes) / from.bytesPerMs, from.silentMs)
        const to = this.#muchSooner(flight, expectedMs, totalBytesPerMs)
        if (to === undefined) {
          aheadBytes += bytes
          continue
        }
        this.#ledger.withdraw(flight)
        this.#ledger.ask(to, flight.block, this.#now)
      }
    }
  }

  #muchSooner(flight: Flight<Tag>, expectedMs: number, totalBytesPerMs: number): Source<Tag> | undefined {
    // A cancel seldom comes in time, so a moved block is sent twice. For a bulk demand, only its last block is worth that.
    const isLate = (other: Source<Tag>): boolean =>
      !flight.bulk ||
      flight.source.isStalled ||
      expectedMs * (totalBytesPerMs + (other.flights.size === 0 ? other.bytesPerMs : 0)) > flight.demand.missingBytes
    return this.#sources.find(
      (other) =>
        other !== flight.source &&
        other.has[flight.block] &&
        2 * other.deliveryMs(this.#ledger.lengths[flight.block]) + MOVE_MARGIN_MS < expectedMs &&
        isLate(other) &&
        // A source that was refilled and still has room has run out of other blocks to give.
        (!flight.bulk || this.#refilling.includes(other)) &&
        this.#hasRoom(other, flight.bulk) &&
        !this.#isShadowed(other, flight.block, flight.demand, { flight, expectedMs }),
    )
  }

  /** A source is shadowed if one of a lower tier has the block, is not stalled, and will meet the deadline or do no worse. */
  #isShadowed(
    source: Source<Tag>,
    block: number,
    demand: Demand<Tag>,
    asked?: { flight: Flight<Tag>; expectedMs: number },
  ): boolean {
    const bytes = this.#ledger.lengths[block]
    const msLeft = demand.deadline - this.#now
    let bytesPerMs = 0
    let soonestMs = Number.POSITIVE_INFINITY
    for (const other of this.#sources) {
      if (other.tier >= source.tier || !other.has[block] || other.isStalled) continue
      if (!other.isRemote || source.tier === UNHEALTHY_TIER || !Number.isFinite(msLeft)) return true
      // Before its first byte a source's rate means little, and there is time to see whether it stalls.
      if (!Number.isFinite(other.heardAgoMs) && msLeft > 2 * STALL_MS) return true
      bytesPerMs += other.bytesPerMs
      soonestMs = Math.min(soonestMs, other === asked?.flight.source ? asked.expectedMs : other.deliveryMs(bytes))
    }
    if (bytesPerMs === 0) return false
    const preferredMs = Math.max(soonestMs, demand.missingBytes / bytesPerMs)
    return preferredMs <= Math.max(msLeft, source.deliveryMs(bytes))
  }

  /** After one refusal no remote source is asked in this pass, so that no want overtakes a better one. */
  #isAllowed(source: Source<Tag>): boolean {
    if (!source.isRemote) return true
    this.isPaced ||= !this.#ledger.isAllowed(this.#now)
    return !this.isPaced
  }

  #hasRoom(source: Source<Tag>, bulk: boolean): boolean {
    if (source.isFull) return false
    if (bulk) return source.bulkBytes < source.windowBytes(true)
    // With one source there is no choice to keep open, and the sender puts the wants in order.
    return (this.#hasOneRemote && source.isRemote) || source.consumerBytes < source.windowBytes(false)
  }

  /** Asks for up to a block's worth of bytes, and returns how many. */
  #askInOrder(demand: Demand<Tag>): number {
    const passed: number[] = []
    let bytes = 0
    while (demand.unasked.size > 0 && passed.length < LOOKAHEAD) {
      const block = demand.unasked.at(0)
      const length = this.#ledger.lengths[block]
      if (bytes + length > BLOCK_BYTES) break
      demand.unasked.remove(0)
      if (!this.#ledger.isUnasked(block, demand)) continue
      const source = this.#firstToDeliver(block, demand)
      if (source === undefined || !this.#hasRoom(source, false) || !this.#isAllowed(source)) {
        passed.push(block)
        continue
      }
      this.#ledger.ask(source, block, this.#now)
      bytes += length
    }
    for (const block of passed.reverse()) demand.unasked.prepend(block)
    return bytes
  }

  #firstToDeliver(block: number, demand: Demand<Tag>): Source<Tag> | undefined {
    const bytes = this.#ledger.lengths[block]
    let best: Source<Tag> | undefined
    for (const source of this.#sources) {
      if (!source.has[block] || (best !== undefined && source.deliveryMs(bytes) >= best.deliveryMs(bytes))) continue
      if (!this.#isShadowed(source, block, demand)) best = source
    }
    return best
  }

  /** Asks for up to a block's worth of bytes, and returns how many. */
  #askRarest(demand: Demand<Tag>): number {
    for (const source of this.#refilling) {
      const offers = demand.offers.get(source)
      if (offers === undefined || !this.#hasRoom(source, true)) continue
      // Small blocks go with their neighbours, so that they travel and are written as one.
      let bytes = 0
      const first = this.#pick(demand, source, offers)
      for (let block = first; this.#mayAsk(demand, source, block); block++) {
        // A source that sends hints is the swarm's bottleneck, so a block that is less rare does not go along.
        if (source.spread.size > 0 && this.#copiesOf(block, source) > this.#copiesOf(first, source)) break
        if (bytes + this.#ledger.lengths[block] > BLOCK_BYTES || source.isFull || !this.#isAllowed(source)) break
        this.#ledger.ask(source, block, this.#now)
        bytes += this.#ledger.lengths[block]
      }
      if (bytes > 0) return bytes
    }
    return 0
  }

  #mayAsk(demand: Demand<Tag>, source: Source<Tag>, block: number): boolean {
    if (!source.has[block] || !this.#ledger.isUnasked(block, demand)) return false
    const isShadowed = this.#isShadowed(source, block, demand)
    source.wasShadowed ||= isShadowed
    return !isShadowed
  }

  /** How many sources have the block. Half a copy is added if this source says that it is on its way to another peer. */
  #copiesOf(block: number, source: Source<Tag>): number {
    // A hint expires when the peer that asked for the block should have offered it. That peer has left, or is no neighbour.
    const hintMs = HINT_MARGIN_MS + 2 * source.deliveryMs(BLOCK_BYTES)
    return this.#ledger.holders[block] + (source.spread.ageMs(block) < hintMs ? 0.5 : 0)
  }

  /** The rarest block on offer, or -1. With only one source it is the first, so that the disks work in order. */
  #pick(demand: Demand<Tag>, source: Source<Tag>, offers: BlockList): number {
    const inOrder = !source.isRemote || (this.#hasOneRemote && source.spread.size === 0)
    const sample = inOrder ? 1 : source.spread.size > 0 ? HINTED_SAMPLE : RARITY_SAMPLE
    let best = -1
    let bestCopies = Number.POSITIVE_INFINITY
    for (let sampled = 0; sampled < Math.min(offers.size, sample) || (best < 0 && offers.size > 0); ) {
      const index = inOrder ? 0 : Math.floor(this.#random() * offers.size)
      const block = offers.at(index)
      if (!this.#mayAsk(demand, source, block)) {
        offers.remove(index)
        continue
      }
      sampled++
      const copies = this.#copiesOf(block, source)
      if (copies < bestCopies) [best, bestCopies] = [block, copies]
      if (copies === 1) break
    }
    return best
  }
}
