import type { Stream } from '@libp2p/interface'
import * as varint from 'uint8-varint'
import { Uint8ArrayList } from 'uint8arraylist'
import { grouped, messageOf, TensorSwapError } from '../errors.js'
import { batchWindowUpdates } from '../host/window-updates.js'
import { LaneMessage } from '../lane/wire.js'
import { GoodbyeMessage } from './wire.js'

export const MAX_MESSAGE_BYTES = 4 * 1024 * 1024
/** The limit until the other side is admitted. */
const MAX_FIRST_MESSAGE_BYTES = 4096
/** Past this the other side has stopped reading. Bulk senders wait for `drained`, and never come near it. */
const MAX_UNSENT_BYTES = 8 * MAX_MESSAGE_BYTES
const MAX_PREFIX_BYTES = 4
const CLOSE_MS = 1000
/** Frames are cut into pieces of this size, so that other messages get through and a slow link shows progress. */
const FRAMES_PIECE_BYTES = 256 * 1024

/** A generated `…Message` type of some wire.proto. Each of its fields is one kind of message. */
export interface MessageFamily<Kinds> {
  encode(message: Partial<Kinds>): Uint8Array
  decode(bytes: Uint8Array): Kinds
}

/** A message of one kind, such as `{ ping: 1 }`. */
export type OneOf<Kinds> = { [Kind in keyof Kinds]-?: Required<Pick<Kinds, Kind>> }[keyof Kinds]

/** A handler for every kind of a family. */
export type Handlers<Kinds> = { [Kind in keyof Kinds]-?: (body: NonNullable<Kinds[Kind]>) => void }

interface Reader {
  message(bytes: Uint8Array): void
  closed(reason: string): void
}

/**
 * Length-prefixed messages over a libp2p stream, and the only code that touches one. It keeps clear of the stream's
 * traps: `onDrain()` works only once, `pause()` can abort, iterating queues without bound, and no timeout is enforced.
 */
export class MessageStream {
  readonly #stream: Stream
  readonly #unread = new Uint8ArrayList()
  /** One for each family that is handled. It returns whether the message was of its family. */
  readonly #families = new Map<unknown, (bytes: Uint8Array) => boolean>()
  readonly #watchers: (() => void)[] = []
  #reader: Reader | undefined
  #maxBytes = MAX_FIRST_MESSAGE_BYTES
  #closedBecause: string | undefined
  #drainWaiters: (() => void)[] = []
  readonly #gone = Promise.withResolvers<void>()

  constructor(stream: Stream) {
    this.#stream = stream
    stream.addEventListener('message', ({ data }) => {
      if (this.#closedBecause !== undefined) return
      this.#unread.append(data)
      if (this.#reader === undefined && this.#unread.length > 2 * MAX_MESSAGE_BYTES)
        this.abort('it sent too much too soon')
      this.#dispatch()
    })
    batchWindowUpdates(stream)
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

  /** Reads just the next message, which is `{}` if it is of another family. Later ones wait for `listen`. */
  first<Kinds>(family: MessageFamily<Kinds>, timeoutMs: number): Promise<Kinds> {
    return new Promise((resolve, reject) => {
      const timer = setTimeout(() => this.abort('it did not answer'), timeoutMs)
      const settle = (): void => {
        clearTimeout(timer)
        this.#reader = undefined
      }
      this.#use({
        message: (bytes) => {
          const message = family.decode(bytes)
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

  /**
   * Registers a handler for each kind of a family, in place of any earlier ones. Kinds of other families are ignored.
   * An error that a handler throws ends the stream, with its message as the reason.
   * If it is LIMIT_EXCEEDED, the other side is told too.
   */
  on<Kinds extends object>(family: MessageFamily<Kinds>, handlers: NoInfer<Handlers<Kinds>>): void {
    this.#families.set(family, (bytes) => {
      const message = family.decode(bytes)
      const [kind] = Object.keys(message) as (keyof Kinds)[]
      if (kind !== undefined) handlers[kind](message[kind] as NonNullable<Kinds[keyof Kinds]>)
      return kind !== undefined
    })
  }

  off(family: MessageFamily<unknown>): void {
    this.#families.delete(family)
  }

  /** Calls `watcher` for every message, of a known kind or not, before its handler. */
  onAny(watcher: () => void): void {
    this.#watchers.push(watcher)
  }

  /** Starts to deliver messages, so register their handlers first. A later call replaces `closed`. */
  listen(closed: (reason: string) => void = () => {}): void {
    this.#maxBytes = MAX_MESSAGE_BYTES
    const message = (bytes: Uint8Array): void => {
      for (const watcher of this.#watchers) watcher()
      for (const handle of this.#families.values()) if (handle(bytes)) return
    }
    this.#use({ message, closed })
  }

  /** Does nothing once the stream has closed. */
  send<Kinds>(family: MessageFamily<Kinds>, message: NoInfer<OneOf<Kinds>>): void {
    if (!this.isOpen) return
    const bytes = family.encode(message as Partial<Kinds>)
    try {
      this.#stream.send(new Uint8ArrayList(varint.encode(bytes.length), bytes))
    } catch (error) {
      this.abort(`the connection broke (${messageOf(error)})`)
    }
    if (this.#stream.writeBufferLength > MAX_UNSENT_BYTES) this.abort('it stopped reading')
  }

  /** Sends a lane's frames over this stream, as fast as the other side reads. */
  async sendFrames(bytes: Uint8Array): Promise<void> {
    for (let at = 0; at < bytes.length; at += FRAMES_PIECE_BYTES) {
      await this.drained()
      this.send(LaneMessage, { frames: bytes.subarray(at, at + FRAMES_PIECE_BYTES) as Uint8Array<ArrayBuffer> })
    }
  }

  /** Resolves when there is room to send more, or the stream has closed. */
  drained(): Promise<void> {
    if (!this.isOpen || !this.#stream.writableNeedsDrain) return Promise.resolve()
    return new Promise((resolve) => this.#drainWaiters.push(resolve))
  }

  /** Gives the messages that are queued a moment to get out, and then resets the stream. */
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

  #use(reader: Reader): void {
    this.#reader = reader
    const closedBecause = this.#closedBecause
    // The other side may have sent its last messages, and closed, before anyone was listening.
    this.#dispatch(closedBecause)
    if (closedBecause !== undefined) this.#reader?.closed(closedBecause)
  }

  #end(reason: string): boolean {
    if (!this.isOpen) return false
    this.#closedBecause = reason
    this.#wakeIfDrained()
    // Deferred, so that a handler which closes the stream is not called back in the middle of its own work.
    const reader = this.#reader
    queueMicrotask(() => reader?.closed(reason))
    return true
  }

  #wakeIfDrained(): void {
    if (this.isOpen && this.#stream.writableNeedsDrain) return
    for (const wake of this.#drainWaiters.splice(0)) wake()
  }

  #dispatch(closedBecause?: string): void {
    try {
      while (this.#reader !== undefined && this.#closedBecause === closedBecause) {
        const bytes = this.#takeMessage()
        if (bytes === undefined) return
        this.#reader.message(bytes)
      }
    } catch (error) {
      const reason = `it broke the protocol: ${messageOf(error)}`
      if (this.isOpen && error instanceof TensorSwapError && error.code === 'LIMIT_EXCEEDED') {
        this.send(GoodbyeMessage, { goodbye: { reason: error.message } })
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
