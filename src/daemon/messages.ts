// What passes over the control socket: one request, then replies, each a line of JSON that names its protocol.

import type { StoredCopy } from '../channel/stored.js'
import type { ErrorCode } from '../errors.js'
import type { FileFilter, Progress, TensorPick } from '../model/api.js'
import type { PeerStats } from '../peer/api.js'
import type { KnownPeer } from '../session/roster.js'
import type { Report } from '../swarm/report.js'
import type { ChannelStatus, PublishRequest, PublishResult } from './channels.js'

export type Order = { public?: boolean } & (
  | ({ kind: 'share'; path: string; followLinks?: boolean } & FileFilter)
  /** With no `dir`, the model lives under the home. With `isTeams`, it is a root from the catalog. */
  | ({ kind: 'fetch'; model: string; dir?: string; base?: string; isTeams?: boolean } & FileFilter & TensorPick)
  /** `name` is `hf://…`. Once it is held, it is stored as one of the other kinds. */
  | ({ kind: 'hub'; name: string; dir?: string; base?: string } & FileFilter & TensorPick)
)

export type Request =
  | { command: 'add'; order: Order; newSecret: boolean; overwrite?: boolean }
  /** `root` may also be a path or an `hf://` name. */
  | { command: 'rm'; root: string; force?: boolean }
  | { command: 'rmChannel'; name: string }
  | { command: 'status' }
  | PublishRequest
  /** `model` is a ticket or a root, whose size is wanted. */
  | { command: 'peers'; model?: string }

/** A request that only a daemon of this protocol may act on. A daemon may ignore an unknown field, but never a command. */
export interface Envelope {
  command: 'control'
  protocol: number
  request: Request
}

export interface Held {
  ticket: string
  root: string
  bytes: number
  path: string
}

export const MODEL_STATES = ['hashing', 'fetching', 'held', 'stale', 'retrying', 'failed'] as const

export interface ModelStatus extends Partial<Progress> {
  /** Undefined while a shared folder is first hashed, or a Hub repo is downloaded. */
  root: string | undefined
  /** For a Hub repo: `hf://…`. */
  name?: string
  path: string
  state: (typeof MODEL_STATES)[number]
  public: boolean
  /** Why it is stale, is retrying or has failed. */
  problem?: string
  sessions: number
}

export interface Status extends Pick<PeerStats, 'bytes' | 'sessions'> {
  peerId: string
  addrs: string[]
  crossZone: Report['crossZone']
  models: ModelStatus[]
  channels: ChannelStatus[]
}

export interface Member extends KnownPeer {
  /** Whether this is the daemon that was asked. */
  self: boolean
}

export interface Cluster {
  hasTeam: boolean
  peers: Member[]
  /** `isHeld` says that the daemon that was asked has all of it. */
  model?: { root: string; bytes: number; isHeld: boolean }
}

export interface Results {
  add: Held & { warnings: string[] }
  /** The paths that are no longer served, and the user's files that stay in a copy under the home. */
  rm: { paths: string[]; left: string[] }
  rmChannel: string
  /** `copies` is what else takes space in the home, and `warnings` says why if that cannot be listed, and names any leak. */
  status: Status & { copies: StoredCopy[]; warnings: string[] }
  publish: PublishResult
  peers: Cluster
}

export type Reply =
  | { type: 'progress'; progress: Progress | undefined }
  | { type: 'result'; result: Results[keyof Results] }
  | { type: 'error'; code: ErrorCode; message: string; retryable: boolean }
