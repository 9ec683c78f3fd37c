import { TensorSwapError } from '../errors.js'
import { compose, Kind, type ParsedFrame } from './envelope.js'
import type { LinkStates } from './link-states.js'
import type { MemberOptions, State } from './member-types.js'
import {
  admit,
  amend,
  donorOf,
  enrol,
  find,
  type GroupRecord,
  isDisputed,
  receiversOf,
  type SeatEntry,
  seatsOf,
} from './record.js'
import { Reception } from './state-transfer.js'

/** Takes this seat from a newcomer to a member with the group's state. An error that it throws ends the seat. */
export class Joining {
  readonly #options: MemberOptions
  readonly #links: LinkStates
  #hasJoined = false
  /** When it called `syncState` as a joiner, or last got a piece of state. */
  #waitingSince: number | undefined
  #hasAsked = false
  /** By donor. Members' states may differ, so only that of the donor at the commit counts. */
  readonly #receptions = new Map<string, Reception>()

  constructor(options: MemberOptions, links: LinkStates) {
    this.#options = options
    this.#links = links
  }

  ready(now: number): void {
    this.#waitingSince = now
  }

  advance(record: GroupRecord): void {
    const { seat, peerId, minWorkers, actions } = this.#options
    if (this.#hasJoined) {
      if (record.members.length > 0) return
      const message = 'the group lost every member before this worker was let in, and its state with them'
      throw new TensorSwapError('WORKER_LOST', message)
    }
    this.#hasJoined = find(record.members, seat)
      ? record.members.length >= minWorkers || record.step > 0
      : record.step > 0 && this.#isLinked(record)
    if (!this.#hasJoined) return
    const ids = record.members.map((member) => member.peerId)
    actions.joined({ ids: find(record.members, seat) ? ids : [...ids, peerId], own: peerId })
  }

  expire(record: GroupRecord, now: number): void {
    const { seat, minWorkers, waitMs, roundTimeoutMs } = this.#options
    const isMember = find(record.members, seat) !== undefined
    if (!isMember && now - (this.#waitingSince ?? now) >= roundTimeoutMs) {
      const message = `the group did not let this worker in within ${roundTimeoutMs} ms; its workers must call syncState`
      throw new TensorSwapError('TIMEOUT', message)
    }
    if (this.#hasJoined || now < waitMs) return
    if (isMember) {
      const message = `the group needs ${minWorkers} workers, and after ${waitMs} ms it has ${record.members.length}`
      throw new TensorSwapError('NO_QUORUM', message)
    }
    const missing = this.#links.missing(this.#earlierSeats(record)).map(({ peerId }) => peerId)
    if (missing.length === 0)
      throw new TensorSwapError(
        'TIMEOUT',
        `the group's coordinator or etcd gave this worker no seat in ${waitMs} ms; is it running?`,
      )
    throw new TensorSwapError('UNREACHABLE', `no link was made in ${waitMs} ms with the worker ${missing.join(', ')}`)
  }

  /** The next change that this seat needs in the record. */
  change(record: GroupRecord): GroupRecord | undefined {
    const { seat, peerId, contact, budgetBytes, frames } = this.#options
    const self = find(seatsOf(record), seat)
    if (!self) return enrol(record, { seat, peerId, contact, budgetBytes })
    const donor = this.#receptions.size > 0 ? donorOf(record)?.seat : undefined
    if (donor !== undefined && self.holdsFrom !== donor && this.#stateFrom(donor, record.step))
      return amend(record, seat, { holdsFrom: donor })
    if (self.wantsState || find(record.members, seat)) return undefined
    if (record.step === 0) return this.#isLinked(record) ? admit(record, self, this.#options) : undefined
    if (!this.#hasJoined || this.#waitingSince === undefined) return undefined
    if (this.#hasAsked) this.#links.send(record.members[0].seat, compose(frames, { kind: Kind.giveWay }))
    this.#hasAsked = true
    return amend(record, seat, { wantsState: true })
  }

  /** Takes in a piece of state. Throws on a protocol error. */
  receive(record: GroupRecord, donor: string, parsed: ParsedFrame, now: number): void {
    const { step, slice } = parsed
    // The donor may have seen the record that asks for the state before this seat has.
    if (step < record.step || (record.isAligned && find(record.members, this.#options.seat))) return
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
    const state = this.#stateFrom(donorOf(record)?.seat ?? '', record.step)
    for (const [donor, { step }] of this.#receptions) if (step <= record.step) this.#receptions.delete(donor)
    return { isDue: find(receiversOf(record), this.#options.seat) !== undefined, state }
  }

  /** Frees what seats that have gone had sent. */
  forget(seats: string[]): void {
    for (const seat of seats) this.#receptions.delete(seat)
  }

  #stateFrom(donor: string, step: number): State | undefined {
    const reception = this.#receptions.get(donor)
    return reception?.step === step ? reception.state : undefined
  }

  #earlierSeats(record: GroupRecord): SeatEntry[] {
    const seats = seatsOf(record)
    const place = seats.findIndex(({ seat }) => seat === this.#options.seat)
    return seats.slice(0, Math.max(0, place))
  }

  /** Whether this seat is pending, and has a working link with every seat listed before it. */
  #isLinked(record: GroupRecord): boolean {
    const { seat } = this.#options
    if (!find(record.pending, seat) || isDisputed(record, seat)) return false
    return this.#links.missing(this.#earlierSeats(record)).length === 0
  }
}
