import type { Frame } from './frame.js'
import type { MemberOptions } from './member-types.js'
import { type Accusation, find, type GroupRecord, type Seat, seatsOf } from './record.js'

interface Contact {
  isLinked: boolean
  isListed: boolean
  /** Why this seat cannot be worked with. It is never cleared. */
  fault?: string
  /** When its link showed, or else when it and this seat were first both members. */
  since?: number
}

/** The state of this seat's link with each other seat. */
export class Contacts {
  readonly #options: MemberOptions
  readonly #contacts = new Map<string, Contact>()
  #hasListed = false

  constructor(options: MemberOptions) {
    this.#options = options
  }

  linked(seat: string, now: number): void {
    Object.assign(this.#of(seat), { isLinked: true, since: now })
  }

  unlinked(seat: string, reason: string): void {
    const contact = this.#contacts.get(seat)
    if (!contact) return
    contact.isLinked = false
    contact.fault ??= reason
  }

  blame(seat: string, reason: string): void {
    this.#of(seat).fault ??= reason
  }

  isLinked(seat: string): boolean {
    return this.#contacts.get(seat)?.isLinked === true
  }

  /** Those of the seats with which there is no working link. */
  missing(seats: Seat[]): Seat[] {
    return seats.filter(({ seat }) => seat !== this.#options.seat && !this.isLinked(seat))
  }

  send(seat: string, frame: Frame): void {
    if (this.isLinked(seat)) this.#options.actions.send(seat, frame)
    else frame.release()
  }

  /** Follows a record that lists this seat. The later of two seats dials first. Returns the seats that have gone. */
  update(record: GroupRecord): string[] {
    const seats = seatsOf(record)
    const gone = this.#forget((seat, { isListed }) => isListed && !find(seats, seat))
    for (const { seat, contact: address } of seats) {
      if (seat === this.#options.seat) continue
      const contact = this.#of(seat)
      if (contact.isListed) continue
      contact.isListed = true
      if (!contact.isLinked && !contact.fault) this.#options.actions.connect(seat, address, !this.#hasListed)
    }
    this.#hasListed = true
    return gone
  }

  /** Blames members whose link never came, and ends links from seats that no record lists. Returns the latter. */
  expire(record: GroupRecord, now: number): string[] {
    const { seat: self, timeoutMs } = this.#options
    for (const { seat } of find(record.members, self) ? this.missing(record.members) : []) {
      const contact = this.#of(seat)
      contact.since ??= now
      if (now - contact.since >= timeoutMs) contact.fault ??= `no link was made in ${timeoutMs} ms`
    }
    return this.#forget((_, { isListed, since = now }) => !isListed && now - since >= 2 * timeoutMs)
  }

  /** What this seat has to report that the record lacks. */
  accusations(record: GroupRecord): Accusation[] {
    const by = this.#options.seat
    const news: Accusation[] = []
    for (const [of, { fault, isListed }] of this.#contacts) {
      if (fault === undefined || !isListed) continue
      if (!record.accusations.some((one) => one.by === by && one.of === of)) news.push({ by, of, reason: fault })
    }
    return news
  }

  close(): void {
    this.#forget(() => true)
  }

  #forget(isGone: (seat: string, contact: Contact) => boolean): string[] {
    const gone: string[] = []
    for (const [seat, contact] of this.#contacts) {
      if (!isGone(seat, contact)) continue
      gone.push(seat)
      this.#contacts.delete(seat)
      this.#options.actions.disconnect(seat)
    }
    return gone
  }

  #of(seat: string): Contact {
    const contact = this.#contacts.get(seat) ?? { isLinked: false, isListed: false }
    this.#contacts.set(seat, contact)
    return contact
  }
}
