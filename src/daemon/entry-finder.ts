// Keeps what a daemon holds in the team's catalog, also where it was added by a ticket, by a path or in part.
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf } from '../errors.js'
import type { Backend } from '../peer/backend/backend.js'
import type { Job } from './job.js'
import type { JobList } from './job-list.js'
import { takenBy } from './orders.js'

/** An add waits this long for a member's entries. Those that come later are still taken. */
const ADD_WAITS_MS = 1000
/** Fewer than a job keeps, so that they never push out the entry that it was added with. */
const MAX_ADOPTED = 12

/** Gives a daemon's jobs the entries that the team has for their roots, whether the job or the entry comes first. */
export class EntryFinder {
  readonly #peer: Backend
  readonly #jobs: JobList
  readonly #asking = new Set<Job>()
  #restored = new WeakSet<Job>()

  constructor(peer: Backend, jobs: JobList) {
    this.#peer = peer
    this.#jobs = jobs
  }

  /** Call it once the stored jobs have been made. */
  start(): void {
    this.#restored = new WeakSet(this.#jobs.all)
    this.#peer.repos.onListed((isNamed) => {
      for (const job of this.#jobs.all) {
        const { root, entries } = job.record
        if (root === undefined || entries !== undefined || this.#asking.has(job)) continue
        if (job.state === 'held' && isNamed(root)) void this.#find(job)
      }
    })
  }

  /** Call it when a job is held, before the jobs that it replaces are dropped: it takes over their entries. */
  async held(job: Job): Promise<void> {
    const { order, entries } = job.record
    const isRestored = this.#restored.has(job)
    if (isRestored && entries !== undefined) return
    const ticket = order.kind === 'fetch' && !isRestored ? order.model : undefined
    await Promise.race([this.#find(job, ticket), sleep(ADD_WAITS_MS, undefined, { ref: false })])
  }

  async #find(job: Job, ticket?: string): Promise<void> {
    const { root, order, path } = job.record
    if (root === undefined) return
    this.#asking.add(job)
    try {
      const entries = await this.#peer.repos.entriesFor(root, takenBy(order), MAX_ADOPTED, ticket)
      if (!this.#jobs.has(job) || job.state !== 'held' || job.record.root !== root) return
      const adopted = entries.toReversed().filter((entry) => job.adopt(entry))
      if (adopted.length > 0) await Promise.all([job.list(), this.#jobs.storeOrRetry()])
    } catch (error) {
      this.#peer.settings.onWarning(`cannot keep the Hub name of ${path}: ${messageOf(error)}`)
    } finally {
      this.#asking.delete(job)
    }
  }
}
