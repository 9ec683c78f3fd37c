// One client's download of a range of a file.
import type { ServerResponse } from 'node:http'
import { abortError, throwIfAborted } from '../errors.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { OpenModel } from '../peer/model.js'
import { TURN_BYTES, type Turn, Turns } from './turns.js'

/** A snapshot is fetched 8 files at a time, and two such clients fit in the default memory budget. */
const MAX_CLIENT_BYTES = 16 * 2 ** 20
/** What is written at once, and so all that a client holds between its turns. */
const SLICE_BYTES = 64 * 2 ** 10

const turnsByBudget = new WeakMap<MemoryBudget, Turns>()

export interface DownloadOptions {
  model: OpenModel
  path: string
  /** Half-open. */
  range: [number, number]
  response: ServerResponse
  signal: AbortSignal
  /** Is called once a first block is here, before any of it is written. */
  onFirstBlock(): void
}

class Download {
  readonly #options: DownloadOptions
  readonly #slice: Buffer
  /** The next byte to write. */
  #offset: number

  constructor(options: DownloadOptions) {
    const [start, end] = options.range
    this.#options = options
    this.#offset = start
    this.#slice = Buffer.allocUnsafeSlow(Math.min(SLICE_BYTES, end - start))
  }

  /** A turn that has ended is made up for by the next, which reads its blocks again. */
  async run(): Promise<void> {
    const { model, range, signal } = this.#options
    const { memory } = model.swarm.context
    const turns = turnsByBudget.get(memory) ?? new Turns(memory)
    turnsByBudget.set(memory, turns)
    while (this.#offset < range[1]) {
      const turn = await turns.take(signal)
      const { unfinished } = await this.#writeDuring(turn).finally(() => turn.end())
      await untilAborted(unfinished, signal)
      throwIfAborted(signal)
    }
  }

  /** Gives the write that the client had not taken when the turn ended. */
  async #writeDuring(turn: Turn): Promise<{ unfinished: Promise<void> }> {
    const { model, path, range, response, onFirstBlock } = this.#options
    const backpressure = { highBytes: MAX_CLIENT_BYTES - TURN_BYTES }
    const blocks = model.range(path, this.#offset, range[1], { signal: turn.signal, priority: 'high', backpressure })
    let unfinished = Promise.resolve()
    try {
      for await (const { data } of blocks) {
        if (this.#offset === range[0]) onFirstBlock()
        for (let at = 0; at < data.length; at += SLICE_BYTES) {
          // A view would keep its whole block in memory for as long as the client stalls.
          const part = data.subarray(at, at + SLICE_BYTES)
          this.#slice.set(part)
          this.#offset += part.length
          unfinished = write(response, this.#slice.subarray(0, part.length))
          turn.stalledAt = performance.now()
          await untilAborted(unfinished, turn.signal)
          turn.stalledAt = undefined
          throwIfAborted(turn.signal)
        }
      }
    } catch (error) {
      if (!turn.signal.aborted) throw error
    }
    return { unfinished }
  }
}

/** Resolves once the kernel has the bytes. A write that fails closes the response, which aborts the download. */
function write(response: ServerResponse, bytes: Uint8Array): Promise<void> {
  return new Promise((resolve) => response.write(bytes, () => resolve()))
}

function untilAborted(work: Promise<void>, signal: AbortSignal): Promise<void> {
  const { promise, resolve, reject } = Promise.withResolvers<void>()
  const onAbort = (): void => reject(abortError(signal))
  if (signal.aborted) onAbort()
  signal.addEventListener('abort', onAbort)
  void work.then(resolve)
  return promise.finally(() => signal.removeEventListener('abort', onAbort))
}

export function download(options: DownloadOptions): Promise<void> {
  return new Download(options).run()
}
