// Writes a range of a model's file to a client that may be slow, such as one of the Hub mirror.
import { type FileHandle, open } from 'node:fs/promises'
import { MessageChannel, type MessagePort } from 'node:worker_threads'
import { BLOCK_BYTES } from '../dag/cut.js'
import { blockAt } from '../dag/manifest.js'
import { throwIfAborted } from '../errors.js'
import { stampOf } from '../store/stamp.js'
import type { Chunk } from './api.js'
import type { MemoryTurns, Turn } from './memory-turns.js'
import type { OpenModel } from './model.js'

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
  /** Whether the last write was of a block itself, and not of a copy in the slice. */
  #isWritingView = false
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
    const backpressure = { highBytes: turn.readAheadBytes }
    const blocks = this.#model.range(path, this.#offset, range[1], {
      signal: turn.signal,
      priority: 'high',
      backpressure,
    })
    try {
      while (this.#offset < range[1]) {
        const { value } = await (this.#isNextHere() ? this.#turns.readLocally(() => blocks.next()) : blocks.next())
        await this.#writeBlock((value as Chunk).data, turn)
      }
    } catch (error) {
      if (!turn.signal.aborted) throw error
    } finally {
      await blocks.return()
    }
  }

  async #writeBlock(data: Uint8Array, turn: Turn): Promise<void> {
    const { signal } = this.#options
    try {
      for (const start = this.#offset; this.#offset < start + data.length; ) {
        this.#write(data.subarray(this.#offset - start))
        turn.stalledAt = performance.now()
        await untilAborted(this.#written, turn.signal)
        turn.stalledAt = undefined
        throwIfAborted(turn.signal)
      }
    } finally {
      // The socket of an aborted write may still be reading the block.
      if (this.#isWritingView) void this.#written.then(() => signal.aborted || free(data))
      else free(data)
    }
  }

  #isNextHere(): boolean {
    const { content } = this.#model.swarm
    const file = content?.manifest.file(this.#options.path)
    return file !== undefined && content?.localBlocks.copiedFrom(file.blocks[blockAt(file, this.#offset)]) !== undefined
  }

  /**
   * Writing a view keeps its whole block for as long as the client stalls. With no room for that, a slice is copied.
   */
  #write(rest: Uint8Array): void {
    const isPinned = this.#turns.pin()
    this.#isWritingView = isPinned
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

let closedPort: MessagePort | undefined

/**
 * Frees a block now, by moving it to a port that drops it. Under a crowd, blocks are used up so fast that hundreds would
 * be waiting for the garbage collector.
 */
function free({ buffer }: Uint8Array): void {
  if (closedPort === undefined) {
    closedPort = new MessageChannel().port1
    closedPort.close()
  }
  closedPort.postMessage(undefined, [buffer as ArrayBuffer])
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
