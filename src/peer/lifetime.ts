import { TensorSwapError, throwIfAborted } from '../errors.js'
import { badArgument } from './settings.js'

/** The calls that are running on something that can be closed. Closing aborts them, and waits for them to end. */
export class Lifetime {
  readonly #ended = new AbortController()
  readonly #running = new Set<Promise<unknown>>()

  /** A signal that follows both the caller's and this lifetime, until it is released. */
  link(given: AbortSignal | undefined): { signal: AbortSignal; release(): void } {
    if (given !== undefined && !(given instanceof AbortSignal)) throw badArgument('signal', 'an AbortSignal', given)
    throwIfAborted(this.#ended.signal)
    throwIfAborted(given)
    const linked = new AbortController()
    const follow = (signal: AbortSignal | undefined): (() => void) => {
      if (signal === undefined) return () => {}
      const followers = followersOf(signal).add(linked)
      return () => followers.delete(linked)
    }
    const releases = [follow(this.#ended.signal), follow(given)]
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

  async end(message: string): Promise<void> {
    this.#ended.abort(new TensorSwapError('CLOSED', message))
    await Promise.allSettled(this.#running)
  }
}

const followers = new WeakMap<AbortSignal, Set<AbortController>>()

/** One listener a signal: Node searches a signal's listeners each time one is added, and warns past ten. */
function followersOf(signal: AbortSignal): Set<AbortController> {
  const known = followers.get(signal)
  if (known !== undefined) return known
  const set = new Set<AbortController>()
  followers.set(signal, set)
  signal.addEventListener('abort', () => {
    for (const follower of set) follower.abort(signal.reason)
  })
  return set
}
