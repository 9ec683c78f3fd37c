import { asTensorSwapError, type TensorSwapError } from '../errors.js'

const FIRST_RETRY_MS = 500
const LAST_RETRY_MS = 60_000

/** Work whose failure must stop nothing, such as a clean-up. It is tried again, ever less often, until it is done. */
export class RetriedTask {
  readonly #work: () => Promise<unknown>
  readonly #onFailure: (error: TensorSwapError) => void
  #running: Promise<void> = Promise.resolve()
  #timer: NodeJS.Timeout | undefined
  #retryMs = FIRST_RETRY_MS
  #lastCode: string | undefined
  #isStopped = false

  /** `work` throws, or resolves to false, while some is left to do. `onFailure` is not told of a repeated error code. */
  constructor(work: () => Promise<unknown>, onFailure: (error: TensorSwapError) => void) {
    this.#work = work
    this.#onFailure = onFailure
  }

  get isOverdue(): boolean {
    return this.#timer !== undefined
  }

  /** Makes an attempt, after any that is under way. It never rejects. */
  run(): Promise<void> {
    this.#running = this.#running.then(() => this.#attempt())
    return this.#running
  }

  /** Resolves once no attempt is under way. */
  idle(): Promise<void> {
    return this.#running
  }

  async stop(): Promise<void> {
    this.#isStopped = true
    clearTimeout(this.#timer)
    await this.#running
  }

  async #attempt(): Promise<void> {
    if (this.#isStopped) return
    let isDone = false
    try {
      isDone = (await this.#work()) !== false
      this.#lastCode = undefined
    } catch (thrown) {
      const error = asTensorSwapError(thrown)
      if (error.code !== this.#lastCode && !this.#isStopped) this.#onFailure(error)
      this.#lastCode = error.code
    }
    clearTimeout(this.#timer)
    this.#timer = isDone || this.#isStopped ? undefined : setTimeout(() => void this.run(), this.#retryMs).unref()
    this.#retryMs = isDone ? FIRST_RETRY_MS : Math.min(2 * this.#retryMs, LAST_RETRY_MS)
  }
}
