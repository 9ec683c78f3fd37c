// One blob on its way into a pull. It tries one source after another, and no client's going ends it.
import { setMaxListeners } from 'node:events'
import { asTensorSwapError, type ErrorCode, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { type CatalogEntry, offerKey, pathsInRoot, pathsOffered } from '../../team/catalog-entry.js'
import { isNoRoute } from '../fetch/membership.js'
import { fromTeam } from './from-team.js'
import type { PullingPeer, Transfer, TransferRequest } from './transfer.js'

/** No other source would fare better. */
const LOCAL_CODES = new Set<ErrorCode>(['DISK_FULL', 'PERMISSION_DENIED', 'IO_ERROR', 'CLOSED'])

export interface Sources {
  repo: string
  /** The entries that were last looked up. */
  entries: CatalogEntry[]
  askTeam(): Promise<CatalogEntry[]>
  /** Undefined if the Hub may not be asked. */
  fromHub: ((request: TransferRequest) => Promise<Transfer>) | undefined
  /** The error for a file that has no source. */
  refusal(): TensorSwapError
  onEntry(entry: CatalogEntry): void
}

const offered = new WeakMap<CatalogEntry, Set<string>>()

export function offers(entry: CatalogEntry, path: string): boolean {
  if (!offered.has(entry)) offered.set(entry, pathsOffered(entry))
  return offered.get(entry)?.has(path) === true
}

/**
 * An add's root lasts, so it comes before a pull's. The rest of an add follows, so the smallest is taken. Of pulls, the
 * largest is the one that most members end with.
 */
function bestFirst(a: CatalogEntry, b: CatalogEntry): number {
  const rank = (entry: CatalogEntry): number => pathsInRoot(entry).length * (entry.isPulled ? -1 : 1)
  return Number(a.isPulled === true) - Number(b.isPulled === true) || rank(a) - rank(b)
}

export function bestOffer(entries: CatalogEntry[], path: string): CatalogEntry | undefined {
  return entries.filter((entry) => offers(entry, path)).sort(bestFirst)[0]
}

export class Arrival {
  doneBytes = 0
  readonly #peer: PullingPeer
  readonly #request: TransferRequest
  readonly #tried = new Set<string>()
  /** The transfer that is running, or else the next. It resolves to undefined if the blob was here after all. */
  #transfer = Promise.withResolvers<Transfer | undefined>()
  #last: Transfer | undefined
  #doubt = new AbortController()

  constructor(peer: PullingPeer, request: Omit<TransferRequest, 'onDoubt' | 'onBytes'>) {
    const onDoubt = (): void => {
      const doubt = this.#doubt
      const problem = `bytes of ${request.file.path} have failed the Hub's hash, or members disagree about them`
      this.#doubt = new AbortController()
      doubt.abort(new TensorSwapError('BAD_CHECKSUM', problem))
    }
    const onBytes = (bytes: number): void => {
      this.doneBytes += bytes
    }
    this.#peer = peer
    this.#request = { ...request, onDoubt, onBytes }
  }

  /** Aborts if bytes that are read from now on turn out to be doubtful. */
  get doubted(): AbortSignal {
    // Each of the file's clients listens to it.
    setMaxListeners(0, this.#doubt.signal)
    return this.#doubt.signal
  }

  get transfer(): Promise<Transfer | undefined> {
    return this.#transfer.promise
  }

  async run(sources: Sources): Promise<void> {
    const { signal } = this.#request
    let failure = await this.#tryTeam(sources, sources.entries)
    if (failure === undefined) return
    if (sources.fromHub === undefined) throw failure.error ?? sources.refusal()
    if (failure.error !== undefined)
      this.#peer.settings.onWarning(
        `the team cannot supply ${this.#request.file.path} of ${sources.repo}, so the Hub is asked: ${messageOf(failure.error)}`,
      )
    try {
      await this.#follow(sources.fromHub(this.#request))
    } catch (error) {
      throwIfAborted(signal)
      if (!isNoRoute(error)) throw error
      // The members that this one was fetching with may have finished, and list the file by now.
      failure = await this.#tryTeam(sources, [])
      if (failure !== undefined) throw error
    }
  }

  /** Call it once no new reader will come. */
  end(): void {
    this.#transfer.resolve(undefined)
    this.#last?.users.remove()
    this.#last = undefined
  }

  /** Resolves to undefined once the file has come. The team is asked again before it is given up. */
  async #tryTeam(sources: Sources, known: CatalogEntry[]): Promise<{ error?: unknown } | undefined> {
    const { file, signal } = this.#request
    const best = (entries: CatalogEntry[]): CatalogEntry | undefined =>
      bestOffer(
        entries.filter((each) => !this.#tried.has(offerKey(each))),
        file.path,
      )
    const failure: { error?: unknown } = {}
    while (this.#peer.settings.secretFile !== undefined) {
      const entry = (failure.error === undefined ? best(known) : undefined) ?? best(await sources.askTeam())
      if (entry === undefined) break
      this.#tried.add(offerKey(entry))
      const hasOtherSource = sources.fromHub !== undefined || best(known) !== undefined
      try {
        await this.#follow(fromTeam(this.#peer, entry, this.#request, hasOtherSource), () => sources.onEntry(entry))
        return undefined
      } catch (error) {
        throwIfAborted(signal)
        if (LOCAL_CODES.has(asTensorSwapError(error).code)) throw error
        failure.error = error
      }
    }
    return failure
  }

  async #follow(starting: Promise<Transfer>, onStarted?: () => void): Promise<void> {
    const transfer = await starting
    this.#last = transfer
    this.#transfer.resolve(transfer)
    onStarted?.()
    try {
      await transfer.done
    } catch (error) {
      this.end()
      this.#transfer = Promise.withResolvers()
      this.doneBytes = 0
      throw error
    }
  }
}
