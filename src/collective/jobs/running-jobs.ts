import type { Frame } from '../frame.js'
import { type JobOutcome, type JobPool, runJob, type SliceJob } from './slice-job.js'

/** One reduction's jobs. They run in the pool if there is one, and otherwise at once. */
export class RunningJobs {
  readonly #pool: JobPool | undefined
  /** By ticket: the frames that a job in the pool reads or writes. */
  readonly #running = new Map<number, Frame[]>()

  constructor(pool: JobPool | undefined) {
    this.#pool = pool
  }

  get isIdle(): boolean {
    return this.#running.size === 0
  }

  /** Takes the frames' references, and keeps them until `done` has returned or the job is cancelled. */
  run(job: SliceJob, frames: Frame[], done: (outcome: JobOutcome) => void): void {
    const finish = (outcome: JobOutcome): void => {
      try {
        done(outcome)
      } finally {
        for (const frame of frames) frame.release()
      }
    }
    if (this.#pool === undefined) {
      finish(runJob(job))
      return
    }
    const ticket = this.#pool.run(job, (outcome) => this.#running.delete(ticket) && finish(outcome))
    this.#running.set(ticket, frames)
  }

  /** Once it returns, no job touches a tensor or a frame. */
  cancel(): void {
    if (this.isIdle) return
    this.#pool?.cancel([...this.#running.keys()])
    for (const frames of this.#running.values()) for (const frame of frames) frame.release()
    this.#running.clear()
  }
}
