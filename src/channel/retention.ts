import { RetriedTask } from '../store/retried-task.js'
import type { Shelf } from './shelf.js'
import { type Staged, TURN_MS } from './staging.js'

/** How long after a switch the other followers may still want the delta from this one. */
const PASS_ON_MS = 2 * TURN_MS

export interface RetentionOptions {
  keep: number
  /** The version that the consumer has, which stays whatever `keep` says. */
  inUse(): number | undefined
  /** Called once these are no longer served, and before they are deleted. */
  onDropped(numbers: number[]): void
  onWarning(message: string): void
}

/** The versions that a follower serves, and the pruning of those that it no longer keeps. No failure here ends a follow. */
export class Retention {
  readonly served = new Map<number, Staged>()
  readonly #shelf: Shelf
  readonly #options: RetentionOptions
  readonly #pruning = new RetriedTask(
    () => this.#prune(),
    (error) => this.#options.onWarning(`${error.message}; it is tried again later`),
  )
  #passOnUntil = 0

  constructor(shelf: Shelf, options: RetentionOptions) {
    this.#shelf = shelf
    this.#options = options
  }

  /** It also stores the shelf's state, and so makes up for a store that has failed. It never rejects. */
  prune(): Promise<void> {
    return this.#pruning.run()
  }

  /** Call it before a version is fetched. What is left of earlier versions and their fetches goes first, to make room. */
  makeRoomFor(number: number): Promise<void> {
    const { unfinished = 0, current = 0 } = this.#shelf
    this.#shelf.unfinished = Math.max(number, unfinished)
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
    const staged = [...this.served.values()]
    this.served.clear()
    await Promise.allSettled(staged.map(({ model }) => model.close()))
    // Whatever had an old version open has most likely let go of it by now.
    if (this.#pruning.isOverdue) await this.prune()
    await this.#pruning.stop()
  }

  /** Resolves to whether nothing is left to delete. */
  async #prune(): Promise<boolean> {
    const { keep, inUse, onDropped } = this.#options
    const numbers = this.#shelf.versions.map(({ number }) => number)
    const surplus = numbers.slice(0, -keep).filter((number) => number !== inUse() && number !== this.#shelf.current)
    const models = surplus.map((number) => this.served.get(number)?.model)
    for (const number of surplus) this.served.delete(number)
    if (surplus.length > 0) onDropped(surplus)
    await Promise.all(models.map((model) => model?.close()))
    const areBasesClosed = await this.#closeBases(numbers.filter((number) => !surplus.includes(number)))
    return (await this.#shelf.tidy(surplus)) && areBasesClosed
  }

  /** A deleted file takes its space for as long as it is open. Resolves to whether no such base is left. */
  async #closeBases(kept: number[]): Promise<boolean> {
    let isDone = true
    for (const [number, staged] of this.served) {
      if (staged.base === undefined || kept.includes(staged.base.number)) continue
      if (number === this.#shelf.current && performance.now() < this.#passOnUntil) isDone = false
      else {
        await staged.base.drop()
        staged.base = undefined
      }
    }
    return isDone
  }
}
