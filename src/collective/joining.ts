import { TensorSwapError } from '../errors.js'
import { compose, Kind, type ParsedFrame } from './envelope.js'
import type { LinkStates } from './link-states.js'
import type { MemberOptions, State } from './member-types.js'
import { admit, amend, complete, enrol } from './record/changes.js'
import {
  donorOf,
  type GroupRecord,
  isDisputed,
  ownSite,
  receiversOf,
  type SeatEntry,
  type SiteEntry,
  seatAt,
  siblingsOf,
  sitesOf,
  titleOf,
} from './record/record.js'
import type { Presence } from './sites/presence.js'
import type { SiteReports } from './sites/reports.js'
import { spelledRanks } from './sites/site.js'
import { Reception } from './state-transfer.js'

/** Takes this seat from a newcomer to a member with the group's state. The errors that it returns end the seat. */
export class Joining {
  readonly #options: MemberOptions
  readonly #links: LinkStates
  readonly #presence: Presence
  readonly #reports: SiteReports
  #hasJoined = false
  /** When it called `syncState` as a joiner, or last got a piece of state. */
  #waitingSince: number | undefined
  /** What this head has last asked for in the record. If it must ask for the same again, the group has outrun it. */
  #lastAsked: string | undefined
  /** By the donor's seat. Members' states may differ, so only that of the donor at the commit counts. */
  readonly #receptions = new Map<string, Reception>()

  constructor(options: MemberOptions, links: LinkStates, presence: Presence, reports: SiteReports) {
    this.#options = options
    this.#links = links
    this.#presence = presence
    this.#reports = reports
  }

  ready(now: number): void {
    this.#waitingSince = now
  }

  advance(record: GroupRecord): TensorSwapError | undefined {
    const { minWorkers, actions } = this.#options
    if (this.#hasJoined) {
      if (record.members.length > 0) return undefined
      const message = 'the group lost every member before this worker was let in, and its state with them'
      return new TensorSwapError('WORKER_LOST', message)
    }
    const own = ownSite(sitesOf(record), this.#options)
    if (!own) return void this.#presence.checkNewcomer(record)
    this.#hasJoined = record.members.includes(own)
      ? record.members.length >= minWorkers || record.step > 0
      : record.step > 0 && this.#isLinked(record, own)
    if (!this.#hasJoined) return undefined
    const ids = record.members.map(({ peerId }) => peerId)
    actions.joined({ ids: record.members.includes(own) ? ids : [...ids, own.peerId], own: own.peerId })
    return undefined
  }

  expire(record: GroupRecord, now: number): TensorSwapError | undefined {
    const { minWorkers, waitMs, roundTimeoutMs } = this.#options
    const isMember = ownSite(record.members, this.#options) !== undefined
    // A seat that has its state waits for as long as the other shards take.
    if (this.#waitingSince !== undefined && this.#stateIn(record)) this.#waitingSince = now
    if (!isMember && now - (this.#waitingSince ?? now) >= roundTimeoutMs) {
      const who = this.#options.place.shards > 1 ? 'its workers and all ranks of this site' : 'its workers'
      const message = `the group did not let this worker in within ${roundTimeoutMs} ms; ${who} must call syncState`
      return new TensorSwapError('TIMEOUT', message)
    }
    if (this.#hasJoined || now < waitMs) return undefined
    if (!isMember) return this.#whyNotJoined(record, now)
    const message = `the group needs ${minWorkers} workers, and after ${waitMs} ms it has ${record.members.length}`
    return new TensorSwapError('NO_QUORUM', message)
  }

  /** The next change that this site needs in the record. A seat that is not the head only reports to it. */
  change(record: GroupRecord): GroupRecord | undefined {
    const reports = this.#reports
    const own = ownSite(sitesOf(record), this.#options)
    if (!own) return this.#enrolment(record)
    if (own.isGathering) {
      const entries = reports.gather(own, 'entry', this.#entry())
      return entries && this.#ask(record, 'entry', complete(record, own, entries.slice(1)))
    }
    const donor = this.#stateIn(record) && donorOf(record)?.seat
    if (donor && own.holdsFrom !== donor) {
      const held = reports.gather(own, 'holdsFrom', donor, record.step)
      if (held?.every((one) => one === donor)) return amend(record, own.seat, { holdsFrom: donor })
    }
    if (own.wantsState || record.members.includes(own)) return undefined
    if (record.step === 0)
      return this.#isLinked(record, own) && reports.gather(own, 'isLinked', true)
        ? admit(record, own, this.#options)
        : undefined
    if (!this.#hasJoined || this.#waitingSince === undefined || !reports.gather(own, 'wantsState', true))
      return undefined
    return this.#ask(record, 'wantsState', amend(record, own.seat, { wantsState: true }))
  }

  /** Takes in a piece of state. Throws on a protocol error. */
  receive(record: GroupRecord, donor: string, parsed: ParsedFrame, now: number): void {
    const { step, slice } = parsed
    // The donor may have seen the record that asks for the state before this seat has.
    if (step < record.step || (record.isAligned && ownSite(record.members, this.#options))) return
    if (slice === 0 && step > (this.#receptions.get(donor)?.step ?? -1))
      this.#receptions.set(donor, new Reception(step))
    const reception = this.#receptions.get(donor)
    if (reception?.step !== step) return
    reception.receive(parsed)
    if (this.#waitingSince !== undefined) this.#waitingSince = now
    this.#links.send(donor, compose(this.#options.frames, { kind: Kind.stateAck, step, slice }))
  }

  /** Call it once this record's step is decided. Returns the state received in it, and whether this seat needed one. */
  take(record: GroupRecord): { isDue: boolean; state: State | undefined } {
    const state = this.#stateIn(record)
    for (const [donor, { step }] of this.#receptions) if (step <= record.step) this.#receptions.delete(donor)
    return { isDue: ownSite(receiversOf(record), this.#options) !== undefined, state }
  }

  /** Frees what seats that have gone had sent. */
  forget(seats: string[]): void {
    for (const seat of seats) this.#receptions.delete(seat)
  }

  #entry(): SeatEntry {
    const { seat, peerId, contact, budgetBytes } = this.#options
    return { seat, peerId, contact, budgetBytes }
  }

  /** A site enters the record only once all its seats are present, so one that never is holds nobody up. */
  #enrolment(record: GroupRecord): GroupRecord | undefined {
    const { shard, shards } = this.#options.place
    if (shards === 1) return enrol(record, this.#entry())
    const seats = shard === 0 ? this.#presence.siteSeats : undefined
    const others = seats?.slice(1).map((seat) => ({ seat, peerId: '', contact: '', budgetBytes: 0 }))
    return others && enrol(record, { ...this.#entry(), others, isGathering: true })
  }

  #ask(record: GroupRecord, topic: string, next: GroupRecord): GroupRecord {
    if (this.#lastAsked === topic && record.step > 0)
      this.#links.send(record.members[0].seat, compose(this.#options.frames, { kind: Kind.giveWay }))
    this.#lastAsked = topic
    return next
  }

  #whyNotJoined(record: GroupRecord, now: number): TensorSwapError | undefined {
    const { waitMs, place } = this.#options
    const own = ownSite(sitesOf(record), this.#options)
    const absent = this.#presence.seats ? this.#presence.missingRanks : []
    if (!own && absent.length > 0) {
      const message = `this site has ${place.shards} ranks, and after ${waitMs} ms its ${spelledRanks(absent)} had not come`
      return new TensorSwapError('NO_QUORUM', message)
    }
    const unlinked = own ? this.#unlinked(record, own) : []
    if (unlinked.length > 0)
      return new TensorSwapError('UNREACHABLE', `no link was made in ${waitMs} ms with ${unlinked.join(', ')}`)
    // Another rank is the one that is stuck. It may have started later, and will say why when its own wait is over.
    if (own?.others && now < 2 * waitMs) return undefined
    const message = `the group's coordinator or etcd gave this worker no seat in ${waitMs} ms; is it running?`
    return new TensorSwapError('TIMEOUT', message)
  }

  /** Names the seats that this one should have reached by now, and has not. */
  #unlinked(record: GroupRecord, own: SiteEntry): string[] {
    const { shard } = this.#options.place
    const inSite = siblingsOf(own, shard).flatMap(({ seat }, at) =>
      this.#links.isLinked(seat) ? [] : [shard === 0 ? at + 1 : 0],
    )
    if (inSite.length > 0) return [`${spelledRanks(inSite)} of this site`]
    return own.isGathering ? [] : this.#links.missing(earlierSites(record, own)).map((site) => titleOf(site, shard))
  }

  /** The whole state from this record's donor, if it has come. */
  #stateIn(record: GroupRecord): State | undefined {
    const donor = this.#receptions.size > 0 ? donorOf(record) : undefined
    const reception = donor && this.#receptions.get(seatAt(donor, this.#options.place.shard).seat)
    return reception?.step === record.step ? reception.state : undefined
  }

  /** Whether this seat has a working link with every site listed before its own. */
  #isLinked(record: GroupRecord, own: SiteEntry): boolean {
    if (own.isGathering || isDisputed(record, own.seat)) return false
    return this.#links.missing(earlierSites(record, own)).length === 0
  }
}

function earlierSites(record: GroupRecord, own: SiteEntry): SiteEntry[] {
  const sites = sitesOf(record)
  return sites.slice(0, sites.indexOf(own)).filter(({ isGathering }) => !isGathering)
}
