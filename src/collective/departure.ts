import type { TensorSwapError } from '../errors.js'
import type { MemberOptions } from './member-types.js'
import { drop, remove } from './record/changes.js'
import { type GroupRecord, ownSite, sitesOf } from './record/record.js'
import { subjectOf } from './sites/site.js'

/** How long a seat that could simply end tries to put its reason in the record first, for the rest of its site. */
const EXPLAIN_MS = 1000

/** A seat's own wish to go: it leaves, or has given up joining. That takes its whole site out. */
export class Departure {
  isLeaving = false
  /** Why it has given up. */
  error: TensorSwapError | undefined
  readonly #options: MemberOptions
  #readyAt: number | undefined

  constructor(options: MemberOptions) {
    this.#options = options
  }

  /** Whether it wants to go now. A seat that leaves finishes its calls first. */
  isDue(hasCall: boolean): boolean {
    return this.error !== undefined || (this.isLeaving && !hasCall)
  }

  /** Whether a seat whose departure is due may end without seeing the record that removes it. */
  mayEnd(record: GroupRecord, isProposing: boolean, now: number): boolean {
    this.#readyAt ??= now
    if (!this.error && (isProposing || ownSite(record.members, this.#options))) return false
    return !ownSite(sitesOf(record), this.#options)?.others || now - this.#readyAt >= EXPLAIN_MS
  }

  change(record: GroupRecord): GroupRecord | undefined {
    const { place } = this.#options
    const seat = ownSite(sitesOf(record), this.#options)?.seat
    if (seat === undefined) return undefined
    if (this.error) {
      const reason = `rank ${place.shard} of this site gave up: ${this.error.message}`
      return drop(record, [{ seat, reason, code: this.error.code }], this.#options)
    }
    return remove(record, [{ seat, reason: `${subjectOf(place)} left`, hasLeft: true }])
  }
}
