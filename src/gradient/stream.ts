import { finished, type Readable, type Writable } from 'node:stream'
import { abortError, errnoOf, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import { StreamTurns } from './stream-turns.js'

/** The options of `streamTo` and `receiveFrom`. */
export interface StreamOptions {
  /** Aborts the call. */
  signal?: AbortSignal | undefined
  /** How long the stream may make no progress. Default: 30,000. */
  timeoutMs?: number | undefined
}

const MAX_TIMER_MS = 2 ** 31 - 1
/** Progress shows only when a write completes, so a large chunk is written in pieces. */
const MAX_WRITE_BYTES = 1 << 20

const WRITERS = new StreamTurns()
const READERS = new StreamTurns()

/** Watches one side of a stream for the length of one call. */
class Watch {
  /** The stream has ended or failed, and with what. */
  end: { error?: Error } | undefined
  readonly #signal: AbortSignal | undefined
  readonly #timeoutMs: number
  readonly #stopFinished: () => void
  #resolve = () => {}

  constructor(
    stream: Readable | Writable,
    side: 'readable' | 'writable',
    { signal, timeoutMs = 30_000 }: StreamOptions,
  ) {
    if (!(timeoutMs > 0)) throw new TensorSwapError('BAD_ARGUMENT', `timeoutMs must be above 0, not ${timeoutMs}`)
    throwIfAborted(signal)
    this.#signal = signal
    this.#timeoutMs = timeoutMs
    this.#stopFinished = finished(stream, { readable: side === 'readable', writable: side === 'writable' }, (error) => {
      this.end ??= { error: error ?? undefined }
      this.wake()
    })
    signal?.addEventListener('abort', this.wake)
  }

  readonly wake = (): void => this.#resolve()

  /** Waits for the next `wake`. `stall` says what did not happen. */
  async next(stall: () => string): Promise<void> {
    throwIfAborted(this.#signal)
    let timer: NodeJS.Timeout | undefined
    await new Promise<void>((resolve, reject) => {
      this.#resolve = resolve
      const expire = () => reject(new TensorSwapError('TIMEOUT', `for ${this.#timeoutMs} ms, ${stall()}`))
      timer = setTimeout(expire, Math.min(this.#timeoutMs, MAX_TIMER_MS))
    })
    clearTimeout(timer)
    if (this.#signal?.aborted) throw abortError(this.#signal)
  }

  close(): void {
    this.#stopFinished()
    this.#signal?.removeEventListener('abort', this.wake)
  }
}

/** Writes as fast as the stream takes it, and resolves once it has taken all. The stream stays open. */
export async function writeAll(
  stream: Writable,
  parts: Iterable<Uint8Array>,
  what: string,
  options: StreamOptions,
): Promise<void> {
  if (typeof stream?.write !== 'function') throw new TensorSwapError('BAD_ARGUMENT', 'expected a Node writable stream')
  await WRITERS.take(stream, what, options.signal, (begin) => writeParts(stream, parts, what, options, begin))
}

async function writeParts(
  stream: Writable,
  parts: Iterable<Uint8Array>,
  what: string,
  options: StreamOptions,
  begin: () => void,
): Promise<void> {
  const watch = new Watch(stream, 'writable', options)
  let pending = 0
  let failure: Error | undefined
  const written = (error?: Error | null) => {
    if (error) failure ??= error
    else pending--
    watch.wake()
  }
  const failed = () => {
    const cause = stream.errored ?? failure ?? watch.end?.error
    if (cause === undefined || errnoOf(cause)?.startsWith('ERR_STREAM_')) {
      return new TensorSwapError('CLOSED', `the stream closed before it took all of ${what}`, { cause })
    }
    return new TensorSwapError('IO_ERROR', `cannot write ${what}: ${messageOf(cause)}`, { cause })
  }
  const flush = async () => {
    while (pending > 0) {
      if (failure || watch.end) throw failed()
      await watch.next(() => `the stream took no more of ${what}`)
    }
  }
  try {
    for (const part of parts) {
      for (let at = 0; at < part.length; at += MAX_WRITE_BYTES) {
        throwIfAborted(options.signal)
        if (stream.destroyed || stream.writableEnded) throw failed()
        begin()
        pending++
        if (!stream.write(part.subarray(at, at + MAX_WRITE_BYTES), written)) await flush()
      }
    }
    await flush()
  } finally {
    // A failed write's 'error' event comes after its callback, and would end the process if nobody listened.
    if (failure && !watch.end) stream.once('error', () => {})
    watch.close()
  }
}

/** Lends `read` a reader of the stream, once earlier calls have done with it. */
export async function withReader<Result>(
  stream: Readable,
  what: string,
  options: StreamOptions,
  read: (reader: ByteReader) => Promise<Result>,
): Promise<Result> {
  if (typeof stream?.read !== 'function') throw new TensorSwapError('BAD_ARGUMENT', 'expected a Node readable stream')
  return READERS.take(stream, what, options.signal, async (begin) => {
    const reader = new ByteReader(stream, options, begin)
    try {
      return await read(reader)
    } finally {
      reader.close()
    }
  })
}

/** Takes exact counts of bytes from a stream, and leaves the rest in it. */
export class ByteReader {
  /** How many it has taken in all. */
  bytesRead = 0
  readonly #stream: Readable
  readonly #watch: Watch
  readonly #signal: AbortSignal | undefined
  readonly #onBytes: () => void

  constructor(stream: Readable, options: StreamOptions, onBytes: () => void) {
    this.#onBytes = onBytes
    this.#stream = stream
    this.#signal = options.signal
    this.#watch = new Watch(stream, 'readable', options)
    stream.on('readable', this.#watch.wake)
  }

  /** Undefined if the stream ends first. Memory grows with the bytes that come, not with `length`. */
  async read(length: number, awaited: () => string): Promise<Buffer | undefined> {
    throwIfAborted(this.#signal)
    const stream = this.#stream
    const parts: Uint8Array[] = []
    for (let missing = length; missing > 0; ) {
      // Asking for more than is buffered would raise the stream's high-water mark for good.
      const part: unknown = stream.read(
        Math.min(missing, stream.readableLength, stream.readableHighWaterMark) || undefined,
      )
      if (part instanceof Uint8Array) {
        if (part.length > 0) this.#onBytes()
        if (part.length > missing) stream.unshift(part.subarray(missing))
        const taken = part.subarray(0, missing)
        parts.push(taken)
        missing -= taken.length
        this.bytesRead += taken.length
      } else if (part !== null) {
        throw new TensorSwapError('BAD_ARGUMENT', `the stream must give bytes, but gave a value of type ${typeof part}`)
      } else if (this.#watch.end) {
        const { error } = this.#watch.end
        if (error === undefined || errnoOf(error) === 'ERR_STREAM_PREMATURE_CLOSE') return undefined
        throw new TensorSwapError('IO_ERROR', `cannot read ${awaited()}: ${messageOf(error)}`, { cause: error })
      } else {
        await this.#watch.next(() => `the stream gave no more of ${awaited()}`)
      }
    }
    return Buffer.concat(parts, length)
  }

  close(): void {
    this.#stream.off('readable', this.#watch.wake)
    this.#watch.close()
  }
}
