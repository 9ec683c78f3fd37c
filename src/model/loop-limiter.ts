import { abortError, TensorSwapError } from '../errors.js'
import { Heap } from '../exchange/heap.js'
import { spelledDuration } from '../session/peer-errors.js'

const QUEUED_PER_RUNNING = 16

interface Waiter {
  priority: number
  arrival: number
  admit(): void
}

/** Caps how many loops run at once. Further ones wait their turn, by priority. */
export class LoopLimiter {
  active = 0
  readonly #limit: number
  readonly #timeoutMs: number
  readonly #queue = new Heap<Waiter>((a, b) => b.priority - a.priority || a.arrival - b.arrival)
  #arrivals = 0
  #movedAt = 0

  constructor(limit: number, timeoutMs: number) {
    this.#limit = limit
    this.#timeoutMs = timeoutMs
  }

  get queued(): number {
    return this.#queue.size
  }

  /** Reports that a running loop has made progress, which restarts the timeout of the queued ones. */
  noteProgress(): void {
    this.#movedAt = performance.now()
  }

  /** Resolves when the loop may run. The caller must then call `leave` when the loop ends. */
  async enter(priority: number, signal: AbortSignal): Promise<void> {
    if (this.active < this.#limit) {
      this.active++
      return
    }
    const full = `the limit of ${this.#limit} on running streams is reached`
    if (this.queued >= this.#limit * QUEUED_PER_RUNNING) {
      throw new TensorSwapError('QUEUE_FULL', `${full} and ${this.queued} are queued; end some, or raise maxStreams`)
    }
    const { promise, resolve, reject } = Promise.withResolvers<void>()
    const waiter = { priority, arrival: this.#arrivals++, admit: resolve }
    const giveUp = (error: TensorSwapError): void => {
      if (this.#queue.delete(waiter)) reject(error)
    }
    const check = (): void => {
      const leftMs = this.#movedAt + this.#timeoutMs - performance.now()
      if (leftMs > 0) timer = setTimeout(check, leftMs)
      else
        giveUp(
          new TensorSwapError(
            'TIMEOUT',
            `${full}, and none has moved for ${spelledDuration(this.#timeoutMs)}; end some, or raise maxStreams`,
          ),
        )
    }
    let timer = setTimeout(check, this.#timeoutMs)
    this.#queue.add(waiter)
    signal.addEventListener('abort', () => giveUp(abortError(signal)))
    await promise.finally(() => clearTimeout(timer))
  }

  leave(): void {
    this.noteProgress()
    const next = this.#queue.first
    if (next === undefined) this.active--
    else if (this.#queue.delete(next)) next.admit()
  }
}
