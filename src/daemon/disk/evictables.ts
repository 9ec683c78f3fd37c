// The pulls that the disk cap may evict: which there are, which are being read, and in what order they were last used.
import { join } from 'node:path'
import type { Log } from '../log.js'
import { UseOrder } from './use-order.js'

/** A pull, as the cap sees it. */
export interface Evictable {
  /** It must be the same after a restart. */
  id: string
  name: string
  repo: string
  commit: string
  /** Its snapshot. */
  dir: string
  /** The files that the daemon has written for it, partial ones included. They need not exist. */
  paths(): string[]
  isBusy(): boolean
  /** It is called in the same tick as the last `isBusy`. */
  evict(): Promise<void>
}

export class Evictables {
  readonly #pulls = new Map<string, Evictable>()
  /** How many requests are reading each pull. */
  readonly #readers = new Map<string, number>()
  readonly #order: UseOrder

  constructor(folder: string, log: Log) {
    this.#order = new UseOrder(join(folder, 'use-order.json'), log)
  }

  /** The least recently used comes first. */
  get all(): Evictable[] {
    return this.#order.sorted([...this.#pulls.values()])
  }

  get paths(): string[] {
    return [...this.#pulls.values()].flatMap((pull) => pull.paths())
  }

  start(): Promise<void> {
    return this.#order.start((id) => this.#pulls.has(id))
  }

  stop(): Promise<void> {
    return this.#order.stop()
  }

  get(id: string): Evictable | undefined {
    return this.#pulls.get(id)
  }

  /** Gives what to call if the pull is removed other than by eviction. */
  register(pull: Evictable): () => void {
    this.#pulls.set(pull.id, pull)
    return () => this.unregister(pull)
  }

  unregister(pull: Evictable): void {
    if (this.#pulls.get(pull.id) !== pull) return
    this.#pulls.delete(pull.id)
    this.#order.forget(pull.id)
  }

  isInUse(pull: Evictable): boolean {
    return this.#readers.has(pull.id) || pull.isBusy()
  }

  touch(id: string): void {
    if (this.#pulls.has(id)) this.#order.touch(id)
  }

  /** Keeps the pull from being evicted until the result is called. */
  use(id: string): () => void {
    const count = (change: number): void => {
      const readers = (this.#readers.get(id) ?? 0) + change
      if (readers > 0) this.#readers.set(id, readers)
      else this.#readers.delete(id)
      this.touch(id)
    }
    let hasEnded = false
    count(1)
    return () => {
      if (!hasEnded) count(-1)
      hasEnded = true
    }
  }
}
