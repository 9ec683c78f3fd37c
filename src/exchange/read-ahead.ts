import { BLOCK_BYTES } from '../dag/cut.js'

export interface Watermarks {
  /** Asking pauses when this many blocks have arrived unread... */
  highBlocks: number
  /** ...and resumes when they are down to this many. */
  lowBlocks: number
  /** The most that may be asked for or unread at once. */
  highBytes: number
}

export const DEFAULT_WATERMARKS: Watermarks = { highBlocks: 48, lowBlocks: 16, highBytes: 64 * BLOCK_BYTES }

/** Asking starts again once this share of the limit is free, so that small tensors are asked for in large batches. */
const REFILL_SHARE = 1 / 16

/** A peer's memory for what has been fetched ahead of its consumers. */
export class MemoryBudget {
  readonly limitBytes: number
  readonly consumers = new Set<ReadAhead>()
  usedBytes = 0

  constructor(limitBytes: number) {
    this.limitBytes = limitBytes
  }

  get freeBytes(): number {
    return this.limitBytes - this.usedBytes
  }
}

/** One consumer's backpressure. What the consumer awaits is its own memory, and is not counted here. */
export class ReadAhead {
  readonly #budget: MemoryBudget
  readonly #marks: Watermarks
  #reservedBytes = 0
  #unreadBlocks = 0
  #isPaused = false

  constructor(budget: MemoryBudget, marks: Watermarks) {
    this.#budget = budget
    this.#marks = marks
    budget.consumers.add(this)
  }

  /** How many more bytes may be asked for now. No consumer takes more than an equal share of the budget. */
  get roomBytes(): number {
    const limitBytes = Math.min(this.#marks.highBytes, this.#budget.limitBytes / this.#budget.consumers.size)
    const roomBytes = Math.min(limitBytes - this.#reservedBytes, this.#budget.freeBytes)
    return this.#isPaused || roomBytes < limitBytes * REFILL_SHARE ? 0 : roomBytes
  }

  /** Whether the consumer, and not the network, is what holds things up. */
  get isHolding(): boolean {
    return this.#isPaused || (this.#unreadBlocks > 0 && this.roomBytes < BLOCK_BYTES)
  }

  asked(bytes: number): void {
    this.#reservedBytes += bytes
    this.#budget.usedBytes += bytes
  }

  arrived(): void {
    if (++this.#unreadBlocks >= this.#marks.highBlocks) this.#isPaused = true
  }

  /** The consumer now reads or awaits these bytes, so they no longer count. `arrivedBlocks` of them had arrived unread. */
  reached(bytes: number, arrivedBlocks: number): void {
    this.asked(-bytes)
    this.#unreadBlocks -= arrivedBlocks
    if (this.#unreadBlocks <= this.#marks.lowBlocks) this.#isPaused = false
  }

  close(): void {
    this.reached(this.#reservedBytes, this.#unreadBlocks)
    this.#budget.consumers.delete(this)
  }
}
