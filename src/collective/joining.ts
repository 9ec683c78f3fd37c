import { TensorSwapError } from '../errors.js'
import type { Contacts } from './contacts.js'
import { compose, Kind, type Letter } from './envelope.js'
import type { MemberOptions, State } from './member-types.js'
import { admit, amend, enrol, find, type GroupRecord, isDisputed, type Seat, seatsOf } from './record.js'
import { Reception } from './state-transfer.js'

/** This seat's way from newcomer to a member with the group's state. What it throws ends the seat. */
export class Joining {
  readonly #options: MemberOptions
  readonly #contacts: Contacts
  #hasJoined = false
  /** When it called `syncState` as a joiner, or last got a piece of state. */
  #hopefulSince: number | undefined
  #hasAsked = false
  #reception: Reception | undefined

  constructor(options: MemberOptions, contacts: Contacts) {
    this.#options = options
    this.#contacts = contacts
  }

  ready(now: number): void {
    this.#hopefulSince = now
  }

  advance(record: GroupRecord): void {
    const { seat, minWorkers, actions } = this.#options
    if (this.#hasJoined) {
      if (record.members.length > 0) return
      const message = 'the group lost every member before this worker was let in, and its state with them'
      throw new TensorSwapError('WORKER_LOST', message)
    }
    this.#hasJoined = find(record.members, seat)
      ? record.members.length >= minWorkers || record.step > 0
      : record.step > 0 && this.#isLinked(record)
    if (this.#hasJoined) actions.joined()
  }

  expire(record: GroupRecord, now: number): void {
    const { seat, minWorkers, waitMs, roundTimeoutMs } = this.#options
    const isMember = find(record.members, seat) !== undefined
    if (!isMember && now - (this.#hopefulSince ?? now) >= roundTimeoutMs) {
      const message = `the group did not let this worker in within ${roundTimeoutMs} ms; its workers must call syncState`
      throw new TensorSwapError('TIMEOUT', message)
    }
    if (this.#hasJoined || now < waitMs) return
    if (isMember) {
      const message = `the group needs ${minWorkers} workers, and after ${waitMs} ms it has ${record.members.length}`
      throw new TensorSwapError('NO_QUORUM', message)
    }
    const missing = this.#contacts.missing(this.#elders(record)).map(({ peerId }) => peerId)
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
    if (self.wantsState) {
      const isNews = this.#reception?.state && this.#reception.step === record.step && self.holds !== record.step
      return isNews ? amend(record, seat, { holds: record.step }) : undefined
    }
    if (find(record.members, seat)) return undefined
    if (record.step === 0) return this.#isLinked(record) ? admit(record, self, this.#options) : undefined
    if (!this.#hasJoined || this.#hopefulSince === undefined) return undefined
    if (this.#hasAsked) this.#contacts.send(record.members[0].seat, compose(frames, { kind: Kind.giveWay }))
    this.#hasAsked = true
    return amend(record, seat, { wantsState: true })
  }

  /** Takes in a piece of state. Throws on a protocol error. */
  receive(record: GroupRecord, donor: string, letter: Letter, now: number): void {
    // The donor may have seen the record that asks for the state before this seat has.
    if (letter.step < record.step || find(record.members, this.#options.seat)?.wantsState === false) return
    if (letter.slice === 0 && (this.#reception?.givesWayTo(letter) ?? true))
      this.#reception = new Reception(donor, letter)
    if (!this.#reception?.receive(donor, letter)) return
    if (this.#hopefulSince !== undefined) this.#hopefulSince = now
    const { step, slice } = letter
    this.#contacts.send(donor, compose(this.#options.frames, { kind: Kind.stateAck, step, slice }))
  }

  /** Gives up what was received in a step that has been decided. */
  take(step: number): State | undefined {
    if (!this.#reception || this.#reception.step > step) return undefined
    const { state } = this.#reception
    this.#reception = undefined
    return state
  }

  #elders(record: GroupRecord): Seat[] {
    const seats = seatsOf(record)
    const place = seats.findIndex(({ seat }) => seat === this.#options.seat)
    return seats.slice(0, Math.max(0, place))
  }

  /** Whether this seat is pending, and has a working link with every seat listed before it. */
  #isLinked(record: GroupRecord): boolean {
    const { seat } = this.#options
    if (!find(record.pending, seat) || isDisputed(record, seat)) return false
    return this.#contacts.missing(this.#elders(record)).length === 0
  }
}
