import '../promise-shim.js'
import { EventEmitter } from 'node:events'
import { badArgument, checkFlag, checkKeys } from '../arguments.js'
import type { Following, FollowOptions, Published, PublishOptions } from '../channel/api.js'
import type { Channels } from '../channel/channels.js'
import type { Manifest } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import type { CreatedGroup, CreateGroupOptions, JoinGroupOptions } from '../group/api.js'
import { DEFAULT_LANE_PORT } from '../host/names.js'
import type { CallOptions, Model, OpenOptions, Share, ShareOptions } from '../model/api.js'
import { Lifetime } from '../model/lifetime.js'
import type { OpenModel } from '../model/model.js'
import { progressCounter } from '../model/progress.js'
import type { RangeOptions } from '../model/range-writer.js'
import { isOriginName } from '../origin/name.js'
import { INSPECT, withTicketHidden } from '../printable.js'
import { parseTicket, parseVersionTicket } from '../session/ticket.js'
import { readKeyFile } from '../store/home/key-file.js'
import { type HashedSource, readSource, type SourceOptions } from '../store/source/source.js'
import type { PeerEvents } from '../swarm/report.js'
import { WorkerPool } from '../worker/pool.js'
import type { PeerOptions, PeerStats } from './api.js'
import type * as backend from './backend/backend.js'
import type { TeamRepos } from './backend/catalog.js'
import { describeSelf, reportOf, sourcesOf, statsOf } from './observe.js'
import type { Running } from './running.js'
import { type Settings, settingsOf } from './settings.js'

const SHARE_OPTIONS = ['signal', 'onProgress', 'include', 'exclude', 'followLinks', 'newSecret', 'public', 'refresh']
const OPEN_OPTIONS = ['signal', 'onProgress', 'subfolder', 'variant', 'include', 'exclude', 'early', 'refresh']

/** A peer: it checks each call, ties it to the peer's lifetime, and passes it to a part. `Backend` documents the calls. */
export class LocalPeer implements backend.Backend {
  readonly settings: Settings
  readonly pool: WorkerPool
  readonly events = new EventEmitter<PeerEvents>()
  readonly #lifetime = new Lifetime()
  #running: Running | undefined
  #stopping: Promise<void> | undefined

  constructor(options: PeerOptions) {
    this.settings = settingsOf(options)
    this.pool = new WorkerPool(this.settings.maxUploadBytesPerSecond)
  }

  /** Logging a peer must not show its pool, which holds the seed of the lanes' keys. */
  [INSPECT](): object {
    return { addrs: this.#running ? this.addrs : [] }
  }

  /** The parts that exist once it has started. Front ends do not see them, but tests may. */
  get parts(): Running {
    if (this.#running === undefined) throw new TensorSwapError('INTERNAL', 'the peer has not been started')
    return this.#running
  }

  get id(): string {
    return this.parts.host.id
  }

  get addrs(): string[] {
    return this.parts.host.addresses.map(String)
  }

  get lanePort(): number {
    return this.parts.lanes.port
  }

  get takenLanePort(): number | undefined {
    return this.settings.lanePort === undefined && this.lanePort !== DEFAULT_LANE_PORT ? DEFAULT_LANE_PORT : undefined
  }

  get repos(): TeamRepos {
    return this.parts.repos
  }

  get records(): backend.Backend['records'] {
    return this.parts.catalog.records
  }

  get pins(): backend.Backend['pins'] {
    return this.parts.catalog.pins
  }

  get members(): backend.Backend['members'] {
    return this.parts.members
  }

  get channels(): Channels {
    return this.parts.channels
  }

  start(options: backend.StartOptions = {}): Promise<void> {
    return this.#lifetime.run(options.signal, async (signal) => {
      const { secretFile, peers, via, mdns } = this.settings
      const isAlone = secretFile === undefined && peers.length + via.length === 0 && !mdns
      const isOffline = isAlone && options.isForOrigins === true
      const teamKey = secretFile === undefined ? undefined : await readKeyFile(secretFile)
      this.pool.warmUp()
      // libp2p is slow to load, and neither hashing nor bad input should wait for it.
      const [{ Running }] = await Promise.all([import('./running.js'), isOffline || import('../host/listen.js')])
      // The first thread has had a core to itself meanwhile. Any others have one while this thread shakes hands.
      // With no libp2p to load, the first is still starting, and a second would compete with this thread for a core.
      const warmUp = (): void => this.pool.warmUp(options.threads)
      // A thread that fails or cannot start is reported by the call that needs it.
      if (isOffline)
        this.pool
          .catchUp()
          .then(warmUp)
          .catch(() => {})
      else warmUp()
      this.#running = await Running.listen(this, teamKey, { ...options, isOffline })
      await this.#running.join(options, signal)
    })
  }

  async share(
    path: string,
    options: ShareOptions = {},
    onWarning?: Settings['onWarning'],
    heldRoot?: string,
  ): Promise<Share> {
    checkKeys('share', options, SHARE_OPTIONS)
    checkFlag('refresh', options.refresh)
    if (!isOriginName(path)) return this.offer(await this.read(path, options, onWarning, heldRoot), options)
    const origins = await this.parts.origins()
    return this.#lifetime.run(options.signal, (signal) => origins.share(path, { ...options, signal }))
  }

  read(
    path: string,
    options: ShareOptions,
    onWarning = this.settings.onWarning,
    heldRoot?: string,
  ): Promise<HashedSource> {
    return this.#hashing(options, (hashing) => readSource(path, { ...options, ...hashing, heldRoot, onWarning }))
  }

  offer(source: HashedSource, options: ShareOptions): Promise<Share> {
    return this.#lifetime.run(undefined, () => this.parts.models.share(source, options))
  }

  pathsOf(root: string): string[] {
    return this.parts.models.pathsOf(root)
  }

  async open(text: string, options: OpenOptions = {}, version: backend.VersionOptions = {}): Promise<OpenModel> {
    checkKeys('open', options, OPEN_OPTIONS)
    checkFlag('early', options.early)
    checkFlag('refresh', options.refresh)
    if (options.onProgress !== undefined && typeof options.onProgress !== 'function')
      throw badArgument('onProgress', 'a function', options.onProgress)
    const model = await this.openFiles(text, { ...options, ...version })
    await model.chooseWeights(options)
    return model
  }

  async openFiles(text: string, options: backend.OpenFilesOptions = {}, known?: Manifest): Promise<OpenModel> {
    if (isOriginName(text)) {
      const origins = await this.parts.origins()
      return this.#lifetime.run(options.signal, (signal) => origins.open(text, { ...options, signal }))
    }
    if (parseVersionTicket(text) !== undefined)
      return this.channels.open(text, options.signal, (ticket) => this.openFiles(ticket, options))
    const ticket = parseTicket(text)
    return this.#lifetime.run(options.signal, (signal) => this.parts.models.open(ticket, { ...options, signal }, known))
  }

  async openFolder(path: string, options: OpenOptions): Promise<OpenModel> {
    checkKeys('open', options, OPEN_OPTIONS)
    const { readForLoading } = await import('../store/source/local-model.js')
    const source = await this.#hashing(options, (hashing) => readForLoading(path, options, hashing))
    const model = await this.openSource(source, options)
    await model.chooseWeights(options)
    return model
  }

  openSource(source: HashedSource, options: OpenOptions): Promise<OpenModel> {
    return this.#lifetime.run(options.signal, (signal) => this.parts.models.openSource(source, { ...options, signal }))
  }

  async hasExactly(path: string, root: string, options: CallOptions): Promise<boolean> {
    const { hasExactly } = await import('../store/source/local-model.js')
    return this.#hashing(options, (hashing) => hasExactly(path, root, hashing))
  }

  #hashing<Result>(
    options: CallOptions,
    work: (hashing: Omit<SourceOptions, 'onWarning'>) => Promise<Result>,
  ): Promise<Result> {
    const onTotalBytes = (totalBytes: number): ((bytes: number) => void) =>
      progressCounter(totalBytes, options.onProgress)
    return this.#lifetime.run(options.signal, (signal) =>
      work({ home: this.settings.home, onTotalBytes, signal, hasher: this.pool }),
    )
  }

  // Every `Model` that a front end has came from one of the calls above, and so is an `OpenModel`.

  republish(model: Model, isPublic: boolean): Promise<{ ticket: string; close(): Promise<void> }> {
    return this.#lifetime.run(undefined, () => this.parts.models.republish(model as OpenModel, isPublic))
  }

  keepBlocks(model: Model, folder: string): Promise<() => Promise<void>> {
    return this.parts.models.keepBlocks(model as OpenModel, folder)
  }

  writeRange(model: Model, options: RangeOptions): Promise<void> {
    return this.parts.models.writeRange(model as OpenModel, options)
  }

  describeTensors(model: Model): Promise<Model['tensors']> {
    return (model as OpenModel).describeTensors()
  }

  sourcesOf(model: Model, signal: AbortSignal): Promise<backend.ModelSources> {
    return sourcesOf(model as OpenModel, signal)
  }

  async askToLeave(): Promise<void> {
    await Promise.all(this.parts.swarms.all.map((swarm) => swarm.askToLeave()))
  }

  createGroup(options: CreateGroupOptions = {}): Promise<CreatedGroup> {
    return this.#lifetime.run(options?.signal, async () =>
      withTicketHidden(await (await this.parts.groups()).create(options)),
    )
  }

  joinGroup(ticket: string, options: JoinGroupOptions = {}, site?: backend.Site): Promise<backend.GroupWorker> {
    return this.#lifetime.run(options?.signal, async (signal) =>
      (await this.parts.groups()).join(ticket, options, signal, site),
    )
  }

  async publish(name: string, source: string, options?: PublishOptions): Promise<Published> {
    return withTicketHidden(await this.channels.publish(name, source, options))
  }

  follow<Metadata>(ticket: string, options?: FollowOptions): Following<Metadata> {
    return this.channels.follow(ticket, options) as Following<unknown> as Following<Metadata>
  }

  stats(): PeerStats {
    return statsOf(this.parts)
  }

  report(): backend.Report {
    return reportOf(this.parts)
  }

  knownPeers(): backend.KnownPeer[] {
    return this.parts.roster.list()
  }

  describeSelf(folder: string): Promise<backend.KnownPeer> {
    return describeSelf(this.parts, this.settings.place, folder)
  }

  stop(): Promise<void> {
    this.#stopping ??= (async () => {
      await this.#lifetime.end('the peer has been stopped')
      await (this.#running?.stop() ?? this.pool.stop())
    })()
    return this.#stopping
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop()
  }
}
