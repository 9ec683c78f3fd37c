import { type Accusation, type Drop, find, type GroupRecord, type SiteEntry, sitesOf } from './record.js'

/** Long enough for both ends of a broken link to report it, and short enough that a death costs under 2 s. */
export const GRACE_MS = 500

/** Chooses which of the two sites at the ends of a broken link is dropped. Each is named by its head's seat. */
export class Disputes {
  readonly #timeoutMs: number
  #seenAt = new Map<string, number>()

  constructor(timeoutMs: number) {
    this.#timeoutMs = timeoutMs
  }

  update(record: GroupRecord, now: number): void {
    if (record.accusations.length === 0 && this.#seenAt.size === 0) return
    this.#seenAt = new Map(record.accusations.map(keyOf).map((key) => [key, this.#seenAt.get(key) ?? now]))
  }

  /** The site to drop, once the grace is over. A member is never dropped over its link with a joiner. */
  verdict(record: GroupRecord, now: number): Drop | undefined {
    if (record.accusations.length === 0) return undefined
    const age = (accusation: Accusation) => now - (this.#seenAt.get(keyOf(accusation)) ?? now)
    const isMember = (seat: string) => find(record.members, seat) !== undefined
    const amongMembers = record.accusations.filter(({ by, of }) => isMember(by) && isMember(of))
    if (amongMembers.length > 0) {
      const found = worst(record, record.members, amongMembers)
      // When most workers die at once, a survivor has most broken links. Their leases must get the time to lapse.
      const mayBeSurvivor = found && isOnlyAccuser(amongMembers, found.seat)
      const graceMs = GRACE_MS + (mayBeSurvivor ? 2 * this.#timeoutMs : 0)
      return amongMembers.some((one) => age(one) >= graceMs) ? found : undefined
    }
    // A joiner may be the first to notice that a member has frozen, and the others need the timeout to see it too.
    const due = record.accusations.filter((one) => age(one) >= GRACE_MS + (isMember(one.of) ? this.#timeoutMs : 0))
    return worst(record, record.pending, due)
  }
}

const keyOf = ({ by, of }: Accusation) => `${by} ${of}`

/** Whether the site reports broken links, and none of their other ends has reported anything. */
function isOnlyAccuser(accusations: Accusation[], seat: string): boolean {
  const accused = accusations.filter(({ by }) => by === seat).map(({ of }) => of)
  return accused.length > 0 && !accusations.some(({ by, of }) => of === seat || accused.includes(by))
}

/** The site that has broken links with most others; among equals one that accuses nobody, and then the latest. */
function worst(record: GroupRecord, candidates: SiteEntry[], accusations: Accusation[]): Drop | undefined {
  let found: Drop | undefined
  let highest = 1
  for (const { seat } of candidates) {
    const own = accusations.filter(({ by, of }) => by === seat || of === seat)
    const links = new Set(own.map(({ by, of }) => (by === seat ? of : by))).size
    const score = links + (record.accusations.some(({ by }) => by === seat) ? 0 : 0.5)
    if (score < highest) continue
    highest = score
    const { by, of, reason } = own[0]
    found = { seat, reason: `its link with ${find(sitesOf(record), by === seat ? of : by)?.peerId} failed: ${reason}` }
  }
  return found
}
