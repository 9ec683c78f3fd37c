// The changes that a seat may propose to the record. All are pure functions.

import { inEarlierOrder } from '../summary.js'
import {
  type Accusation,
  type Drop,
  donorOf,
  type Failure,
  find,
  type GroupRecord,
  joinersOf,
  NO_GROUP,
  type Rules,
  type SeatEntry,
  type SiteEntry,
  titleOf,
} from './record.js'

const MAX_REASON_CHARACTERS = 2000

export function enrol(record: GroupRecord, site: Omit<SiteEntry, 'wantsState'>): GroupRecord {
  return { ...record, pending: [...record.pending, { ...site, wantsState: false }] }
}

/** Fills in a site's other seats. It moves to the end, since a newcomer is the one that must link with those before it. */
export function complete(record: GroupRecord, site: SiteEntry, others: SeatEntry[]): GroupRecord {
  const rest = record.pending.filter(({ seat }) => seat !== site.seat)
  return { ...record, pending: [...rest, { ...site, others, isGathering: undefined }] }
}

/** Makes a newcomer a founder, which is sound only while no step has been decided. The first sync compares its state. */
export function admit(record: GroupRecord, joiner: SiteEntry, rules: Rules): GroupRecord {
  const members = [...record.members, { ...joiner, isLate: record.isFormed || undefined }]
  const pending = record.pending.filter(({ seat }) => seat !== joiner.seat)
  return { ...retry(record), members, pending, isFormed: record.isFormed || members.length >= rules.minWorkers }
}

export function amend(record: GroupRecord, seat: string, change: Partial<SiteEntry>): GroupRecord {
  const amended = (one: SiteEntry) => (one.seat === seat ? { ...one, ...change } : one)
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
    ...inEarlierOrder(record.members).map((one) => ({ ...afterSync(one), isLate: undefined, isNew: undefined })),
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

/** Takes sites out, and fails no step. A group with no member left has no state, and starts afresh. */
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

/** Takes out sites that were lost. */
export function drop(record: GroupRecord, drops: Drop[], rules: Rules): GroupRecord {
  const next = remove(record, drops)
  const losses = drops.flatMap(({ seat, reason }) => {
    const member = find(record.members, seat)
    return member ? [`${titleOf(member)} was lost: ${reason}`] : []
  })
  if (losses.length === 0 || rules.onFailure === 'continue' || !next.isFormed) return next
  return fail(next, { code: 'WORKER_LOST', message: losses.join('; ') })
}

/** Forgets what was true of a site during one sync only. */
function afterSync({ holdsFrom, summary, ...site }: SiteEntry): SiteEntry {
  return site
}

function briefly<Item extends { reason: string }>(item: Item): Item {
  return { ...item, reason: item.reason.slice(0, MAX_REASON_CHARACTERS) }
}
