import '../promise-shim.js'
import { EventEmitter } from 'node:events'
import { checkKeys } from '../arguments.js'
import type { Following, FollowOptions, Published, PublishOptions } from '../channel/api.js'
import type { Channels } from '../channel/channels.js'
import type { Manifest } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import type { CreatedGroup, CreateGroupOptions, JoinGroupOptions } from '../group/api.js'
import type { JoinedGroup } from '../group/group.js'
import { whyNoAddon } from '../kernels/addon.js'
import type { CallOptions, Model, OpenOptions, Share, ShareOptions } from '../model/api.js'
import { Lifetime } from '../model/lifetime.js'
import { Listing } from '../model/listing.js'
import { OpenModel } from '../model/model.js'
import { progressCounter } from '../model/progress.js'
import { isHubName } from '../origin/hub/name.js'
import { INSPECT, withTicketHidden } from '../printable.js'
import { answerAdmission, type PeerLink } from '../session/admission.js'
import type { KnownPeer } from '../session/roster.js'
import { parseTicket } from '../session/ticket.js'
import { slipsIn } from '../store/glob-slips.js'
import { readKeyFile } from '../store/home/key-file.js'
import { type HashedSource, readSource } from '../store/source/source.js'
import type { Content } from '../swarm/content.js'
import type { Offer } from '../swarm/offer.js'
import type { PeerEvents, Report } from '../swarm/report.js'
import type { Swarm } from '../swarm/swarm.js'
import type { TeamCatalog } from '../team/catalog.js'
import { WorkerPool } from '../worker/pool.js'
import type * as api from './api.js'
import type { Context } from './context.js'
import { reportOf, statsOf } from './observe.js'
import { Running } from './running.js'
import { type Settings, settingsOf } from './settings.js'

export interface StartOptions {
  signal?: AbortSignal
  /** Without one, the identity is fresh. */
  identitySeed?: Uint8Array
  /** A daemon answers DHT queries, and keeps in touch with its team. */
  isDaemon?: boolean
  relay?: boolean
  /** Whether a relay gives places to anyone, and not only to its team. */
  relayOpen?: boolean
}

interface Closable {
  close(): Promise<void>
}

async function withWeightsChosen(model: OpenModel, { signal, variant }: OpenOptions): Promise<OpenModel> {
  try {
    await model.chooseWeights(signal)
    // The variant decides which files the model has, so one that it lacks is refused here.
    if (variant !== undefined) void model.files
    return model
  } catch (error) {
    await model.close()
    throw error
  }
}

/** A peer. It can hash before `start`, so that the command line can derive its identity from a root. */
export class LocalPeer implements api.Peer {
  readonly settings: Settings
  readonly pool: WorkerPool
  readonly events = new EventEmitter<PeerEvents>()
  readonly #lifetime = new Lifetime()
  readonly #opened = new Set<Closable>()
  #running: Running | undefined
  #stopping: Promise<void> | undefined

  constructor(options: api.PeerOptions) {
    this.settings = settingsOf(options)
    this.pool = new WorkerPool(this.settings.maxUploadBytesPerSecond)
  }

  /** Its pool holds the seed of the lanes' keys. */
  [INSPECT](): object {
    return { addrs: this.#running ? this.addrs : [] }
  }

  get #started(): Running {
    if (this.#running === undefined) throw new TensorSwapError('INTERNAL', 'the peer has not been started')
    return this.#running
  }

  get #context(): Context {
    return this.#started.context
  }

  get id(): string {
    return this.#context.host.id
  }

  get addrs(): string[] {
    return this.#context.host.addresses.map(String)
  }

  get lanePort(): number {
    return this.#context.host.lanes.port
  }

  get catalog(): TeamCatalog {
    return this.#started.catalog
  }

  get channels(): Channels {
    return this.#started.channels
  }

  get swarms(): Swarm[] {
    return this.#running?.swarms.all ?? []
  }

  /** The files of a model that is shared or open. */
  pathsOf(root: string): string[] {
    const swarm = this.swarms.find((each) => each.content !== undefined && each.root.toString() === root)
    return swarm?.content?.manifest.files.map(({ path }) => path) ?? []
  }

  start({
    identitySeed,
    isDaemon = false,
    relay = false,
    relayOpen = false,
    signal,
  }: StartOptions = {}): Promise<void> {
    return this.#lifetime.run(signal, async (signal) => {
      const { settings, pool } = this
      const teamKey = settings.secretFile === undefined ? undefined : await readKeyFile(settings.secretFile)
      pool.warmUp()
      // libp2p is slow to load, and neither hashing nor bad input should wait for it.
      const { Host } = await import('../host/host.js')
      const onLink = (link: PeerLink): void => void this.#admit(link)
      const host = await Host.start({ ...settings, identitySeed, isRouter: isDaemon, pool, onLink })
      this.#running = new Running(this, host, teamKey, isDaemon)
      const { context } = this.#running
      if (relay) await this.#running.serveRelay(relayOpen)
      // Kubo gives up for good on a connection that has once lacked Bitswap, and a public model may be added later.
      if (isDaemon) await context.bitswap()
      await context.finder.start(signal)
      if (isDaemon && teamKey !== undefined) this.#running.joinTeam(teamKey)
      if (whyNoAddon !== undefined) context.warnOnce('addon', `running more slowly, without the addon: ${whyNoAddon}`)
    })
  }

  /** `onWarning` is told what is left out, in place of the peer's own. `SourceOptions` explains `heldRoot`. */
  async share(
    path: string,
    options: ShareOptions = {},
    onWarning?: Settings['onWarning'],
    heldRoot?: string,
  ): Promise<Share> {
    checkKeys('share', options, ['signal', 'onProgress', 'include', 'exclude', 'followLinks', 'newSecret', 'public'])
    if (isHubName(path)) {
      const { shareFromHub } = await import('../origin/source.js')
      return this.#lifetime.run(options.signal, (signal) => shareFromHub(this, path, { ...options, signal }))
    }
    return this.offer(await this.read(path, options, onWarning, heldRoot), options)
  }

  /** The first half of `share`. */
  read(
    path: string,
    options: ShareOptions,
    onWarning = this.settings.onWarning,
    heldRoot?: string,
  ): Promise<HashedSource> {
    const { home } = this.settings
    const onSurveyed = (totalBytes: number): ((bytes: number) => void) =>
      progressCounter(totalBytes, options.onProgress)
    return this.#lifetime.run(options.signal, (signal) =>
      readSource(path, { ...options, home, heldRoot, onWarning, onSurveyed, signal, hasher: this.pool }),
    )
  }

  /** The second half of `share`. */
  offer(source: HashedSource, options: ShareOptions): Promise<Share> {
    return this.#lifetime.run(undefined, async () => this.#kept(await this.#started.offers.share(source, options)))
  }

  async open(text: string, options: OpenOptions = {}): Promise<OpenModel> {
    return withWeightsChosen(await this.openFiles(text, options), options)
  }

  /**
   * Opens a model for its files and for `save`, so that nothing is fetched but the manifest. Its tensors can be asked
   * about after `chooseWeights`. `known` is the manifest, where the caller has it. The model then opens without any peer.
   */
  async openFiles(text: string, options: OpenOptions = {}, known?: Manifest): Promise<OpenModel> {
    checkKeys('open', options, ['signal', 'subfolder', 'variant', 'include', 'exclude'])
    if (isHubName(text)) return this.openRepo(text, options)
    const ticket = parseTicket(text)
    return this.#lifetime.run(options.signal, async (signal) => {
      const { swarms } = this.#started
      const { swarm, release } = await swarms.join(ticket, known, signal)
      try {
        const content = swarm.content as Content
        const listing = new Listing(content.manifest, options)
        const paths = content.manifest.files.map(({ path }) => path)
        for (const warning of slipsIn(options, paths)) this.settings.onWarning(warning)
        const model: OpenModel = new OpenModel(swarm, content, listing, {
          peers: ticket.peers,
          borrow: () => swarms.borrowable(swarm),
          release: () => release().finally(() => this.#opened.delete(model)),
        })
        this.#opened.add(model)
        return model
      } catch (error) {
        await release()
        throw error
      }
    })
  }

  /** `open` for an `hf://` name. `onProgress` is told of a download from the Hub. */
  async openRepo(name: string, options: OpenOptions, onProgress?: CallOptions['onProgress']): Promise<OpenModel> {
    const { openFromHub } = await import('../origin/source.js')
    return this.#lifetime.run(options.signal, (signal) => openFromHub(this, name, { ...options, signal }, onProgress))
  }

  republish(opened: Model, isPublic: boolean): Promise<Offer & { ticket: string }> {
    return this.#lifetime.run(undefined, async () =>
      this.#kept(await this.#started.offers.republish(opened as OpenModel, isPublic)),
    )
  }

  createGroup(options: CreateGroupOptions = {}): Promise<CreatedGroup> {
    return this.#lifetime.run(options?.signal, async () =>
      withTicketHidden(await (await this.#started.groups()).create(options)),
    )
  }

  joinGroup(ticket: string, options: JoinGroupOptions = {}): Promise<JoinedGroup> {
    return this.#lifetime.run(options?.signal, async (signal) =>
      (await this.#started.groups()).join(ticket, options, signal),
    )
  }

  async publish(name: string, source: string, options?: PublishOptions): Promise<Published> {
    return withTicketHidden(await this.channels.publish(name, source, options))
  }

  follow(ticket: string, options?: FollowOptions): Following {
    return this.channels.follow(ticket, options)
  }

  stats(): api.PeerStats {
    return statsOf(this.#context, this.swarms)
  }

  knownPeers(): KnownPeer[] {
    return this.#context.roster.list()
  }

  report(): Report {
    return reportOf(this.#context, this.swarms)
  }

  stop(): Promise<void> {
    this.#stopping ??= (async () => {
      await this.#lifetime.end('the peer has been stopped')
      await this.#running?.channels.stop()
      const closed = await Promise.allSettled([...this.#opened].map((opened) => opened.close()))
      await this.#running?.leave()
      await Promise.all([this.#running?.context.host.stop(), this.pool.stop()])
      for (const result of closed) if (result.status === 'rejected') throw result.reason
    })()
    return this.#stopping
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop()
  }

  /** The same offer, which also closes with the peer. */
  #kept<Kept extends Offer & { ticket: string }>(offer: Kept): Kept {
    this.#opened.add(offer)
    return withTicketHidden({ ...offer, close: () => offer.close().finally(() => this.#opened.delete(offer)) })
  }

  async #admit(link: PeerLink): Promise<void> {
    // A dialer that never says hello has had its stream reset, and there is nobody to tell.
    const admitted = await answerAdmission(link, () => this.#running?.admitters ?? []).catch(() => undefined)
    await admitted?.[0].join(admitted[1])
  }
}
