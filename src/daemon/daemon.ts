import { readFile, rm } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import { parseTicket } from '../net/ticket.js'
import type { LocalPeer } from '../peer/peer.js'
import { checkDestination } from '../store/destination.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { writeAtomically } from '../store/durable.js'
import { FORMAT, parseRecord } from '../store/record.js'
import { Job, type JobRecord } from './job.js'
import type { Held, Order, Status } from './messages.js'

export type Log = (level: 'info' | 'warning', message: string, fields?: object) => void

function overlaps(a: string, b: string): boolean {
  return `${a}/`.startsWith(`${b}/`) || `${b}/`.startsWith(`${a}/`)
}

/** The models that a daemon holds. The list is stored before it is acted on, so a restart carries on from it. */
export class Daemon {
  readonly #peer: LocalPeer
  readonly #log: Log
  readonly #listPath: string
  readonly #modelsFolder: string
  readonly #jobs = new Set<Job>()
  #stored: Promise<void> = Promise.resolve()
  #isStopping = false

  /** `folder` is this host's own in the home, and the caller has locked it. */
  constructor(peer: LocalPeer, folder: string, log: Log) {
    this.#peer = peer
    this.#log = log
    this.#listPath = join(folder, 'holdings.json')
    this.#modelsFolder = join(folder, 'models')
  }

  async restore(): Promise<void> {
    const path = this.#listPath
    const text = await onDisk(`read ${path}`, () => ifPresent(readFile(path, 'utf8')))
    const records = text === undefined ? [] : (parseRecord(text, path).holdings as JobRecord[])
    if (!Array.isArray(records) || records.some((record) => typeof record?.path !== 'string' || !record.order)) {
      throw new TensorSwapError('DAMAGED', `${path} is damaged; move it away, and add the models again`)
    }
    // Of two orders for one path, the earlier was waiting to be replaced.
    for (const record of new Map(records.map((each) => [each.path, each])).values()) {
      const job = new Job(this.#peer, record)
      this.#jobs.add(job)
      this.#keepTrying(job)
    }
  }

  /** What the path held before is served until this has succeeded. `onJob` is given the job as soon as it exists. */
  async add(order: Order, newSecret: boolean, onJob: (job: Job) => void): Promise<Held> {
    const job = new Job(this.#peer, await this.#recordOf(order))
    this.#jobs.add(job)
    onJob(job)
    try {
      await this.#store()
      const held = await job.attempt(newSecret)
      await this.#held(job)
      return held
    } catch (thrown) {
      const error = asTensorSwapError(thrown)
      if (!this.#jobs.has(job) || this.#isStopping) throw error
      if (!error.retryable || !job.hasOpened) {
        await this.#drop([job], error)
        throw error
      }
      this.#keepTrying(job)
      throw new TensorSwapError(error.code, `${error.message}; the daemon keeps trying until the model is removed`)
    }
  }

  /** Only what lives under the home is deleted. */
  async remove(root: string): Promise<string[]> {
    const jobs = [...this.#jobs].filter(({ record }) => record.root === root)
    if (jobs.length === 0)
      throw new TensorSwapError('NOT_FOUND', `the daemon does not hold ${root}; see tensorswap status`)
    await this.#drop(jobs, new TensorSwapError('CLOSED', 'the model has been removed from the daemon'))
    const paths = [...new Set(jobs.map(({ record }) => record.path))]
    for (const path of paths.filter((each) => dirname(each) === this.#modelsFolder)) {
      await onDisk(`remove ${path}`, () => rm(path, { recursive: true, force: true }))
    }
    this.#log('info', 'removed', { root })
    return paths
  }

  status(): Status {
    const { bytes, sessions } = this.#peer.stats()
    const models = [...this.#jobs].map((job) => job.status)
    return { peerId: this.#peer.id, addrs: this.#peer.addrs, bytes, sessions, models }
  }

  async stop(): Promise<void> {
    this.#isStopping = true
    const reason = new TensorSwapError('ABORTED', 'the daemon is stopping, and carries on when it starts again')
    await Promise.allSettled([...this.#jobs].map((job) => job.stop(reason)))
    await Promise.allSettled([this.#stored])
  }

  async #recordOf(order: Order): Promise<JobRecord> {
    if (order.kind === 'share') return { order, path: order.path }
    const root = parseTicket(order.model).root.toString()
    const path = order.dir ?? join(this.#modelsFolder, root)
    const source = [...this.#jobs].find(({ record }) => record.order.kind === 'share' && overlaps(record.path, path))
    if (source !== undefined) {
      throw new TensorSwapError(
        'BAD_PATH',
        `${source.record.path} is being shared, so nothing is fetched into it; rm it first`,
      )
    }
    await checkDestination(path)
    return { order, path, root }
  }

  #keepTrying(job: Job): void {
    const { root, path } = job.record
    const warn = ({ message, code }: TensorSwapError): void => this.#log('warning', message, { code, root, path })
    job
      .keepTrying(warn)
      .then((held) => held && this.#held(job))
      .catch((error) => warn(asTensorSwapError(error)))
  }

  async #held(job: Job): Promise<void> {
    const { root, path } = job.record
    const jobs = [...this.#jobs]
    const earlier = jobs.slice(0, Math.max(0, jobs.indexOf(job))).filter(({ record }) => record.path === path)
    await this.#drop(earlier, new TensorSwapError('CLOSED', `a later add has taken over ${path}`))
    this.#log('info', 'held', { root, path })
  }

  async #drop(jobs: Job[], reason: TensorSwapError): Promise<void> {
    for (const job of jobs) this.#jobs.delete(job)
    await Promise.all([this.#store(), ...jobs.map((job) => job.stop(reason))])
  }

  /** One write at a time, each of the list as it then is. It holds tickets, so it is for the owner alone. */
  #store(): Promise<void> {
    const write = (): Promise<void> => {
      const text = `${JSON.stringify({ format: FORMAT, holdings: [...this.#jobs].map(({ record }) => record) })}\n`
      return onDisk(`write ${this.#listPath}`, () => writeAtomically(this.#listPath, text, { mode: 0o600 }))
    }
    this.#stored = this.#stored.then(write, write)
    return this.#stored
  }
}
