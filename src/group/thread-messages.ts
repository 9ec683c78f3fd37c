// What passes between the main thread and the thread that runs a peer's groups.
import type * as member from '../collective/member-types.js'
import type { Summary } from '../collective/summary.js'
import type { ErrorCode } from '../errors.js'
import type { OpenCommand, PortCommand, PortEvent } from '../lane/port.js'
import type { EtcdOptions } from './etcd/coordinator.js'
import type { TcpAddress } from './exit-watch.js'
import type { RoundThreads } from './job-threads.js'

/** A range of the memory that the addon has lent under a token. */
export type LentRange = [token: number, at: number, length: number]

/** Bytes for the other thread: memory that it reads in place, or else a copy. */
export type Loan = LentRange | Uint8Array

export interface LentTensor {
  name: string
  dtype: string
  shape: number[]
  data: Loan
  sharding?: string
}

export interface Failure {
  code: ErrorCode
  message: string
}

export interface WorkerOptions
  extends Omit<member.MemberOptions, 'roundTripMs' | 'clock' | 'poolFor' | 'frames' | 'actions' | 'chunkElements'> {
  /** The id of a role in this same thread, an etcd cluster, or the name of the peer that a link will lead to. */
  coordinator: { hosted: number } | Pick<EtcdOptions, 'urls' | 'prefix' | 'credentials'> | { name: string }
  roundThreads: RoundThreads
}

export interface ReduceCall extends Omit<member.ReduceCall, 'inputs' | 'outputs' | 'newOutput'> {
  inputs: LentTensor[]
  /** The loan that each result goes into. Those with none are new arrays, which come with the outcome. */
  outputs: (LentRange | undefined)[]
  /** The name of the input that is not reduced, but is int8's residual, which the caller holds. */
  residual?: string
}

/** What a link leads to: the seat of a worker, or undefined for the coordinator. */
export type LinkTarget = string | undefined

/** Starts a connection for one of a role's links. */
export type ConnectCommand = OpenCommand & {
  roleId: number
  target: LinkTarget
  remoteId: string
  listensAt: TcpAddress | undefined
}

export type RoleCommand =
  | { type: 'coordinate' }
  | { type: 'work'; options: WorkerOptions }
  /** The peer at the other end has said that it is no longer in the group. */
  | { type: 'endLink'; target: LinkTarget }
  | { type: 'allReduce'; id: number; call: ReduceCall }
  | { type: 'syncState'; id: number; mustCompare: boolean }
  | { type: 'refuse'; id: number; isSync: boolean; refusal: Failure }
  | { type: 'summarize'; id: number; summary: Summary | Failure }
  | { type: 'supplyState'; id: number; state: { tensors: LentTensor[]; metadata: string } | Failure }
  | { type: 'leave' }
  /** Ends it at once, whatever is under way. */
  | { type: 'abort' }

export interface Outcome extends member.Outcome {
  outputs: Uint8Array[]
}

/** A sync asks for a summary of this worker's state, or for the state itself. */
export interface StateRequest {
  type: 'needSummary' | 'needState'
  id: number
}

export type LinkEvent =
  /** The link needs a new connection, or no longer does. */
  | { type: 'stalled' | 'recovered'; target: LinkTarget; roundTripMs: number }
  /** The link has a use for this many further lanes. */
  | { type: 'wantsLanes'; target: LinkTarget; count: number }
  | { type: 'unlinked'; target: LinkTarget }

export type RoleEvent =
  | { type: 'connect'; seat: string; contact: string; isFirstToDial: boolean }
  | { type: 'disconnect'; seat: string }
  | LinkEvent
  | { type: 'joined'; roster: member.Roster }
  | StateRequest
  | { type: 'settled'; id: number; outcome: Outcome | Failure }
  /** The role's last event, once its connections have sent what they held. */
  | { type: 'ended'; error?: Failure }

export type ToThread = ((ConnectCommand | PortCommand) & { connectionId: number }) | (RoleCommand & { roleId: number })
export type FromThread = (PortEvent & { connectionId: number }) | (RoleEvent & { roleId: number })
