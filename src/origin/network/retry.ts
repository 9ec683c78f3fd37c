// When to ask an origin again, and when to give up. A try that makes progress starts the count and the back-off over,
// and the origin may name the wait. p-retry can do neither.
import { setTimeout as sleep } from 'node:timers/promises'
import { TensorSwapError, throwIfAborted } from '../../errors.js'

const TRIES = 5
const FIRST_RETRY_MS = 250
/** An origin that limits its clients and names no wait is given longer than one that has failed. */
const FIRST_LIMITED_RETRY_MS = 1000
/** The Hub counts requests in windows of five minutes. */
const MAX_RETRY_AFTER_MS = 330_000
const TELL_OF_WAIT_MS = 3000

export interface RetryOptions {
  signal: AbortSignal
  /** How many tries in a row may fail without progress. */
  tries?: number
  onWarning(message: string): void
}

/** The origin is out of reach. The request is worth another try, and the team or the cache may be asked instead. */
export class TransientError extends TensorSwapError {
  readonly afterMs: number

  constructor(message: string, afterMs = 0) {
    super('UNREACHABLE', message)
    this.afterMs = afterMs
  }
}

/** The origin asks for fewer requests, so every request to it should wait. */
export class RateLimitError extends TransientError {}

/** A certificate or a proxy is in the way. The origin is out of reach, and another try would fail in the same way. */
export class BlockedError extends TransientError {
  override readonly retryable = false
}

/** The origin asks for a longer wait than a user would sit through. The caller may come back later. */
class LongWaitError extends TransientError {}

const inSeconds = (ms: number): string => `${Math.ceil(ms / 1000)} s`

function checkBearable({ message }: TransientError, waitMs: number): void {
  if (waitMs > MAX_RETRY_AFTER_MS) throw new LongWaitError(`${message}, and asks for a wait of ${inSeconds(waitMs)}`)
}

function pause(ms: number, signal: AbortSignal): Promise<void> {
  return sleep(ms, undefined, { signal }).catch(() => throwIfAborted(signal))
}

/** The wait that an origin has asked for, which holds back all the requests that share it. */
export class SharedWait {
  #until = 0
  #hasWarned = false
  #cause: TransientError | undefined

  /** Returns whether the user is yet to be told of this wait. */
  extend(cause: TransientError, waitMs: number): boolean {
    const now = performance.now()
    const hadWarned = this.#hasWarned && now < this.#until
    this.#hasWarned = hadWarned || waitMs >= TELL_OF_WAIT_MS
    this.#until = Math.max(this.#until, now + waitMs)
    this.#cause = cause
    return !hadWarned
  }

  /** Resolves once no wait is in force. */
  async over(signal: AbortSignal): Promise<void> {
    while (this.#cause !== undefined && performance.now() < this.#until) {
      const leftMs = this.#until - performance.now()
      checkBearable(this.#cause, leftMs)
      await pause(Math.ceil(leftMs), signal)
    }
  }
}

/** The tries of one request or read. */
export class Retries {
  readonly #options: RetryOptions
  readonly #shared: SharedWait | undefined
  #failures = 0

  constructor(options: RetryOptions, shared?: SharedWait) {
    this.#options = options
    this.#shared = shared
  }

  /** Whether one more failure without progress is final. */
  get isLastTry(): boolean {
    return this.#failures + 1 >= (this.#options.tries ?? TRIES)
  }

  onProgress(): void {
    this.#failures = 0
  }

  /** Waits until the next try is due, or throws if there is to be none. */
  async after(error: unknown): Promise<void> {
    const { signal, onWarning } = this.#options
    throwIfAborted(signal)
    if (!(error instanceof TransientError && error.retryable) || error instanceof LongWaitError) throw error
    const isLimit = error instanceof RateLimitError
    const waitMs = Math.max(error.afterMs, (isLimit ? FIRST_LIMITED_RETRY_MS : FIRST_RETRY_MS) * 2 ** this.#failures)
    const isNews = isLimit && this.#shared ? this.#shared.extend(error, waitMs) : true
    checkBearable(error, waitMs)
    if (this.isLastTry) throw error
    this.#failures++
    if (isNews && waitMs >= TELL_OF_WAIT_MS) onWarning(`${error.message}; trying again in ${inSeconds(waitMs)}`)
    await pause(waitMs, signal)
  }
}

/** Tries again after each `TransientError`. A try that raises `reached` has made progress. */
export async function retrying<Result>(
  options: RetryOptions,
  action: () => Promise<Result>,
  reached = () => 0,
): Promise<Result> {
  const retries = new Retries(options)
  for (let furthest = reached(); ; furthest = Math.max(furthest, reached())) {
    try {
      return await action()
    } catch (error) {
      if (reached() > furthest) retries.onProgress()
      await retries.after(error)
    }
  }
}
