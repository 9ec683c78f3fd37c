import type { Connection } from '@libp2p/interface'
import type { LRUCache } from 'lru-cache'
import { DIGEST_BYTES } from '../dag/cut.js'
import { type ErrorCode, messageOf } from '../errors.js'
import { MAX_TICK_MS } from '../exchange/scheduler.js'
import type { Delivery } from '../worker/messages.js'
import type { WorkerPool } from '../worker/pool.js'
import { type BitswapMessage, binaryText, digestIn } from './message.js'
import { MessageSender } from './streams.js'
import { WantList } from './want-list.js'

/**
 * Wants are sent again after this much silence. A short timeout lowers it, so that two retries fit before the timeout.
 */
const STALE_MS = 2000

/** One model's session with the peer, as the client and the session's `BitswapSource` see it. */
export interface WantOwner {
  readonly connection: Connection
  readonly name: string
  /** It is undefined until the model's manifest is known. */
  readonly modelId: number | undefined
  readonly isWaiting: boolean
  heard(bytes: number): void
  /** A block of its model has come. There is no delivery if the leaf has the hash but not the form that was linked. */
  deliver(block: number, delivery: Delivery | undefined): void
  /** One of its wants has been answered, with the block's bytes or with whether the peer has the block. */
  answered(digest: string, answer: Uint8Array | boolean): void
  ban(code: ErrorCode, problem: string): void
  drop(code: ErrorCode, problem: string): void
  dropSilent(): void
}

/**
 * Sends wants to one Bitswap peer and routes its answers. All models share one client for a peer, because the peer
 * answers on any of its connections, and a block does not say which want it answers.
 */
export class BitswapClient {
  readonly #pool: WorkerPool
  readonly #owners = new Set<WantOwner>()
  readonly #wants: WantList<WantOwner>
  readonly #sender: MessageSender
  readonly #cancelled: LRUCache<string, true>
  #tickedAt = performance.now()
  #isSending = false

  /**
   * `cancelled` holds the digests of recently cancelled wants, which tell a late block from a false one. It outlives the
   * client, because the peer's replies may too.
   */
  constructor(pool: WorkerPool, timeoutMs: number, cancelled: LRUCache<string, true>) {
    this.#pool = pool
    this.#cancelled = cancelled
    this.#wants = new WantList(Math.min(STALE_MS, timeoutMs / 8), (digest) => cancelled.set(digest, true))
    this.#sender = new MessageSender({ connection: () => this.#connection(), timeoutMs })
  }

  get isUsed(): boolean {
    return this.#owners.size > 0
  }

  join(owner: WantOwner): void {
    this.#owners.add(owner)
  }

  /**
   * The other owners' wants are sent again, because they or their replies may have been on the connection that closes.
   */
  leave(owner: WantOwner): void {
    this.#owners.delete(owner)
    if (!this.isUsed) this.#sender.close()
    this.#wants.sendAllAgain()
    this.#sendSoon()
  }

  want(owner: WantOwner, cid: string, kind: 'block' | 'have', priority: number): void {
    this.#wants.add(owner, cid, kind, priority)
    this.#sendSoon()
  }

  cancel(owner: WantOwner, digest: string): void {
    this.#wants.cancel(owner, digest)
    this.#sendSoon()
  }

  tick(now: number): void {
    this.#wants.tick(Math.min(Math.max(0, now - this.#tickedAt), MAX_TICK_MS))
    this.#tickedAt = now
    this.#sendSoon()
  }

  /** Bytes of blocks have come. Their model is known only once they are hashed, so all waiting owners get a share. */
  heard(bytes: number): void {
    this.#wants.heard()
    const waiting = [...this.#owners].filter(({ isWaiting }) => isWaiting)
    for (const owner of waiting) owner.heard(bytes / waiting.length)
  }

  async receive({ presences, blocks }: BitswapMessage): Promise<void> {
    for (const { cid, isHeld } of presences) {
      const digest = digestIn(cid) ?? ''
      for (const owner of this.#wants.answer(digest, isHeld ? 'have' : 'dontHave')) owner.answered(digest, isHeld)
    }
    this.#sendSoon()
    if (blocks.length > 0) await this.receiveLeaves(blocks.map(({ data }) => data))
  }

  /** Has a worker hash and write leaves, which must lie in one buffer that nothing else uses. */
  async receiveLeaves(given: Uint8Array[]): Promise<void> {
    const owners = [...this.#owners]
    const modelIds = new Set(owners.flatMap(({ modelId }) => modelId ?? []))
    const started = owners.filter(({ modelId }) => modelId !== undefined)
    const { leaves, digests, found } = await this.#pool.receiveLeaves([...modelIds], given)
    for (const { modelId, block, delivery } of found) {
      started.find((owner) => owner.modelId === modelId)?.deliver(block, delivery)
    }
    const known = new Set(found.map(({ index }) => index))
    let hasLied = false
    for (const [index, leaf] of leaves.entries()) {
      const digest = binaryText(digests.subarray(index * DIGEST_BYTES, (index + 1) * DIGEST_BYTES))
      const wantedBy = this.#wants.answer(digest, 'block')
      for (const owner of wantedBy) owner.answered(digest, leaf)
      hasLied ||= wantedBy.length === 0 && !known.has(index) && !this.#cancelled.has(digest)
    }
    for (const owner of hasLied ? owners : [])
      owner.ban('BAD_BLOCK', 'it sent a block that failed its hash, and was dropped')
    this.#sendSoon()
  }

  #connection(): Connection | undefined {
    return [...this.#owners].find(({ connection }) => connection.status === 'open')?.connection
  }

  /** Sends after the scheduler's microtasks have run, so that one message carries all that they ask for. */
  #sendSoon(): void {
    if (this.#isSending || !this.isUsed) return
    this.#isSending = true
    setImmediate(() => void this.#send())
  }

  async #send(): Promise<void> {
    try {
      for (let wants = this.#wants.take(); wants.length > 0; wants = this.#wants.take())
        await this.#sender.send({ wants })
    } catch (error) {
      // Any other failure is tried again at the next tick, until the connection closes or the peer counts as silent.
      this.#wants.sendAllAgain()
      if (error instanceof Error && error.name === 'UnsupportedProtocolError') {
        for (const owner of this.#owners)
          owner.drop('REFUSED', `it speaks neither our protocol nor Bitswap 1.2.0 (${messageOf(error)})`)
      }
    } finally {
      this.#isSending = false
    }
  }
}
