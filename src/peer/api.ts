// The library's public types. Everything here is a promise to users.
/// <reference lib="esnext.disposable" preserve="true" />

import type { Following, FollowOptions, Published, PublishOptions } from '../channel/api.js'
import type { CreatedGroup, CreateGroupOptions, Group, JoinGroupOptions } from '../group/api.js'
import type { Backpressure, Model, OpenOptions, Share, ShareOptions } from '../model/api.js'

export interface PeerOptions {
  /** Where secrets and cached hashes live. Default: `$XDG_STATE_HOME/tensorswap`. */
  home?: string | undefined
  /** Multiaddrs or `host:port`. Default: all interfaces, on port 7447 if it is free. Empty: dial out only. */
  listen?: readonly string[] | undefined
  /** The addresses to put in tickets, in place of those listened on. */
  announce?: readonly string[] | undefined
  /** Peers to dial for every model, beyond those in its ticket. */
  peers?: readonly string[] | undefined
  /** Relays to be reachable through. They go into tickets. */
  via?: readonly string[] | undefined
  /** Whether to find peers on the local network, and be found. Default: false. */
  mdns?: boolean | undefined
  /** A key from `tensorswap keygen`. Peers with the same one admit each other, so a root is enough. */
  secretFile?: string | undefined
  /** Whether weights are coded on the wire. `auto`, the default, does so while that is faster. */
  compress?: 'auto' | 'on' | 'off' | undefined
  /** Whether bulk bytes may take lanes. Default: true. */
  lanes?: boolean | undefined
  /** Default: 7448 if it is free. */
  lanePort?: number | undefined
  /** How long peers may be silent in mid-transfer. Default: 30,000. */
  timeoutMs?: number | undefined
  /** How long to wait for a first source. Default: `timeoutMs`. */
  waitMs?: number | undefined
  /** The most that is fetched ahead of all consumers together. Default: 256 MiB. */
  maxMemoryBytes?: number | undefined
  /** Limits on block bytes, over all models and peers. Default: none. */
  maxUploadBytesPerSecond?: number | undefined
  maxDownloadBytesPerSecond?: number | undefined
  /** Sources in the same zone are preferred, unless a deadline is at risk. */
  zone?: string | undefined
  /** What a GB costs that this peer sends out of its zone. Among other zones, cheaper sources are preferred. */
  egressCostPerGb?: number | undefined
  /** How many loops over `stream`, `layers`, `chunks` and `steps` run at once. Further ones queue. Default: 16. */
  maxStreams?: number | undefined
  backpressure?: Backpressure | undefined
  /** Default: `process.emitWarning`. */
  onWarning?: ((message: string) => void) | undefined
}

export interface PeerStats {
  /** Sessions with other peers, and their lanes. */
  sessions: number
  lanes: number
  /** Blocks that have been asked for and have not arrived. */
  wants: number
  streams: { active: number; queued: number }
  /** Block bytes, since the peer started. */
  bytes: { received: number; sent: number }
  memory: { usedBytes: number; limitBytes: number }
  /** Whether any loop has stopped asking because its consumer is behind. */
  backpressure: boolean
}

/** `await using` stops it. */
export interface Peer extends AsyncDisposable {
  readonly id: string
  /** Multiaddrs that others can dial, each ending in the id. */
  readonly addrs: string[]
  share(path: string, options?: ShareOptions): Promise<Share>
  /** Fetches the manifest, and a `config.json` only where that decides between rival weight files. */
  open(ticket: string, options?: OpenOptions): Promise<Model>
  /** Makes a copy of a folder or a file the channel's next version, and serves it. */
  publish(name: string, source: string, options?: PublishOptions): Promise<Published>
  /** Fetches a channel's versions in the background, from this call on. */
  follow(ticket: string, options?: FollowOptions): Following
  createGroup(options?: CreateGroupOptions): Promise<CreatedGroup>
  /** Resolves once the group has `minWorkers`. */
  joinGroup(ticket: string, options?: JoinGroupOptions): Promise<Group>
  stats(): PeerStats
  /** Closes every share, model, channel and group, after which the process can exit. */
  stop(): Promise<void>
}
