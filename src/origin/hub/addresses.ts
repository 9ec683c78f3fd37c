// Where the files of a commit are served from. The Hub limits requests to `resolve`, which redirects to a signed
// address, so each file's is asked for once and used while it lasts.
import { LRUCache } from 'lru-cache'
import { abortError, throwIfAborted } from '../../errors.js'
import { type Arrival, serverTime } from './request.js'

/** Far more files than are read at once. A signed address is over 1 KB long. */
const MAX_ADDRESSES = 1024
/** An address is renewed this long before it expires, or with a tenth of its life left if that is less. */
const RENEW_EARLY_MS = 60_000

/** When a signed address expires, as CloudFront and S3 each write it. It is NaN if the address does not say. */
function expiryOf({ searchParams: query }: URL): number {
  if (query.has('Expires')) return 1000 * Number(query.get('Expires'))
  const signedAt = query.get('X-Amz-Date')?.replace(/^(....)(..)(..)T(..)(..)/, '$1-$2-$3T$4:$5:') ?? ''
  return Date.parse(signedAt) + 1000 * Number(query.get('X-Amz-Expires'))
}

/** An address with no believable expiry is used until it is refused. */
function usableMs({ url, headers }: Arrival): number {
  const lifeMs = expiryOf(url) - serverTime(headers)
  return lifeMs > 0 ? lifeMs - Math.min(RENEW_EARLY_MS, lifeMs / 10) : Number.POSITIVE_INFINITY
}

function unlessAborted(promise: Promise<void>, signal: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    throwIfAborted(signal)
    const abort = () => reject(abortError(signal))
    signal.addEventListener('abort', abort)
    promise.then(resolve, reject).finally(() => signal.removeEventListener('abort', abort))
  })
}

export class Addresses {
  readonly #known = new LRUCache<string, { url: URL; renewAt: number }>({ max: MAX_ADDRESSES })
  readonly #lookUps = new Map<string, Promise<void>>()

  /**
   * Returns a file's address, and calls `lookUp` only if no other read is doing so. The reads that wait share that
   * one's failure. If it is aborted instead, one of them takes over. Only the caller of `lookUp` gets its answer.
   */
  async of(path: string, signal: AbortSignal, lookUp: () => Promise<Arrival>): Promise<Omit<Arrival, 'headers'>> {
    for (let other = this.#lookUps.get(path); other !== undefined; other = this.#lookUps.get(path))
      await unlessAborted(other, signal)
    const known = this.#known.get(path)
    if (known !== undefined && performance.now() < known.renewAt) return { url: known.url, answer: undefined }
    const arriving = lookUp()
      .then((arrival) => {
        this.#known.set(path, { url: arrival.url, renewAt: performance.now() + usableMs(arrival) })
        return arrival
      })
      .finally(() => this.#lookUps.delete(path))
    const shared = arriving.then(
      () => {},
      (error) => (signal.aborted ? undefined : Promise.reject(error)),
    )
    // The failure is thrown below, and there may be no other read to take it from here.
    shared.catch(() => {})
    this.#lookUps.set(path, shared)
    return arriving
  }

  /** Another read may have renewed the address already, and the new one is then kept. */
  forget(path: string, url: URL): void {
    if (this.#known.get(path)?.url === url) this.#known.delete(path)
  }
}
