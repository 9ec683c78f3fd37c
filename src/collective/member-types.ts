import type { TensorSwapError } from '../errors.js'
import type { Frame, FramePool } from './frame.js'
import type { JobPool } from './jobs/slice-job.js'
import type { Slowest } from './metrics/slowest.js'
import type { ReduceOp, Source, SpreadOp } from './operations/operation.js'
import type { Operand, WireMode } from './operations/reduction.js'
import type { Place } from './sites/site.js'

export interface MemberOptions {
  /** Names this worker's stay in the group. It is new at each join, and comes from `seatName`. */
  seat: string
  place: Place
  peerId: string
  /** How to reach this worker. It is only passed on. */
  contact: string
  minWorkers: number
  onFailure: 'continue' | 'throw'
  /** How long another worker or the coordinator may be silent. */
  timeoutMs: number
  /** How long to wait for a quorum, and for a newcomer's links. */
  waitMs: number
  /** How long to wait for a worker that is live but slow. */
  roundTimeoutMs: number
  /** The memory for chunks that others have sent this worker and that it has not used yet. */
  budgetBytes: number
  /** The least round trip that a link has shown, if it is known. */
  roundTripMs?(seat: string): number
  /** How many bytes must be under way to that seat to keep its link busy, at the rate that the link has now. */
  aheadBytes?(seat: string): number
  /** Without it, a round's metrics have no times. */
  clock?: Clock
  /** Where a round's slices are computed. Without a pool, that is within the member's own calls. */
  poolFor?(call: ReduceCall): JobPool | undefined
  frames: FramePool
  actions: MemberActions
  /** The same on every member. */
  chunkElements?: number
}

/** A call that makes a round: an all-reduce, a broadcast, a gather or a barrier. */
export interface ReduceCall {
  /** Sorted by name. */
  inputs: Operand[]
  /** One for each input. A gather has such a set for each rank that the caller knows of, and `newOutput` gives more. */
  outputs: Uint8Array[]
  newOutput?(length: number): Uint8Array
  op: ReduceOp | SpreadOp
  source?: Source
  wire: WireMode
  weight: number
  /** The caller's own number for the call, which all members must agree on. */
  step?: number
  /** Set if the tensors are gradients: a hash of their parameters at the last sync, which all members must agree on. */
  fingerprint?: string
  /** Keeps this call's int8 residuals apart from those of the same names in other scopes. With `false`, none is kept. */
  scope?: string | false
  /** The int8 residuals that a call of another generation has left count as zeros. */
  generation?: number
}

/** The members' ids in rank order, and this member's own. A joiner counts itself as the last. */
export interface Roster {
  ids: string[]
  own: string
}

export interface State {
  /** A received tensor's data spans its own buffer. */
  tensors: { name: string; dtype: string; shape: number[]; data: Uint8Array }[]
  /** Opaque, and may be megabytes. */
  metadata: string
}

/** Only metrics read it. No decision depends on it. */
export interface Clock {
  now(): number
  /** How far the clock of a linked seat is ahead of this one. */
  aheadMs(seat: string): number
  /** The least round trip to it. */
  roundTripMs(seat: string): number
}

export interface Measures {
  bytesSent: number
  bytesReceived: number
  durationMs: number
  slowest: Slowest | undefined
}

export interface Outcome {
  /** How many all-reduce rounds the group has committed, this one included. */
  round: number
  /** The same, plus the rounds that had gone into the state that the group was founded on. */
  totalRounds: number
  /** The peer id of each site's head, in rank order. */
  contributors: string[]
  /** Whether this is a sync that has let joiners in. */
  hasAdmitted?: true
  /** Of a round. */
  measures?: Measures
  state?: State
}

/** What a `GroupMember` asks of the world. Any of these but `send` may call the member back. */
export interface MemberActions {
  propose(version: number, record: string): void
  /** Keep trying until `linked` or `disconnect`. */
  connect(seat: string, contact: string, isFirstToDial: boolean): void
  disconnect(seat: string): void
  /** Takes a reference. Frames to one seat arrive in order. */
  send(seat: string, frame: Frame): void
  joined(roster: Roster): void
  /** Answer with `summarize`, unless the call has settled by then. */
  needSummary(id: number): void
  /** Answer with `supplyState`, unless the call has settled by then. The state is read until it settles. */
  needState(id: number): void
  /** After it, the call's buffers are not touched. */
  settled(id: number, outcome: Outcome | TensorSwapError): void
  /** Once, after every call has settled. Close the coordinator's handle then. */
  ended(error?: TensorSwapError): void
}
