// The messages between the main thread (pool.ts) and a worker thread (thread.ts).

import type { ElementChanges } from '../codec/delta-changes.js'
import type { ErrorCode } from '../errors.js'
import type { Pace } from '../lane/pacer.js'
import type { OpenCommand, PortCommand, PortEvent } from '../lane/port.js'
import type { Fault, WriteFailure } from '../store/blocks/block-io.js'
import type { PassJob, PassResult } from '../store/blocks/block-pass.js'
import type { BlockDelta, PatchJob } from '../store/blocks/block-patch.js'
import type { BlockChecks, Holding, ModelTable } from '../store/blocks/holding.js'
import type { HashStep } from '../store/blocks/ordered-hashes.js'
import type { Window } from '../store/blocks/window.js'
import type { WriteClock } from '../store/blocks/write-clock.js'

/** What every worker starts with. */
export interface WorkerData {
  laneSeed: Uint8Array
  uploadPace: Pace | undefined
  writeClock: WriteClock
}

/** Blocks that have been verified, and written wherever they were lacking. */
export interface Delivery {
  blocks: number[]
  /** Their bytes, back to back, if any of them is wanted in memory. */
  data?: Uint8Array
  failures: WriteFailure[]
  /** For a coded frame: its payload's length, and those of its blocks that are not in `blocks`. */
  coded?: { bytes: number; failedDeltas: number[] }
}

/** How a sender may code blocks. The arrays have an entry for each of the model's blocks, and are shared. */
export interface CodingPlan {
  formats: Uint8Array
  floats: boolean
  /** An older version that the receiver has too, and for each block the old block to make a delta against, or -1. */
  base: { holdingId: number; blocks: Int32Array } | undefined
}

/** Where coded blocks are kept, and for each model's id, how many neighbours may still be sent some. */
export interface CodedKeeping {
  memory: SharedArrayBuffer
  recipients: Map<number, number>
}

export interface Copied {
  deliveries: Delivery[]
  /** Why some of the blocks are in no delivery. */
  faults: Fault[]
}

/** Blocks as Bitswap carries them, after a worker has hashed them. */
export interface ReceivedLeaves {
  /** The same bytes, handed back. */
  leaves: Uint8Array[]
  /** The SHA-256 of each, end to end. */
  digests: Uint8Array
  /** The leaves that are blocks of the models. There is no delivery for a leaf in an unusual encoding. */
  found: { index: number; modelId: number; block: number; delivery: Delivery | undefined }[]
}

/** The calls that the main thread makes on a worker. */
export interface WorkerCalls {
  addModel(model: ModelTable): void
  dropModel(id: number): void
  addHolding(holding: Holding): void
  dropHolding(id: number): void
  closeFiles(holdingId: number): void
  catchUp(): void
  addWindow(window: Window): void
  dropWindow(id: number): void
  keepCoded(keeping: CodedKeeping | undefined): void
  hashFile(path: string, offset: number, lengths: Uint32Array): Uint8Array
  checkFile(path: string, offset: number, checks: BlockChecks, isUncached: boolean): Uint8Array
  passBlocks(job: PassJob): PassResult
  patchBlocks(job: PatchJob): Uint8Array
  listChanges(spool: number, blocks: BlockDelta[]): ElementChanges
  /** Hashes leaves, which all lie in one buffer, and delivers those that are blocks of these models. */
  receiveLeaves(modelIds: number[], leaves: Uint8Array[]): ReceivedLeaves
  /** The verified leaf of each block, or why it cannot be had. It is undefined once the holding has gone. */
  readLeaves(holdingId: number, blocks: number[]): (Uint8Array | Fault | undefined)[]
  /** The digests of blocks that lie back to back in shared memory. */
  hashBatch(lengths: Uint32Array, payload: Uint8Array): Uint8Array
  /** Delivers such a batch, once the main thread has accepted its digests. Undefined if the model has gone. */
  deliverBatch(modelId: number, blocks: number[], payload: Uint8Array): Delivery | undefined
  stepHash(step: HashStep): boolean | undefined
  dropHash(id: number): void
  /** Delivers blocks from a holding as if a peer had sent them. */
  copy(holdingId: number, blocks: number[]): Copied
}

/** What the main thread tells a worker about one lane. */
export type LaneCommand =
  | (OpenCommand & { modelId: number })
  | PortCommand
  | { type: 'send'; holdingId: number; blocks: number[]; coding: CodingPlan | undefined }

/** What a worker tells the main thread about one lane. */
export type LaneEvent =
  | Exclude<PortEvent, { type: 'closed' }>
  /** This many bytes have arrived since the last such event, and perhaps some blocks have been verified. */
  | { type: 'heard'; bytes: number; delivery?: Delivery }
  /** The last frame of a `send` is about to go. The bytes are those of all its payloads, as coded. */
  | { type: 'sending'; bytes: number }
  /** Answers a `send`. */
  | { type: 'sent'; unsent: number[]; fault?: Fault }
  | { type: 'closed'; reason: string; badBlock?: number }

export type ToWorker =
  | { type: 'call'; id: number; method: keyof WorkerCalls; args: unknown[] }
  /** Hands back the buffer of a delivery. */
  | { type: 'recycle'; buffer: ArrayBuffer }
  | (LaneCommand & { lane: number })

export type FromWorker =
  | { type: 'result'; id: number; value?: unknown; error?: { code: ErrorCode; message: string } }
  | (LaneEvent & { lane: number })
