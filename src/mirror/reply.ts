// One response, which is never silent for long: Python's client gives up after 10 s without a byte.
import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from 'node:http'
import { printable } from '../printable.js'
import { interimStatusFor } from './client-traits.js'

/** A client that has been sent nothing for one such beat is sent something at the next. */
export const BEAT_MS = 1500
/** At one byte for each beat, this covers a stall of 100 minutes. */
const RESERVE_BYTES = 4096
const NO_BYTES = Buffer.alloc(0)

/**
 * Until the head has been sent, the beats are interim responses. After that they are single bytes from a reserve, which
 * is the last of what has been written. The reserve's own last byte leaves only with `end`.
 */
export class Reply {
  /** The bytes of a file that have been handed to the socket. */
  sentBytes = 0
  /** Whether the client can be kept waiting for the head. */
  readonly takesInterim: boolean
  readonly #response: ServerResponse
  readonly #interimStatus: 100 | 102 | undefined
  readonly #ended = new AbortController()
  #head: [status: number, headers: OutgoingHttpHeaders] = [200, {}]
  #reserve: Buffer = NO_BYTES
  #isQuiet = true

  constructor(request: IncomingMessage, response: ServerResponse, beatMs: number) {
    this.#response = response
    this.#interimStatus = interimStatusFor(request)
    this.takesInterim = this.#interimStatus !== undefined
    const timer = setInterval(() => this.#beat(), beatMs)
    const { socket } = request
    const end = (): void => {
      clearInterval(timer)
      socket.off('close', end)
      this.#ended.abort()
    }
    // A response that is queued behind another on its connection hears nothing of that connection's end.
    socket.setMaxListeners(0).once('close', end)
    response.setHeader('x-content-type-options', 'nosniff').on('close', end)
    // The server's timeout is for a client that does not read, and not for one that waits for the mirror.
    response.on('timeout', () => socket.writableLength > 0 && response.destroy())
  }

  /** Aborts when the response has ended or the client has gone. */
  get signal(): AbortSignal {
    return this.#ended.signal
  }

  get hasBegun(): boolean {
    return this.#response.headersSent
  }

  json(status: number, value: object, headers?: OutgoingHttpHeaders): void {
    const body = Buffer.from(printable(JSON.stringify(value)))
    this.whole(status, { ...headers, 'content-type': 'application/json', 'content-length': body.length }, body)
  }

  whole(status: number, headers: OutgoingHttpHeaders, body?: Uint8Array | string): void {
    this.#response.writeHead(status, headers).end(body)
  }

  /** The head leaves with the first bytes that the reserve can spare. Until then, a failure can be told in a status. */
  prepare(status: number, headers: OutgoingHttpHeaders): void {
    this.#head = [status, headers]
  }

  sendHead(): void {
    if (!this.hasBegun) this.#response.writeHead(...this.#head).flushHeaders()
  }

  /** `done` is called once `bytes` may be reused. */
  write(bytes: Uint8Array, done: () => void): void {
    if (bytes.length < RESERVE_BYTES) {
      const all = Buffer.concat([this.#reserve, bytes])
      this.#reserve = all.subarray(-RESERVE_BYTES)
      this.#send([all.subarray(0, -RESERVE_BYTES)], done)
      return
    }
    const earlier = this.#reserve
    this.#reserve = Buffer.from(bytes.subarray(-RESERVE_BYTES))
    this.#send([earlier, bytes.subarray(0, -RESERVE_BYTES)], done)
  }

  /** Forgets what has been written, of which nothing has left. */
  rewind(): void {
    this.#reserve = NO_BYTES
  }

  end(): void {
    if (!this.hasBegun) this.#response.writeHead(...this.#head)
    this.sentBytes += this.#reserve.length
    this.#response.end(this.#reserve)
  }

  /** Clients check only the length, so a file that cannot be finished must end short. */
  cut(): void {
    this.#response.destroy()
  }

  #send(all: Uint8Array[], done?: () => void): void {
    const parts = all.filter(({ length }) => length > 0)
    if (parts.length === 0 || this.signal.aborted) return void done?.()
    if (!this.hasBegun) this.#response.writeHead(...this.#head)
    this.#isQuiet = false
    for (const part of parts) {
      this.sentBytes += part.length
      this.#response.write(part, part === parts.at(-1) ? done : undefined)
    }
  }

  #beat(): void {
    const response = this.#response
    // Bytes that are still queued mean that the client is the slow one.
    if (this.#isQuiet && response.socket?.writableLength === 0 && !response.writableEnded) {
      if (this.hasBegun) this.#trickle()
      else if (this.#interimStatus === 100) response.writeContinue()
      else if (this.#interimStatus === 102) response.writeProcessing()
    }
    this.#isQuiet = true
  }

  #trickle(): void {
    if (this.#reserve.length < 2) return
    this.#send([this.#reserve.subarray(0, 1)])
    this.#reserve = this.#reserve.subarray(1)
  }
}
