import type { Frame } from './frame.js'
import type { MemberOptions } from './member-types.js'
import { type Accusation, find, type GroupRecord, type SeatEntry, seatsOf } from './record.js'

interface LinkState {
  isLinked: boolean
  /** Whether a record has listed the seat. */
  isListed: boolean
  /** Why this seat cannot be worked with. It is never cleared. */
  fault?: string
  /** When the link opened, or else when that seat and this one were first both members. */
  since?: number
}

/** The state of this seat's link with each other seat. */
export class LinkStates {
  readonly #options: MemberOptions
  readonly #links = new Map<string, LinkState>()
  #hasListed = false

  constructor(options: MemberOptions) {
    this.#options = options
  }

  linked(seat: string, now: number): void {
    Object.assign(this.#of(seat), { isLinked: true, since: now })
  }

  unlinked(seat: string, reason: string): void {
    const link = this.#links.get(seat)
    if (!link) return
    link.isLinked = false
    link.fault ??= reason
  }

  blame(seat: string, reason: string): void {
    this.#of(seat).fault ??= reason
  }

  isLinked(seat: string): boolean {
    return this.#links.get(seat)?.isLinked === true
  }

  /** Those of the seats with which there is no working link. */
  missing(seats: SeatEntry[]): SeatEntry[] {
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
      const link = this.#of(seat)
      if (link.isListed) continue
      link.isListed = true
      if (!link.isLinked && !link.fault) this.#options.actions.connect(seat, address, !this.#hasListed)
    }
    this.#hasListed = true
    return gone
  }

  /** Blames members whose link never came, and ends links from seats that no record lists. Returns the latter. */
  expire(record: GroupRecord, now: number): string[] {
    const { seat: self, timeoutMs } = this.#options
    for (const { seat } of find(record.members, self) ? this.missing(record.members) : []) {
      const link = this.#of(seat)
      link.since ??= now
      if (now - link.since >= timeoutMs) link.fault ??= `no link was made in ${timeoutMs} ms`
    }
    return this.#forget((_, { isListed, since = now }) => !isListed && now - since >= 2 * timeoutMs)
  }

  /** The broken links that this seat has yet to report in the record. */
  accusations(record: GroupRecord): Accusation[] {
    const by = this.#options.seat
    const news: Accusation[] = []
    for (const [of, { fault, isListed }] of this.#links) {
      if (fault === undefined || !isListed) continue
      if (!record.accusations.some((one) => one.by === by && one.of === of)) news.push({ by, of, reason: fault })
    }
    return news
  }

  close(): void {
    this.#forget(() => true)
  }

  #forget(isGone: (seat: string, link: LinkState) => boolean): string[] {
    const gone: string[] = []
    for (const [seat, link] of this.#links) {
      if (!isGone(seat, link)) continue
      gone.push(seat)
      this.#links.delete(seat)
      this.#options.actions.disconnect(seat)
    }
    return gone
  }

  #of(seat: string): LinkState {
    const link = this.#links.get(seat) ?? { isLinked: false, isListed: false }
    this.#links.set(seat, link)
    return link
  }
}
