// The team's records, and the pins that are one kind of them.
export type { Member } from '../../team/known-members.js'
export type { Pin, Pins } from '../../team/pins.js'
export type { Confirmed } from '../../team/record-exchange.js'
export type { TeamRecords } from '../../team/records.js'
export type { TeamRecord } from '../../team/team-record.js'
