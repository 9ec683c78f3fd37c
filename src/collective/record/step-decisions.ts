import type { StepAttempt } from '../attempt.js'
import { callNameOf } from '../description.js'
import type { MemberOptions } from '../member-types.js'
import { subjectOf } from '../sites/site.js'
import type { Donation } from '../state-transfer.js'
import type { Steps } from '../steps.js'
import { commitRound, commitSync, drop, fail, remove } from './changes.js'
import { GRACE_MS } from './disputes.js'
import {
  donorOf,
  type GroupRecord,
  isDisputed,
  joinersOf,
  receiversOf,
  type SiteEntry,
  seatAt,
  siblingsOf,
  titleOf,
} from './record.js'

/** What a member knows when it decides what to propose about the record's next step. */
export interface StepView {
  options: MemberOptions
  record: GroupRecord
  /** This seat's site. */
  own: SiteEntry
  steps: Steps
  donation: Donation | undefined
  isLeaving: boolean
  now: number
  /** When the step became the next, or the group last gained a member. */
  waitingSince: number
  /** When the members last fell below a quorum. */
  shortSince: number
}

/** How many sites would come out of a sync as members. */
export function workersAfterSync(record: GroupRecord): number {
  return record.members.length + joinersOf(record).length
}

/** The commit of the next step, if this is the leader and the time has come. */
export function commitOf({ options, record, steps }: StepView): GroupRecord | undefined {
  const { call, attempt } = steps
  if (!attempt || record.members[0].seat !== options.seat) return undefined
  if (call?.reduce)
    return attempt.isHeldByAll
      ? { ...commitRound(record, steps.followsSync), slowest: call.meter.slowest() }
      : undefined
  const donor = call?.mustCompare && record.isAligned ? undefined : donorOf(record)
  // Where every site is a lone worker, the leader has had a `begin` from each, and needs no votes.
  const isAgreed = options.place.shards === 1 ? attempt.haveAllBegun : attempt.isHeldByAll
  if (!donor || !isAgreed || workersAfterSync(record) < options.minWorkers) return undefined
  const isServed = ({ seat, holdsFrom }: SiteEntry) => holdsFrom === donor.seat && !isDisputed(record, seat)
  return receiversOf(record).every(isServed) ? commitSync(record) : undefined
}

/** If the next step cannot commit, the change that fails it or drops whoever holds it up. Any member may propose it. */
export function failureOrDropOf(view: StepView): GroupRecord | undefined {
  const { options, record, own, steps, now } = view
  const { call, attempt } = steps
  if (!call) return undefined
  if (call.refusal) {
    // The error may make this worker exit, and the others should then go on as after any loss. So wait a moment.
    if (!steps.hasLaterCall && !view.isLeaving && now - call.madeAt < GRACE_MS) return undefined
    const { code, message } = call.refusal
    return fail(record, { code, message: `the call of ${titleOf(own, options.place.shard)} was refused: ${message}` })
  }
  if (attempt?.failure) return fail(record, attempt.failure)
  const ofDifferences = attempt && resolveDifferences(view, attempt)
  if (ofDifferences) return ofDifferences
  const { minWorkers, waitMs, roundTimeoutMs } = options
  const workers = call.reduce ? record.members.length : workersAfterSync(record)
  if (workers < minWorkers) {
    if (workersAfterSync(record) >= minWorkers) {
      const message = `the group needs ${minWorkers} workers, and has ${workers} until syncState lets a joiner in`
      return fail(record, { code: 'NO_QUORUM', message })
    }
    if (now - Math.max(call.madeAt, view.shortSince) < waitMs) return undefined
    const message = `the group needs ${minWorkers} workers, and after ${waitMs} ms it has ${workers}`
    return fail(record, { code: 'NO_QUORUM', message })
  }
  const ofDonation = view.donation && donorOf(record) === own && resolveDonation(view, view.donation)
  if (ofDonation) return ofDonation
  if (now - Math.max(call.madeAt, view.waitingSince) < roundTimeoutMs) return undefined
  const what = `kept the others waiting for its ${callNameOf(call.reduce?.op)} for ${roundTimeoutMs} ms`
  const drops = record.members.flatMap((site) => {
    const subject = slowSubject(view, site)
    return subject === undefined ? [] : [{ seat: site.seat, reason: `${subject} ${what}` }]
  })
  if (drops.length > 0) return drop(record, drops, options)
  // Only the donor sees whether a sync is moving, and only a seat whose own part is not done whether a round is.
  if (!call.reduce || !attempt || attempt.isDone || now - attempt.movedAt < roundTimeoutMs) return undefined
  return fail(record, { code: 'TIMEOUT', message: `the round made no progress for ${roundTimeoutMs} ms` })
}

/** If this seat can tell that the site holds up the step, how to refer to the part of it that does. */
function slowSubject({ options, record, own, steps }: StepView, site: SiteEntry): string | undefined {
  const { shard, shards } = options.place
  const watched = site === own ? siblingsOf(own, shard) : [seatAt(site, shard)]
  const at = watched.findIndex(({ seat }) => !steps.inbox.hasBegun(seat, record.step))
  if (at >= 0) return subjectOf({ shard: site !== own ? shard : shard === 0 ? at + 1 : 0, shards })
  return steps.call?.isSync && !record.isAligned && !site.summary ? 'it' : undefined
}

/**
 * Calls that differ fail the step for all. The exception is a new member that is unlike all the established ones, or
 * whose own ranks disagree: it would fail every later step too, so it takes itself out, and the others try again.
 */
function resolveDifferences({ record, own }: StepView, attempt: StepAttempt): GroupRecord | undefined {
  const { differences, differenceInSite } = attempt
  if (differences.size === 0 && !differenceInSite) return undefined
  const established = record.members.filter(({ isNew }) => !isNew)
  const reference = established.length > 0 ? established : record.members
  const found = reference.flatMap(({ seat }) => differences.get(seat) ?? [])
  const first = differenceInSite ?? found.at(0)
  if (!first) return undefined
  const { message, isOutOfStep } = first
  if (reference.includes(own))
    return { ...fail(record, { code: 'SHAPE_MISMATCH', message }), isAligned: record.isAligned && !isOutOfStep }
  if (!differenceInSite && found.length < reference.length) return undefined
  return remove(record, [{ seat: own.seat, reason: message, isMisfit: true }])
}

function resolveDonation({ options, record, own, now }: StepView, donation: Donation): GroupRecord | undefined {
  const { place, roundTimeoutMs } = options
  if (donation.error) {
    const message = `${titleOf(own, place.shard)} could not supply its state: ${donation.error.message}`
    // Joiners that stayed would fail every later sync too.
    const joiners = joinersOf(record).map((one) => ({ seat: one.seat, reason: message }))
    return fail(remove(record, joiners), { code: donation.error.code, message })
  }
  if (!donation.isSupplied) {
    if (now - donation.askedAt < roundTimeoutMs || receiversOf(record).length === 0) return undefined
    const reason = `${subjectOf(place)} did not supply its state in ${roundTimeoutMs} ms`
    return drop(record, [{ seat: own.seat, reason }], options)
  }
  const reason = `${subjectOf(place)} took none of the state for ${roundTimeoutMs} ms`
  const drops = donation.stalled(record, now - roundTimeoutMs).map((one) => ({ seat: one.seat, reason }))
  return drops.length > 0 ? drop(record, drops, options) : undefined
}
