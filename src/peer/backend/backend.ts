// The peer as the front ends (bridge, daemon, mirror and command line) see it. They import nothing of the peer or its
// features from outside this folder:
//
//   backend.ts  the calls on a peer, and the plain data that they return; types only
//   create.ts   makes a peer
//   catalog.ts  the Hub repos that a team holds
//   records.ts  the team's records and pins; types only
//   members.ts  what a team's orders name, and what its daemons report
//   disk.ts     the calls on folders, which need no network
//   inputs.ts   reads tickets, names and addresses
//
// They are separate files so that a command loads only what it uses. None of them loads libp2p before `start`.

import type { EventEmitter } from 'node:events'
import type { Following, FollowOptions } from '../../channel/api.js'
import type { Follower, FollowerOptions } from '../../channel/follower.js'
import type { FollowerStatus, FollowerWait } from '../../channel/follower-wait.js'
import type { Draft, DraftFile } from '../../channel/publish/draft.js'
import type { Publisher } from '../../channel/publish/publisher.js'
import type { ResolvedVersion } from '../../channel/resolve.js'
import type { Site } from '../../collective/sites/site.js'
import type { Summary } from '../../collective/summary.js'
import type { Manifest } from '../../dag/manifest.js'
import type { Group, JoinGroupOptions } from '../../group/api.js'
import type { JoinedGroup } from '../../group/group.js'
import type { RoundRequest } from '../../group/round-calls.js'
import type { PortMemory } from '../../host/listen.js'
import type { CallOptions, Model, OpenOptions, SaveOptions, SaveResult, Share, ShareOptions } from '../../model/api.js'
import type { RangeOptions } from '../../model/range-writer.js'
import type { ModelPick } from '../../model/save.js'
import type { LocateOptions } from '../../origin/origins.js'
import type { KnownPeer } from '../../session/roster.js'
import type { Hasher } from '../../store/blocks/hasher.js'
import type { HashedSource } from '../../store/source/source.js'
import type { PeerEvents, Report } from '../../swarm/report.js'
import type { Peer } from '../api.js'
import type { Settings } from '../settings.js'
import type { TeamRepos } from './catalog.js'
import type { MemberReports } from './members.js'
import type { Pins, TeamRecords } from './records.js'

export type {
  Draft as ChannelDraft,
  DraftFile,
  FollowerStatus,
  FollowerWait,
  HashedSource,
  KnownPeer,
  ModelPick,
  Report,
  RoundRequest,
  Site,
  Summary as StateSummary,
}

type OnWarning = (message: string) => void

/** The library's `Peer`, and the further calls that front ends need. Only `read` and `stop` work before `start`. */
export interface Backend extends Peer {
  /** Those of the `PeerOptions` that front ends read back, checked and with their defaults. */
  readonly settings: Pick<Settings, 'home' | 'secretFile' | 'lanes' | 'timeoutMs' | 'onWarning'>
  readonly events: EventEmitter<PeerEvents>
  /** The peer's threads, for the calls of `disk.ts` to hash on. */
  readonly pool: Hasher
  readonly lanePort: number
  /** The default lane port, if the peer wanted it and another program has it. */
  readonly takenLanePort: number | undefined
  readonly repos: TeamRepos
  readonly records: TeamRecords
  readonly pins: Pins
  readonly members: MemberReports
  readonly channels: BackendChannels

  start(options?: StartOptions): Promise<void>

  /**
   * `onWarning` is told what is left out, in place of the peer's own. `heldRoot` is the root that the path was shared
   * under before: while it still has that root, a fault in the model is only a warning.
   */
  share(path: string, options?: ShareOptions, onWarning?: OnWarning, heldRoot?: string): Promise<Share>
  /** The first half of `share`, which hashes a path. The root is then known before the peer takes an identity. */
  read(path: string, options: ShareOptions): Promise<HashedSource>
  /** The second half of `share`, which serves what has been hashed. */
  offer(source: HashedSource, options: ShareOptions): Promise<Share>
  /** The paths of the files of a model that is shared or open. */
  pathsOf(root: string): string[]

  /**
   * Opens a model for its files and for `save`, but not for its tensors, so that only the manifest is fetched. Where
   * the caller has that as `known`, the model opens without any peer.
   */
  openFiles(ticket: string, options?: OpenFilesOptions, known?: Manifest): Promise<SavableModel>
  open(ticket: string, options?: OpenOptions, version?: VersionOptions): Promise<SavableModel>
  /** `open` for a folder or a file on this machine. It is hashed first, and is served to no other peer. */
  openFolder(path: string, options: OpenOptions): Promise<SavableModel>
  /** `openFiles` for what `read` has hashed. It is served to no other peer. */
  openSource(source: HashedSource, options: OpenOptions): Promise<SavableModel>
  /** Whether the folder has the model of that root, and no other file. */
  hasExactly(path: string, root: string, options: CallOptions): Promise<boolean>
  /** Serves what an open model has saved to the team too, or to anyone. The ticket names this peer first. */
  republish(model: Model, isPublic: boolean): Promise<{ ticket: string; close(): Promise<void> }>
  /** Keeps an open model's blocks under `folder` as they come. Resolves to what to call in place of its `close`. */
  keepBlocks(model: Model, folder: string): Promise<() => Promise<void>>
  /** Writes part of a file of an open model to a client, within the peer's memory budget however slow the client is. */
  writeRange(model: Model, options: RangeOptions): Promise<void>
  /** Resolves once no other peer has this one as its only source of some block. */
  askToLeave(): Promise<void>

  joinGroup(ticket: string, options?: JoinGroupOptions, site?: Site): Promise<GroupWorker>

  report(): Report
  /** The peers that this one has met lately. */
  knownPeers(): KnownPeer[]
  /** This peer in the same form. Its free disk is that of `folder`. */
  describeSelf(folder: string): Promise<KnownPeer>
  /** `model.tensors`, worked out with pauses in which the process answers others. */
  describeTensors(model: Model): Promise<Model['tensors']>
  /** Who can supply an open model. It first waits a few seconds at most for lanes to be tried. */
  sourcesOf(model: Model, signal: AbortSignal): Promise<ModelSources>
}

export type VersionOptions = Pick<LocateOptions, 'resolved' | 'onResolved'>
export type OpenFilesOptions = OpenOptions & VersionOptions & Pick<LocateOptions, 'saveTo' | 'withoutWeights'>

export interface StartOptions {
  signal?: AbortSignal
  /** The same key and name give the same peer id. Without them, the id is new. */
  identity?: { key: Uint8Array; name: string }
  ports?: PortMemory
  /** How many worker threads to start ahead of need. The default is 1. */
  threads?: number
  /**
   * The caller will only read from origins, and serve nothing. With no team and no peer to look for, the peer then stays
   * off the network, which spares it the loading of libp2p.
   */
  isForOrigins?: boolean
  /** A daemon answers DHT queries, and keeps in touch with its team. */
  isDaemon?: boolean
  /** Each model from S3 that is saved nowhere else gets a folder in this one. The default is `origins` in the home. */
  originsFolder?: string
  /** Whether the peer relays for the members of its team. */
  relay?: boolean
  /** Whether it relays for anyone else too. */
  relayOpen?: boolean
}

export interface SavableModel extends Model {
  /** `root`, but undefined while an early model has none. Until then `cid` is not among the keys of its files either. */
  readonly knownRoot: string | undefined
  /** The paths, within the model, of the files that `save` has written or found whole. */
  readonly savedPaths: string[]
  /** `onWarning` is told what is removed or moved aside, in place of the peer's own. The picks in `also` are saved too. */
  save(dir: string, options?: SaveOptions, onWarning?: OnWarning, also?: ModelPick[]): Promise<SaveResult>
}

export interface ModelSources {
  peers: {
    /** `host:port`. */
    name: string
    roundTripMs: number
    heldBlocks: number
    totalBlocks: number
    /** Why there is no lane to it, or undefined if there is one. */
    laneProblem: string | undefined
  }[]
  /** How many IPFS nodes are asked over Bitswap. They do not say which blocks they have. */
  bitswapPeers: number
  /** The first file with a block that none of `peers` has. */
  incompletePath: string | undefined
}

export interface BackendChannels {
  /** Opens the channel of that name, and serves the versions that the home has of it until `release`. */
  hold(name: string, keyFile: string | undefined): Promise<HeldChannel>
  follow(ticket: string, options: FollowOptions, hooks?: Omit<FollowerOptions, keyof FollowOptions>): ChannelFollower
  /** Finds the model that `<channel ticket>[@<number>]` means. The caller releases it. */
  resolve(text: string, signal?: AbortSignal): Promise<ResolvedVersion>
}

export interface HeldChannel {
  publisher: ChannelPublisher
  release(): Promise<void>
}

export type ChannelPublisher = Pick<Publisher, 'publish' | 'publishWritten' | 'drain' | 'empty' | 'takeWarnings'> &
  Pick<Publisher, 'ticket' | 'path' | 'standing' | 'followers' | 'waitForFollowers' | 'problem' | 'leaks'>

export type ChannelFollower = Following &
  Pick<Follower, 'opened' | 'isOver' | 'handled' | 'markHandled' | 'check' | 'whenReady'> &
  Pick<Follower, 'standing' | 'consumer' | 'spelledMetadata' | 'changesOf'>

/**
 * A worker whose tensors lie in another process, and which therefore takes a group's calls step by step. `reduce` is
 * `allReduce`, where an error that its argument throws is told to the other workers too. `sync` is `syncState` in two
 * steps: the state itself is asked for only if another worker turns out to need it.
 */
export type GroupWorker = Group & Pick<JoinedGroup, 'roster' | 'round' | 'sync' | 'refuse'>

export type SyncOutcome = Awaited<ReturnType<GroupWorker['sync']>>
