import { rm } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { multiaddr } from '@multiformats/multiaddr'
import { asTensorSwapError, type ErrorCode, TensorSwapError } from '../errors.js'
import type { CatalogEntry, LookUp } from '../hub/catalog.js'
import { isHubName, parseHubName } from '../hub/name.js'
import { nameOf } from '../net/address.js'
import { parseTicket } from '../net/ticket.js'
import type { LocalPeer } from '../peer/peer.js'
import { measureCapabilities } from '../store/capabilities.js'
import { checkDestination } from '../store/destination.js'
import { onDisk } from '../store/disk-error.js'
import { slipsIn } from '../store/glob-slips.js'
import { RecordFile } from '../store/record-file.js'
import { DaemonChannels } from './channels.js'
import { Job, type JobRecord, type Reading } from './job.js'
import { Load } from './load.js'
import type { Cluster, Member, Order, Results, Status } from './messages.js'

export type Log = (level: 'info' | 'warning', message: string, fields?: object) => void

function overlaps(a: string, b: string): boolean {
  return `${a}/`.startsWith(`${b}/`) || `${b}/`.startsWith(`${a}/`)
}

function placeOf({ place, path }: JobRecord): string {
  return place ?? path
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

/** Whether it has all of a catalog's root, or may yet get it. A snapshot that has left the cache does not come back. */
function canSupply({ record, status: { state } }: Job): boolean {
  if (record.entries === undefined || state === 'stale' || state === 'failed') return false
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
  readonly #modelsFolder: string
  readonly #jobs = new Set<Job>()
  readonly #load = new Load()
  /** What was held when the daemon last ran. Undefined until the list has been read. */
  #restored: Job[] | undefined
  #isStopping = false

  /** `folder` is this host's own in the home, and the caller has locked it. */
  constructor(peer: LocalPeer, folder: string, log: Log) {
    this.#peer = peer
    this.#log = log
    this.channels = new DaemonChannels(peer, folder, log)
    this.#list = new RecordFile(join(folder, 'holdings.json'))
    this.#modelsFolder = join(folder, 'models')
    peer.events.on('spoiled', (root, path) => this.#spoiled(root, path))
  }

  /** Fetches do not count: they may last for hours, or wait for a peer that waits for this one to be ready. */
  get phase(): 'checking' | 'ready' | 'stopping' {
    if (this.#isStopping) return 'stopping'
    return this.#restored?.every((job) => job.isChecked) ? 'ready' : 'checking'
  }

  /** Call it once the peer has started. */
  async restore(): Promise<void> {
    this.#load.watch(() => this.#peer.stats().bytes)
    await this.channels.restore()
    const { path } = this.#list
    const stored = await this.#list.read()
    const records = stored === undefined ? [] : (stored.holdings as JobRecord[])
    if (!Array.isArray(records) || records.some((record) => typeof record?.path !== 'string' || !record.order)) {
      throw new TensorSwapError('DAMAGED', `${path} is damaged; move it away, and add the models again`)
    }
    // Of two orders for one path, the earlier was waiting to be replaced.
    for (const record of new Map(records.map((each) => [placeOf(each), each])).values()) {
      const job = new Job(this.#peer, record, this.#modelsFolder)
      this.#jobs.add(job)
      this.#keepTrying(job)
    }
    this.#restored = [...this.#jobs].filter(({ record }) => record.wasHeld)
    await Promise.all(this.#restored.map((job) => job.list()))
    this.#peer.catalog.isLoading = false
  }

  /** What the path held before is served until this has succeeded. `onJob` is given the job as soon as it exists. */
  async add(order: Order, newSecret: boolean, onJob: (job: Job) => void): Promise<Results['add']> {
    const job = new Job(this.#peer, await this.#recordOf(order), this.#modelsFolder)
    this.#jobs.add(job)
    onJob(job)
    try {
      await this.#store()
      const held = await job.attempt(newSecret)
      await this.#held(job)
      return { ...held, warnings: slipsIn(order, this.#peer.pathsOf(held.root)) }
    } catch (thrown) {
      const error = asTensorSwapError(thrown)
      if (!this.#jobs.has(job) || this.#isStopping) throw error
      this.#count(error)
      if (!error.retryable || !job.hasOpened) {
        await this.#drop([job], error)
        throw error
      }
      this.#keepTrying(job)
      throw new TensorSwapError(error.code, `${error.message}; the daemon keeps trying until the model is removed`)
    }
  }

  /** Asks its own entries and the team's, and never the Hub. */
  lookUp(repo: string, revision: string, signal?: AbortSignal): Promise<LookUp> {
    return this.#peer.catalog.lookUp(repo, revision, signal)
  }

  /** Fetches an entry's model from peers, unless it is here or on its way, and keeps it. The model stays the daemon's. */
  async hold(entry: CatalogEntry): Promise<Reading> {
    const { root, repo, commit } = entry
    if (this.#isStopping) throw new TensorSwapError('ABORTED', 'the daemon is stopping')
    const { catalog } = this.#peer
    if (catalog.signedOf(entry) === undefined) await this.lookUp(repo, commit)
    const signed = catalog.signedOf(entry)
    let job = [...this.#jobs].findLast((each) => each.record.root === root && canSupply(each))
    if (job === undefined) {
      if (signed === undefined)
        throw new TensorSwapError('UNREACHABLE', `no member that can be asked holds ${repo} now`)
      const order: Order = { kind: 'fetch', model: root, isTeams: true }
      const name = `hf://${repo}@${commit}`
      job = new Job(this.#peer, { order, root, name, path: join(this.#modelsFolder, root) }, this.#modelsFolder)
      this.#jobs.add(job)
      this.#keepTrying(job)
    }
    const news = signed && job.adopt(signed) ? [this.#store(), job.status.state === 'held' && job.list()] : []
    return (await Promise.all([job.read(), ...news]))[0]
  }

  /** Only what lives under the home is deleted. */
  async remove(model: string): Promise<string[]> {
    const jobs = [...this.#jobs].filter(({ record }) => isOf(record, model))
    if (jobs.length === 0) throw notHeld(model, [...this.#jobs])
    await this.#drop(jobs, new TensorSwapError('CLOSED', 'the model has been removed from the daemon'))
    const paths = [...new Set(jobs.map(({ record }) => record.path))]
    const inUse = new Set([...this.#jobs].map(({ record }) => record.path))
    for (const path of paths.filter((each) => dirname(each) === this.#modelsFolder && !inUse.has(each))) {
      await onDisk(`remove ${path}`, () => rm(path, { recursive: true, force: true }))
    }
    this.#log('info', 'removed', { root: jobs[0].record.root, name: jobs[0].record.name })
    return paths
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
    const model = text === undefined ? undefined : await this.#sizeUp(text)
    const { id, addrs, settings } = this.#peer
    const self: Member = {
      id,
      self: true,
      address: addrs.length === 0 ? '' : nameOf(multiaddr(addrs[0])),
      state: 'healthy',
      errorRate: 0,
      sessions: this.#peer.stats().sessions,
      zone: settings.place.zone,
      egressCost: settings.place.egressCostPerGb,
      capabilities: await measureCapabilities(this.#modelsFolder),
      loadBytesPerSecond: this.#load.bytesPerSecond,
    }
    const others = this.#peer.acquaintances().map((each) => ({ ...each, self: false }))
    return { hasTeam: settings.secretFile !== undefined, peers: [self, ...others], model }
  }

  async stop(): Promise<void> {
    this.#isStopping = true
    this.#load.stop()
    const reason = new TensorSwapError('ABORTED', 'the daemon is stopping, and carries on when it starts again')
    await Promise.allSettled([...this.#jobs].map((job) => job.stop(reason)))
    await this.#list.settled()
  }

  async #sizeUp(text: string): Promise<Cluster['model']> {
    const root = parseTicket(text).root.toString()
    const jobs = [...this.#jobs].filter(({ record }) => record.root === root)
    for (const job of jobs) {
      const bytes = await job.modelBytes()
      if (bytes === undefined) continue
      return { root, bytes, isHeld: jobs.some(({ status }) => status.state === 'held' && status.totalBytes === bytes) }
    }
    const model = await this.#peer.open(text)
    const bytes = [...model.files.values()].reduce((sum, { size }) => sum + size, 0)
    await model.close()
    return { root, bytes, isHeld: false }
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
    const path = order.dir ?? join(this.#modelsFolder, root ?? '')
    const source = [...this.#jobs].find(({ record }) => record.order.kind === 'share' && overlaps(record.path, path))
    if (source !== undefined) {
      throw new TensorSwapError(
        'BAD_PATH',
        `${source.record.path} is being shared, so nothing is fetched into it; rm it first`,
      )
    }
    await checkDestination(path)
    return { order, path, root, name }
  }

  #keepTrying(job: Job): void {
    const { root, path } = job.record
    const warn = (error: TensorSwapError): void => {
      this.#count(error)
      this.#log('warning', error.message, { code: error.code, root, path })
    }
    job
      .keepTrying(warn)
      .then((held) => held && this.#held(job))
      .catch((error) => warn(asTensorSwapError(error)))
  }

  async #held(job: Job): Promise<void> {
    const { root, path } = job.record
    const jobs = [...this.#jobs]
    const earlier = jobs
      .slice(0, Math.max(0, jobs.indexOf(job)))
      .filter(({ record }) => placeOf(record) === placeOf(job.record))
    await this.#drop(earlier, new TensorSwapError('CLOSED', `a later add has taken over ${path}`))
    this.#log('info', 'held', { root, path })
  }

  async #drop(jobs: Job[], reason: TensorSwapError): Promise<void> {
    for (const job of jobs) this.#jobs.delete(job)
    await Promise.all([this.#store(), ...jobs.map((job) => job.stop(reason))])
  }

  #store(): Promise<void> {
    return this.#list.store(() => ({ holdings: [...this.#jobs].map(({ record }) => record) }))
  }
}
