import type { MemberOptions } from './member-types.js'
import {
  commitRound,
  commitSync,
  drop,
  fail,
  type GroupRecord,
  isDisputed,
  receiversOf,
  remove,
  seatsOf,
} from './record.js'
import type { Donation } from './state-transfer.js'
import type { Steps } from './steps.js'

/** What a member knows when it rules on the record's next step. */
export interface View {
  options: MemberOptions
  record: GroupRecord
  steps: Steps
  donation: Donation | undefined
  now: number
  /** When the step became the next, or the group last gained a member. */
  waitingSince: number
  /** When the members last fell below a quorum. */
  shortSince: number
}

/** How many workers would come out of a sync as members. */
export function workersAfterSync({ members, pending }: GroupRecord): number {
  return members.length + pending.filter(({ wantsState }) => wantsState).length
}

/** The commit of the next step, if this is the leader and the time has come. */
export function commitOf({ options, record, steps: { call, attempt } }: View): GroupRecord | undefined {
  if (!attempt || record.members[0].seat !== options.seat) return undefined
  if (call?.reduce) return attempt.isHeldByAll ? commitRound(record) : undefined
  if (!attempt.haveAllBegun || workersAfterSync(record) < options.minWorkers) return undefined
  const areServed = receiversOf(record).every(({ seat, holds }) => holds === record.step && !isDisputed(record, seat))
  return areServed ? commitSync(record) : undefined
}

/** The change that ends a wait for the next step that can come to nothing. Any member may propose it. */
export function setbackOf(view: View): GroupRecord | undefined {
  const { options, record, steps, now } = view
  const { call, attempt } = steps
  if (!call) return undefined
  if (attempt?.failure) return fail(record, attempt.failure)
  const { minWorkers, waitMs, roundTimeoutMs } = options
  const workers = call.reduce ? record.members.length : workersAfterSync(record)
  if (workers < minWorkers) {
    if (now - Math.max(call.madeAt, view.shortSince) < waitMs) return undefined
    const message = `the group needs ${minWorkers} workers, and after ${waitMs} ms it has ${workers}`
    return fail(record, { code: 'NO_QUORUM', message })
  }
  const ofDonation = view.donation && setbackOfDonation(view, view.donation)
  if (ofDonation) return ofDonation
  if (now - Math.max(call.madeAt, view.waitingSince) < roundTimeoutMs) return undefined
  const slow = record.members.filter(({ seat }) => seat !== options.seat && !steps.inbox.hasBegun(seat, record.step))
  const reason = `it kept the others waiting for its ${call.reduce ? 'allReduce' : 'syncState'} for ${roundTimeoutMs} ms`
  const drops = slow.map(({ seat }) => ({ seat, reason }))
  if (drops.length > 0) return drop(record, drops, options)
  // Only the donor sees whether a sync is moving.
  if (!call.reduce || !attempt || now - attempt.movedAt < roundTimeoutMs) return undefined
  return fail(record, { code: 'TIMEOUT', message: `the round made no progress for ${roundTimeoutMs} ms` })
}

function setbackOfDonation({ options, record, now }: View, donation: Donation): GroupRecord | undefined {
  const { seat, peerId, roundTimeoutMs } = options
  if (donation.error) {
    const message = `the worker ${peerId} could not supply its state: ${donation.error.message}`
    // Joiners that stayed would fail every later sync too.
    const joiners = record.pending
      .filter(({ wantsState }) => wantsState)
      .map((one) => ({ seat: one.seat, reason: message }))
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
export function pruned(record: GroupRecord, present: Set<string>, options: MemberOptions): GroupRecord | undefined {
  const reason = 'it exited, or the coordinator stopped hearing from it'
  const drops = seatsOf(record).flatMap(({ seat }) => (present.has(seat) ? [] : [{ seat, reason }]))
  return drops.length > 0 ? drop(record, drops, options) : undefined
}
