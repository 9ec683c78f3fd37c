// Writes a range of a model's file to a client that may be slow, such as one of the Hub mirror.
import { type FileHandle, open } from 'node:fs/promises'
import { BLOCK_BYTES } from '../dag/cut.js'
import { throwIfAborted } from '../errors.js'
import { stampOf } from '../store/stamp.js'
import { type MemoryTurns, TURN_BYTES, type Turn } from './memory-turns.js'
import type { OpenModel } from './model.js'

/** A snapshot is fetched 8 files at a time, and two such clients fit in the default memory budget. */
const MAX_CLIENT_BYTES = 16 * 2 ** 20
const READ_AHEAD_BYTES = MAX_CLIENT_BYTES - TURN_BYTES - BLOCK_BYTES
/** The most memory that a client can hold outside the budget. */
const SLICE_BYTES = 64 * 2 ** 10

/** Reading into a buffer that has been used before costs no page faults and no garbage. */
const spareBlocks: Buffer[] = []
const MAX_SPARE_BLOCKS = 8

export interface RangeOptions {
  path: string
  /** The first byte, and the one after the last. */
  range: [number, number]
  /** Each write waits for the one before. Its bytes are reused after `done`. */
  client: { write(bytes: Uint8Array, done: () => void): void }
  signal: AbortSignal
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
    await this.#writeFromDisk()
    while (this.#offset < range[1]) {
      const turn = await this.#turns.take(signal)
      await this.#writeDuring(turn).finally(() => turn.end())
      await this.#written
      throwIfAborted(signal)
    }
  }

  /**
   * Sends a file that is whole on this machine with no hashing, for as long as its stamp vouches for it. Whatever goes
   * wrong, the rest is left to the turns, which hash each block, find another source and report a changed file.
   */
  async #writeFromDisk(): Promise<void> {
    const { path, range, signal } = this.#options
    const located = await this.#model.locate({ kind: 'file', path })
    const [place] = located?.files ?? []
    const file = place && (await open(place.path).catch(() => undefined))
    if (located === undefined || file === undefined) return
    const [{ offset }] = located.items as { offset: number }[]
    try {
      while (this.#offset < range[1] && (await this.#writePiece(file, offset, place.stamp))) throwIfAborted(signal)
    } finally {
      await file.close()
    }
  }

  /** The model's file starts at `shift` in `file`. Returns false, having written nothing, if that has changed. */
  async #writePiece(file: FileHandle, shift: number, stamp: string): Promise<boolean> {
    const { range, signal } = this.#options
    const leftBytes = range[1] - this.#offset
    const isPinned = leftBytes > SLICE_BYTES && this.#turns.pin()
    const buffer = isPinned ? (spareBlocks.pop() ?? Buffer.allocUnsafeSlow(BLOCK_BYTES)) : this.#ownSlice
    try {
      const piece = buffer.subarray(0, leftBytes)
      if (!(await readUnchanged(file, piece, shift + this.#offset, stamp))) return false
      throwIfAborted(signal)
      await this.#send(piece)
      return true
    } finally {
      if (isPinned) this.#turns.unpin()
      // The socket of an aborted write may still be reading the buffer.
      if (isPinned && !signal.aborted && spareBlocks.length < MAX_SPARE_BLOCKS) spareBlocks.push(buffer)
    }
  }

  async #writeDuring(turn: Turn): Promise<void> {
    const { path, range } = this.#options
    const backpressure = { highBytes: READ_AHEAD_BYTES }
    const blocks = this.#model.range(path, this.#offset, range[1], {
      signal: turn.signal,
      priority: 'high',
      backpressure,
    })
    try {
      for await (const { data } of blocks) {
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
    const isPinned = this.#turns.pin()
    this.#written = this.#send(isPinned ? rest : this.#copyOfStart(rest)).then(() => {
      if (isPinned) this.#turns.unpin()
    })
  }

  #send(bytes: Uint8Array): Promise<void> {
    const { client, signal } = this.#options
    this.#offset += bytes.length
    const { promise, resolve } = Promise.withResolvers<void>()
    client.write(bytes, () => resolve())
    return untilAborted(promise, signal)
  }

  get #ownSlice(): Buffer {
    this.#slice ??= Buffer.allocUnsafeSlow(SLICE_BYTES)
    return this.#slice
  }

  #copyOfStart(bytes: Uint8Array): Uint8Array {
    const start = bytes.subarray(0, SLICE_BYTES)
    this.#ownSlice.set(start)
    return this.#ownSlice.subarray(0, start.length)
  }
}

/** A write changes the stamp before it changes a byte, so a stamp that is the same after the read vouches for it. */
async function readUnchanged(file: FileHandle, into: Buffer, position: number, stamp: string): Promise<boolean> {
  try {
    const { bytesRead } = await file.read(into, 0, into.length, position)
    return bytesRead === into.length && stampOf(await file.stat({ bigint: true })) === stamp
  } catch {
    return false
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
