import type { Departure } from '../departure.js'
import type { Joining } from '../joining.js'
import type { LinkStates } from '../link-states.js'
import type { MemberOptions } from '../member-types.js'
import type { Presence } from '../sites/presence.js'
import type { Steps } from '../steps.js'
import type { SyncSupply } from '../sync-supply.js'
import { accuse, drop, retry } from './changes.js'
import { Disputes } from './disputes.js'
import { type GroupRecord, ownSite, type SiteEntry, sitesOf } from './record.js'
import { commitOf, failureOrDropOf } from './step-decisions.js'

/** How long the leader delays commits for a joiner. In a busy group its proposals would otherwise always be stale. */
const GIVE_WAY_MS = 500

interface SeatParts {
  options: MemberOptions
  links: LinkStates
  presence: Presence
  joining: Joining
  steps: Steps
  supply: SyncSupply
  departure: Departure
}

/** Chooses the change that a seat proposes to the record: at most one for each version. */
export class Proposals {
  /** When this seat proposed a change to the current record, if it has. */
  proposedAt: number | undefined
  readonly #parts: SeatParts
  readonly #disputes: Disputes
  #waitingSince = 0
  #shortSince = 0
  #givesWayUntil = 0
  #needsRetry = false

  constructor(parts: SeatParts) {
    this.#parts = parts
    this.#disputes = new Disputes(parts.options.timeoutMs)
  }

  giveWay(now: number): void {
    this.#givesWayUntil = now + GIVE_WAY_MS
  }

  askForRetry(): void {
    this.#needsRetry = true
  }

  follow(before: GroupRecord, record: GroupRecord, now: number): void {
    const { options } = this.#parts
    const isDecided = record.step > before.step
    this.proposedAt = undefined
    if (record.epoch !== before.epoch) this.#needsRetry = false
    if (isDecided || !ownSite(before.members, options) || record.members.length > before.members.length)
      this.#waitingSince = now
    if (before.members.length >= options.minWorkers) this.#shortSince = now
    if (!isDecided) this.#givesWayUntil = 0
    this.#disputes.update(record, now)
  }

  advance(version: number, record: GroupRecord, now: number): void {
    const next = this.proposedAt === undefined && this.#mostUrgent(record, now)
    if (!next) return
    this.proposedAt = now
    const dropped = next.dropped === record.dropped ? [] : next.dropped
    this.#parts.options.actions.propose(version, JSON.stringify({ ...next, dropped }))
  }

  #mostUrgent(record: GroupRecord, now: number): GroupRecord | undefined {
    const { options, steps, supply, joining, departure } = this.#parts
    const own = ownSite(sitesOf(record), options)
    const view = own &&
      record.members.includes(own) && {
        options,
        record,
        own,
        steps,
        now,
        donation: supply.donation,
        isLeaving: departure.isLeaving,
        waitingSince: this.#waitingSince,
        shortSince: this.#shortSince,
      }
    const commit = view && commitOf(view)
    // A round that every member has voted on commits, even if one of them has gone since.
    if (commit && now >= this.#givesWayUntil) return commit
    if (departure.isDue(steps.call !== undefined)) return departure.change(record)
    const urgent = this.#repair(record, own, now) ?? joining.change(record)
    if (urgent || !view) return urgent
    return supply.change(record, view.own) ?? (commit ? undefined : failureOrDropOf(view))
  }

  /** The change that deals with a lost seat, a broken link or a corrupt chunk. */
  #repair(record: GroupRecord, own: SiteEntry | undefined, now: number): GroupRecord | undefined {
    const { options, links, presence } = this.#parts
    // What every seat can see is left to the heads, so that a loss brings one proposal from each site.
    const isHead = options.place.shard === 0
    const absent = isHead || (own && presence.isAbsent(own.seat)) ? presence.drops(record) : []
    if (absent.length > 0) return drop(record, absent, options)
    if (!own) return undefined
    const broken = links.dropOf(own)
    if (broken) return drop(record, [broken], options)
    const accusations = links.accusations(record, own)
    if (accusations.length > 0) return accuse(record, accusations)
    const verdict = isHead && this.#disputes.verdict(record, now)
    if (verdict) return drop(record, [verdict], options)
    return this.#needsRetry ? retry(record) : undefined
  }
}
