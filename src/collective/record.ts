import { ERROR_CODES, type ErrorCode, TensorSwapError } from '../errors.js'
import { isShallow } from '../safetensors/json-reader.js'
import { furthest, isSummary, type Summary } from './summary.js'

/** Rises when workers of two releases can no longer be in one group. */
const FORMAT = 2
const MAX_REASON_CHARACTERS = 2000
/** What an envelope's fields hold, less room for the steps that are active at once. */
const MAX_EPOCH = 2 ** 32
const MAX_STEP = 2 ** 47

/** What the record holds about one worker. */
export interface SeatEntry {
  /** Names one stay of the worker in the group. */
  seat: string
  peerId: string
  contact: string
  budgetBytes: number
  /** A joiner that has called `syncState`. */
  wantsState: boolean
  /** The donor whose state it has received in the sync that is under way. */
  holdsFrom?: string
  /** What a member has said of its state in the sync that is under way, if the members compare theirs. */
  summary?: Summary
  /** It became a founder after the group had its quorum. The first sync clears this. */
  isLate?: boolean
  /** A sync has let it in, and it has yet to finish one whole training step with the others. */
  isNew?: boolean
}

/** The seat `by` reports that its link with the seat `of` is broken. */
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
  seat: string
  reason: string
  /** It is a new member whose call differs from that of all the others. */
  isMisfit?: boolean
}

/** All that a group agrees on. Every change is one of the pure functions below, proposed by compare-and-set. */
export interface GroupRecord {
  format: number
  /** When it rises, every step that is not yet decided starts again. */
  epoch: number
  /** In rank order. The first is the leader. */
  members: SeatEntry[]
  pending: SeatEntry[]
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

export const seatsOf = (record: GroupRecord): SeatEntry[] => [...record.members, ...record.pending]
export const find = (seats: SeatEntry[], seat: string): SeatEntry | undefined => seats.find((one) => one.seat === seat)
export const joinersOf = (record: GroupRecord): SeatEntry[] => record.pending.filter((one) => one.wantsState)

/** Whose state the next sync gives. Members that compare their states have no donor until each has described its own. */
export function donorOf({ members, isAligned }: GroupRecord): SeatEntry | undefined {
  if (isAligned) return members[0]
  return members.every((one): one is SeatEntry & { summary: Summary } => one.summary !== undefined)
    ? furthest(members)
    : undefined
}

/** Who is given the state in the next sync: the members whose own differs from the donor's, and the joiners. */
export function receiversOf(record: GroupRecord): SeatEntry[] {
  const digest = donorOf(record)?.summary?.digest
  const others = digest === undefined ? [] : record.members.filter(({ summary }) => summary?.digest !== digest)
  return [...others, ...joinersOf(record)]
}

export function isDisputed(record: GroupRecord, seat: string): boolean {
  return record.accusations.some(({ by, of }) => by === seat || of === seat)
}

export function enrol(record: GroupRecord, seat: Omit<SeatEntry, 'wantsState'>): GroupRecord {
  return { ...record, pending: [...record.pending, { ...seat, wantsState: false }] }
}

/** Makes a newcomer a founder, which is sound only while no step has been decided. The first sync compares its state. */
export function admit(record: GroupRecord, joiner: SeatEntry, rules: Rules): GroupRecord {
  const members = [...record.members, { ...joiner, isLate: record.isFormed || undefined }]
  const pending = record.pending.filter(({ seat }) => seat !== joiner.seat)
  return { ...retry(record), members, pending, isFormed: record.isFormed || members.length >= rules.minWorkers }
}

export function amend(record: GroupRecord, seat: string, change: Partial<SeatEntry>): GroupRecord {
  const amended = (one: SeatEntry) => (one.seat === seat ? { ...one, ...change } : one)
  return { ...record, members: record.members.map(amended), pending: record.pending.map(amended) }
}

export function accuse(record: GroupRecord, accusations: Accusation[]): GroupRecord {
  return { ...record, accusations: [...record.accusations, ...accusations.map(briefly)] }
}

export function retry(record: GroupRecord): GroupRecord {
  return { ...record, epoch: record.epoch + 1 }
}

/** A round that follows a sync with no messages starts the next training step, so no member is new any more. */
export function commitRound(record: GroupRecord, followsSync: boolean): GroupRecord {
  const { step, round, totalRounds } = record
  const members = record.members.map((one) => (followsSync && one.isNew ? { ...one, isNew: undefined } : one))
  return { ...record, members, step: step + 1, round: round + 1, totalRounds: totalRounds + 1, failure: undefined }
}

export function commitSync(record: GroupRecord): GroupRecord {
  const members = [
    ...record.members.map((one) => ({ ...afterSync(one), isLate: undefined, isNew: undefined })),
    ...joinersOf(record).map((one) => ({ ...afterSync(one), wantsState: false, isNew: true })),
  ]
  const pending = record.pending.filter((one) => !one.wantsState)
  const totalRounds = donorOf(record)?.summary?.rounds ?? record.totalRounds
  return { ...retry(record), members, pending, isAligned: true, step: record.step + 1, totalRounds, failure: undefined }
}

/** Some members may not have called the step, so the epoch moves on: that bounds how far ahead a sender can be. */
export function fail(record: GroupRecord, { code, message }: Failure): GroupRecord {
  const failure = { code, message: message.slice(0, MAX_REASON_CHARACTERS) }
  const [members, pending] = [record.members.map(afterSync), record.pending.map(afterSync)]
  return { ...retry(record), members, pending, step: record.step + 1, failure }
}

/** Takes seats out, and fails no step. A group with no member left has no state, and starts afresh. */
export function remove(record: GroupRecord, drops: Drop[]): GroupRecord {
  const stays = (seat: string) => !drops.some((drop) => drop.seat === seat)
  const members = record.members.filter(({ seat }) => stays(seat))
  const pending = record.pending.filter(({ seat }) => stays(seat))
  const accusations = record.accusations.filter(({ by, of }) => stays(by) && stays(of))
  const next = { ...record, members, pending, accusations, dropped: drops.map(briefly) }
  if (members.length === record.members.length) return next
  if (members.length > 0) return retry(next)
  return { ...NO_GROUP, epoch: record.epoch + 1, pending, accusations, dropped: next.dropped }
}

/** Takes out seats that were lost. */
export function drop(record: GroupRecord, drops: Drop[], rules: Rules): GroupRecord {
  const next = remove(record, drops)
  const losses = drops.flatMap(({ seat, reason }) => {
    const member = find(record.members, seat)
    return member ? [`the worker ${member.peerId} was lost: ${reason}`] : []
  })
  if (losses.length === 0 || rules.onFailure === 'continue' || !next.isFormed) return next
  return fail(next, { code: 'WORKER_LOST', message: losses.join('; ') })
}

/** Forgets what was true of a seat during one sync only. */
function afterSync({ holdsFrom, summary, ...seat }: SeatEntry): SeatEntry {
  return seat
}

function briefly<Item extends { reason: string }>(item: Item): Item {
  return { ...item, reason: item.reason.slice(0, MAX_REASON_CHARACTERS) }
}

const isCount = (value: number) => Number.isSafeInteger(value) && value >= 0
const areStrings = (...values: unknown[]) => values.every((value) => typeof value === 'string')

const areFlags = (...values: unknown[]) => values.every((value) => typeof value === 'boolean')

function isSeat({ seat, peerId, contact, budgetBytes, wantsState, ...rest }: SeatEntry): boolean {
  const { holdsFrom = '', summary, isLate = false, isNew = false } = rest
  return (
    areStrings(seat, peerId, contact, holdsFrom) &&
    typeof budgetBytes === 'number' &&
    budgetBytes >= 0 &&
    areFlags(wantsState, isLate, isNew) &&
    (summary === undefined || isSummary(summary))
  )
}

function isSound(record: GroupRecord): boolean {
  const { failure } = record
  return (
    [record.epoch, record.step, record.round, record.totalRounds].every(isCount) &&
    record.epoch < MAX_EPOCH &&
    record.step < MAX_STEP &&
    areFlags(record.isFormed, record.isAligned) &&
    [record.members, record.pending].every((seats) => seats.every(isSeat)) &&
    new Set(seatsOf(record).map(({ seat }) => seat)).size === seatsOf(record).length &&
    record.accusations.every(({ by, of, reason }) => areStrings(by, of, reason)) &&
    record.dropped.every(({ seat, reason }) => areStrings(seat, reason)) &&
    (failure === undefined || (ERROR_CODES.includes(failure.code) && areStrings(failure.message)))
  )
}

/** A record of another release outlives its workers in etcd. Once none of them is `present`, the group starts afresh. */
export function parseRecord(text: string, present?: ReadonlySet<string>): GroupRecord {
  if (text === '') return NO_GROUP
  let cause: unknown
  let isOtherReleaseLive = false
  try {
    const record = JSON.parse(text) as GroupRecord
    if (record.format !== FORMAT) {
      isOtherReleaseLive = seatsOf(record).some(({ seat }) => present?.has(seat))
      if (!isOtherReleaseLive) return NO_GROUP
    } else if (isSound(record) && isShallow(record)) return record
  } catch (error) {
    cause = error
  }
  if (isOtherReleaseLive) {
    const message = "the group's workers run another release of TensorSwap; give all of them the same one"
    throw new TensorSwapError('UNSUPPORTED_FORMAT', message)
  }
  throw new TensorSwapError('PROTOCOL_ERROR', "the coordinator holds something that is not a group's record", { cause })
}
