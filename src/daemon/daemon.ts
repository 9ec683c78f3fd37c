import { dirname, join } from 'node:path'
import { asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Backend, Report } from '../peer/backend/backend.js'
import type { CatalogEntry } from '../peer/backend/catalog.js'
import {
  checkSaveDestination,
  type FreeOptions,
  freeCopy,
  homeCopies,
  ownFolderName,
  type StoredCopy,
} from '../peer/backend/disk.js'
import { describeTicket, isCopyOf, isS3Name, parseOriginName } from '../peer/backend/inputs.js'
import { storeAndFree } from '../store/durable.js'
import { globWarnings } from '../store/glob-warnings.js'
import type { AddOptions } from './attempt.js'
import { ChannelVersions, namesChannel } from './channel-versions.js'
import { DaemonChannels } from './channels.js'
import { CheckQueue } from './check-queue.js'
import type { DiskCap } from './disk-cap.js'
import { capDisk } from './disk-holders.js'
import { EntryFinder } from './entry-finder.js'
import { Job, type JobResources, type Reading } from './job.js'
import { JobList } from './job-list.js'
import { type JobRecord, placeOf } from './lists.js'
import type { Log } from './log.js'
import type { Cluster, Order, Results, Status } from './messages.js'
import { ModelsFolder } from './models-folder.js'
import { orderFor, takes } from './orders.js'
import { type DaemonPolicy, DEFAULT_POLICY } from './policy.js'
import { Pulls } from './pulls/pulls.js'
import { TrafficMeter } from './traffic-meter.js'

function overlaps(a: string, b: string): boolean {
  return `${a}/`.startsWith(`${b}/`) || `${b}/`.startsWith(`${a}/`)
}

/** Whether a job has what it was told to hold, or may yet get it. A snapshot that has left the cache does not come back. */
function canSupply({ record, state }: Job): boolean {
  if (state === 'stale' || state === 'failed') return false
  return state !== 'retrying' || record.order.kind !== 'share'
}

/** Until a download from an origin has a root, its swarm goes by the name of the repo. */
function sessionsOf({ root, name }: Job['status'], swarms: Report['models']): number {
  const repo = root === undefined && name !== undefined ? parseOriginName(name).repo : undefined
  return swarms
    .filter((swarm) => (repo === undefined ? swarm.root === root : swarm.repo === repo))
    .reduce((sum, { sessions }) => sum + sessions, 0)
}

/** The models that a daemon holds. The list is stored before it is acted on, so a restart carries on from it. */
export class Daemon {
  /** How many attempts to hold a model have failed with each code. */
  readonly failures = new Map<ErrorCode, number>()
  readonly channels: DaemonChannels
  readonly disk: DiskCap
  readonly pulls: Pulls
  readonly versions: ChannelVersions
  readonly policy: DaemonPolicy
  readonly #peer: Backend
  readonly #log: Log
  readonly #jobs: JobList
  readonly #models: ModelsFolder
  readonly #resources: JobResources
  readonly #entries: EntryFinder
  readonly #stopped = new AbortController()
  readonly #traffic = new TrafficMeter()
  /** What was held when the daemon last ran. Undefined until the list has been read. */
  #restored: Job[] | undefined

  /** `folder` is this host's own in the home, and the caller has locked it. */
  constructor(peer: Backend, folder: string, log: Log, policy = DEFAULT_POLICY) {
    this.policy = policy
    this.#peer = peer
    this.#log = log
    this.#jobs = new JobList(join(folder, 'holdings.json'), log)
    this.disk = capDisk({ peer, folder, jobs: this.#jobs, log, policy })
    this.pulls = new Pulls({ peer, folder, policy, jobs: this.#jobs, disk: this.disk, log })
    this.#models = new ModelsFolder(folder, this.#jobs)
    this.#resources = { peer, modelsFolder: this.#models.path, checks: new CheckQueue() }
    this.#entries = new EntryFinder(peer, this.#jobs)
    this.versions = new ChannelVersions(peer, this.#jobs, this.#stopped.signal)
    this.channels = new DaemonChannels(peer, folder, log, this.#resources.checks)
    peer.events.on('spoiled', (root, path) => this.#spoiled(root, path))
  }

  /**
   * It is ready once what it held before has been checked. Fetches do not count: they may last for hours, or wait for a
   * peer that waits for this one to be ready.
   */
  get phase(): 'checking' | 'ready' | 'stopping' {
    if (this.#stopped.signal.aborted) return 'stopping'
    return this.#restored?.every((job) => job.isChecked) ? 'ready' : 'checking'
  }

  get #freeing(): FreeOptions {
    return { home: this.#peer.settings.home, hasher: this.#peer.pool, signal: this.#stopped.signal }
  }

  /** Call it once the peer has started. */
  async restore(): Promise<void> {
    await this.#peer.records.open(dirname(this.#models.path))
    this.#traffic.watch(() => this.#peer.stats().bytes)
    await this.channels.restore()
    const earlier = new Map<string, Job>()
    for (const record of await this.#jobs.read(this.#models.path)) {
      const job = this.#jobs.add(new Job(this.#resources, record))
      this.#keepTrying(job, earlier.get(placeOf(record)))
      earlier.set(placeOf(record), job)
    }
    this.#entries.start()
    this.#restored = this.#jobs.all.filter(({ record }) => record.wasHeld)
    await Promise.all(this.#restored.map((job) => job.list()))
    await this.pulls.restore()
    this.#peer.repos.finishLoading()
    await this.disk.start()
  }

  /** An earlier model at the same path is served until this has succeeded. `onJob` is given the job once it exists. */
  async add(
    order: Order,
    newSecret: boolean,
    onJob: (job: Job) => void,
    flags: Omit<AddOptions, 'onWarning'> = {},
  ): Promise<Results['add']> {
    if (namesChannel(order)) return this.versions.add(order, (fixed) => this.add(fixed, newSecret, onJob, flags))
    const warnings = new Set<string>()
    const onWarning = (message: string): void => {
      warnings.add(message)
      this.#log('warning', message)
    }
    const unused = await this.#models.unused()
    const job = this.#jobs.add(new Job(this.#resources, await this.#recordOf(order), { ...flags, onWarning }))
    onJob(job)
    try {
      await this.#jobs.store()
      const held = await job.attempt(newSecret)
      await this.#held(job)
      // A share has checked its globs already, and against the files that they leave out too.
      const ofGlobs = order.kind === 'share' ? [] : globWarnings(order, this.#peer.pathsOf(held.root))
      return { ...held, originBytes: job.originBytes, warnings: [...new Set([...warnings, ...ofGlobs])] }
    } catch (thrown) {
      const error = asTensorSwapError(thrown)
      if (!this.#jobs.has(job) || this.#stopped.signal.aborted) throw error
      this.#count(error)
      // A lack of descriptors or a failed read may pass too, and is no reason to lose what has been fetched.
      if ((error.retryable || error.code === 'IO_ERROR') && job.hasOpened) {
        this.#keepTrying(job)
        throw new TensorSwapError(error.code, `${error.message}; the daemon keeps trying until the model is removed`)
      }
      await this.#jobs.drop([job], error)
      // Only what this add has made is deleted. If that fails, `status` lists it.
      const { path } = job.record
      if (!unused.includes(path))
        await this.#models.free(path, this.#freeing).catch((failure) => this.#warn(failure, job))
      await this.#jobs.storeOrRetry()
      throw error
    }
  }

  /** Fetches an entry's model from peers, unless it is here or on its way, and keeps it. The model stays the daemon's. */
  async hold(entry: CatalogEntry, path?: string): Promise<Reading> {
    const { root, repo, commit } = entry
    const signed = await this.#peer.repos.textOf(entry)
    throwIfAborted(this.#stopped.signal)
    let job = this.#jobs.all.findLast(
      (each) => each.record.root === root && canSupply(each) && takes(each.record, path),
    )
    if (job === undefined) {
      if (signed === undefined)
        throw new TensorSwapError('UNREACHABLE', `no member that can be asked holds ${repo} now`)
      const folder = this.#models.pathOf(root)
      const replaced = this.#jobs.all.map(({ record }) => record).filter((record) => record.path === folder)
      const record = { order: orderFor(entry, replaced), root, name: `hf://${repo}@${commit}`, path: folder }
      job = this.#jobs.add(new Job(this.#resources, record))
      this.#keepTrying(job)
      void this.#jobs.storeOrRetry()
    }
    const isNews = signed && takes(job.record) && job.adopt(signed)
    const news = isNews ? [this.#jobs.storeOrRetry(), job.state === 'held' && job.list()] : []
    return (await Promise.all([job.read(), ...news]))[0]
  }

  /** Stops serving a model, and deletes it if it lies under the home. `model` may also name one of the `copies`. */
  async remove(model: string, force = false): Promise<Results['rm']> {
    const jobs = this.#jobs.of(model)
    const paths = [...new Set(jobs.map(({ record }) => record.path))]
    await this.#jobs.drop(jobs, new TensorSwapError('CLOSED', 'the model has been removed from the daemon'))
    const pulled = await this.pulls.remove(model)
    if (jobs.length === 0) return pulled.length > 0 ? { paths: pulled, left: [] } : this.#removeCopy(model, force)
    const left: string[] = []
    const frees = paths.map((path) => async () => {
      const last = jobs.findLast(({ record }) => record.path === path && record.wasHeld)
      const wasChecked = (name: string): boolean => last?.hasChecked(name) ?? false
      left.push(...(await this.#models.free(path, { ...this.#freeing, force, wasChecked })))
    })
    await storeAndFree(() => this.#jobs.store(), frees).catch((error) => {
      // The model is no longer served, and must not come back at a restart. `status` lists any copy that is left.
      void this.#jobs.storeOrRetry()
      throw error
    })
    this.#log('info', 'removed', { root: jobs[0].record.root, name: jobs[0].record.name })
    return { paths: [...new Set([...paths, ...pulled])], left }
  }

  /** What takes space in the home, and is none of this daemon's models or channels. */
  async copies(): Promise<StoredCopy[]> {
    return [...(await this.#models.copies()), ...(await homeCopies(this.#peer.settings.home, this.channels.paths))]
  }

  status(): Status {
    const { bytes, sessions } = this.#peer.stats()
    const { crossZone, models: swarms } = this.#peer.report()
    const models = this.#jobs.all.map(({ status }) => ({ ...status, sessions: sessionsOf(status, swarms) }))
    return {
      peerId: this.#peer.id,
      addrs: this.#peer.addrs,
      bytes,
      sessions,
      crossZone,
      models: [...models, ...this.pulls.status()],
      channels: this.channels.status(),
    }
  }

  /** `text` is the ticket or root of a model whose size is wanted too. */
  async cluster(text: string | undefined): Promise<Cluster> {
    const model = text === undefined ? undefined : await this.#sizeUp(text)
    const loadBytesPerSecond = this.#traffic.bytesPerSecond
    const self = { ...(await this.#peer.describeSelf(this.#models.path)), self: true, loadBytesPerSecond }
    const others = this.#peer.knownPeers().map((each) => ({ ...each, self: false }))
    return { hasTeam: this.#peer.settings.secretFile !== undefined, peers: [self, ...others], model }
  }

  async stop(): Promise<void> {
    const reason = new TensorSwapError('ABORTED', 'the daemon is stopping, and carries on when it starts again')
    this.#stopped.abort(reason)
    this.#traffic.stop()
    this.channels.stop(reason)
    await Promise.all([this.#jobs.stop(reason), this.pulls.stop(reason), this.disk.stop()])
  }

  /** The model's manifest is fetched unless one of the jobs has it. */
  async #sizeUp(text: string): Promise<Cluster['model']> {
    const { root } = describeTicket(text)
    const jobs = this.#jobs.of(root)
    for (const job of jobs) {
      const bytes = await job.modelBytes()
      if (bytes === undefined) continue
      return { root, bytes, isHeld: jobs.some(({ status }) => status.state === 'held' && status.totalBytes === bytes) }
    }
    const model = await this.#peer.openFiles(text)
    const bytes = [...model.files.values()].reduce((sum, { size }) => sum + size, 0)
    await model.close()
    return { root, bytes, isHeld: false }
  }

  async #removeCopy(model: string, force: boolean): Promise<Results['rm']> {
    const channel = this.channels.nameAt(model)
    if (channel !== undefined) return this.channels.remove(channel).then(() => ({ paths: [model], left: [] }))
    const copy = (await this.copies()).find((each) => isCopyOf(each, model) || each.path === this.#models.pathOf(model))
    if (copy === undefined) throw this.#jobs.notHeld(model)
    const options = { ...this.#freeing, force }
    const left = await (copy.kind === 'model' ? this.#models.free(copy.path, options) : freeCopy(copy, options))
    this.#log('info', 'removed', { path: copy.path })
    return { paths: [copy.path], left }
  }

  /** A file that was reached through a link lies in no job's path, and then every copy of the model counts as changed. */
  #spoiled(root: string, path: string): void {
    const copies = this.#jobs.all.filter(({ record }) => record.root === root)
    const owners = copies.filter(({ record }) => overlaps(record.path, path))
    for (const job of owners.length > 0 ? owners : copies) job.spoil(path)
  }

  #count({ code }: TensorSwapError): void {
    this.failures.set(code, (this.failures.get(code) ?? 0) + 1)
  }

  async #recordOf(order: Order): Promise<JobRecord> {
    if (order.kind === 'share') return { order, path: order.path }
    const name = order.kind === 'hub' ? order.name : undefined
    if (order.kind === 'hub' && order.dir === undefined) {
      if (!isS3Name(order.name)) return { order, name, path: order.name, place: JSON.stringify(order) }
      const folder = ownFolderName(order.name, order)
      return { order, name, folder, path: this.#models.pathOf(folder) }
    }
    const root = order.kind === 'hub' ? undefined : describeTicket(order.model).root
    const path = order.dir ?? this.#models.pathOf(root ?? '')
    const source = this.#jobs.all.find(({ record }) => record.order.kind === 'share' && overlaps(record.path, path))
    if (source !== undefined) {
      throw new TensorSwapError(
        'BAD_PATH',
        `${source.record.path} is being shared, so nothing is fetched into it; rm it first`,
      )
    }
    await checkSaveDestination(path)
    return { order, path, root, name }
  }

  #warn(thrown: unknown, { record: { root, path } }: Job): void {
    const error = asTensorSwapError(thrown)
    this.#count(error)
    this.#log('warning', error.message, { code: error.code, root, path })
  }

  #keepTrying(job: Job, after?: Job): void {
    const warn = (error: unknown): void => this.#warn(error, job)
    job
      .keepTrying(warn, after)
      .then((held) => held && this.#held(job))
      .catch(warn)
  }

  async #held(job: Job): Promise<void> {
    await this.#entries.held(job)
    const { root, path } = job.record
    const reason = new TensorSwapError('CLOSED', `a later add has taken over ${path}`)
    await Promise.all([this.#jobs.drop(this.#jobs.replacedBy(job), reason), this.#jobs.storeOrRetry()])
    this.#log('info', 'held', { root, path })
  }
}
