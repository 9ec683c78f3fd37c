// Reading and writing Bitswap's streams, each of which carries messages in one direction. Both avoid the faults of
// libp2p's streams that session/message-stream.ts lists.
import type { Connection, Stream } from '@libp2p/interface'
import * as varint from 'uint8-varint'
import { Uint8ArrayList } from 'uint8arraylist'
import { grouped } from '../errors.js'
import type { Pacer } from '../lane/pacer.js'
import { BITSWAP_PROTOCOL, type BitswapMessage, encodeMessage, MAX_BITSWAP_MESSAGE_BYTES } from './message.js'

const MAX_LENGTH_BYTES = 4
/** Helia aborts a stream that has been idle for 10 s, and a message sent just then would be lost. */
const IDLE_MS = 5000

export interface MessageReceiver {
  /** Reserves memory for a message, and returns the function that releases it, or undefined if there is no room. */
  reserve(bytes: number): (() => void) | undefined
  /** A message is over the limit, and its stream has been reset. */
  tooLong?(): void
  /** More has come of a message of `length` bytes. */
  heard(bytes: number, length: number): void
  /** The bytes fill a buffer of their own, which stays reserved until this resolves. A rejection ends the stream. */
  message(bytes: Uint8Array): Promise<void>
}

export function readMessages(stream: Stream, receiver: MessageReceiver, timeoutMs: number): void {
  const prefix: number[] = []
  let partial: { bytes: Uint8Array; filled: number; release(): void; timer: NodeJS.Timeout } | undefined
  let hasFailed = false
  const forget = (): void => {
    clearTimeout(partial?.timer)
    partial?.release()
    partial = undefined
  }
  const fail = (error: Error): void => {
    hasFailed = true
    forget()
    stream.abort(error)
  }
  const takeLength = (byte: number): void => {
    const isLast = byte < 0x80
    if (prefix.push(byte) < MAX_LENGTH_BYTES && !isLast) return
    const length = isLast ? varint.decode(Uint8Array.from(prefix.splice(0))) : Number.POSITIVE_INFINITY
    if (length > MAX_BITSWAP_MESSAGE_BYTES) {
      fail(new Error(`a message is over the limit of ${grouped(MAX_BITSWAP_MESSAGE_BYTES)} bytes`))
      receiver.tooLong?.()
    } else if (length > 0) begin(length)
  }
  const begin = (size: number): void => {
    const release = receiver.reserve(size)
    if (release === undefined) fail(new Error('too many messages are on their way'))
    else {
      const timer = setTimeout(() => fail(new Error('a message stopped halfway')), timeoutMs).unref()
      partial = { bytes: new Uint8Array(Buffer.allocUnsafeSlow(size).buffer), filled: 0, release, timer }
    }
  }
  const push = (piece: Uint8Array): void => {
    for (let at = 0; at < piece.length && !hasFailed; ) {
      if (partial === undefined) {
        takeLength(piece[at++])
        continue
      }
      const { bytes, filled, release, timer } = partial
      const count = Math.min(piece.length - at, bytes.length - filled)
      bytes.set(piece.subarray(at, at + count), filled)
      at += count
      partial.filled += count
      timer.refresh()
      receiver.heard(count, bytes.length)
      if (filled + count < bytes.length) return
      clearTimeout(timer)
      partial = undefined
      receiver.message(bytes).catch(fail).finally(release)
    }
  }
  stream.addEventListener('message', ({ data }) => {
    for (const piece of data instanceof Uint8Array ? [data] : data) push(piece)
  })
  // Bytes that arrived before the listener was added are handed over in a microtask, possibly after the stream has
  // closed.
  stream.addEventListener('close', () => setImmediate(forget))
  stream.close().catch(fail)
}

export interface MessageSenderOptions {
  /** Any open connection to the peer. */
  connection(): Connection | undefined
  timeoutMs: number
  pacer?: Pacer
}

/** The stream that carries our messages to one peer. It is opened when needed, and closed when idle. */
export class MessageSender {
  readonly #options: MessageSenderOptions
  #stream: Stream | undefined
  #idle: NodeJS.Timeout | undefined
  #isClosed = false

  constructor(options: MessageSenderOptions) {
    this.#options = options
  }

  /** Resolves once the stream has room for another message. Wait for that before sending the next. */
  async send(message: Partial<BitswapMessage>): Promise<void> {
    const { pacer } = this.#options
    const bytes = Uint8ArrayList.fromUint8Arrays(encodeMessage(message))
    clearTimeout(this.#idle)
    const stream = await this.#open()
    try {
      const step = pacer?.pieceBytes ?? bytes.length
      for (let at = 0; at < bytes.length; at += step) {
        const piece = bytes.sublist(at, Math.min(at + step, bytes.length))
        await pacer?.wait(piece.length)
        stream.send(piece)
        await this.#drained(stream)
      }
    } catch (error) {
      stream.abort(error as Error)
      throw error
    }
    this.#idle = setTimeout(() => this.#retire(), IDLE_MS).unref()
  }

  close(): void {
    this.#isClosed = true
    clearTimeout(this.#idle)
    this.#retire()
  }

  async #open(): Promise<Stream> {
    if (this.#stream?.writeStatus === 'writable') return this.#stream
    const connection = this.#isClosed ? undefined : this.#options.connection()
    if (connection === undefined) throw new Error('the connection closed')
    this.#stream = await connection.newStream(BITSWAP_PROTOCOL, {
      signal: AbortSignal.timeout(this.#options.timeoutMs),
    })
    const stream = this.#stream
    if (this.#isClosed) this.#retire()
    return stream
  }

  #retire(): void {
    const stream = this.#stream
    this.#stream = undefined
    stream?.close().catch((error) => stream.abort(error))
    if (stream !== undefined) setTimeout(() => stream.abort(new Error('it was left open')), IDLE_MS).unref()
  }

  async #drained(stream: Stream): Promise<void> {
    while (stream.writableNeedsDrain && stream.status === 'open') {
      const { promise, resolve, reject } = Promise.withResolvers<unknown>()
      const timer = setTimeout(() => reject(new Error('it stopped reading')), this.#options.timeoutMs).unref()
      for (const event of ['drain', 'close'] as const) stream.addEventListener(event, resolve)
      // This ends after the stream has sent its own backlog, which may have filled it again.
      await promise.finally(() => {
        clearTimeout(timer)
        for (const event of ['drain', 'close'] as const) stream.removeEventListener(event, resolve)
      })
    }
    if (stream.status !== 'open') throw new Error('the connection closed')
  }
}
