// Runs one of a model's loops (`stream`, `layers`, `chunks`, `steps`), and reads ahead of its consumer.
import { setImmediate } from 'node:timers/promises'
import { abortError, type TensorSwapError, throwIfAborted } from '../errors.js'
import { type MemoryBudget, ReadAhead, type Watermarks } from '../exchange/read-ahead.js'
import type { Fetcher } from '../swarm/fetcher.js'
import type { CallOptions } from './api.js'
import type { Assembly } from './assembly.js'
import { BlockRead, type Piece } from './block-read.js'
import type { LoopLimiter } from './loop-limiter.js'
import { progressCounter } from './progress.js'

/**
 * A smaller piece is charged this much of the budget, because keeping track of a piece costs about that much memory.
 */
export const MIN_PIECE_BYTES = 1024
/**
 * Items that have already arrived need no wait, so without these turns a busy consumer would hold up timers and pings.
 */
const TURN_EVERY_MS = 50

/** One thing that a loop yields, and what must be fetched for it. */
export interface LoopItem<Value> {
  assemblies: Assembly[]
  /** Its place in computation order. */
  order: number
  finish(): Value
}

export interface LoopPlan<Value> {
  totalBytes: number
  items: Iterator<LoopItem<Value>>
}

export interface LoopRunOptions extends CallOptions {
  memory: MemoryBudget
  loops: LoopLimiter
  fetcher: Fetcher
  priority: number
  watermarks: Watermarks
  signal: AbortSignal
}

interface QueuedItem<Value> {
  item: LoopItem<Value>
  /** The pieces that have not been requested yet, in reverse order so that `pop` gives the next. */
  unasked: QueuedPiece<Value>[]
  /** How many of its pieces have not arrived. */
  missing: number
  /** The bytes charged to the read-ahead for it. They are given back when the consumer reaches it. */
  reservedBytes: number
  unreadBlocks: number
  isAwaited: boolean
  next?: QueuedItem<Value>
}

interface QueuedPiece<Value> extends Piece {
  queued: QueuedItem<Value>
}

/** Fetches a loop's items in order: all of the awaited one, and as much of the later ones as backpressure allows. */
class LoopQueue<Value> {
  readonly #items: Iterator<LoopItem<Value>>
  readonly #options: LoopRunOptions
  readonly #ahead: ReadAhead
  readonly #reads = new Set<BlockRead<QueuedPiece<Value>>>()
  readonly #count: (bytes: number) => void
  #first: QueuedItem<Value> | undefined
  #last: QueuedItem<Value> | undefined
  #error: TensorSwapError | undefined
  #wake = (): void => {}
  #isClosed = false

  constructor({ items, totalBytes }: LoopPlan<Value>, options: LoopRunOptions) {
    this.#items = items
    this.#options = options
    this.#ahead = new ReadAhead(options.memory, options.watermarks)
    this.#count = progressCounter(totalBytes, options.onProgress)
  }

  /** The next item, once it is whole. */
  async next(): Promise<LoopItem<Value> | undefined> {
    throwIfAborted(this.#options.signal)
    const queued = this.#first ?? this.#enqueueNext()
    if (queued === undefined) return undefined
    queued.isAwaited = true
    this.#ahead.reached(queued.reservedBytes, queued.unreadBlocks)
    if (this.#error === undefined) {
      this.#ask(queued.unasked.splice(0).reverse())
      this.#readAhead()
    }
    while (queued.missing > 0) {
      if (this.#error !== undefined) throw this.#error
      await new Promise<void>((resolve) => {
        this.#wake = resolve
      })
    }
    this.#first = queued.next
    if (this.#last === queued) this.#last = undefined
    this.#options.loops.noteProgress()
    return queued.item
  }

  fail(error: TensorSwapError): void {
    this.#error ??= error
    for (const read of this.#reads) read.cancel()
    this.#reads.clear()
    this.#wake()
  }

  close(): void {
    if (this.#isClosed) return
    this.#isClosed = true
    for (const read of this.#reads) read.cancel()
    this.#first = this.#last = undefined
    this.#ahead.close()
    this.#options.loops.leave()
  }

  #enqueueNext(): QueuedItem<Value> | undefined {
    const { done, value: item } = this.#items.next()
    if (done) return undefined
    const queued: QueuedItem<Value> = {
      item,
      unasked: [],
      missing: 0,
      reservedBytes: 0,
      unreadBlocks: 0,
      isAwaited: false,
    }
    for (const assembly of item.assemblies)
      for (const leaf of assembly.leaves) queued.unasked.push({ assembly, leaf, queued })
    queued.missing = queued.unasked.reverse().length
    if (this.#last === undefined) this.#first = queued
    else this.#last.next = queued
    this.#last = queued
    return queued
  }

  #readAhead(): void {
    const pieces: QueuedPiece<Value>[] = []
    let { roomBytes } = this.#ahead
    const reserve = (queued: QueuedItem<Value>, bytes: number): void => {
      roomBytes -= bytes
      queued.reservedBytes += bytes
      this.#ahead.asked(bytes)
    }
    for (let queued = this.#last; queued !== undefined && roomBytes >= MIN_PIECE_BYTES; ) {
      const piece = queued.unasked.at(-1)
      if (piece === undefined) {
        queued = this.#enqueueNext()
        if (queued?.missing === 0) reserve(queued, MIN_PIECE_BYTES)
        continue
      }
      const { offsets } = piece.assembly.file
      const bytes = Math.max(offsets[piece.leaf + 1] - offsets[piece.leaf], MIN_PIECE_BYTES)
      if (bytes > roomBytes) break
      reserve(queued, bytes)
      pieces.push(queued.unasked.pop() as QueuedPiece<Value>)
    }
    this.#ask(pieces)
  }

  #ask(pieces: QueuedPiece<Value>[]): void {
    if (pieces.length === 0) return
    const { fetcher, priority } = this.#options
    const urgency = { priority, deadline: Number.POSITIVE_INFINITY, order: pieces[0].queued.item.order }
    const read: BlockRead<QueuedPiece<Value>> = new BlockRead(fetcher, pieces, urgency, {
      arrived: ({ queued }, bytes) => this.#arrived(queued, bytes),
      done: () => this.#reads.delete(read),
      fail: (error) => this.fail(error),
    })
    this.#reads.add(read)
  }

  #arrived(queued: QueuedItem<Value>, bytes: number): void {
    this.#count(bytes)
    queued.missing--
    if (!queued.isAwaited) {
      queued.unreadBlocks++
      this.#ahead.arrived()
    } else if (queued.missing === 0) this.#wake()
    else this.#options.loops.noteProgress()
  }
}

/** Waits until the limiter lets the loop run, then yields the items. Leaving the loop cancels its wants. */
export async function* runLoop<Value>(plan: LoopPlan<Value>, options: LoopRunOptions): AsyncGenerator<Value, void> {
  const { loops, priority, signal } = options
  await loops.enter(priority, signal)
  const queue = new LoopQueue(plan, options)
  // A loop that is not being read cannot run its `finally`, so an abort frees what it holds from here.
  signal.addEventListener('abort', () => {
    queue.fail(abortError(signal))
    queue.close()
  })
  try {
    let turnedAt = performance.now()
    for (let item = await queue.next(); item !== undefined; item = await queue.next()) {
      yield item.finish()
      if (performance.now() - turnedAt < TURN_EVERY_MS) continue
      await setImmediate()
      turnedAt = performance.now()
    }
  } finally {
    queue.close()
  }
}
