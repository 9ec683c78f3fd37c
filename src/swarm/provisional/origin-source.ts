import { setTimeout as sleep } from 'node:timers/promises'
import type { ProvisionalManifest } from '../../dag/provisional.js'
import { asTensorSwapError, type TensorSwapError } from '../../errors.js'
import type { Allowance } from '../../exchange/allowance.js'
import type { Neighbour } from '../../exchange/neighbour.js'
import type { ClaimsBody } from '../../exchange/origin/claim.js'
import type { PeerCounts } from '../../exchange/origin/company.js'
import type { Read } from '../../exchange/origin/own-runs.js'
import { OriginPlanner } from '../../exchange/origin/planner.js'
import type { Delivery } from '../../worker/messages.js'
import type { Fetcher, Sink } from '../fetcher.js'
import { type OriginRanges, readRun } from './origin-read.js'

const ASK_ALLOWANCE_EVERY_MS = 20

export interface OriginSourceOptions {
  manifest: ProvisionalManifest
  fetcher: Fetcher
  localId: string
  hasTeam: boolean
  allowance: Allowance | undefined
  company(): PeerCounts
  send(to: Neighbour, claims: ClaimsBody): void
  /** Payload has come from the origin. */
  heard(bytes: number): void
  /** Hashes a batch, and writes it. Undefined if the swarm has closed. */
  write(blocks: number[], payload: Uint8Array): Promise<Delivery | undefined>
  /** A read has failed for good. */
  failed(error: TensorSwapError): void
}

/** Drives the planner with real requests: it carries out the planner's reads, and tells it how they go. */
export class OriginSource {
  readonly planner: OriginPlanner<Sink>
  /** Why the origin cannot be read, if it could not. */
  failure: TensorSwapError | undefined
  readonly #options: OriginSourceOptions
  /** Each call that uses the swarm brings its own way to the origin, and any one will do. */
  readonly #routes = new Set<OriginRanges>()
  readonly #reads = new Map<Read, { route: OriginRanges; aborted: AbortController }>()
  #isPollDue = false
  #timer: NodeJS.Timeout | undefined
  #isClosed = false

  constructor(options: OriginSourceOptions) {
    const { manifest, fetcher, localId, hasTeam } = options
    const { lengths, fileStarts } = manifest
    const { scheduler } = fetcher
    this.#options = options
    this.planner = new OriginPlanner(
      { localId, lengths, fileStarts, scheduler, hasTeam, random: Math.random },
      performance.now(),
    )
    this.#routesChanged()
  }

  /** The origin is read through `route` until the returned function is called. */
  addRoute(route: OriginRanges): () => void {
    this.#routes.add(route)
    this.retry()
    return () => {
      this.#routes.delete(route)
      for (const read of this.#reads.values()) if (read.route === route) read.aborted.abort()
      this.#routesChanged()
    }
  }

  /** A call has found that it has no route. That explains a later failure, unless another call has one. */
  noteFailure(error: TensorSwapError): void {
    if (this.#routes.size === 0) this.failure = error
  }

  /** Forgets an earlier failure, which may have passed. */
  retry(): void {
    if (this.#routes.size === 0) return
    this.failure = undefined
    this.#routesChanged()
  }

  pollSoon(): void {
    if (this.#isPollDue) return
    this.#isPollDue = true
    // A loop makes its demands one after another, and they are better planned together.
    setImmediate(() => {
      this.#isPollDue = false
      if (!this.#isClosed && this.#options.fetcher.pauses === 0) this.#poll()
    })
  }

  close(): void {
    this.#isClosed = true
    clearTimeout(this.#timer)
    for (const { aborted } of this.#reads.values()) aborted.abort()
  }

  #routesChanged(): void {
    this.planner.hasRoute = this.#routes.size > 0 && this.failure === undefined
    this.#options.fetcher.pollSoon()
    this.pollSoon()
  }

  #poll(): void {
    const { planner } = this
    const now = performance.now()
    if ([...this.#routes].some(({ ignoresRanges }) => ignoresRanges)) planner.ignoresRanges = true
    for (const action of planner.poll(now, this.#options.company())) {
      if (action.type === 'send') this.#options.send(action.neighbour, action.body)
      else if (action.type === 'abort') this.#reads.get(action.read)?.aborted.abort()
      else void this.#read(action.read)
    }
    clearTimeout(this.#timer)
    if (planner.wakeAt !== undefined) this.#timer = setTimeout(() => this.pollSoon(), planner.wakeAt - now).unref()
  }

  async #read(read: Read): Promise<void> {
    const { manifest, fetcher, allowance, heard, write, failed } = this.#options
    const [route] = this.#routes
    const aborted = new AbortController()
    const { signal } = aborted
    this.#reads.set(read, { route, aborted })
    try {
      await readRun(route, manifest, read, signal, {
        heard: (bytes) => {
          heard(bytes)
          this.planner.progressed(read, bytes, performance.now())
        },
        batch: async (blocks, payload) => {
          while (allowance?.admits(this, performance.now()) === false)
            await sleep(ASK_ALLOWANCE_EVERY_MS, undefined, { signal })
          const delivery = await write(blocks, payload)
          if (delivery !== undefined) fetcher.deliver(this.planner.source, delivery)
          this.planner.delivered(read, blocks.length, performance.now())
          this.pollSoon()
        },
      })
    } catch (thrown) {
      if (signal.aborted || this.failure !== undefined) return
      this.failure = asTensorSwapError(thrown)
      this.#routesChanged()
      failed(this.failure)
    } finally {
      this.#reads.delete(read)
      this.planner.ended(read, performance.now())
      this.pollSoon()
    }
  }
}
