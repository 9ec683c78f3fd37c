// What passes over the control socket: one request, then replies, each a line of JSON.
import type { ErrorCode } from '../errors.js'
import type { FileFilter, PeerStats, Progress, TensorPick } from '../peer/api.js'

export type Order =
  | ({ kind: 'share'; path: string; followLinks?: boolean } & FileFilter)
  /** With no `dir`, the model lives under the home. */
  | ({ kind: 'fetch'; model: string; dir?: string } & FileFilter & TensorPick)

export type Request =
  { command: 'add'; order: Order; newSecret: boolean } | { command: 'rm'; root: string } | { command: 'status' }

export interface Held {
  ticket: string
  root: string
  bytes: number
  path: string
}

export interface ModelStatus extends Partial<Progress> {
  /** Undefined while a shared folder is first hashed. */
  root: string | undefined
  path: string
  state: 'hashing' | 'fetching' | 'held' | 'retrying' | 'failed'
  /** Why it is retrying or has failed. */
  problem?: string
  sessions: number
}

export interface Status extends Pick<PeerStats, 'bytes' | 'sessions'> {
  peerId: string
  addrs: string[]
  models: ModelStatus[]
}

export interface Results {
  add: Held
  /** The paths that are no longer served. */
  rm: string[]
  status: Status
}

export type Reply =
  | { type: 'progress'; progress: Progress | undefined }
  | { type: 'result'; result: Results[keyof Results] }
  | { type: 'error'; code: ErrorCode; message: string }
