// What `add`, `rm` and `status` with `--team` are told about each member.
import type { KeptPath, MemberModel } from '../../peer/backend/members.js'

export interface TeamMember {
  id: string
  /** Its `TENSORSWAP_NODE_NAME`, or else its host name. Undefined if it has never said. */
  name: string | undefined
  /** `host:port`. */
  address: string
  /** Whether this is the daemon that was asked. */
  self: boolean
}

export interface MemberStatus extends TeamMember {
  /** A `silent` member has a session, and did not answer in time. The fields below are for one that is `present`. */
  state: 'present' | 'silent' | 'away'
  takesOrders?: boolean
  usedBytes?: number
  capBytes?: number
  /** It may be more than are listed. */
  modelCount?: number
  models: MemberModel[]
}

export const WORKING_STATES = ['waiting', 'queued', 'hashing', 'fetching', 'retrying'] as const
const FINAL_STATES = ['held', 'removed', 'failed', 'declined', 'away'] as const

export interface MemberProgress extends TeamMember {
  /** `waiting` is for the order to reach it, and `queued` for its earlier orders. `declined` is for lack of `--team-adds`. */
  state: (typeof WORKING_STATES)[number] | (typeof FINAL_STATES)[number]
  root?: string
  doneBytes?: number
  totalBytes?: number
  code?: string
  problem?: string
  /** How many models and pulls an `rm` has dropped. */
  dropped?: number
  freedBytes?: number
  kept?: KeptPath[]
}

export interface TeamProgress {
  /** False while this daemon must first resolve, hash or fetch the model, and again if the order has come to nothing. */
  isGiven: boolean
  /** Those that have changed since the last report. */
  members: MemberProgress[]
}

export function isFinal({ state }: { state: string }): boolean {
  return (FINAL_STATES as readonly string[]).includes(state)
}
