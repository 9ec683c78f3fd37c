import { badArgument } from '../arguments.js'
import { TensorSwapError, throwIfAborted } from '../errors.js'

/** The calls that are running on something that can be closed. Closing aborts them, and waits for them to end. */
export class Lifetime {
  readonly #ended = new AbortController()
  readonly #running = new Set<Promise<unknown>>()

  /** Makes a signal that aborts with the caller's, with this lifetime or with any of `others`, until it is released. */
  link(given: AbortSignal | undefined, ...others: AbortSignal[]): { signal: AbortSignal; release(): void } {
    if (given !== undefined && !(given instanceof AbortSignal)) throw badArgument('signal', 'an AbortSignal', given)
    const sources = [this.#ended.signal, given, ...others].filter((source) => source !== undefined)
    for (const source of sources) throwIfAborted(source)
    const linked = new AbortController()
    const releases = sources.map((source) => follow(source, linked))
    return {
      signal: linked.signal,
      release: () => {
        for (const release of releases) release()
      },
    }
  }

  async run<Result>(given: AbortSignal | undefined, call: (signal: AbortSignal) => Promise<Result>): Promise<Result> {
    const { signal, release } = this.link(given)
    const running = (async () => call(signal))()
    this.#running.add(running)
    try {
      return await running
    } finally {
      this.#running.delete(running)
      release()
    }
  }

  /** Fails the running calls, and all later ones, with this error. */
  abort(error: TensorSwapError): void {
    this.#ended.abort(error)
  }

  async end(message: string): Promise<void> {
    this.abort(new TensorSwapError('CLOSED', message))
    await Promise.allSettled(this.#running)
  }
}

const followers = new WeakMap<AbortSignal, Set<AbortController>>()

function abortFollowers(this: AbortSignal): void {
  for (const follower of followers.get(this) ?? []) follower.abort(this.reason)
}

/**
 * All followers of a signal share one listener, because Node searches a signal's listeners each time one is added, and
 * warns past ten. The listener is removed with the last follower, because Node 20 never frees a signal from
 * `AbortSignal.any` that has one.
 */
function follow(signal: AbortSignal, follower: AbortController): () => void {
  const set = followers.get(signal) ?? new Set()
  followers.set(signal, set)
  if (set.size === 0) signal.addEventListener('abort', abortFollowers)
  set.add(follower)
  return () => {
    if (set.delete(follower) && set.size === 0) signal.removeEventListener('abort', abortFollowers)
  }
}
