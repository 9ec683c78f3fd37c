// The arguments and results of the daemon's calls. bridge/messages.ts has the lines that carry them.

import type { FileFilter, PeerStats, Progress, Published, PublishOptions } from '../index.js'
import type { FollowerStatus, KnownPeer, ModelPick, Report } from '../peer/backend/backend.js'
import type { StoredCopy } from '../peer/backend/disk.js'
import type { ResolvedName } from '../peer/backend/members.js'
import type { Confirmed } from '../peer/backend/records.js'
import type { MemberProgress, MemberStatus, TeamProgress } from './team/messages.js'

/** The version of a channel that an order's model is. `channel` is the channel's id, which is no secret. */
export interface AddedVersion {
  channel: string
  number: number
}

export type { ModelPick }

/** `also` has the picks of the earlier adds that an order has taken the place of. */
type Picks = ModelPick & { also?: ModelPick[] }

/** What `add` tells the daemon to hold. */
export type Order = { public?: boolean } & (
  | ({ kind: 'share'; path: string; followLinks?: boolean } & FileFilter)
  /** With no `dir`, the model lives under the home. `isTeams` says that `model` is a root from the team's catalog. */
  | ({
      kind: 'fetch'
      model: string
      dir?: string
      base?: string
      isTeams?: boolean
      version?: AddedVersion
    } & Picks)
  /** `name` is `hf://…` or `s3://…`. Once it is held, it is stored as one of the other kinds. `resolved` is a team order's version. */
  | ({ kind: 'hub'; name: string; dir?: string; base?: string; resolved?: ResolvedName } & Picks)
)

export interface PublishRequest extends Omit<PublishOptions, 'signal' | 'onProgress'> {
  name: string
  path: string
}

/** The arguments of each command. To add one, add it here and to `Results`, and give it a handler in calls.ts. */
export interface Requests {
  /** `as` is the Hub name that the model is to have within the team. */
  add: { order: Order; newSecret: boolean; overwrite?: boolean; refresh?: boolean; as?: string }
  /** `root` may also be a path, or an `hf://` or `s3://` name. */
  rm: { root: string; force?: boolean }
  rmChannel: { name: string }
  /** `model` is `<channel ticket>[@<number>]`, as `rm` was given it. */
  rootOfVersion: { model: string }
  pin: { name: string; commit: string }
  unpin: { name: string }
  status: object
  teamAdd: Requests['add']
  teamRm: Requests['rm']
  teamStatus: object
  publish: PublishRequest
  /** `model` is a ticket or a root, whose size is wanted. */
  peers: { model?: string }
}

export interface PublishResult extends Published {
  /** What was left out, and what else the publisher has had to say since the last result. */
  warnings: string[]
}

export interface ChannelStatus {
  name: string
  /** The numbers that are served. */
  versions: number[]
  followers: number
  followerDetails: FollowerStatus[]
  /** Why it, or one of its versions, is not served now. */
  problem?: string
}

export interface Held {
  ticket: string
  root: string
  bytes: number
  path: string
}

export const MODEL_STATES = ['hashing', 'fetching', 'held', 'stale', 'retrying', 'failed'] as const

export interface ModelStatus extends Partial<Progress> {
  /** Undefined while a shared folder is first hashed, or files are downloaded from an origin. */
  root: string | undefined
  /** `hf://…` or `s3://…`, if it was added by such a name. */
  name?: string
  /** The Hub's commit, or the one that `add --as` has made. */
  commit?: string
  path: string
  state: (typeof MODEL_STATES)[number]
  public: boolean
  /** Set if the mirror has fetched it for a client, so that it may be evicted. */
  isPulled?: true
  /** Why it is stale, is retrying or has failed. */
  problem?: string
  sessions: number
}

export interface DiskUsage {
  /** All that counts against the cap, with the room that is reserved for running downloads. */
  usedBytes: number
  /** The part of it that eviction could free. */
  evictableBytes: number
  /** Undefined without `--max-disk`. */
  capBytes?: number
  /** These three count from the daemon's start. */
  evictions: number
  evictedBytes: number
  refusals: number
}

export interface HoldStatus {
  /** The name, the root or the channel that `--hold` was given. */
  name: string
  isHeld: boolean
  problem?: string
}

/** What `rm` has left on the disk, and why. */
export interface Kept {
  path: string
  /** It was shared in place, was named with `-o`, lies in the Hub cache, or is used by another model. */
  reason: 'shared' | 'folder' | 'hub-cache' | 'in-use'
}

export interface Removed {
  /** The paths that are no longer served. */
  paths: string[]
  /** The user's files that stay in a copy under the home. */
  left: string[]
  freedBytes: number
  kept: Kept[]
  warnings?: string[]
}

export interface NameStatus {
  /** `hf://org/name@branch`. */
  name: string
  commit: string
  /** What says so: a pin, `add --as`, or the newest answer that the team has had from the Hub. */
  source: 'pin' | 'add' | 'hub'
}

/** A branch whose meaning has been changed. The members are the team's other daemons. */
export interface Repointed extends Confirmed {
  name: string
  /** For `unpin`, the commit that was pinned. */
  commit: string
  warnings: string[]
}

export interface Status extends Pick<PeerStats, 'bytes' | 'sessions'> {
  peerId: string
  addrs: string[]
  crossZone: Report['crossZone']
  models: ModelStatus[]
  channels: ChannelStatus[]
  holds: HoldStatus[]
}

export interface ClusterPeer extends KnownPeer {
  /** Whether this is the daemon that was asked. */
  self: boolean
}

export interface Cluster {
  hasTeam: boolean
  peers: ClusterPeer[]
  /** `isHeld` says that the daemon that was asked has all of it. */
  model?: { root: string; bytes: number; isHeld: boolean }
}

export interface Results {
  add: Held & { version?: number; originBytes: number; warnings: string[]; named?: Repointed }
  rm: Removed
  rmChannel: Removed
  pin: Repointed
  unpin: Repointed
  rootOfVersion: string
  /**
   * `copies` is what else takes space in the home. `warnings` says why if that or `disk` is unknown, and names each version
   * that is served with private files in it.
   */
  status: Status & { names: NameStatus[]; copies: StoredCopy[]; disk?: DiskUsage; warnings: string[] }
  publish: PublishResult
  peers: Cluster
  /** `added` is undefined if the order was given, and then failed on this daemon. */
  teamAdd: { added: Results['add'] | undefined; members: MemberProgress[] }
  teamRm: { members: MemberProgress[]; warnings: string[] }
  teamStatus: MemberStatus[]
}

/** What a command is told while it runs. */
export type ProgressOf<Command> = Command extends 'teamAdd' | 'teamRm' ? TeamProgress : Progress
