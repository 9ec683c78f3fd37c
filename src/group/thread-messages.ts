// What passes between the main thread and the thread that runs a peer's groups.
import type * as member from '../collective/member-types.js'
import type { Summary } from '../collective/summary.js'
import type { ErrorCode } from '../errors.js'
import type { Accepted } from '../lane/listener.js'
import type { LaneAddress } from '../lane/socket.js'

/** Bytes that the other thread reads where they lie, by the addon's token, or else a copy. */
export type Loan = number | Uint8Array

export interface LentTensor {
  name: string
  dtype: string
  shape: number[]
  data: Loan
}

export interface Failure {
  code: ErrorCode
  message: string
}

export interface SeatOptions
  extends Omit<member.MemberOptions, 'roundTripMs' | 'frames' | 'actions' | 'chunkElements'> {
  /** One that this thread hosts, etcd, or else one that a pipe will lead to. */
  coordinator: { hosted: number } | { urls: string[]; prefix: string } | { name: string }
}

export interface ReduceCall extends Omit<member.ReduceCall, 'inputs' | 'outputs'> {
  inputs: LentTensor[]
  /** The loan that each result goes into. Those with none are new arrays, which come with the outcome. */
  outputs: (number | undefined)[]
}

/** Whose a pipe is, and where it leads: to a seat, or with none to the coordinator. */
export interface PipeEnds {
  owner: number
  seat: string | undefined
}

export type PipeCommand =
  | ({ type: 'dial'; address: LaneAddress } & PipeEnds)
  | ({ type: 'accept' } & Accepted & PipeEnds)
  /** Its bytes pass through the main thread, by `feed` and `write`. */
  | ({ type: 'relay' } & PipeEnds)
  | { type: 'feed'; bytes: Uint8Array }
  | { type: 'written' }
  | { type: 'close'; reason: string }

export type PipeEvent = { type: 'open' } | { type: 'write'; bytes: Uint8Array } | { type: 'closed'; reason: string }

/** For a seat or a hosted coordinator. */
export type OwnerCommand =
  | { type: 'host' }
  | { type: 'join'; options: SeatOptions }
  | { type: 'allReduce'; id: number; call: ReduceCall }
  | { type: 'syncState'; id: number }
  | { type: 'refuse'; id: number; isSync: boolean; refusal: Failure }
  | { type: 'summarize'; id: number; summary: Summary | Failure }
  | { type: 'supplyState'; id: number; state: { tensors: LentTensor[]; metadata: string } | Failure }
  | { type: 'leave' }
  /** Ends it at once, whatever is under way. */
  | { type: 'abort' }

export interface Outcome extends member.Outcome {
  outputs: Uint8Array[]
}

/** What a sync needs of this worker's state. */
export interface Need {
  type: 'needSummary' | 'needState'
  id: number
}

export type OwnerEvent =
  | { type: 'connect'; seat: string; contact: string; isFirstToDial: boolean }
  | { type: 'disconnect'; seat: string }
  | { type: 'joined' }
  | Need
  | { type: 'settled'; id: number; outcome: Outcome | Failure }
  /** Its last event, once its pipes have been flushed. */
  | { type: 'ended'; error?: Failure }

export type ToThread = (PipeCommand & { pipe: number }) | (OwnerCommand & { to: number })
export type FromThread = (PipeEvent & { pipe: number }) | (OwnerEvent & { from: number })
