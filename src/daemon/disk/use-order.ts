import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError } from '../../errors.js'
import { RecordFile } from '../../store/record-file.js'
import type { Log } from '../log.js'

/** A busy mirror changes the order with every request, and each write is synced. */
const BETWEEN_WRITES_MS = 250

/** The order in which pulls were last used. It is stored as a list, so no clock takes part. */
export class UseOrder {
  readonly #file: RecordFile
  readonly #log: Log
  /** The least recently used comes first. */
  #ids = new Set<string>()
  #latest: string | undefined
  #isRunning = false
  #isWriteDue = false
  #writes: Promise<unknown> = Promise.resolve()
  #hasWarned = false

  constructor(path: string, log: Log) {
    this.#file = new RecordFile(path)
    this.#log = log
  }

  /** A list that is lost or damaged only makes the next evictions less well chosen. */
  async start(exists: (id: string) => boolean): Promise<void> {
    const { used } = (await this.#file.read().catch((error) => this.#warn(error))) ?? {}
    const stored = Array.isArray(used) ? used.filter((id) => exists(id) && !this.#ids.has(id)) : []
    const hasChanged = this.#ids.size > 0
    this.#ids = new Set([...stored, ...this.#ids])
    this.#isRunning = true
    if (hasChanged) this.#storeSoon()
  }

  touch(id: string): void {
    if (this.#latest === id) return
    this.#latest = id
    this.#ids.delete(id)
    this.#ids.add(id)
    this.#storeSoon()
  }

  forget(id: string): void {
    if (this.#latest === id) this.#latest = undefined
    if (this.#ids.delete(id)) this.#storeSoon()
  }

  /** The least recently used first, after those that have never been used. */
  sorted<Item extends { id: string }>(items: Item[]): Item[] {
    const places = new Map([...this.#ids].map((id, place) => [id, place]))
    return items.toSorted((a, b) => (places.get(a.id) ?? -1) - (places.get(b.id) ?? -1))
  }

  async stop(): Promise<void> {
    this.#isRunning = false
    await (this.#isWriteDue ? this.#write() : this.#file.settled())
  }

  #storeSoon(): void {
    if (!this.#isRunning || this.#isWriteDue) return
    this.#isWriteDue = true
    this.#writes = this.#writes.then(async () => {
      if (this.#isRunning) await this.#write()
      await sleep(BETWEEN_WRITES_MS, undefined, { ref: false })
    })
  }

  #write(): Promise<void> {
    this.#isWriteDue = false
    return this.#file.store(() => ({ used: [...this.#ids] })).catch((error) => this.#warn(error))
  }

  #warn(thrown: unknown): undefined {
    const { code, message } = asTensorSwapError(thrown)
    if (!this.#hasWarned) this.#log('warning', `${message}; pulls may be evicted in another order`, { code })
    this.#hasWarned = true
  }
}
