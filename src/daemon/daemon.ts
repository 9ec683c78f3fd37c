import { join } from 'node:path'
import { removeStoredCopy, type StoredCopy, storedCopies } from '../channel/stored.js'
import { asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../errors.js'
import { isHubName, parseHubName } from '../origin/hub/name.js'
import type { LocalPeer } from '../peer/peer.js'
import { parseTicket } from '../session/ticket.js'
import type { Hasher } from '../store/blocks/hasher.js'
import { storeAndFree } from '../store/durable.js'
import { checkSaveDestination } from '../store/fetched/destination.js'
import { slipsIn } from '../store/glob-slips.js'
import { RecordFile } from '../store/record-file.js'
import { RetriedTask } from '../store/retried-task.js'
import type { CatalogEntry, LookUp } from '../team/catalog-entry.js'
import { EntryFinder, orderFor, takes } from './catalog-entries.js'
import { DaemonChannels } from './channels.js'
import { membersOf, sizeUp } from './cluster.js'
import { Job, type JobSurroundings, type Reading } from './job.js'
import { type JobRecord, placeOf, readHoldings } from './lists.js'
import { Load } from './load.js'
import type { Log } from './log.js'
import type { Cluster, Order, Results, Status } from './messages.js'
import { ModelsFolder } from './models-folder.js'
import { Turns } from './turns.js'

function overlaps(a: string, b: string): boolean {
  return `${a}/`.startsWith(`${b}/`) || `${b}/`.startsWith(`${a}/`)
}

/** Until it has been downloaded or hashed, a model has no root, and only its `hf://` name or its path to go by. */
function isOf({ root, name, path }: JobRecord, model: string): boolean {
  if (name === undefined || !isHubName(model)) return root === model || path === model
  const [held, asked] = [name, model].map(parseHubName)
  return held.repo === asked.repo && held.revision === asked.revision
}

function notHeld(model: string, jobs: Job[]): TensorSwapError {
  const repo = isHubName(model) ? parseHubName(model).repo : undefined
  const names = jobs.flatMap(({ record: { name } }) => (name && parseHubName(name).repo === repo ? [name] : []))
  const advice = names.length > 0 ? `it holds ${[...new Set(names)].join(', ')}` : 'see tensorswap status'
  return new TensorSwapError('NOT_FOUND', `the daemon does not hold ${model}; ${advice}`)
}

/** Whether it has what it was told to hold, or may yet get it. A snapshot that has left the cache does not come back. */
function canSupply({ record, status: { state } }: Job): boolean {
  if (state === 'stale' || state === 'failed') return false
  return state !== 'retrying' || record.order.kind !== 'share'
}

/** The models that a daemon holds. The list is stored before it is acted on, so a restart carries on from it. */
export class Daemon {
  /** How many attempts to hold a model have failed with each code. */
  readonly failures = new Map<ErrorCode, number>()
  readonly channels: DaemonChannels
  readonly #peer: LocalPeer
  readonly #log: Log
  readonly #list: RecordFile
  readonly #jobs = new Set<Job>()
  readonly #models: ModelsFolder
  readonly #around: JobSurroundings
  readonly #entries: EntryFinder
  /** For news that a restart could work out again, so that a list that cannot be written stops nothing. */
  readonly #storing = new RetriedTask(
    () => this.#store(),
    ({ code, message }) => this.#log('warning', `${message}; it is tried again later`, { code }),
  )
  readonly #stopped = new AbortController()
  readonly #load = new Load()
  /** What was held when the daemon last ran. Undefined until the list has been read. */
  #restored: Job[] | undefined

  /** `folder` is this host's own in the home, and the caller has locked it. */
  constructor(peer: LocalPeer, folder: string, log: Log) {
    this.#peer = peer
    this.#log = log
    this.#list = new RecordFile(join(folder, 'holdings.json'))
    this.#models = new ModelsFolder(folder, this.#jobs)
    this.#around = { peer, modelsFolder: this.#models.path, turns: new Turns() }
    this.#entries = new EntryFinder(peer, this.#jobs, () => this.#storing.run())
    this.channels = new DaemonChannels(peer, folder, log, this.#around.turns)
    peer.events.on('spoiled', (root, path) => this.#spoiled(root, path))
  }

  /** Fetches do not count: they may last for hours, or wait for a peer that waits for this one to be ready. */
  get phase(): 'checking' | 'ready' | 'stopping' {
    if (this.#stopped.signal.aborted) return 'stopping'
    return this.#restored?.every((job) => job.isChecked) ? 'ready' : 'checking'
  }

  /** Changes when a look-up may give something new. */
  get catalogVersion(): number {
    return this.#peer.catalog.version
  }

  get #hashing(): { hasher: Hasher; signal: AbortSignal } {
    return { hasher: this.#peer.pool, signal: this.#stopped.signal }
  }

  /** Call it once the peer has started. */
  async restore(): Promise<void> {
    this.#load.watch(() => this.#peer.stats().bytes)
    await this.channels.restore()
    const earlier = new Map<string, Job>()
    for (const record of await readHoldings(this.#list, this.#models.path)) {
      const job = new Job(this.#around, record)
      this.#jobs.add(job)
      this.#keepTrying(job, earlier.get(placeOf(record)))
      earlier.set(placeOf(record), job)
    }
    this.#entries.start()
    this.#restored = [...this.#jobs].filter(({ record }) => record.wasHeld)
    await Promise.all(this.#restored.map((job) => job.list()))
    this.#peer.catalog.isLoading = false
  }

  /** What the path held before is served until this has succeeded. `onJob` is given the job as soon as it exists. */
  async add(order: Order, newSecret: boolean, onJob: (job: Job) => void, overwrite = false): Promise<Results['add']> {
    const warnings = new Set<string>()
    const onWarning = (message: string): void => {
      warnings.add(message)
      this.#log('warning', message)
    }
    const unused = await this.#models.unused()
    const job = new Job(this.#around, await this.#recordOf(order), { overwrite, onWarning })
    this.#jobs.add(job)
    onJob(job)
    try {
      await this.#store()
      const held = await job.attempt(newSecret)
      await this.#held(job)
      return { ...held, warnings: [...new Set([...warnings, ...slipsIn(order, this.#peer.pathsOf(held.root))])] }
    } catch (thrown) {
      const error = asTensorSwapError(thrown)
      if (!this.#jobs.has(job) || this.#stopped.signal.aborted) throw error
      this.#count(error)
      // A lack of descriptors or a failed read may pass too, and is no reason to lose what has been fetched.
      if ((error.retryable || error.code === 'IO_ERROR') && job.hasOpened) {
        this.#keepTrying(job)
        throw new TensorSwapError(error.code, `${error.message}; the daemon keeps trying until the model is removed`)
      }
      await this.#drop([job], error)
      // Only what this add has made is deleted. If that fails, `status` lists it.
      const { path } = job.record
      if (!unused.includes(path))
        await this.#models.free(path, this.#hashing).catch((failure) => this.#warn(failure, job))
      await this.#storing.run()
      throw error
    }
  }

  /** Asks its own entries and the team's, and never the Hub. */
  lookUp(repo: string, revision: string, signal?: AbortSignal): Promise<LookUp> {
    return this.#peer.catalog.lookUp(repo, revision, signal)
  }

  /** Fetches an entry's model from peers, unless it is here or on its way, and keeps it. The model stays the daemon's. */
  async hold(entry: CatalogEntry, path?: string): Promise<Reading> {
    const { root, repo, commit } = entry
    throwIfAborted(this.#stopped.signal)
    const { catalog } = this.#peer
    if (catalog.signedOf(entry) === undefined) await this.lookUp(repo, commit)
    const signed = catalog.signedOf(entry)
    let job = [...this.#jobs].findLast(
      (each) => each.record.root === root && canSupply(each) && takes(each.record, path),
    )
    if (job === undefined) {
      if (signed === undefined)
        throw new TensorSwapError('UNREACHABLE', `no member that can be asked holds ${repo} now`)
      const folder = this.#models.pathOf(root)
      const replaced = [...this.#jobs].map(({ record }) => record).filter((record) => record.path === folder)
      job = new Job(this.#around, {
        order: orderFor(entry, replaced),
        root,
        name: `hf://${repo}@${commit}`,
        path: folder,
      })
      this.#jobs.add(job)
      this.#keepTrying(job)
      void this.#storing.run()
    }
    const isNews = signed && takes(job.record) && job.adopt(signed)
    const news = isNews ? [this.#storing.run(), job.status.state === 'held' && job.list()] : []
    return (await Promise.all([job.read(), ...news]))[0]
  }

  /** Only what it has fetched under the home is deleted. It also takes one of the `copies`, by its path or its root. */
  async remove(model: string, force = false): Promise<Results['rm']> {
    const jobs = [...this.#jobs].filter(({ record }) => isOf(record, model))
    const paths = [...new Set(jobs.map(({ record }) => record.path))]
    if (jobs.length === 0) return this.#removeCopy(model, force)
    await this.#drop(jobs, new TensorSwapError('CLOSED', 'the model has been removed from the daemon'))
    const left: string[] = []
    const frees = paths.map((path) => async () => {
      const last = jobs.findLast(({ record }) => record.path === path && record.wasHeld)
      const wasChecked = (name: string): boolean => last?.hasChecked(name) ?? false
      left.push(...(await this.#models.free(path, { ...this.#hashing, force, wasChecked })))
    })
    await storeAndFree(() => this.#store(), frees).catch((error) => {
      // The model is no longer served, and must not come back at a restart. `status` lists any copy that is left.
      void this.#storing.run()
      throw error
    })
    this.#log('info', 'removed', { root: jobs[0].record.root, name: jobs[0].record.name })
    return { paths, left }
  }

  /** What takes space in the home, and is none of this daemon's models or channels. */
  async copies(): Promise<StoredCopy[]> {
    return [...(await this.#models.copies()), ...(await storedCopies(this.#peer.settings.home, this.channels.paths))]
  }

  status(): Status {
    const { bytes, sessions } = this.#peer.stats()
    const { crossZone, models: swarms } = this.#peer.report()
    const models = [...this.#jobs].map(({ status }) => ({
      ...status,
      sessions: swarms.reduce((sum, swarm) => sum + (swarm.root === status.root ? swarm.sessions : 0), 0),
    }))
    return {
      peerId: this.#peer.id,
      addrs: this.#peer.addrs,
      bytes,
      sessions,
      crossZone,
      models,
      channels: this.channels.status(),
    }
  }

  /** `text` is the ticket or root of a model whose size is wanted too. */
  async cluster(text: string | undefined): Promise<Cluster> {
    const model = text === undefined ? undefined : await sizeUp(this.#peer, [...this.#jobs], text)
    const peers = await membersOf(this.#peer, this.#models.path, this.#load.bytesPerSecond)
    return { hasTeam: this.#peer.settings.secretFile !== undefined, peers, model }
  }

  async stop(): Promise<void> {
    const reason = new TensorSwapError('ABORTED', 'the daemon is stopping, and carries on when it starts again')
    this.#stopped.abort(reason)
    this.#load.stop()
    this.channels.stop(reason)
    await Promise.allSettled([...this.#jobs].map((job) => job.stop(reason)))
    if (this.#storing.isOverdue) await this.#storing.run()
    await this.#storing.stop()
    await this.#list.settled()
  }

  async #removeCopy(model: string, force: boolean): Promise<Results['rm']> {
    const channel = this.channels.nameAt(model)
    if (channel !== undefined) return this.channels.remove(channel).then(() => ({ paths: [model], left: [] }))
    const copy = (await this.copies()).find(({ path }) => path === model || path === this.#models.pathOf(model))
    if (copy === undefined) throw notHeld(model, [...this.#jobs])
    const [{ home }, options] = [this.#peer.settings, { ...this.#hashing, force }]
    const left = await (copy.kind === 'model'
      ? this.#models.free(copy.path, options)
      : removeStoredCopy(home, copy, options))
    this.#log('info', 'removed', { path: copy.path })
    return { paths: [copy.path], left }
  }

  /** A file that was reached through a link lies in no job's path, and is then put down to every copy of the model. */
  #spoiled(root: string, path: string): void {
    const copies = [...this.#jobs].filter(({ record }) => record.root === root)
    const owners = copies.filter(({ record }) => overlaps(record.path, path))
    for (const job of owners.length > 0 ? owners : copies) job.spoil(path)
  }

  #count({ code }: TensorSwapError): void {
    this.failures.set(code, (this.failures.get(code) ?? 0) + 1)
  }

  async #recordOf(order: Order): Promise<JobRecord> {
    if (order.kind === 'share') return { order, path: order.path }
    const name = order.kind === 'hub' ? order.name : undefined
    if (order.kind === 'hub' && order.dir === undefined)
      return { order, name, path: order.name, place: JSON.stringify(order) }
    const root = order.kind === 'hub' ? undefined : parseTicket(order.model).root.toString()
    const path = order.dir ?? this.#models.pathOf(root ?? '')
    const source = [...this.#jobs].find(({ record }) => record.order.kind === 'share' && overlaps(record.path, path))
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
    const jobs = [...this.#jobs]
    const earlier = jobs
      .slice(0, Math.max(0, jobs.indexOf(job)))
      .filter(({ record }) => placeOf(record) === placeOf(job.record))
    const dropped = this.#drop(earlier, new TensorSwapError('CLOSED', `a later add has taken over ${path}`))
    await Promise.all([dropped, this.#storing.run()])
    this.#log('info', 'held', { root, path })
  }

  /** They leave the list at once, and the caller stores it. */
  async #drop(jobs: Job[], reason: TensorSwapError): Promise<void> {
    for (const job of jobs) this.#jobs.delete(job)
    await Promise.all(jobs.map((job) => job.stop(reason)))
  }

  #store(): Promise<void> {
    return this.#list.store(() => ({ holdings: [...this.#jobs].map(({ record }) => record) }))
  }
}
