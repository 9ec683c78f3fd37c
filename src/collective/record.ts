import { ERROR_CODES, type ErrorCode, TensorSwapError } from '../errors.js'
import { isShallow } from '../safetensors/json-reader.js'

const MAX_REASON_CHARACTERS = 2000

export interface Seat {
  seat: string
  peerId: string
  contact: string
  budgetBytes: number
  /** A joiner that has called `syncState`, or a member that came after the quorum and has been in no commit. */
  wantsState: boolean
  /** The step whose state it has received, or -1. */
  holds: number
}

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
}

/** All that a group agrees on. Every change is one of the pure functions below, proposed by compare-and-set. */
export interface GroupRecord {
  /** Names the attempt at every undecided step. */
  epoch: number
  /** In rank order. The first is the leader. */
  members: Seat[]
  pending: Seat[]
  accusations: Accusation[]
  /** Whether the members have ever made a quorum. */
  isFormed: boolean
  /** The next step to decide. A change decides at most one. */
  step: number
  /** How many all-reduce rounds have committed. */
  round: number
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
  epoch: 0,
  members: [],
  pending: [],
  accusations: [],
  isFormed: false,
  step: 0,
  round: 0,
  dropped: [],
}

export const seatsOf = (record: GroupRecord): Seat[] => [...record.members, ...record.pending]
export const find = (seats: Seat[], seat: string): Seat | undefined => seats.find((one) => one.seat === seat)
export const receiversOf = (record: GroupRecord): Seat[] => seatsOf(record).filter((one) => one.wantsState)
export const donorOf = (record: GroupRecord): Seat | undefined => record.members.find((one) => !one.wantsState)

export function isDisputed(record: GroupRecord, seat: string): boolean {
  return record.accusations.some(({ by, of }) => by === seat || of === seat)
}

export function enrol(record: GroupRecord, seat: Omit<Seat, 'wantsState' | 'holds'>): GroupRecord {
  return { ...record, pending: [...record.pending, { ...seat, wantsState: false, holds: -1 }] }
}

/** Makes a newcomer a member with no sync, which is sound only while no step has been decided. */
export function admit(record: GroupRecord, joiner: Seat, rules: Rules): GroupRecord {
  const members = [...record.members, { ...joiner, wantsState: record.isFormed }]
  const pending = record.pending.filter(({ seat }) => seat !== joiner.seat)
  return { ...retry(record), members, pending, isFormed: record.isFormed || members.length >= rules.minWorkers }
}

export function amend(record: GroupRecord, seat: string, change: Partial<Seat>): GroupRecord {
  const amended = (one: Seat) => (one.seat === seat ? { ...one, ...change } : one)
  return { ...record, members: record.members.map(amended), pending: record.pending.map(amended) }
}

export function accuse(record: GroupRecord, accusations: Accusation[]): GroupRecord {
  return { ...record, accusations: [...record.accusations, ...accusations.map(briefly)] }
}

export function retry(record: GroupRecord): GroupRecord {
  return { ...record, epoch: record.epoch + 1 }
}

export function commitRound(record: GroupRecord): GroupRecord {
  const members = record.members.map(withState)
  return { ...record, members, step: record.step + 1, round: record.round + 1, failure: undefined }
}

export function commitSync(record: GroupRecord): GroupRecord {
  const members = [...record.members, ...record.pending.filter((one) => one.wantsState)].map(withState)
  const pending = record.pending.filter((one) => !one.wantsState)
  return { ...retry(record), members, pending, step: record.step + 1, failure: undefined }
}

/** Some members may not have called the step, so the epoch moves on: that bounds how far ahead a sender can be. */
export function fail(record: GroupRecord, { code, message }: Failure): GroupRecord {
  const failure = { code, message: message.slice(0, MAX_REASON_CHARACTERS) }
  return { ...retry(record), step: record.step + 1, failure }
}

/** Takes seats out with no failure. A group with no member left has no state, and starts afresh. */
export function remove(record: GroupRecord, drops: Drop[]): GroupRecord {
  const stays = (seat: string) => !drops.some((drop) => drop.seat === seat)
  const members = record.members.filter(({ seat }) => stays(seat))
  const pending = record.pending.filter(({ seat }) => stays(seat))
  const accusations = record.accusations.filter(({ by, of }) => stays(by) && stays(of))
  const next = { ...record, members, pending, accusations, dropped: drops.map(briefly) }
  if (members.length === record.members.length) return next
  if (members.length === 0) return { ...retry(next), isFormed: false, step: 0, round: 0, failure: undefined }
  return retry(donorOf(next) ? next : { ...next, members: members.map(withState) })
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

function withState(seat: Seat): Seat {
  return seat.wantsState ? { ...seat, wantsState: false, holds: -1 } : seat
}

function briefly<Item extends { reason: string }>(item: Item): Item {
  return { ...item, reason: item.reason.slice(0, MAX_REASON_CHARACTERS) }
}

const isCount = (value: number) => Number.isSafeInteger(value) && value >= 0
const areStrings = (...values: unknown[]) => values.every((value) => typeof value === 'string')

function isSeat({ seat, peerId, contact, budgetBytes, wantsState, holds }: Seat): boolean {
  const isBudget = typeof budgetBytes === 'number' && budgetBytes >= 0
  return (
    areStrings(seat, peerId, contact) && isBudget && typeof wantsState === 'boolean' && (holds === -1 || isCount(holds))
  )
}

function isSound(record: GroupRecord): boolean {
  const { failure } = record
  return (
    [record.epoch, record.step, record.round].every(isCount) &&
    typeof record.isFormed === 'boolean' &&
    [record.members, record.pending].every((seats) => seats.every(isSeat)) &&
    record.accusations.every(({ by, of, reason }) => areStrings(by, of, reason)) &&
    record.dropped.every(({ seat, reason }) => areStrings(seat, reason)) &&
    (failure === undefined || (ERROR_CODES.includes(failure.code) && areStrings(failure.message)))
  )
}

export function parseRecord(text: string): GroupRecord {
  if (text === '') return NO_GROUP
  let cause: unknown
  try {
    const record = JSON.parse(text) as GroupRecord
    if (isSound(record) && isShallow(record)) return record
  } catch (error) {
    cause = error
  }
  throw new TensorSwapError('PROTOCOL_ERROR', "the coordinator holds something that is not a group's record", { cause })
}
