import { TensorSwapError } from '../errors.js'
import { isOriginName, parseOriginName } from '../peer/backend/inputs.js'
import { RecordFile } from '../store/record-file.js'
import { RetriedTask } from '../store/retried-task.js'
import { isWithin } from './disk/measure.js'
import type { Job } from './job.js'
import { type JobRecord, placeOf, readHoldings } from './lists.js'
import type { Log } from './log.js'

/** Until it has been downloaded or hashed, a model has no root, and only its name at the origin or its path to go by. */
function isOf({ root, name, path }: JobRecord, model: string): boolean {
  if (name === undefined || !isOriginName(model)) return root === model || path === model
  const [held, asked] = [name, model].map(parseOriginName)
  return held.repo === asked.repo && held.revision === asked.revision
}

/** A daemon's jobs, oldest first, and the file that a restart reads them from. */
export class JobList {
  readonly #jobs = new Set<Job>()
  readonly #file: RecordFile
  readonly #storing: RetriedTask

  constructor(path: string, log: Log) {
    this.#file = new RecordFile(path)
    this.#storing = new RetriedTask(
      () => this.store(),
      ({ code, message }) => log('warning', `${message}; it is tried again later`, { code }),
    )
  }

  get all(): Job[] {
    return [...this.#jobs]
  }

  has(job: Job): boolean {
    return this.#jobs.has(job)
  }

  add(job: Job): Job {
    this.#jobs.add(job)
    return job
  }

  moveToEnd(job: Job): void {
    if (this.#jobs.delete(job)) this.#jobs.add(job)
  }

  /** The jobs of a root, a path, or an `hf://` or `s3://` name. */
  of(model: string): Job[] {
    return this.all.filter(({ record }) => isOf(record, model))
  }

  /** Whether a job serves that snapshot of a Hub cache, or has yet to finish filling it or copying out of it. */
  need(snapshot: string): boolean {
    return this.all.some(
      ({ record: { path, snapshots, wasHeld }, state }) =>
        isWithin(path, snapshot) || (!wasHeld && state !== 'failed' && snapshots?.includes(snapshot)),
    )
  }

  /** The earlier jobs that this one takes the place of. */
  replacedBy(job: Job): Job[] {
    return this.before(job).filter(({ record }) => placeOf(record) === placeOf(job.record))
  }

  before(job: Job): Job[] {
    const { all } = this
    return all.slice(0, Math.max(0, all.indexOf(job)))
  }

  /** The error for a model that has no job. For a repo, it names the revisions that have one. */
  notHeld(model: string): TensorSwapError {
    const repo = isOriginName(model) ? parseOriginName(model).repo : undefined
    const names = this.all.flatMap(({ record: { name } }) =>
      name && parseOriginName(name).repo === repo ? [name] : [],
    )
    const advice = names.length > 0 ? `it holds ${[...new Set(names)].join(', ')}` : 'see tensorswap status'
    return new TensorSwapError('NOT_FOUND', `the daemon does not hold ${model}; ${advice}`)
  }

  /** Takes the jobs off the list at once, and stops them. The caller stores the list. */
  async drop(jobs: Job[], reason: TensorSwapError): Promise<void> {
    for (const job of jobs) this.#jobs.delete(job)
    await Promise.all(jobs.map((job) => job.stop(reason)))
  }

  read(modelsFolder: string): Promise<JobRecord[]> {
    return readHoldings(this.#file, modelsFolder)
  }

  store(): Promise<void> {
    return this.#file.store(() => ({ holdings: this.all.map(({ record }) => record) }))
  }

  /** `store` for a change that a restart could work out again. A failure is logged and retried, and stops nothing. */
  storeOrRetry(): Promise<void> {
    return this.#storing.run()
  }

  /** Stops the jobs, and leaves them on the list for the next start. */
  async stop(reason: TensorSwapError): Promise<void> {
    await Promise.allSettled(this.all.map((job) => job.stop(reason)))
    if (this.#storing.isOverdue) await this.#storing.run()
    await this.#storing.stop()
    await this.#file.settled()
  }
}
