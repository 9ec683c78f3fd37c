import type { Stream } from '@libp2p/interface'
import { Uint8ArrayList } from 'uint8arraylist'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import { Message } from './wire.js'

export const MAX_MESSAGE_BYTES = 4 * 1024 * 1024
/** The limit until the other side is admitted. */
const MAX_FIRST_MESSAGE_BYTES = 4096
/** Past this the other side has stopped reading. Bulk senders wait for `drained`, and never come near it. */
const MAX_UNSENT_BYTES = 8 * MAX_MESSAGE_BYTES
const MAX_PREFIX_BYTES = 4
const CLOSE_MS = 1000
/** Control messages, and news of a slow link's progress, get through between pieces of this size. */
const FRAMES_PIECE_BYTES = 256 * 1024

export interface MessageHandler {
  message(message: Message): void
  closed(reason: string): void
}

function lengthPrefix(length: number): Uint8Array {
  const bytes: number[] = []
  let rest = length
  for (; rest >= 0x80; rest >>>= 7) bytes.push((rest & 0x7f) | 0x80)
  return Uint8Array.of(...bytes, rest)
}

/**
 * Length-prefixed messages over a libp2p stream, and the only code that touches one. It keeps clear of the stream's
 * traps: `onDrain()` works only once, `pause()` can abort, iterating queues without bound, and no timeout is enforced.
 */
export class MessageStream {
  readonly #stream: Stream
  readonly #unread = new Uint8ArrayList()
  #handler: MessageHandler | undefined
  #maxBytes = MAX_FIRST_MESSAGE_BYTES
  #closedBecause: string | undefined
  #drainWaiters: (() => void)[] = []
  readonly #gone = Promise.withResolvers<void>()

  constructor(stream: Stream) {
    this.#stream = stream
    stream.addEventListener('message', ({ data }) => {
      if (this.#closedBecause !== undefined) return
      this.#unread.append(data)
      if (this.#handler === undefined && this.#unread.length > 2 * MAX_MESSAGE_BYTES)
        this.abort('it sent too much too soon')
      this.#dispatch()
    })
    // The stream sends its own backlog in a microtask after `drain`, and may be full again by then.
    stream.addEventListener('drain', () => queueMicrotask(() => this.#wakeIfDrained()))
    stream.addEventListener('remoteCloseWrite', () => queueMicrotask(() => this.close('it ended the session')))
    stream.addEventListener('close', ({ error }) => {
      this.#end(error === undefined ? 'the connection closed' : `the connection broke (${messageOf(error)})`)
      this.#gone.resolve()
    })
  }

  get isOpen(): boolean {
    return this.#closedBecause === undefined
  }

  /** How much has come of a message that is not yet whole. */
  get partialBytes(): number {
    return this.#unread.length
  }

  /** Resolves once the stream has closed at both ends, or been given up. */
  get gone(): Promise<void> {
    return this.#gone.promise
  }

  /** The next message alone. Later ones wait for `listen`. */
  first(timeoutMs: number): Promise<Message> {
    return new Promise((resolve, reject) => {
      const timer = setTimeout(() => this.abort('it did not answer'), timeoutMs)
      const settle = (): void => {
        clearTimeout(timer)
        this.#handler = undefined
      }
      this.#use({
        message: (message) => {
          settle()
          resolve(message)
        },
        closed: (reason) => {
          settle()
          reject(new Error(reason))
        },
      })
    })
  }

  /** An error that the handler throws ends the stream, with its message as the reason. A limit is named to both sides. */
  listen(handler: MessageHandler): void {
    this.#maxBytes = MAX_MESSAGE_BYTES
    this.#use(handler)
  }

  /** Does nothing once the stream has closed. */
  send(message: Partial<Message>): void {
    if (!this.isOpen) return
    const bytes = Message.encode(message)
    try {
      this.#stream.send(new Uint8ArrayList(lengthPrefix(bytes.length), bytes))
    } catch (error) {
      this.abort(`the connection broke (${messageOf(error)})`)
    }
    if (this.#stream.writeBufferLength > MAX_UNSENT_BYTES) this.abort('it stopped reading')
  }

  /** Sends what would have taken a lane, as fast as the other side reads. */
  async sendFrames(bytes: Uint8Array): Promise<void> {
    for (let at = 0; at < bytes.length; at += FRAMES_PIECE_BYTES) {
      await this.drained()
      this.send({ frames: bytes.subarray(at, at + FRAMES_PIECE_BYTES) as Uint8Array<ArrayBuffer> })
    }
  }

  /** Resolves when there is room to send more, or the stream has closed. */
  drained(): Promise<void> {
    if (!this.isOpen || !this.#stream.writableNeedsDrain) return Promise.resolve()
    return new Promise((resolve) => this.#drainWaiters.push(resolve))
  }

  /** Lets what has been sent get out first, for a moment. */
  close(reason: string): void {
    if (!this.#end(reason)) return
    const timer = setTimeout(() => this.#reset(reason), CLOSE_MS).unref()
    void this.gone.then(() => clearTimeout(timer))
    this.#stream.close().catch(() => this.#reset(reason))
  }

  abort(reason: string): void {
    this.#end(reason)
    this.#reset(reason)
  }

  #reset(reason: string): void {
    this.#stream.abort(new Error(reason))
    this.#gone.resolve()
  }

  #use(handler: MessageHandler): void {
    this.#handler = handler
    const closedBecause = this.#closedBecause
    // The other side may have said its last words, and gone, before anyone was listening.
    this.#dispatch(closedBecause)
    if (closedBecause !== undefined) this.#handler?.closed(closedBecause)
  }

  #end(reason: string): boolean {
    if (!this.isOpen) return false
    this.#closedBecause = reason
    this.#wakeIfDrained()
    // Never from inside a call that the handler itself is making.
    const handler = this.#handler
    queueMicrotask(() => handler?.closed(reason))
    return true
  }

  #wakeIfDrained(): void {
    if (this.isOpen && this.#stream.writableNeedsDrain) return
    for (const wake of this.#drainWaiters.splice(0)) wake()
  }

  #dispatch(closedBecause?: string): void {
    try {
      while (this.#handler !== undefined && this.#closedBecause === closedBecause) {
        const bytes = this.#takeMessage()
        if (bytes === undefined) return
        this.#handler.message(Message.decode(bytes))
      }
    } catch (error) {
      const reason = `it broke the protocol: ${messageOf(error)}`
      if (this.isOpen && error instanceof TensorSwapError && error.code === 'LIMIT_EXCEEDED') {
        this.send({ goodbye: { reason: error.message } })
        this.close(reason)
      } else this.abort(reason)
    }
  }

  #takeMessage(): Uint8Array | undefined {
    let length = 0
    for (let at = 0; at < this.#unread.length; at++) {
      const byte = this.#unread.get(at)
      length += (byte & 0x7f) * 2 ** (7 * at)
      if (length > this.#maxBytes || at >= MAX_PREFIX_BYTES) {
        throw new TensorSwapError('LIMIT_EXCEEDED', `a message is over the limit of ${grouped(this.#maxBytes)} bytes`)
      }
      if (byte >= 0x80) continue
      if (this.#unread.length < at + 1 + length) return undefined
      const bytes = this.#unread.subarray(at + 1, at + 1 + length)
      this.#unread.consume(at + 1 + length)
      return bytes
    }
    return undefined
  }
}
