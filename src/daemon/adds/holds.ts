// `--hold`. Each model becomes an ordinary job that is marked with its hold, so a restart serves it from the disk.
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import { cleanName, parseModel } from '../../peer/backend/inputs.js'
import { LargerThanCap } from '../disk/cap.js'
import type { Job } from '../job.js'
import type { JobList } from '../job-list.js'
import type { Log } from '../log.js'
import type { HoldStatus, Order } from '../messages.js'
import type { Asker } from './job-record.js'

const LOOK_EVERY_MS = 250
const FIRST_RETRY_MS = 500
const LAST_RETRY_MS = 60_000
/** A file that has failed its hash is downloaded again at each try, and only the origin can mend it. */
const AFTER_FAILURE_MS = 600_000

/** What the holds need of the daemon. */
interface HoldingDaemon {
  jobs: JobList
  keep(order: Order, asker: Asker): Promise<Job>
  removeJobs(jobs: Job[]): Promise<unknown>
}

interface Hold {
  /** What is stored, logged and listed. A ticket is a secret, so it goes by its root or its channel. */
  name: string
  order: Order
  /** The commit that a pin gives its branch now. */
  pinned(): string | undefined
  /** Whether it has been held since the start. Following a pin must not take all the nodes out of service at once. */
  wasThere: boolean
  /** Set until a channel has been asked for its newest version, which it is once after each start. */
  isToAsk: boolean
  isBusy: boolean
  retry: { at: number; afterMs: number }
  problem?: string
}

function holdOf(text: string, peer: Backend): Hold {
  const model = parseModel(text)
  const state = { wasThere: false, isToAsk: false, isBusy: false, retry: { at: 0, afterMs: FIRST_RETRY_MS } }
  if ('repo' in model) {
    const { repo, revision } = model
    const name = repo.includes('://') ? repo : `hf://${repo}${revision === 'main' ? '' : `@${revision}`}`
    const pinned = (): string | undefined => peer.pins.meaningOf(repo, revision).pinned
    return { ...state, name, order: { kind: 'hub', name: cleanName(text) }, pinned }
  }
  const fetched = { ...state, order: { kind: 'fetch', model: text } as const, pinned: () => undefined }
  if ('root' in model) return { ...fetched, name: model.root }
  const { channel, number } = model
  return {
    ...fetched,
    name: `channel:${channel}${number === undefined ? '' : `@${number}`}`,
    isToAsk: number === undefined,
  }
}

/** A job's mark is the hold's name, and then any commit that its branch was pinned to, after a line break. */
function markOf({ name, pinned }: Hold): string {
  return [name, pinned()].filter(Boolean).join('\n')
}

function nameIn(mark: string): string {
  return mark.split('\n')[0]
}

/** A job retries by itself, but cannot bring back a snapshot that has left the Hub cache. */
function isHopeless({ state, record, failures }: Job): boolean {
  return (
    state === 'stale' || state === 'failed' || (state === 'retrying' && failures > 0 && record.order.kind === 'share')
  )
}

/** `rm` would be undone at once. */
export function checkNotHeld(jobs: Job[]): void {
  const [mark] = jobs.flatMap(({ record }) => record.holds ?? [])
  if (mark === undefined) return
  const advice = 'start the daemon without that, which removes the model unless it was also added'
  throw new TensorSwapError('BAD_ARGUMENT', `the daemon was started with --hold for ${nameIn(mark)}; ${advice}`)
}

export class Holds {
  readonly #daemon: HoldingDaemon
  readonly #log: Log
  readonly #holds: Hold[]
  /** The jobs that this run has made. An unfinished one of an earlier run may have a ticket that is out of date. */
  readonly #made = new WeakSet<Job>()
  #timer: NodeJS.Timeout | undefined
  #isStopped = false

  constructor(texts: string[], peer: Backend, daemon: HoldingDaemon, log: Log) {
    this.#daemon = daemon
    this.#log = log
    this.#holds = [...new Map(texts.map((text) => holdOf(text, peer)).map((hold) => [hold.name, hold])).values()]
  }

  get areReady(): boolean {
    for (const hold of this.#holds) hold.wasThere ||= this.#jobsOf(hold).some(({ state }) => state === 'held')
    return this.#holds.every(({ wasThere }) => wasThere)
  }

  status(): HoldStatus[] {
    return this.#holds.map((hold) => {
      const job = this.#currentJob(hold)
      return { name: hold.name, isHeld: job?.state === 'held', problem: job?.problem?.message ?? hold.problem }
    })
  }

  /** Call it once the stored jobs have been made. What only an earlier start's flags held goes first, which makes room. */
  async start(): Promise<void> {
    const names = new Set(this.#holds.map(({ name }) => name))
    const dropped = this.#daemon.jobs.all.flatMap(({ record }) => record.holds ?? []).map(nameIn)
    for (const name of new Set(dropped.filter((name) => !names.has(name))))
      this.#log('info', 'released', { hold: name })
    await this.#release(this.#daemon.jobs.all, (mark) => !names.has(nameIn(mark))).catch((error) => this.#warn(error))
    if (this.#isStopped || this.#holds.length === 0) return
    const look = (): void => {
      for (const hold of this.#holds) if (!hold.isBusy) void this.#lookAt(hold)
    }
    this.#timer = setInterval(look, LOOK_EVERY_MS).unref()
    look()
  }

  stop(): void {
    this.#isStopped = true
    clearInterval(this.#timer)
  }

  #jobsOf({ name }: Hold): Job[] {
    return this.#daemon.jobs.all.filter(({ record }) => record.holds?.some((mark) => nameIn(mark) === name))
  }

  #currentJob(hold: Hold): Job | undefined {
    const jobs = this.#jobsOf(hold)
    const mark = jobs.length === 0 ? '' : markOf(hold)
    return jobs.findLast(({ record }) => record.holds?.includes(mark))
  }

  async #lookAt(hold: Hold): Promise<void> {
    hold.isBusy = true
    try {
      const job = this.#currentJob(hold)
      hold.wasThere ||= job?.state === 'held'
      await this.#releaseOutdated(hold, job)
      const restMs = job?.state === 'failed' ? AFTER_FAILURE_MS : 0
      if (this.#needsNewJob(hold, job) && performance.now() >= hold.retry.at + restMs) await this.#add(hold)
    } catch (error) {
      if (!this.#isStopped) hold.problem = this.#warn(error, hold)
    }
    hold.isBusy = false
  }

  #needsNewJob({ order, isToAsk }: Hold, job: Job | undefined): boolean {
    if (job === undefined || isHopeless(job)) return true
    if (job.state === 'held') return isToAsk
    // The channel may have moved on, or have other holders by now.
    if (job.state === 'retrying' && job.failures > 0 && 'version' in job.record.order) return true
    return order.kind === 'fetch' && !this.#made.has(job) && (!job.record.wasHeld || job.failures > 0)
  }

  async #add(hold: Hold): Promise<void> {
    const { retry } = hold
    const mark = markOf(hold)
    const wait = (): void => {
      retry.at = performance.now() + retry.afterMs
      retry.afterMs = Math.min(2 * retry.afterMs, LAST_RETRY_MS)
    }
    this.#made.add(await this.#daemon.keep(hold.order, { by: 'hold', holds: [mark] }).finally(wait))
    Object.assign(hold, { isToAsk: false, problem: undefined })
  }

  /** What the hold meant before is served until its successor is whole, unless the cap has no room for both. */
  async #releaseOutdated(hold: Hold, current: Job | undefined): Promise<void> {
    if (current === undefined) return
    const isHeld = current.state === 'held'
    if (isHeld && !hold.isToAsk) hold.retry = { at: 0, afterMs: FIRST_RETRY_MS }
    const needsRoom = current.problem?.code === 'OVER_DISK_CAP' && !(current.problem instanceof LargerThanCap)
    const mayGo = (job: Job): boolean => {
      if (job.record.path === current.record.path && job.record.root === current.record.root && job.state === 'held')
        return isHeld
      return isHeld || !job.record.wasHeld || needsRoom
    }
    const isOfHold = (mark: string): boolean => nameIn(mark) === hold.name
    const mark = markOf(hold)
    await this.#release([current], (each) => isOfHold(each) && each !== mark)
    await this.#release(
      this.#jobsOf(hold).filter((job) => job !== current && mayGo(job)),
      isOfHold,
    )
  }

  /** Takes marks off the jobs, and removes those that nobody else has asked for. */
  async #release(jobs: Job[], isOver: (mark: string) => boolean): Promise<void> {
    const changed = jobs.filter(({ record }) => record.holds?.some(isOver))
    if (changed.length === 0) return
    for (const { record } of changed) {
      const holds = record.holds?.filter((mark) => !isOver(mark))
      record.holds = holds?.length ? holds : undefined
    }
    const unwanted = changed.filter(({ record }) => record.by === 'hold' && record.holds === undefined)
    await (unwanted.length > 0 ? this.#daemon.removeJobs(unwanted) : this.#daemon.jobs.storeOrRetry())
  }

  #warn(thrown: unknown, hold?: Hold): string {
    const { code, message } = asTensorSwapError(thrown)
    this.#log('warning', message, { code, hold: hold?.name })
    return message
  }
}
