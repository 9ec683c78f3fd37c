import '../promise-shim.js'
import { EventEmitter } from 'node:events'
import type { Manifest } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import { Allowance } from '../exchange/allowance.js'
import { MemoryBudget } from '../exchange/read-ahead.js'
import { isHubName } from '../hub/name.js'
import { whyNoAddon } from '../kernels/addon.js'
import { contactAt } from '../net/address.js'
import { answer, type Link } from '../net/admission.js'
import { parseTicket } from '../net/ticket.js'
import { WorkerPool } from '../net/worker-pool.js'
import { INSPECT, withTicketHidden } from '../printable.js'
import { readKeyFile } from '../store/key-file.js'
import { readSource, type Source } from '../store/source.js'
import type * as api from './api.js'
import { CatalogDesk } from './catalog-desk.js'
import type { Following, FollowOptions, Published, PublishOptions } from './channel/api.js'
import { Channels } from './channel/channels.js'
import type { Circle } from './channel/circle.js'
import type { Content } from './content.js'
import type { Context } from './context.js'
import { Finder } from './finder.js'
import type { CreatedGroup, CreateGroupOptions, JoinGroupOptions } from './group/api.js'
import type { Doorway } from './group/doorway.js'
import type { JoinedGroup } from './group/group.js'
import type { Groups } from './group/groups.js'
import { Lifetime } from './lifetime.js'
import { Listing } from './listing.js'
import { OpenModel } from './model.js'
import { reportOf, statsOf } from './observe.js'
import type { Offer } from './offer.js'
import { Offers } from './offers.js'
import type { PublicExchange } from './partner.js'
import { progressCounter } from './progress.js'
import { type Acquaintance, emptyTally, type PeerEvents, type Report } from './report.js'
import { Roster } from './roster.js'
import { checkKeys, type Settings, settingsOf } from './settings.js'
import { StreamGate } from './stream-gate.js'
import type { Swarm } from './swarm.js'
import { Swarms } from './swarms.js'
import { Team } from './team.js'

export interface StartOptions {
  signal?: AbortSignal
  /** Without one, the identity is fresh. */
  identitySeed?: Uint8Array
  /** A daemon answers DHT queries, and keeps in touch with its team. */
  isDaemon?: boolean
  relay?: boolean
}

interface Running {
  context: Context
  swarms: Swarms
  offers: Offers
  catalog: CatalogDesk
  channels: Channels
  team?: Team
}

interface Closable {
  close(): Promise<void>
}

/** A peer. It can hash before `start`, so that the command line can derive its identity from a root. */
export class LocalPeer implements api.Peer {
  readonly settings: Settings
  readonly pool: WorkerPool
  readonly events = new EventEmitter<PeerEvents>()
  readonly #lifetime = new Lifetime()
  readonly #opened = new Set<Closable>()
  readonly #warned = new Set<string>()
  #running: Running | undefined
  #bitswap: Promise<PublicExchange> | undefined
  #groups: Promise<Groups> | undefined
  #doorsOfGroups: () => Doorway[] = () => []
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

  get catalog(): CatalogDesk {
    return this.#started.catalog
  }

  get channels(): Channels {
    return this.#started.channels
  }

  get swarms(): Swarm[] {
    return this.#running?.swarms.all ?? []
  }

  start({ identitySeed, isDaemon = false, relay = false, signal }: StartOptions = {}): Promise<void> {
    return this.#lifetime.run(signal, async (signal) => {
      const { settings, pool, events } = this
      const teamKey = settings.secretFile === undefined ? undefined : await readKeyFile(settings.secretFile)
      pool.warmUp()
      // libp2p is slow to load, and neither hashing nor bad input should wait for it.
      const { Host } = await import('../net/host.js')
      const onLink = (link: Link): void => void this.#admit(link)
      const host = await Host.start({ ...settings, identitySeed, isRouter: isDaemon, pool, onLink })
      const { maxDownloadBytesPerSecond: downloadRate } = settings
      const context: Context = {
        settings,
        pool,
        host,
        events,
        named: [...settings.peers, ...settings.via.map(contactAt)],
        finder: new Finder(host, settings, isDaemon),
        roster: new Roster(),
        credit: { limitBytes: settings.maxMemoryBytes, usedBytes: 0 },
        allowance: downloadRate === undefined ? undefined : new Allowance(downloadRate),
        memory: new MemoryBudget(settings.maxMemoryBytes),
        streams: new StreamGate(settings.maxStreams, settings.timeoutMs),
        bytes: emptyTally(),
        bases: new Set(),
        teamSecret: (root) => this.#started.swarms.teamSecret(root),
        bitswap: () => {
          this.#bitswap ??= import('./bitswap/bitswap.js').then(({ Bitswap }) => Bitswap.start(context))
          return this.#bitswap
        },
        warnOnce: (topic, message) => this.#warnOnce(topic, message),
      }
      const catalog = new CatalogDesk(context, teamKey)
      catalog.isLoading = isDaemon
      const swarms = new Swarms(context, teamKey)
      this.#running = {
        context,
        catalog,
        swarms,
        offers: new Offers(context, swarms),
        channels: new Channels(this, context, swarms),
      }
      if (relay) await (await import('../net/circuit.js')).serveRelay(host)
      // Kubo gives up for good on a connection that has once lacked Bitswap, and a public model may be added later.
      if (isDaemon) await context.bitswap()
      await context.finder.start(signal)
      if (isDaemon && teamKey !== undefined)
        this.#running.team = new Team(context, teamKey, (question) => catalog.answer(question))
      catalog.team = this.#running.team
      if (whyNoAddon !== undefined) this.#warnOnce('addon', `running more slowly, without the addon: ${whyNoAddon}`)
    })
  }

  async share(path: string, options: api.ShareOptions = {}): Promise<api.Share> {
    checkKeys('share', options, ['signal', 'onProgress', 'include', 'exclude', 'followLinks', 'newSecret', 'public'])
    if (isHubName(path)) {
      const { shareFromHub } = await import('./hub/source.js')
      return this.#lifetime.run(options.signal, (signal) => shareFromHub(this, path, { ...options, signal }))
    }
    return this.offer(await this.read(path, options), options)
  }

  /** The first half of `share`. */
  read(path: string, options: api.ShareOptions): Promise<Source> {
    const { home, onWarning } = this.settings
    const onSurveyed = (totalBytes: number): ((bytes: number) => void) =>
      progressCounter(totalBytes, options.onProgress)
    return this.#lifetime.run(options.signal, (signal) =>
      readSource(path, { ...options, home, onWarning, onSurveyed, signal, hasher: this.pool }),
    )
  }

  /** The second half of `share`. */
  offer(source: Source, options: api.ShareOptions): Promise<api.Share> {
    return this.#lifetime.run(undefined, async () => this.#kept(await this.#started.offers.share(source, options)))
  }

  /** `known` is the model's manifest, where the caller has it. The model then opens without any peer. */
  async open(text: string, options: api.OpenOptions = {}, known?: Manifest): Promise<OpenModel> {
    checkKeys('open', options, ['signal', 'subfolder', 'variant', 'include', 'exclude'])
    if (isHubName(text)) return this.openRepo(text, options)
    const ticket = parseTicket(text)
    return this.#lifetime.run(options.signal, async (signal) => {
      const { swarms } = this.#started
      const { swarm, release } = await swarms.join(ticket, known, signal)
      try {
        const content = swarm.content as Content
        const model: OpenModel = new OpenModel(swarm, content, new Listing(content.manifest, options), {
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
  async openRepo(
    name: string,
    options: api.OpenOptions,
    onProgress?: api.CallOptions['onProgress'],
  ): Promise<OpenModel> {
    const { openFromHub } = await import('./hub/source.js')
    return this.#lifetime.run(options.signal, (signal) => openFromHub(this, name, { ...options, signal }, onProgress))
  }

  republish(opened: api.Model, isPublic: boolean): Promise<Offer & { ticket: string }> {
    return this.#lifetime.run(undefined, async () =>
      this.#kept(await this.#started.offers.republish(opened as OpenModel, isPublic)),
    )
  }

  createGroup(options: CreateGroupOptions = {}): Promise<CreatedGroup> {
    return this.#lifetime.run(options?.signal, async () =>
      withTicketHidden(await (await this.#useGroups()).create(options)),
    )
  }

  joinGroup(ticket: string, options: JoinGroupOptions = {}): Promise<JoinedGroup> {
    return this.#lifetime.run(options?.signal, async (signal) =>
      (await this.#useGroups()).join(ticket, options, signal),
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

  acquaintances(): Acquaintance[] {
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
      await Promise.allSettled(this.swarms.map((swarm) => swarm.close()))
      this.#running?.team?.close()
      await (await this.#groups)?.stop()
      await this.#bitswap?.then(
        (bitswap) => bitswap.stop(),
        () => {},
      )
      await Promise.all([this.#running?.context.host.stop(), this.pool.stop()])
      for (const result of closed) if (result.status === 'rejected') throw result.reason
    })()
    return this.#stopping
  }

  #useGroups(): Promise<Groups> {
    this.#groups ??= import('./group/groups.js').then(({ Groups }) => {
      const groups = new Groups(this.#context)
      this.#doorsOfGroups = () => groups.doors
      return groups
    })
    return this.#groups
  }

  /** The same offer, which also closes with the peer. */
  #kept<Kept extends Offer & { ticket: string }>(offer: Kept): Kept {
    this.#opened.add(offer)
    return withTicketHidden({ ...offer, close: () => offer.close().finally(() => this.#opened.delete(offer)) })
  }

  async #admit(link: Link): Promise<void> {
    // A dialer that never says hello has had its stream reset, and there is nobody to tell.
    const doors = (): (Swarm | Team | CatalogDesk | Doorway | Circle)[] => [
      ...this.swarms,
      ...(this.#running?.team ? [this.#running.team] : []),
      ...(this.#running ? [this.#running.catalog] : []),
      ...this.#doorsOfGroups(),
      ...(this.#running?.channels.doors ?? []),
    ]
    const admitted = await answer(link, doors).catch(() => undefined)
    await admitted?.[0].join(admitted[1])
  }

  #warnOnce(topic: string, message: string): void {
    if (this.#warned.has(topic)) return
    this.#warned.add(topic)
    this.settings.onWarning(message)
  }
}
