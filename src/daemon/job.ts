import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { Progress } from '../peer/api.js'
import type { LocalPeer } from '../peer/peer.js'
import { readManifest } from '../store/folder-state.js'
import { findDamage, readFetched } from '../store/verify.js'
import type { Held, ModelStatus, Order } from './messages.js'

const FIRST_RETRY_MS = 500
const LAST_RETRY_MS = 60_000

/** An order as it is stored. */
export interface JobRecord {
  order: Order
  /** What is served: the shared path, or the folder fetched into. */
  path: string
  root?: string
  /** Set once the order has been carried out. */
  wasHeld?: boolean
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
        this.record.wasHeld = true
        this.#problem = undefined
        return held
      },
      (error) => {
        this.#problem = asTensorSwapError(error)
        this.#state = this.#problem.code === 'DAMAGED' ? 'failed' : 'retrying'
        throw this.#problem
      },
    )
    this.#attempt = attempt
    return attempt
  }

  /** Undefined if the job is stopped first, or fails. Most failures may pass: a disk is mounted, or a source returns. */
  async keepTrying(onFailure: (error: TensorSwapError) => void): Promise<Held | undefined> {
    const { signal } = this.#stopped
    for (let retryMs = FIRST_RETRY_MS; !signal.aborted; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      try {
        return await this.attempt()
      } catch (error) {
        if (!signal.aborted) onFailure(asTensorSwapError(error))
        if (this.#state === 'failed') break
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

  /** A folder of the user's may have been edited or upgraded on purpose since, and a restart must not undo that. */
  async #checkUnchanged(): Promise<void> {
    const { path, root } = this.record
    this.#state = 'hashing'
    const state = await readFetched(path)
    const options = { hasher: this.#peer.pool, signal: this.#stopped.signal }
    const isSameModel = state.manifest.root.toString() === root
    const [damage] = isSameModel ? await findDamage(path, state, options) : []
    if (isSameModel && damage === undefined) return
    const change = damage === undefined ? `it now holds ${state.manifest.root}` : `${damage.file} ${damage.problem}`
    throw new TensorSwapError('DAMAGED', `${path} is left as it is and not served: ${change}; add it again, or rm it`)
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
      if (this.record.root !== undefined && this.record.root !== share.root) {
        this.#peer.settings.onWarning(
          `${path} has changed, so its earlier ticket is no good; add it again for the new one`,
        )
      }
      this.record.root = share.root
      return { ticket: share.ticket, root: share.root, bytes: share.bytes, path }
    }
    if (this.record.wasHeld && order.dir !== undefined) await this.#checkUnchanged()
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
      const { ticket, close } = await this.#peer.republish(model, false)
      this.#serving = { close: () => close().finally(() => model.close()) }
      return { ticket, root, bytes, path }
    } catch (error) {
      await model.close()
      throw error
    }
  }
}
