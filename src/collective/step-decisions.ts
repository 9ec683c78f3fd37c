import type { StepAttempt } from './attempt.js'
import { GRACE_MS } from './disputes.js'
import type { MemberOptions } from './member-types.js'
import {
  commitRound,
  commitSync,
  donorOf,
  drop,
  fail,
  type GroupRecord,
  isDisputed,
  joinersOf,
  receiversOf,
  remove,
  type SeatEntry,
  seatsOf,
} from './record.js'
import type { Donation } from './state-transfer.js'
import type { Steps } from './steps.js'

/** What a member knows when it decides what to propose about the record's next step. */
export interface StepView {
  options: MemberOptions
  record: GroupRecord
  steps: Steps
  donation: Donation | undefined
  isLeaving: boolean
  now: number
  /** When the step became the next, or the group last gained a member. */
  waitingSince: number
  /** When the members last fell below a quorum. */
  shortSince: number
}

/** How many workers would come out of a sync as members. */
export function workersAfterSync(record: GroupRecord): number {
  return record.members.length + joinersOf(record).length
}

/** The commit of the next step, if this is the leader and the time has come. */
export function commitOf({ options, record, steps }: StepView): GroupRecord | undefined {
  const { call, attempt } = steps
  if (!attempt || record.members[0].seat !== options.seat) return undefined
  if (call?.reduce) return attempt.isHeldByAll ? commitRound(record, steps.followsSync) : undefined
  const donor = donorOf(record)
  if (!donor || !attempt.haveAllBegun || workersAfterSync(record) < options.minWorkers) return undefined
  const isServed = ({ seat, holdsFrom }: SeatEntry) => holdsFrom === donor.seat && !isDisputed(record, seat)
  return receiversOf(record).every(isServed) ? commitSync(record) : undefined
}

/** If the next step cannot commit, the change that fails it or drops whoever holds it up. Any member may propose it. */
export function failureOrDropOf(view: StepView): GroupRecord | undefined {
  const { options, record, steps, now } = view
  const { call, attempt } = steps
  if (!call) return undefined
  if (call.refusal) {
    // The error may make this worker exit, and the others should then go on as after any loss. So wait a moment.
    if (!steps.hasLaterCall && !view.isLeaving && now - call.madeAt < GRACE_MS) return undefined
    const { code, message } = call.refusal
    return fail(record, { code, message: `the call of the worker ${options.peerId} was refused: ${message}` })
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
  const ofDonation = view.donation && donorOf(record)?.seat === options.seat && resolveDonation(view, view.donation)
  if (ofDonation) return ofDonation
  if (now - Math.max(call.madeAt, view.waitingSince) < roundTimeoutMs) return undefined
  const isSlow = ({ seat, summary }: SeatEntry) =>
    (seat !== options.seat && !steps.inbox.hasBegun(seat, record.step)) ||
    (call.isSync && !record.isAligned && !summary)
  const slow = record.members.filter(isSlow)
  const reason = `it kept the others waiting for its ${call.reduce ? 'allReduce' : 'syncState'} for ${roundTimeoutMs} ms`
  const drops = slow.map(({ seat }) => ({ seat, reason }))
  if (drops.length > 0) return drop(record, drops, options)
  // Only the donor sees whether a sync is moving.
  if (!call.reduce || !attempt || now - attempt.movedAt < roundTimeoutMs) return undefined
  return fail(record, { code: 'TIMEOUT', message: `the round made no progress for ${roundTimeoutMs} ms` })
}

/**
 * Calls that differ fail the step for all. The exception is a new member that is unlike all the established ones: it
 * would fail every later step too, so it takes itself out, and the others try again without it.
 */
function resolveDifferences({ options, record }: StepView, { differences }: StepAttempt): GroupRecord | undefined {
  if (differences.size === 0) return undefined
  const established = record.members.filter(({ isNew }) => !isNew)
  const reference = established.length > 0 ? established : record.members
  const found = reference.flatMap(({ seat }) => differences.get(seat) ?? [])
  if (found.length === 0) return undefined
  const [{ message, isOutOfStep }] = found
  if (reference.some(({ seat }) => seat === options.seat))
    return { ...fail(record, { code: 'SHAPE_MISMATCH', message }), isAligned: record.isAligned && !isOutOfStep }
  if (found.length < reference.length) return undefined
  return remove(record, [{ seat: options.seat, reason: message, isMisfit: true }])
}

function resolveDonation({ options, record, now }: StepView, donation: Donation): GroupRecord | undefined {
  const { seat, peerId, roundTimeoutMs } = options
  if (donation.error) {
    const message = `the worker ${peerId} could not supply its state: ${donation.error.message}`
    // Joiners that stayed would fail every later sync too.
    const joiners = joinersOf(record).map((one) => ({ seat: one.seat, reason: message }))
    return fail(remove(record, joiners), { code: donation.error.code, message })
  }
  if (!donation.isSupplied) {
    if (now - donation.askedAt < roundTimeoutMs || receiversOf(record).length === 0) return undefined
    return drop(record, [{ seat, reason: `it did not supply its state in ${roundTimeoutMs} ms` }], options)
  }
  const reason = `it took none of the state for ${roundTimeoutMs} ms`
  const drops = donation.stalled(record, now - roundTimeoutMs).map((one) => ({ seat: one.seat, reason }))
  return drops.length > 0 ? drop(record, drops, options) : undefined
}

/** Takes out the seats whose presence has ended. */
export function withoutAbsent(
  record: GroupRecord,
  present: Set<string>,
  options: MemberOptions,
): GroupRecord | undefined {
  const reason = 'it exited, or the coordinator stopped hearing from it'
  const drops = seatsOf(record).flatMap(({ seat }) => (present.has(seat) ? [] : [{ seat, reason }]))
  return drops.length > 0 ? drop(record, drops, options) : undefined
}
