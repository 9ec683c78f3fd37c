// Moves tensors or a file to another process, as one run of bytes through a window. See docs/formats/bridge.md.
import { checkInteger } from '../arguments.js'
import { abortError, TensorSwapError } from '../errors.js'
import type { Demand } from '../exchange/demand.js'
import { DEFAULT_WATERMARKS, type MemoryBudget, ReadAhead } from '../exchange/read-ahead.js'
import type { Content } from '../swarm/content.js'
import type { Sink } from '../swarm/fetcher.js'
import type { Cover } from './assembly.js'
import { MIN_PIECE_BYTES } from './loop.js'
import type { OpenWindow } from './open-window.js'
import { type WindowPiece, WindowSink } from './window-sink.js'

/** One answer covers this share of the window at most, so that the rest fills while the client empties that. */
const ANSWER_SHARE = 1 / 4
/** More is asked for once this share of the window is free, so that wants travel in batches. */
const REFILL_SHARE = 1 / 16

/** A tensor, a slice of one or a file. */
export interface FlowItem {
  /** What the client is told of it, beside its length. */
  about: object
  /** Its place in computation order. */
  order: number
  cover: Cover
}

export interface FlowOptions {
  content: Content
  memory: MemoryBudget
  window: OpenWindow
  priority: number
  signal: AbortSignal
  progressed(): void
  closed(): void
}

export interface FlowAnswer {
  /** The items that have started since the last answer. */
  begun: object[]
  /** The window holds the flow's bytes up to this position. */
  end: number
  done: boolean
}

/** The part of an item that lies in one block. An empty item has one piece, which needs no block. */
interface Piece extends WindowPiece {
  item: FlowItem
  isFirst: boolean
  /** What it has taken from the memory budget. */
  chargedBytes: number
}

function* piecesOf(items: Iterable<FlowItem>): Generator<Piece, undefined> {
  let position = 0
  for (const item of items) {
    const { cover } = item
    const hasArrived = cover.leaves.length === 0
    for (const [index, leaf] of (hasArrived ? [-1] : cover.leaves).entries()) {
      const length = hasArrived ? 0 : cover.bytesIn(leaf)
      yield { item, cover, leaf, position, length, isFirst: index === 0, hasArrived, chargedBytes: 0 }
      position += length
    }
  }
}

/** Fetches items in order, as far ahead as the window and the memory budget allow. */
export class Flow {
  readonly #options: FlowOptions
  readonly #ahead: ReadAhead
  readonly #unasked: Iterator<Piece, undefined>
  readonly #demands = new Map<WindowSink<Piece>, Demand<Sink>>()
  /** The pieces that have been asked for, and that no answer has covered yet. */
  readonly #asked: Piece[] = []
  #nextPiece: Piece | undefined
  #answered = 0
  #error: TensorSwapError | undefined
  #wake: (() => void) | undefined
  #isClosed = false

  constructor(items: Iterable<FlowItem>, options: FlowOptions) {
    const { memory, window, signal } = options
    this.#options = options
    this.#unasked = piecesOf(items)
    this.#nextPiece = this.#unasked.next().value
    this.#ahead = new ReadAhead(memory, { ...DEFAULT_WATERMARKS, highBytes: window.byteLength })
    signal.addEventListener('abort', () => this.close(abortError(signal)))
  }

  /** Waits for more bytes. The client has finished with those before `consumed`, so they may be overwritten. */
  async next(consumed: number): Promise<FlowAnswer> {
    checkInteger('consumed', consumed, 0, this.#answered)
    if (this.#wake !== undefined) throw new TensorSwapError('PROTOCOL_ERROR', 'a flow answers one call at a time')
    const limit = consumed + this.#options.window.byteLength
    if (this.#error === undefined) this.#ask(limit)
    while (this.#asked.length > 0 ? !this.#asked[0].hasArrived : this.#nextPiece !== undefined || this.#isClosed) {
      if (this.#error !== undefined) throw this.#error
      if (this.#asked.length === 0) throw new TensorSwapError('PROTOCOL_ERROR', 'the window is full')
      await new Promise<void>((resolve) => {
        this.#wake = resolve
      })
      this.#wake = undefined
    }
    const answer = this.#answer()
    if (answer.done) this.close()
    else if (this.#error === undefined) this.#ask(limit)
    return answer
  }

  close(reason = new TensorSwapError('CLOSED', 'the flow has been closed')): void {
    if (this.#isClosed) return
    this.#isClosed = true
    this.#fail(reason)
    this.#asked.length = 0
    this.#ahead.close()
    this.#options.closed()
  }

  /** What has arrived is still answered, and the error comes after it. */
  #fail(error: TensorSwapError): void {
    this.#error ??= error
    for (const [sink, demand] of this.#demands) {
      this.#options.content.fetcher.cancel(demand)
      sink.abandon()
    }
    this.#demands.clear()
    this.#wake?.()
  }

  #answer(): FlowAnswer {
    const begun: object[] = []
    const limit = this.#answered + this.#options.window.byteLength * ANSWER_SHARE
    let count = 0
    for (const { item, isFirst, position, length, hasArrived, chargedBytes } of this.#asked) {
      if (!hasArrived || position + length > limit) break
      if (isFirst) begun.push({ ...item.about, byteLength: item.cover.byteLength })
      this.#ahead.reached(chargedBytes, 0)
      this.#answered = position + length
      count++
    }
    this.#asked.splice(0, count)
    return { begun, end: this.#answered, done: this.#asked.length === 0 && this.#nextPiece === undefined }
  }

  /** As in a loop, the item that the client awaits is not charged to the budget, so a flow moves even without any. */
  #ask(limit: number): void {
    const { content, window, priority, progressed } = this.#options
    if (this.#nextPiece === undefined) return
    if (this.#asked.length > 0 && limit - this.#nextPiece.position < window.byteLength * REFILL_SHARE) return
    const awaited = (this.#asked[0] ?? this.#nextPiece).item
    const pieces: Piece[] = []
    let { roomBytes } = this.#ahead
    for (let piece: Piece | undefined = this.#nextPiece; piece !== undefined; piece = this.#nextPiece) {
      const bytes = piece.item === awaited ? 0 : Math.max(piece.length, MIN_PIECE_BYTES)
      if (piece.position + piece.length > limit || bytes > roomBytes) break
      roomBytes -= bytes
      piece.chargedBytes = bytes
      this.#ahead.asked(bytes)
      this.#asked.push(piece)
      if (!piece.hasArrived) pieces.push(piece)
      this.#nextPiece = this.#unasked.next().value
    }
    if (pieces.length === 0) return
    const sink: WindowSink<Piece> = new WindowSink(content.model, window, pieces, {
      arrived: (piece) => {
        progressed()
        if (piece === this.#asked[0]) this.#wake?.()
      },
      done: () => this.#demands.delete(sink),
      fail: (error) => this.#fail(error),
    })
    const urgency = { priority, deadline: Number.POSITIVE_INFINITY, order: pieces[0].item.order }
    this.#demands.set(sink, content.fetcher.demand({ ...urgency, blocks: sink.blocks, bulk: false, tag: sink }))
  }
}
