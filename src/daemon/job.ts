import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError, type TensorSwapError } from '../errors.js'
import type { Progress } from '../peer/api.js'
import type { LocalPeer } from '../peer/peer.js'
import { readManifest } from '../store/folder-state.js'
import type { Held, ModelStatus, Order } from './messages.js'

const FIRST_RETRY_MS = 500
const LAST_RETRY_MS = 60_000

/** An order as it is stored. */
export interface JobRecord {
  order: Order
  /** What is served: the shared path, or the folder fetched into. */
  path: string
  root?: string
}

/** One model that the daemon holds, or is trying to. */
export class Job {
  readonly record: JobRecord
  progress: Progress | undefined
  /** Whether the model's manifest has been had, so that the ticket is known to be good. */
  hasOpened = false
  readonly #peer: LocalPeer
  readonly #stopped = new AbortController()
  #state: ModelStatus['state'] = 'retrying'
  #problem: TensorSwapError | undefined
  #serving: { close(): Promise<void> } | undefined
  #attempt: Promise<unknown> = Promise.resolve()

  constructor(peer: LocalPeer, record: JobRecord) {
    this.#peer = peer
    this.record = record
  }

  get status(): ModelStatus {
    const { root, path } = this.record
    const swarms = this.#peer.swarms.filter((swarm) => swarm.root.toString() === root)
    const sessions = swarms.reduce((sum, { neighbours }) => sum + neighbours.size, 0)
    return { root, path, state: this.#state, ...this.progress, problem: this.#problem?.message, sessions }
  }

  attempt(newSecret = false): Promise<Held> {
    const attempt = this.#hold(newSecret).then(
      (held) => {
        this.#state = 'held'
        this.#problem = undefined
        return held
      },
      (error) => {
        this.#state = 'retrying'
        this.#problem = asTensorSwapError(error)
        throw this.#problem
      },
    )
    this.#attempt = attempt
    return attempt
  }

  /** Undefined if the job is stopped first. Any failure may pass: a disk is mounted, or a source returns. */
  async keepTrying(onFailure: (error: TensorSwapError) => void): Promise<Held | undefined> {
    const { signal } = this.#stopped
    for (let retryMs = FIRST_RETRY_MS; !signal.aborted; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      try {
        return await this.attempt()
      } catch (error) {
        if (!signal.aborted) onFailure(asTensorSwapError(error))
      }
      await sleep(retryMs, undefined, { signal }).catch(() => {})
    }
    return undefined
  }

  async stop(reason: TensorSwapError): Promise<void> {
    this.#stopped.abort(reason)
    await Promise.allSettled([this.#attempt])
    await this.#serving?.close()
  }

  async #hold(newSecret: boolean): Promise<Held> {
    const { order, path } = this.record
    const { include, exclude } = order
    const { signal } = this.#stopped
    const onProgress = (progress: Progress): void => {
      this.progress = progress
    }
    if (order.kind === 'share') {
      this.#state = 'hashing'
      const options = { include, exclude, followLinks: order.followLinks, newSecret, signal, onProgress }
      const share = await this.#peer.share(path, options)
      this.#serving = share
      this.record.root = share.root
      return { ticket: share.ticket, root: share.root, bytes: share.bytes, path }
    }
    this.#state = 'fetching'
    const known = await readManifest(path, this.record.root ?? '').catch(() => undefined)
    const model = await this.#peer.open(order.model, { include, exclude, signal }, known)
    this.hasOpened = true
    try {
      const { root, bytes } = await model.save(path, {
        tensors: order.tensors,
        layers: order.layers,
        signal,
        onProgress,
      })
      this.#serving = model
      return { ticket: this.#peer.ticketFor(order.model), root, bytes, path }
    } catch (error) {
      await model.close()
      throw error
    }
  }
}
