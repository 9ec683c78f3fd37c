import { ERROR_CODES, TensorSwapError } from '../../errors.js'
import { isShallow } from '../../safetensors/json-reader.js'
import { isSlowest } from '../metrics/slowest.js'
import { isSummary } from '../summary.js'
import {
  FORMAT,
  type GroupRecord,
  NO_GROUP,
  type SeatEntry,
  type SiteEntry,
  seatsIn,
  sitesOf,
  sizeOf,
} from './record.js'

/** What an envelope's fields hold, less room for the steps that are active at once. */
const MAX_EPOCH = 2 ** 32
const MAX_STEP = 2 ** 47

const isCount = (value: number) => Number.isSafeInteger(value) && value >= 0
const areStrings = (...values: unknown[]) => values.every((value) => typeof value === 'string')

const areFlags = (...values: unknown[]) => values.every((value) => typeof value === 'boolean')

export function isSeat({ seat, peerId, contact, budgetBytes }: SeatEntry): boolean {
  return areStrings(seat, peerId, contact) && typeof budgetBytes === 'number' && budgetBytes >= 0
}

function isSite(site: SiteEntry): boolean {
  const { others, holdsFrom = '', summary, isGathering = false, isLate = false, isNew = false } = site
  return (
    (others === undefined || (Array.isArray(others) && others.length > 0)) &&
    seatsIn(site).every(isSeat) &&
    areStrings(holdsFrom) &&
    areFlags(site.wantsState, isGathering, isLate, isNew) &&
    (summary === undefined || isSummary(summary))
  )
}

function areSound(sites: SiteEntry[]): boolean {
  if (!sites.every((site) => isSite(site) && sizeOf(site) === sizeOf(sites[0]))) return false
  const seats = sites.flatMap(seatsIn)
  return new Set(seats.map(({ seat }) => seat)).size === seats.length
}

function isSound(record: GroupRecord): boolean {
  const { failure, slowest } = record
  return (
    [record.epoch, record.step, record.round, record.totalRounds].every(isCount) &&
    record.epoch < MAX_EPOCH &&
    record.step < MAX_STEP &&
    areFlags(record.isFormed, record.isAligned) &&
    [record.members, record.pending].every(Array.isArray) &&
    areSound(sitesOf(record)) &&
    record.accusations.every(({ by, of, reason }) => areStrings(by, of, reason)) &&
    record.dropped.every(
      ({ seat, reason, code = 'DROPPED' }) => areStrings(seat, reason) && ERROR_CODES.includes(code),
    ) &&
    (slowest === undefined || isSlowest(slowest)) &&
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
      isOtherReleaseLive = sitesOf(record).some(({ seat }) => present?.has(seat))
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
