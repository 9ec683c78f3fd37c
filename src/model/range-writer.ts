// Writes a range of a model's file to a client that may be slow, such as one of the Hub mirror.
import type { Writable } from 'node:stream'
import { BLOCK_BYTES } from '../dag/cut.js'
import { throwIfAborted } from '../errors.js'
import { type MemoryTurns, TURN_BYTES, type Turn } from './memory-turns.js'
import type { OpenModel } from './model.js'

/** A snapshot is fetched 8 files at a time, and two such clients fit in the default memory budget. */
const MAX_CLIENT_BYTES = 16 * 2 ** 20
const READ_AHEAD_BYTES = MAX_CLIENT_BYTES - TURN_BYTES - BLOCK_BYTES
/** The most memory that a client can hold outside the budget. */
const SLICE_BYTES = 64 * 2 ** 10

export interface RangeOptions {
  path: string
  /** The first byte, and the one after the last. */
  range: [number, number]
  client: Writable
  signal: AbortSignal
  /** It is called once the first block is here, before any of it is written. */
  onFirstBlock(): void
}

export class RangeWriter {
  readonly #model: OpenModel
  readonly #options: RangeOptions
  readonly #turns: MemoryTurns
  #slice: Buffer | undefined
  /** The next byte to write. */
  #offset: number
  /** The last write, which may outlast its turn. It resolves once the kernel has the bytes, or the client has gone. */
  #written = Promise.resolve()

  constructor(model: OpenModel, turns: MemoryTurns, options: RangeOptions) {
    this.#model = model
    this.#turns = turns
    this.#options = options
    this.#offset = options.range[0]
  }

  /** When a turn ends, what it had read ahead is dropped, and the next turn reads that again. */
  async run(): Promise<void> {
    const { range, signal } = this.#options
    while (this.#offset < range[1]) {
      const turn = await this.#turns.take(signal)
      await this.#writeDuring(turn).finally(() => turn.end())
      await this.#written
      throwIfAborted(signal)
    }
  }

  async #writeDuring(turn: Turn): Promise<void> {
    const { path, range, onFirstBlock } = this.#options
    const backpressure = { highBytes: READ_AHEAD_BYTES }
    const blocks = this.#model.range(path, this.#offset, range[1], {
      signal: turn.signal,
      priority: 'high',
      backpressure,
    })
    try {
      for await (const { data } of blocks) {
        if (this.#offset === range[0]) onFirstBlock()
        for (const start = this.#offset; this.#offset < start + data.length; ) {
          this.#write(data.subarray(this.#offset - start))
          turn.stalledAt = performance.now()
          await untilAborted(this.#written, turn.signal)
          turn.stalledAt = undefined
          throwIfAborted(turn.signal)
        }
      }
    } catch (error) {
      if (!turn.signal.aborted) throw error
    }
  }

  /**
   * Writing a view keeps its whole block for as long as the client stalls. With no room for that, a slice is copied.
   */
  #write(rest: Uint8Array): void {
    const { client, signal } = this.#options
    const isPinned = this.#turns.pin()
    const bytes = isPinned ? rest : this.#copyOfStart(rest)
    this.#offset += bytes.length
    const { promise, resolve } = Promise.withResolvers<void>()
    client.write(bytes, () => resolve())
    this.#written = untilAborted(promise, signal).then(() => {
      if (isPinned) this.#turns.unpin()
    })
  }

  #copyOfStart(bytes: Uint8Array): Uint8Array {
    const start = bytes.subarray(0, SLICE_BYTES)
    this.#slice ??= Buffer.allocUnsafeSlow(SLICE_BYTES)
    this.#slice.set(start)
    return this.#slice.subarray(0, start.length)
  }
}

/** Resolves when the work does, or when the signal aborts. */
function untilAborted(work: Promise<void>, signal: AbortSignal): Promise<void> {
  const { promise, resolve } = Promise.withResolvers<void>()
  const end = (): void => resolve()
  if (signal.aborted) end()
  signal.addEventListener('abort', end)
  void work.then(end)
  return promise.finally(() => signal.removeEventListener('abort', end))
}
