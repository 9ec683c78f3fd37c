import { RetriedTask } from '../store/retried-task.js'
import type { FollowerFolder } from './follower-folder.js'
import { type FetchedVersion, TURN_MS } from './version-fetch.js'

/** How long after `current` has moved the other followers may still want the delta from this follower. */
const PASS_ON_MS = 2 * TURN_MS

export interface RetentionOptions {
  keep: number
  /** The version that the consumer has, which stays whatever `keep` says. */
  inUse(): number | undefined
  /** Called once these are no longer served, and before they are deleted. */
  onDropped(numbers: number[]): void
  onWarning(message: string): void
}

/**
 * The versions that a follower serves, and the pruning of those that it no longer keeps. No failure here ends a follow.
 */
export class Retention {
  readonly served = new Map<number, FetchedVersion>()
  /** A kept version whose files are being checked so that it can be served. It stays meanwhile. */
  checking: number | undefined
  readonly #folder: FollowerFolder
  readonly #options: RetentionOptions
  readonly #pruning = new RetriedTask(
    () => this.#prune(),
    (error) => this.#options.onWarning(`${error.message}; it is tried again later`),
  )
  #passOnUntil = 0

  constructor(folder: FollowerFolder, options: RetentionOptions) {
    this.#folder = folder
    this.#options = options
  }

  /** Deletes surplus versions. It also stores the folder's state, which repairs a failed store. It never rejects. */
  prune(): Promise<void> {
    return this.#pruning.run()
  }

  /**
   * Call it before a version is fetched. What is left of earlier versions and their fetches goes first, to make room.
   */
  makeRoomFor(number: number): Promise<void> {
    const { unfinished = 0, current = 0 } = this.#folder
    this.#folder.unfinished = Math.max(number, unfinished)
    this.#passOnUntil = 0
    const isAbandoned = unfinished > current && unfinished < number
    return isAbandoned || this.#pruning.isOverdue ? this.prune() : this.#pruning.idle()
  }

  /** Call it once `current` has moved. */
  switched(): void {
    this.#passOnUntil = performance.now() + PASS_ON_MS
  }

  async close(): Promise<void> {
    await this.#pruning.idle()
    const fetched = [...this.served.values()]
    this.served.clear()
    await Promise.allSettled(fetched.map(({ model }) => model.close()))
    // Whatever had an old version open has most likely let go of it by now.
    if (this.#pruning.isOverdue) await this.prune()
    await this.#pruning.stop()
  }

  /** Resolves to whether nothing is left to delete. */
  async #prune(): Promise<boolean> {
    const { keep, inUse, onDropped } = this.#options
    const numbers = this.#folder.versions.map(({ number }) => number)
    const staying = [inUse(), this.#folder.current, this.#folder.pinned, this.checking]
    const surplus = numbers.slice(0, -keep).filter((number) => !staying.includes(number))
    const models = surplus.map((number) => this.served.get(number)?.model)
    for (const number of surplus) this.served.delete(number)
    if (surplus.length > 0) onDropped(surplus)
    await Promise.all(models.map((model) => model?.close()))
    const areBasesClosed = await this.#closeBases(numbers.filter((number) => !surplus.includes(number)))
    return (await this.#folder.tidy(surplus)) && areBasesClosed
  }

  /** A deleted file takes its space for as long as it is open. Resolves to whether no such base is left. */
  async #closeBases(kept: number[]): Promise<boolean> {
    let isDone = true
    for (const [number, fetched] of this.served) {
      if (fetched.base === undefined || kept.includes(fetched.base.number)) continue
      if (number === this.#folder.current && performance.now() < this.#passOnUntil) isDone = false
      else {
        await fetched.base.drop()
        fetched.base = undefined
      }
    }
    return isDone
  }
}
