import type { CID } from 'multiformats/cid'
import { abortError, type TensorSwapError, throwIfAborted } from '../errors.js'
import { type PeerErrors, spelledDuration } from '../session/peer-errors.js'

const TELL_OF_WAIT_MS = 3000

interface Waiter {
  waitedMs: number
  isQuiet: boolean
  settle(error?: TensorSwapError): void
}

/** What the wait needs of the local peer. */
export interface WaitingPeer {
  readonly settings: { readonly timeoutMs: number; readonly waitMs: number }
  warnOnce(topic: string, message: string): void
}

/** How the search for a first source stands. */
export interface SearchState {
  /** How much has come of the manifest, from the peer that has sent the most. */
  manifestBytes: number
  hasMetAnyone: boolean
  knowsAnyone: boolean
  isHopeless: boolean
}

/** The calls that wait for a model's first source. */
export class SourceWait {
  readonly #peer: WaitingPeer
  readonly #root: CID
  readonly #peerErrors: PeerErrors
  readonly #waiters = new Set<Waiter>()
  /** The most of the manifest that has ever come. A download that starts again is no progress until it passes this. */
  #manifestBytes = 0

  constructor(peer: WaitingPeer, root: CID, peerErrors: PeerErrors) {
    this.#peer = peer
    this.#root = root
    this.#peerErrors = peerErrors
  }

  get isAwaited(): boolean {
    return this.#waiters.size > 0
  }

  /** Unless `isQuiet`, a long wait brings a warning. */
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

  tick(elapsedMs: number, { manifestBytes, hasMetAnyone, knowsAnyone, isHopeless }: SearchState): void {
    const { timeoutMs, waitMs } = this.#peer.settings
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
        this.#peer.warnOnce(`waiting for ${this.#root}`, message)
      }
    }
  }
}
