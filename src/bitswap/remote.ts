import type { Connection } from '@libp2p/interface'
import { DIGEST_BYTES } from '../dag/cut.js'
import { type ErrorCode, messageOf } from '../errors.js'
import { MAX_TICK_MS } from '../exchange/scheduler.js'
import type { Context } from '../peer/context.js'
import type { Delivery } from '../worker/messages.js'
import { type BitswapMessage, binaryText, digestIn } from './message.js'
import { Outbox } from './streams.js'
import { WantList } from './want-list.js'

/** Wants go again after this much quiet, or sooner, so that there is time to try twice before the peer is dropped. */
const STALE_MS = 2000
const MAX_REMEMBERED_WANTS = 16_384

/** One model's use of a remote. */
export interface Wanter {
  readonly connection: Connection
  /** Undefined until its manifest is known. */
  readonly modelId: number | undefined
  readonly isWaiting: boolean
  heard(bytes: number): void
  /** A block of its model has come. There is no delivery if the leaf has the hash but not the form that was linked. */
  deliver(block: number, delivery: Delivery | undefined): void
  /** One of its wants has ended: with the bytes, or with whether the peer has them. */
  answered(digest: string, answer: Uint8Array | boolean): void
  ban(code: ErrorCode, problem: string): void
  drop(code: ErrorCode, problem: string): void
}

/**
 * A Bitswap peer that we fetch from. It answers on any of its connections, and a block does not say which want it is
 * for, so all models share this.
 */
export class Remote {
  readonly #context: Context
  readonly #wanters = new Set<Wanter>()
  readonly #wants: WantList<Wanter>
  readonly #outbox: Outbox
  readonly #withdrawn: Set<string>
  #tickedAt = performance.now()
  #isSending = false

  /** `withdrawn` tells a late block from a false one. It outlives the remote, as the other side's replies may. */
  constructor(context: Context, withdrawn: Set<string>) {
    const { timeoutMs } = context.settings
    this.#context = context
    this.#withdrawn = withdrawn
    this.#wants = new WantList(Math.min(STALE_MS, timeoutMs / 8), (digest) => {
      withdrawn.delete(digest)
      withdrawn.add(digest)
      if (withdrawn.size > MAX_REMEMBERED_WANTS) withdrawn.delete(withdrawn.values().next().value as string)
    })
    this.#outbox = new Outbox({ connection: () => this.#connection(), timeoutMs })
  }

  get isUsed(): boolean {
    return this.#wanters.size > 0
  }

  join(wanter: Wanter): void {
    this.#wanters.add(wanter)
  }

  /** Its connection may have been carrying the others' wants and replies. */
  leave(wanter: Wanter): void {
    this.#wanters.delete(wanter)
    if (!this.isUsed) this.#outbox.close()
    this.#wants.sendAllAgain()
    this.#sendSoon()
  }

  want(wanter: Wanter, cid: string, kind: 'block' | 'have', priority: number): void {
    this.#wants.add(wanter, cid, kind, priority)
    this.#sendSoon()
  }

  cancel(wanter: Wanter, digest: string): void {
    this.#wants.cancel(wanter, digest)
    this.#sendSoon()
  }

  tick(now: number): void {
    this.#wants.tick(Math.min(Math.max(0, now - this.#tickedAt), MAX_TICK_MS))
    this.#tickedAt = now
    this.#sendSoon()
  }

  /** Bytes of blocks have come. Whose they are is known only once they are hashed, so all who wait share them. */
  heard(bytes: number): void {
    this.#wants.heard()
    const waiting = [...this.#wanters].filter(({ isWaiting }) => isWaiting)
    for (const wanter of waiting) wanter.heard(bytes / waiting.length)
  }

  async receive({ presences, blocks }: BitswapMessage): Promise<void> {
    for (const { cid, isHeld } of presences) {
      const digest = digestIn(cid) ?? ''
      for (const wanter of this.#wants.answer(digest, isHeld ? 'have' : 'dontHave')) wanter.answered(digest, isHeld)
    }
    this.#sendSoon()
    if (blocks.length > 0) await this.absorb(blocks.map(({ data }) => data))
  }

  /** Has a worker hash and write leaves, which must lie in one buffer that nothing else uses. */
  async absorb(given: Uint8Array[]): Promise<void> {
    const wanters = [...this.#wanters]
    const modelIds = new Set(wanters.flatMap(({ modelId }) => modelId ?? []))
    const started = wanters.filter(({ modelId }) => modelId !== undefined)
    const { leaves, digests, found } = await this.#context.pool.absorb([...modelIds], given)
    for (const { modelId, block, delivery } of found) {
      started.find((wanter) => wanter.modelId === modelId)?.deliver(block, delivery)
    }
    const known = new Set(found.map(({ index }) => index))
    let hasLied = false
    for (const [index, leaf] of leaves.entries()) {
      const digest = binaryText(digests.subarray(index * DIGEST_BYTES, (index + 1) * DIGEST_BYTES))
      const owners = this.#wants.answer(digest, 'block')
      for (const wanter of owners) wanter.answered(digest, leaf)
      hasLied ||= owners.length === 0 && !known.has(index) && !this.#withdrawn.has(digest)
    }
    for (const wanter of hasLied ? wanters : [])
      wanter.ban('BAD_BLOCK', 'it sent a block that failed its hash, and was dropped')
    this.#sendSoon()
  }

  #connection(): Connection | undefined {
    return [...this.#wanters].find(({ connection }) => connection.status === 'open')?.connection
  }

  /** After the scheduler's own microtasks, so that one message carries all that they ask for. */
  #sendSoon(): void {
    if (this.#isSending || !this.isUsed) return
    this.#isSending = true
    setImmediate(() => void this.#send())
  }

  async #send(): Promise<void> {
    try {
      for (let wants = this.#wants.take(); wants.length > 0; wants = this.#wants.take())
        await this.#outbox.send({ wants })
    } catch (error) {
      // Any other failure is tried again at the next tick, until the connection closes or the peer counts as silent.
      this.#wants.sendAllAgain()
      if (error instanceof Error && error.name === 'UnsupportedProtocolError') {
        for (const wanter of this.#wanters)
          wanter.drop('REFUSED', `it speaks neither our protocol nor Bitswap 1.2.0 (${messageOf(error)})`)
      }
    } finally {
      this.#isSending = false
    }
  }
}
