// The library's public types. Everything here is a promise to users.
/// <reference lib="esnext.disposable" preserve="true" />

import type { Following, FollowOptions, Published, PublishOptions } from '../channel/api.js'
import type { CreatedGroup, CreateGroupOptions, Group, JoinGroupOptions } from '../group/api.js'
import type { Backpressure, Model, OpenOptions, Share, ShareOptions } from '../model/api.js'

/** The options of `createPeer`. An unknown option is a `BAD_ARGUMENT` error, here and in every other call. */
export interface PeerOptions {
  /** The folder that keeps secrets and cached hashes. Default: `$XDG_STATE_HOME/tensorswap`. */
  home?: string | undefined
  /**
   * Multiaddrs or `host:port`. With `[]`, the peer only dials out. Default: all interfaces, on port 7447 if it is free.
   */
  listen?: readonly string[] | undefined
  /** The addresses to put in tickets, for a host behind port forwarding. Default: those that it listens on. */
  announce?: readonly string[] | undefined
  /** Peers to dial for every model, beyond those in its ticket. */
  peers?: readonly string[] | undefined
  /** Relays through which others can reach this peer. They go into its tickets. */
  via?: readonly string[] | undefined
  /** Whether to find peers on the local network, and be found by them. Default: false. */
  mdns?: boolean | undefined
  /**
   * The team's key file, from `tensorswap keygen`. Peers with the same key admit each other, so they need no tickets.
   */
  secretFile?: string | undefined
  /** A PEM file of the authorities that may sign the certificate of a group's etcd. Default: those that Node trusts. */
  etcdCa?: string | undefined
  /** A PEM file with this peer's client certificate for etcd. The three files are read again for each new connection. */
  etcdCert?: string | undefined
  /** A PEM file with that certificate's private key, unencrypted. Default: the key in the file of `etcdCert`. */
  etcdKey?: string | undefined
  /** Whether weights are compressed on the wire. Default: `auto`, which compresses while that is faster. */
  compress?: 'auto' | 'on' | 'off' | undefined
  /** Whether bulk bytes may use lanes, which are TLS connections beside the libp2p one. Default: true. */
  lanes?: boolean | undefined
  /** The port on which lanes are accepted. Default: 7448 if it is free. */
  lanePort?: number | undefined
  /** How long peers may be silent in mid-transfer. Default: 30,000. */
  timeoutMs?: number | undefined
  /** How long to wait for a first source. Default: `timeoutMs`. */
  waitMs?: number | undefined
  /** The most bytes that are fetched ahead of all consumers together. Default: 256 MiB. */
  maxMemoryBytes?: number | undefined
  /** A limit on the block bytes sent, over all models and peers. Default: none. */
  maxUploadBytesPerSecond?: number | undefined
  /** A limit on the block bytes received, over all models and peers. Default: none. */
  maxDownloadBytesPerSecond?: number | undefined
  /** Where this peer is, such as `us-east-1a`. Sources in the same zone are preferred, unless a deadline is at risk. */
  zone?: string | undefined
  /** What this peer pays to send a GB out of its zone. Among sources in other zones, cheaper ones are preferred. */
  egressCostPerGb?: number | undefined
  /** How many loops over `stream`, `layers`, `chunks` and `steps` run at once. Further ones queue. Default: 16. */
  maxStreams?: number | undefined
  /** How far each of those loops reads ahead, unless the loop has its own setting. */
  backpressure?: Backpressure | undefined
  /** Told of trouble that the peer carries on through, such as a changed file. Default: `process.emitWarning`. */
  onWarning?: ((message: string) => void) | undefined
}

/** What a peer is doing at one moment. */
export interface PeerStats {
  /** The number of open sessions with other peers. */
  sessions: number
  /** The number of lanes that those sessions have open. */
  lanes: number
  /** The number of blocks that have been asked for and have not arrived. */
  wants: number
  /** The loops that are running, and those that wait because of `maxStreams`. */
  streams: { active: number; queued: number }
  /** The block bytes moved since the peer started. `origin` came from the Hub or S3, and is no part of `received`. */
  bytes: { received: number; sent: number; origin: number }
  /** How much of `maxMemoryBytes` is in use. */
  memory: { usedBytes: number; limitBytes: number }
  /** Whether any loop has stopped asking because its consumer is behind. */
  backpressure: boolean
}

/** A running peer, from `createPeer`. The end of an `await using` block stops it. */
export interface Peer extends AsyncDisposable {
  /** Its libp2p peer id, which is new each time that a peer starts. */
  readonly id: string
  /** Multiaddrs that others can dial, each ending in the id. */
  readonly addrs: string[]
  /**
   * Hashes a folder, a file, or an `hf://` or `s3://` model, and serves it until the share is closed or the peer stops.
   *
   * @example
   * ```ts
   * const share = await peer.share('./smollm2', { exclude: ['*.md'] })
   * console.log(share.ticket) // whoever has it can fetch the model
   * ```
   */
  share(path: string, options?: ShareOptions): Promise<Share>
  /**
   * Opens a model by its ticket, its root, or an `hf://` or `s3://` name. A channel's ticket means its newest version,
   * and `${ticket}@7` that one. From peers it fetches only the manifest, and a `config.json` where that decides which
   * files are the weights. From the Hub or S3 it downloads the selected files, unless `early` is set.
   *
   * @example
   * ```ts
   * const model = await peer.open(ticket)
   * for (const [name, { dtype, shape }] of model.tensors) console.log(name, dtype, shape)
   * ```
   */
  open(ticket: string, options?: OpenOptions): Promise<Model>
  /**
   * Copies a folder or a file, and makes the copy the next version of the channel `name`. The peer serves the channel
   * until it stops. The source may be overwritten once the call has resolved.
   *
   * @example
   * ```ts
   * const { ticket, version } = await peer.publish('policy', './checkpoint', { metadata: { step: 7 } })
   * console.log(`version ${version} of ${ticket}`) // every version has the same ticket
   * ```
   */
  publish(name: string, source: string, options?: PublishOptions): Promise<Published>
  /**
   * Starts to fetch a channel's versions in the background, and returns at once. If the publisher gives numbers as
   * metadata, name their type, as in `follow<{ step: number }>(ticket)`.
   *
   * @example
   * ```ts
   * for await (const { version, path } of peer.follow(ticket, { dir: '/srv/policy' })) {
   *   console.log(`version ${version} is in ${path}`)
   * }
   * ```
   */
  follow<Metadata = Record<string, string>>(ticket: string, options?: FollowOptions): Following<Metadata>
  /**
   * Makes a training group, which this peer coordinates unless `etcd` is given. To be a worker too, call `joinGroup`.
   *
   * @example
   * ```ts
   * const { ticket } = await peer.createGroup({ minWorkers: 2 })
   * console.log(ticket) // give it to each worker
   * ```
   */
  createGroup(options?: CreateGroupOptions): Promise<CreatedGroup>
  /**
   * Joins a group as a worker, and resolves once the group has `minWorkers`. Each worker needs a peer of its own.
   *
   * @example
   * ```ts
   * const group = await peer.joinGroup(ticket, { waitMs: 600_000 })
   * await group.allReduce({ bias: Float32Array.of(1, 2) })
   * await group.leave()
   * ```
   */
  joinGroup(ticket: string, options?: JoinGroupOptions): Promise<Group>
  /**
   * Returns the peer's counters as they are now.
   *
   * @example
   * ```ts
   * const { bytes, sessions } = peer.stats()
   * console.log(`${bytes.received} bytes received, ${sessions} sessions open`)
   * ```
   */
  stats(): PeerStats
  /**
   * Closes every share, model, channel and group, after which the process can exit. Running calls fail with `CLOSED`.
   *
   * @example
   * ```ts
   * process.once('SIGTERM', () => peer.stop())
   * ```
   */
  stop(): Promise<void>
}
