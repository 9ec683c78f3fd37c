// What the kinds of round have in common, so that an attempt can run any of them.
import type { Frame } from '../frame.js'
import type { Failure } from '../record/record.js'

export const REDUCE_OPS = ['sum', 'mean', 'max', 'min'] as const
export type ReduceOp = (typeof REDUCE_OPS)[number]
/** Rounds that move bytes and compute nothing. A barrier has none to move. */
export type SpreadOp = 'broadcast' | 'allGather' | 'barrier'

export const isReduceOp = (op: string): op is ReduceOp => REDUCE_OPS.includes(op as ReduceOp)

/** The member that a broadcast comes from: its id, and the rank that it had when the call was made. */
export interface Source {
  id: string
  rank: number
}

/** `scatter` takes a chunk to its owner, and `gather` to where it ends. An `ack` has no body. */
export type Phase = 'scatter' | 'gather' | 'ack'

/** One attempt at one round among fixed ranks, with no I/O. */
export interface Operation {
  /** The outputs are whole, and all that others need has been handed to `send`. */
  readonly isDone: boolean
  /** Why the round must fail for all, though nothing was lost or damaged. */
  readonly failure: Failure | undefined
  start(): void
  /** Says that a rank has begun the same call. It comes before that rank's chunks. */
  setWeight(rank: number, weight: number): void
  /** Takes over the reference, even if it throws. */
  receive(rank: number, phase: Phase, slice: number, frame: Frame): void
  commit(): void
  /** Releases its frames, and touches no input or output again. */
  abandon(): void
}
