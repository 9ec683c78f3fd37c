import { setImmediate } from 'node:timers/promises'
import { abortError, type TensorSwapError, throwIfAborted } from '../errors.js'
import { ReadAhead, type Watermarks } from '../exchange/read-ahead.js'
import type { Context } from '../peer/context.js'
import type { Fetcher } from '../swarm/fetcher.js'
import type { CallOptions } from './api.js'
import type { Assembly } from './assembly.js'
import { progressCounter } from './progress.js'
import { type Piece, Read } from './read.js'

/** What a small piece counts as. Keeping track of one costs about this much memory, whatever its size. */
const MIN_PIECE_BYTES = 1024
/** Items that are already here need no wait, so a consumer that computes would otherwise hold up timers and pings. */
const TURN_EVERY_MS = 50

/** One thing that a loop yields, and what must be fetched for it. */
export interface Item<Value> {
  assemblies: Assembly[]
  /** Its place in computation order. */
  order: number
  finish(): Value
}

export interface FeedOptions extends CallOptions {
  context: Context
  fetcher: Fetcher
  priority: number
  watermarks: Watermarks
  totalBytes: number
  signal: AbortSignal
}

interface Slot<Value> {
  item: Item<Value>
  /** Last first. */
  unasked: SlotPiece<Value>[]
  missing: number
  /** What it has on the read-ahead's account. Nothing, once the consumer has come to it. */
  reservedBytes: number
  unreadBlocks: number
  isAwaited: boolean
  next?: Slot<Value>
}

interface SlotPiece<Value> extends Piece {
  slot: Slot<Value>
}

/** Fetches a loop's items in order: all of the one that is awaited, and as much of the next as backpressure allows. */
class Feed<Value> {
  readonly #items: Iterator<Item<Value>>
  readonly #options: FeedOptions
  readonly #ahead: ReadAhead
  readonly #reads = new Set<Read<SlotPiece<Value>>>()
  readonly #count: (bytes: number) => void
  #first: Slot<Value> | undefined
  #last: Slot<Value> | undefined
  #error: TensorSwapError | undefined
  #wake = (): void => {}
  #isClosed = false

  constructor(items: Iterator<Item<Value>>, options: FeedOptions) {
    this.#items = items
    this.#options = options
    this.#ahead = new ReadAhead(options.context.memory, options.watermarks)
    this.#count = progressCounter(options.totalBytes, options.onProgress)
  }

  /** The next item, once it is whole. */
  async next(): Promise<Item<Value> | undefined> {
    throwIfAborted(this.#options.signal)
    const slot = this.#first ?? this.#extend()
    if (slot === undefined) return undefined
    slot.isAwaited = true
    this.#ahead.reached(slot.reservedBytes, slot.unreadBlocks)
    if (this.#error === undefined) {
      this.#ask(slot.unasked.splice(0).reverse())
      this.#readAhead()
    }
    while (slot.missing > 0) {
      if (this.#error !== undefined) throw this.#error
      await new Promise<void>((resolve) => {
        this.#wake = resolve
      })
    }
    this.#first = slot.next
    if (this.#last === slot) this.#last = undefined
    this.#options.context.streams.moved()
    return slot.item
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
    this.#options.context.streams.leave()
  }

  #extend(): Slot<Value> | undefined {
    const { done, value: item } = this.#items.next()
    if (done) return undefined
    const slot: Slot<Value> = { item, unasked: [], missing: 0, reservedBytes: 0, unreadBlocks: 0, isAwaited: false }
    for (const assembly of item.assemblies)
      for (const leaf of assembly.leaves) slot.unasked.push({ assembly, leaf, slot })
    slot.missing = slot.unasked.reverse().length
    if (this.#last === undefined) this.#first = slot
    else this.#last.next = slot
    this.#last = slot
    return slot
  }

  #readAhead(): void {
    const pieces: SlotPiece<Value>[] = []
    let { roomBytes } = this.#ahead
    const reserve = (slot: Slot<Value>, bytes: number): void => {
      roomBytes -= bytes
      slot.reservedBytes += bytes
      this.#ahead.asked(bytes)
    }
    for (let slot = this.#last; slot !== undefined && roomBytes >= MIN_PIECE_BYTES; ) {
      const piece = slot.unasked.at(-1)
      if (piece === undefined) {
        slot = this.#extend()
        if (slot?.missing === 0) reserve(slot, MIN_PIECE_BYTES)
        continue
      }
      const { offsets } = piece.assembly.file
      const bytes = Math.max(offsets[piece.leaf + 1] - offsets[piece.leaf], MIN_PIECE_BYTES)
      if (bytes > roomBytes) break
      reserve(slot, bytes)
      pieces.push(slot.unasked.pop() as SlotPiece<Value>)
    }
    this.#ask(pieces)
  }

  #ask(pieces: SlotPiece<Value>[]): void {
    if (pieces.length === 0) return
    const { fetcher, priority } = this.#options
    const urgency = { priority, deadline: Number.POSITIVE_INFINITY, order: pieces[0].slot.item.order }
    const read: Read<SlotPiece<Value>> = new Read(fetcher, pieces, urgency, {
      arrived: ({ slot }, bytes) => this.#arrived(slot, bytes),
      done: () => this.#reads.delete(read),
      fail: (error) => this.fail(error),
    })
    this.#reads.add(read)
  }

  #arrived(slot: Slot<Value>, bytes: number): void {
    this.#count(bytes)
    slot.missing--
    if (!slot.isAwaited) {
      slot.unreadBlocks++
      this.#ahead.arrived()
    } else if (slot.missing === 0) this.#wake()
    else this.#options.context.streams.moved()
  }
}

/** Waits for a place among the running streams, then yields the items. Leaving the loop cancels its wants. */
export async function* feed<Value>(items: Iterator<Item<Value>>, options: FeedOptions): AsyncGenerator<Value, void> {
  const { context, priority, signal } = options
  await context.streams.enter(priority, signal)
  const running = new Feed(items, options)
  // A loop that is not being read cannot run its `finally`, so an abort frees what it holds from here.
  signal.addEventListener('abort', () => {
    running.fail(abortError(signal))
    running.close()
  })
  try {
    let turnedAt = performance.now()
    for (let item = await running.next(); item !== undefined; item = await running.next()) {
      yield item.finish()
      if (performance.now() - turnedAt < TURN_EVERY_MS) continue
      await setImmediate()
      turnedAt = performance.now()
    }
  } finally {
    running.close()
  }
}
