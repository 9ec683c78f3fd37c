import { dirname, join } from 'node:path'
import { asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Backend, Report } from '../peer/backend/backend.js'
import { homeCopies, type StoredCopy } from '../peer/backend/disk.js'
import { describeTicket, isCopyOf, parseOriginName } from '../peer/backend/inputs.js'
import { globWarnings } from '../store/glob-warnings.js'
import { checkNotHeld, Holds } from './adds/holds.js'
import { type Asker, recordOf, takeOver } from './adds/job-record.js'
import { type Remover, removeCopy, removeModel } from './adds/removal.js'
import type { AddOptions } from './attempt.js'
import { ChannelVersions, namesChannel } from './channel-versions.js'
import { DaemonChannels } from './channels.js'
import { CheckQueue } from './check-queue.js'
import type { DiskCap } from './disk/cap.js'
import { capDisk } from './disk/holders.js'
import { overlaps } from './disk/measure.js'
import { EntryFinder } from './entry-finder.js'
import { Job, type JobResources } from './job.js'
import { JobList } from './job-list.js'
import { placeOf } from './lists.js'
import type { Log } from './log.js'
import type { Cluster, Order, Results, Status } from './messages.js'
import { MirrorCounts } from './mirror-counts.js'
import { ModelsFolder } from './models-folder.js'
import { DaemonNames } from './names/names.js'
import { type DaemonPolicy, DEFAULT_POLICY } from './policy.js'
import { joinPullOf } from './pulls/beside-pulls.js'
import { Pulls } from './pulls/pulls.js'
import { TrafficMeter } from './traffic-meter.js'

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
  readonly mirrorCounts = new MirrorCounts()
  readonly channels: DaemonChannels
  readonly disk: DiskCap
  readonly pulls: Pulls
  readonly holds: Holds
  readonly jobs: JobList
  readonly versions: ChannelVersions
  readonly names: DaemonNames
  readonly policy: DaemonPolicy
  readonly #peer: Backend
  readonly #log: Log
  readonly #remover: Remover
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
    this.jobs = new JobList(join(folder, 'holdings.json'), log)
    const { cap, downloads } = capDisk({ peer, folder, jobs: this.jobs, log, policy })
    this.disk = cap
    this.pulls = new Pulls({ peer, folder, policy, jobs: this.jobs, disk: cap, downloads, log })
    this.#models = new ModelsFolder(folder, this.jobs)
    const freeing = { home: peer.settings.home, hasher: peer.pool, signal: this.#stopped.signal }
    this.#remover = { jobs: this.jobs, models: this.#models, pulls: this.pulls, cap, downloads, freeing, log }
    const checks = new CheckQueue()
    const joinPull = joinPullOf({ jobs: this.jobs, pulls: this.pulls, disk: cap })
    this.#resources = { peer, modelsFolder: this.#models.path, policy, checks, jobs: this.jobs, downloads, joinPull }
    this.holds = new Holds(policy.hold, peer, this, log)
    this.#entries = new EntryFinder(peer, this.jobs)
    this.versions = new ChannelVersions(peer, this.jobs, this.#stopped.signal)
    this.names = new DaemonNames(peer, this.jobs, log, this.#stopped.signal)
    this.channels = new DaemonChannels(peer, folder, log, checks)
    peer.events.on('spoiled', (root, path) => this.#spoiled(root, path))
  }

  /**
   * It is ready once what it held before has been checked, and what `--hold` names is here. Other fetches do not count:
   * they may last for hours, or wait for a peer that waits for this one to be ready.
   */
  get phase(): 'checking' | 'holding' | 'ready' | 'stopping' {
    if (this.#stopped.signal.aborted) return 'stopping'
    if (!this.#restored?.every((job) => job.isChecked)) return 'checking'
    return this.holds.areReady ? 'ready' : 'holding'
  }

  /** Call it once the peer has started. */
  async restore(): Promise<void> {
    await this.names.open(dirname(this.#models.path))
    this.#traffic.watch(() => this.#peer.stats().bytes)
    await this.channels.restore()
    await this.#remover.downloads.read()
    const earlier = new Map<string, Job>()
    for (const record of await this.jobs.read(this.#models.path)) {
      const job = this.jobs.add(new Job(this.#resources, record))
      this.#keepTrying(job, earlier.get(placeOf(record)))
      earlier.set(placeOf(record), job)
    }
    this.#entries.start()
    this.#restored = this.jobs.all.filter(({ record }) => record.wasHeld)
    await Promise.all(this.#restored.map((job) => job.list()))
    await this.pulls.restore()
    this.#peer.repos.finishLoading()
    await this.#remover.downloads.sweep()
    await this.disk.start()
    void this.holds.start()
  }

  /** An earlier model at the same path is served until this has succeeded. `onJob` is given the job once it exists. */
  async add(
    order: Order,
    newSecret: boolean,
    onJob: (job: Job) => void,
    flags: Omit<AddOptions, 'onWarning'> & Asker = {},
  ): Promise<Results['add']> {
    if (namesChannel(order)) return this.versions.add(order, (fixed) => this.add(fixed, newSecret, onJob, flags))
    const warnings = new Set<string>()
    const onWarning = (message: string): void => {
      warnings.add(message)
      this.#log('warning', message)
    }
    const unused = await this.#models.unused()
    const record = await recordOf(order, { by: flags.by, team: flags.team }, this.jobs, this.#models)
    const job = this.jobs.add(new Job(this.#resources, record, { ...flags, onWarning }))
    onJob(job)
    try {
      await this.jobs.store()
      const held = await job.attempt(newSecret)
      await this.#held(job)
      // A share has checked its globs already, and against the files that they leave out too.
      const ofGlobs = order.kind === 'share' ? [] : globWarnings(order, this.#peer.pathsOf(held.root))
      return { ...held, originBytes: job.originBytes, warnings: [...new Set([...warnings, ...ofGlobs])] }
    } catch (thrown) {
      const error = asTensorSwapError(thrown)
      if (!this.jobs.has(job) || this.#stopped.signal.aborted) throw error
      this.#count(error)
      // A lack of descriptors or a failed read may pass too, and is no reason to lose what has been fetched.
      if ((error.retryable || error.code === 'IO_ERROR') && job.hasOpened) {
        this.#keepTrying(job)
        throw new TensorSwapError(error.code, `${error.message}; the daemon keeps trying until the model is removed`)
      }
      await this.jobs.drop([job], error)
      // Only what this add has made is deleted. If that fails, `status` lists it.
      const { path } = job.record
      if (!unused.includes(path))
        await this.#models.free(path, this.#remover.freeing).catch((failure) => this.#warn(failure, job))
      await Promise.all([this.jobs.storeOrRetry(), this.#remover.downloads.sweep()])
      throw error
    }
  }

  /** `add` for a caller that does not wait. The job is retried until it is removed. */
  async keep(order: Order, asker: Asker): Promise<Job> {
    if (namesChannel(order)) return this.versions.keep(order, (fixed) => this.keep(fixed, asker))
    const record = await recordOf(order, asker, this.jobs, this.#models)
    throwIfAborted(this.#stopped.signal)
    const job = this.jobs.add(new Job(this.#resources, record))
    await this.jobs.store().catch((error) => this.jobs.drop([job], error).then(() => Promise.reject(error)))
    this.#keepTrying(job, this.jobs.replacedBy(job).at(-1))
    return job
  }

  /** Stops serving a model, and deletes it if it lies under the home. `model` may also name one of the `copies`. */
  async remove(model: string, force = false): Promise<Results['rm']> {
    const jobs = [...new Set([...this.jobs.of(model), ...this.names.jobsOf(model)])]
    checkNotHeld(jobs)
    const wasName = await this.names.takeBack(model, jobs, force)
    const removed = await removeModel(model, jobs, force, this.#remover)
    const { downloads } = this.#remover
    // The path of a pull may also be that of a copy for Python.
    if (removed.paths.length > 0 && downloads.isKeptForClient(model))
      removed.freedBytes += await downloads.removeCopy(model)
    return removed.paths.length > 0 || wasName ? removed : this.#removeCopy(model, force)
  }

  removeJobs(jobs: Job[]): Promise<Results['rm']> {
    return removeModel(undefined, jobs, false, this.#remover)
  }

  removePulls(model: string): Promise<Results['rm']> {
    return removeModel(model, [], false, this.#remover)
  }

  /** What takes space in the home, and is none of this daemon's models or channels. */
  async copies(): Promise<StoredCopy[]> {
    const inHome = homeCopies(this.#peer.settings.home, this.channels.paths)
    return (await Promise.all([this.#models.copies(), inHome, this.#remover.downloads.copies()])).flat()
  }

  /** A channel's version that `--hold` has fetched is left out, since the next start replaces it. */
  foldersOf(root: string): string[] {
    const isLasting = ({ record: { by, order } }: Job): boolean =>
      !(by === 'hold' && 'version' in order && order.version)
    const jobs = this.jobs.of(root).filter((job) => job.state === 'held' && isLasting(job))
    // In a Hub cache, the files go when a pin moves, and may be a pull's.
    return jobs.flatMap(({ record: { name, order, path } }) =>
      name !== undefined && order.kind === 'share' ? [] : path,
    )
  }

  keepSnapshot(name: string, path: string): Promise<void> {
    return this.#remover.downloads.keepForClient(name, path)
  }

  status(): Status {
    const { bytes, sessions } = this.#peer.stats()
    const { crossZone, models: swarms } = this.#peer.report()
    const models = this.jobs.all.map(({ status }) => ({ ...status, sessions: sessionsOf(status, swarms) }))
    return {
      peerId: this.#peer.id,
      addrs: this.#peer.addrs,
      bytes,
      sessions,
      crossZone,
      models: [...models, ...this.pulls.status()],
      channels: this.channels.status(),
      holds: this.holds.status(),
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
    this.holds.stop()
    this.channels.stop(reason)
    await Promise.all([this.jobs.stop(reason), this.pulls.stop(reason), this.disk.stop()])
  }

  /** The model's manifest is fetched unless one of the jobs has it. */
  async #sizeUp(text: string): Promise<Cluster['model']> {
    const { root } = describeTicket(text)
    const jobs = this.jobs.of(root)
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
    if (channel !== undefined) return this.channels.remove(channel)
    const copy = (await this.copies()).find((each) => isCopyOf(each, model) || each.path === this.#models.pathOf(model))
    if (copy === undefined) throw this.jobs.notHeld(model)
    return removeCopy(copy, force, this.#remover)
  }

  /** A file that was reached through a link lies in no job's path, and then every copy of the model counts as changed. */
  #spoiled(root: string, path: string): void {
    const copies = this.jobs.all.filter(({ record }) => record.root === root)
    const owners = copies.filter(({ record }) => overlaps(record.path, path))
    for (const job of owners.length > 0 ? owners : copies) job.spoil(path)
  }

  #count({ code }: TensorSwapError): void {
    this.failures.set(code, (this.failures.get(code) ?? 0) + 1)
  }

  #warn(thrown: unknown, { record: { root, path } }: Job): void {
    const error = asTensorSwapError(thrown)
    this.#count(error)
    this.#log('warning', error.message, { code: error.code, root, path })
  }

  #keepTrying(job: Job, after?: Job): void {
    const warn = (error: unknown): void => {
      this.#warn(error, job)
      void this.#remover.downloads.sweep()
    }
    job
      .keepTrying(warn, after)
      .then((held) => held && this.#held(job))
      .catch(warn)
  }

  async #held(job: Job): Promise<void> {
    await this.#entries.held(job)
    const { root, path } = job.record
    const replaced = this.jobs.replacedBy(job)
    takeOver(job.record, replaced)
    const reason = new TensorSwapError('CLOSED', `a later add has taken over ${path}`)
    await Promise.all([this.jobs.drop(replaced, reason), this.jobs.storeOrRetry()])
    await this.#remover.downloads.sweep()
    this.#log('info', 'held', { root, path })
  }
}
