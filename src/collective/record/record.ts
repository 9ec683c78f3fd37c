// What a group agrees on, and what follows from it.
import type { ErrorCode } from '../../errors.js'
import type { Slowest } from '../metrics/slowest.js'
import type { Place } from '../sites/site.js'
import { furthest, type Summary } from '../summary.js'

/** Rises when workers of two releases can no longer be in one group. */
export const FORMAT = 2

/** What the record holds about one worker. */
export interface SeatEntry {
  /** Names one stay of the worker in the group. */
  seat: string
  peerId: string
  contact: string
  budgetBytes: number
}

/** What the record holds about one site. The seat and peer id of its head, which is shard 0, stand for the whole. */
export interface SiteEntry extends SeatEntry {
  /** The seats of shard 1 and up. */
  others?: SeatEntry[]
  /** The head has yet to hear from the other seats, of which only the names are known. */
  isGathering?: boolean
  /** A joiner whose seats have all called `syncState`. */
  wantsState: boolean
  /** The donor whose state all its seats have received in the sync that is under way. */
  holdsFrom?: string
  /** What a member has said of its state in the sync that is under way, if the members compare theirs. */
  summary?: Summary
  /** It became a founder after the group had its quorum. The first sync clears this. */
  isLate?: boolean
  /** A sync has let it in, and it has yet to finish one whole training step with the others. */
  isNew?: boolean
}

/** The site `by` reports that one of its links with the site `of` is broken. */
export interface Accusation {
  by: string
  of: string
  reason: string
}

export interface Failure {
  code: ErrorCode
  message: string
}

export interface Drop {
  /** The site's head. */
  seat: string
  reason: string
  /** It is a new member whose call differs from that of all the others. */
  isMisfit?: boolean
  /** One of its seats has left in good order. */
  hasLeft?: boolean
  /** One of its seats has given up with an error of this code, which the others then get too. */
  code?: ErrorCode
}

/** All that a group agrees on. Every change is one of the functions in `changes.ts`, proposed by compare-and-set. */
export interface GroupRecord {
  format: number
  /** When it rises, every step that is not yet decided starts again. */
  epoch: number
  /** In rank order. The head of the first is the leader. */
  members: SiteEntry[]
  pending: SiteEntry[]
  accusations: Accusation[]
  /** Whether the members have ever made a quorum. */
  isFormed: boolean
  /** Whether a sync has made the members' states equal, with no member out of step since. */
  isAligned: boolean
  /** The next step to decide. A change decides at most one. */
  step: number
  /** How many all-reduce rounds have committed. */
  round: number
  /** How many rounds have gone into the members' state, counting those that its donor brought from a lost group. */
  totalRounds: number
  /** Why the last step failed, if it did. */
  failure?: Failure
  /** Who held the last round up, by its rank in that round. Only metrics read it. */
  slowest?: Slowest
  /** Whom the last removal dropped. */
  dropped: Drop[]
}

export interface Rules {
  minWorkers: number
  onFailure: 'continue' | 'throw'
}

export const NO_GROUP: GroupRecord = {
  format: FORMAT,
  epoch: 0,
  members: [],
  pending: [],
  accusations: [],
  isFormed: false,
  isAligned: false,
  step: 0,
  round: 0,
  totalRounds: 0,
  dropped: [],
}

export const sitesOf = (record: GroupRecord): SiteEntry[] => [...record.members, ...record.pending]
export const find = (sites: SiteEntry[], head: string): SiteEntry | undefined => sites.find((one) => one.seat === head)
export const joinersOf = (record: GroupRecord): SiteEntry[] => record.pending.filter((one) => one.wantsState)
export const seatsIn = (site: SiteEntry): SeatEntry[] => [site, ...(site.others ?? [])]
export const sizeOf = (site: SiteEntry): number => 1 + (site.others?.length ?? 0)

/** All sites of a record have the same size. */
export const seatAt = (site: SiteEntry, shard: number): SeatEntry => site.others?.[shard - 1] ?? site

/** The one of these sites that has the seat. */
export function ownSite(sites: SiteEntry[], { seat, place }: { seat: string; place: Place }): SiteEntry | undefined {
  return sites.find((site) => seatAt(site, place.shard).seat === seat)
}

/** The seats of its own site that a seat talks to: all others if it is the head, and else the head. */
export function siblingsOf(site: SiteEntry, shard: number): SeatEntry[] {
  return shard === 0 ? (site.others ?? []) : [site]
}

/** What a message calls one seat of a site. */
export function labelOf(site: SiteEntry, shard: number): string {
  return site.others ? `rank ${shard} of the site ${site.peerId}` : site.peerId
}

/** The same, as the subject of a sentence. Without a shard, it names the whole site. */
export function titleOf(site: SiteEntry, shard?: number): string {
  if (!site.others) return `the worker ${site.peerId}`
  return shard === undefined ? `the site ${site.peerId}` : labelOf(site, shard)
}

/** Whose state the next sync gives. Members that compare their states have no donor until each has described its own. */
export function donorOf({ members, isAligned }: GroupRecord): SiteEntry | undefined {
  if (isAligned) return members[0]
  return members.every((one): one is SiteEntry & { summary: Summary } => one.summary !== undefined)
    ? furthest(members)
    : undefined
}

/** Who is given the state in the next sync: the members whose own differs from the donor's, and the joiners. */
export function receiversOf(record: GroupRecord): SiteEntry[] {
  const digest = donorOf(record)?.summary?.digest
  const others = digest === undefined ? [] : record.members.filter(({ summary }) => summary?.digest !== digest)
  return [...others, ...joinersOf(record)]
}

export function isDisputed(record: GroupRecord, seat: string): boolean {
  return record.accusations.some(({ by, of }) => by === seat || of === seat)
}
