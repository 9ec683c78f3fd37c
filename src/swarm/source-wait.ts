import type { CID } from 'multiformats/cid'
import { abortError, type TensorSwapError, throwIfAborted } from '../errors.js'
import type { Context } from '../peer/context.js'
import { type PeerErrors, spelledDuration } from '../session/peer-errors.js'

const TELL_OF_WAIT_MS = 3000

interface Waiter {
  waitedMs: number
  isQuiet: boolean
  settle(error?: TensorSwapError): void
}

/** How the search for a first source stands. */
export interface Outlook {
  /** The most of the manifest that any peer is sending. */
  manifestBytes: number
  hasMetAnyone: boolean
  knowsAnyone: boolean
  isHopeless: boolean
}

/** The calls that wait for a model's first source. */
export class SourceWait {
  readonly #context: Context
  readonly #root: CID
  readonly #peerErrors: PeerErrors
  readonly #waiters = new Set<Waiter>()
  /** Only going past it is progress. */
  #manifestBytes = 0

  constructor(context: Context, root: CID, peerErrors: PeerErrors) {
    this.#context = context
    this.#root = root
    this.#peerErrors = peerErrors
  }

  get isAwaited(): boolean {
    return this.#waiters.size > 0
  }

  /** A quiet one does not warn that it is waiting. */
  wait(signal: AbortSignal | undefined, isQuiet: boolean): Promise<void> {
    throwIfAborted(signal)
    return new Promise((resolve, reject) => {
      const onAbort = (): void => waiter.settle(abortError(signal as AbortSignal))
      const waiter: Waiter = {
        waitedMs: 0,
        isQuiet,
        settle: (error) => {
          this.#waiters.delete(waiter)
          signal?.removeEventListener('abort', onAbort)
          if (error === undefined) resolve()
          else reject(error)
        },
      }
      this.#waiters.add(waiter)
      signal?.addEventListener('abort', onAbort)
    })
  }

  settle(error?: TensorSwapError): void {
    for (const waiter of this.#waiters) waiter.settle(error)
  }

  tick(elapsedMs: number, { manifestBytes, hasMetAnyone, knowsAnyone, isHopeless }: Outlook): void {
    const { timeoutMs, waitMs } = this.#context.settings
    const hasProgressed = manifestBytes > this.#manifestBytes
    if (hasProgressed) this.#manifestBytes = manifestBytes
    const limitMs = hasMetAnyone ? Math.max(waitMs, timeoutMs) : waitMs
    const explain = (what: string): TensorSwapError => this.#peerErrors.explain(what, 'UNREACHABLE')
    for (const waiter of this.#waiters) {
      waiter.waitedMs = hasProgressed ? 0 : waiter.waitedMs + elapsedMs
      if (isHopeless) waiter.settle(explain(`no source for ${this.#root}`))
      else if (waiter.waitedMs >= limitMs) {
        const hint = knowsAnyone ? '' : '; no peer is known, so name one with --peer'
        waiter.settle(explain(`no source for ${this.#root} within ${spelledDuration(limitMs)}${hint}`))
      } else if (waiter.waitedMs >= TELL_OF_WAIT_MS && !hasMetAnyone && !waiter.isQuiet) {
        const { message } = explain(`waiting up to ${spelledDuration(limitMs)} for a source`)
        this.#context.warnOnce(`waiting for ${this.#root}`, message)
      }
    }
  }
}
