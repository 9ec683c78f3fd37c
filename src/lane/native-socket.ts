import { Socket, type SocketConstructorOpts } from 'node:net'
import { messageOf } from '../errors.js'
import type { TlsEngine } from '../kernels/addon.js'
import {
  failUnless,
  HANDSHAKE_MS,
  type LaneAddress,
  type LaneHandler,
  type LaneSocket,
  reportEnd,
  tune,
} from './socket.js'

/** Large enough that the calls cost little, and small enough to stay in the processor's cache between them. */
const PIECE_BYTES = 512 * 1024
/** Room for the records' headings and tags, and for the handshake. */
const OVERHEAD_BYTES = 12 * 1024
const NOTHING = new Uint8Array(0)

/** The read buffer that all lanes of a thread share. Each empties it before the next read. */
let received: Uint8Array | undefined

interface Write {
  bytes: Uint8Array
  done: () => void
}

/** A plain socket, with the addon's TLS between it and the handler. */
export class NativeLane implements LaneSocket {
  readonly #engine: TlsEngine
  readonly #handler: LaneHandler
  readonly #socket: Socket
  readonly #toSend = Buffer.allocUnsafeSlow(PIECE_BYTES + OVERHEAD_BYTES)
  readonly #writes: Write[] = []
  #isOpen = false
  #isSending = false
  #isEnding = false

  constructor(engine: TlsEngine, peer: LaneAddress | { fd: number; hello: Uint8Array }, handler: LaneHandler) {
    this.#engine = engine
    this.#handler = handler
    received ??= Buffer.allocUnsafeSlow(PIECE_BYTES)
    const onread = { buffer: received, callback: (count: number, bytes: Uint8Array) => this.#receive(bytes, count) }
    const socket = new Socket({ fd: 'fd' in peer ? peer.fd : undefined, onread } as SocketConstructorOpts)
    this.#socket = socket
    reportEnd(socket, (problem) => {
      engine.close()
      for (const { done } of this.#writes.splice(0)) done()
      handler.closed(problem)
    })
    const greet = (hello: Uint8Array): void => {
      tune(socket)
      failUnless(socket, 'secure', HANDSHAKE_MS, 'the handshake did not end')
      this.#receive(hello, hello.length)
    }
    if ('fd' in peer) process.nextTick(greet, peer.hello)
    else {
      socket.connect(peer.port, peer.host, () => greet(NOTHING))
      failUnless(socket, 'connect', peer.connectMs, 'no answer')
    }
  }

  write(bytes: Uint8Array, done: () => void): void {
    if (this.#socket.destroyed || this.#isEnding) process.nextTick(done)
    else if (this.#writes.push({ bytes, done }) === 1) this.#send()
  }

  end(): void {
    this.#isEnding = true
    if (this.#isOpen) this.#send()
    else this.destroy()
  }

  destroy(): void {
    this.#socket.destroy()
  }

  #receive(bytes: Uint8Array, end: number): boolean {
    try {
      const start = this.#isOpen ? 0 : this.#shakeHands(bytes.subarray(0, end))
      if (start >= 0) this.#decrypt(bytes.subarray(start, end))
    } catch (error) {
      this.#socket.destroy(new Error(messageOf(error)))
    }
    return true
  }

  #shakeHands(bytes: Uint8Array): number {
    const taken = this.#engine.handshake(bytes)
    this.#send()
    if (taken < 0 || this.#socket.destroyed) return -1
    this.#isOpen = true
    this.#socket.emit('secure')
    this.#handler.open()
    this.#send()
    return taken
  }

  #decrypt(bytes: Uint8Array): void {
    for (let rest = bytes; !this.#socket.destroyed; ) {
      const space = this.#handler.space()
      if (space === undefined) return
      const [taken, count] = this.#engine.decrypt(rest, space)
      if (count > 0) this.#handler.push(space.subarray(0, count))
      // With room left over, the engine has taken all and keeps no whole record.
      if (count < space.length) return
      rest = rest.subarray(taken)
    }
  }

  #send(): void {
    const socket = this.#socket
    if (this.#isSending || !socket.writable) return
    const write = this.#isOpen ? this.#writes[0] : undefined
    let count: number
    try {
      count = this.#engine.encrypt(write?.bytes.subarray(0, PIECE_BYTES) ?? NOTHING, this.#toSend)
    } catch (error) {
      socket.destroy(new Error(messageOf(error)))
      return
    }
    if (write === undefined && count === 0) {
      if (this.#isEnding) socket.end()
      return
    }
    this.#isSending = true
    socket.write(this.#toSend.subarray(0, count), () => {
      this.#isSending = false
      if (write !== undefined && write.bytes.length > PIECE_BYTES) write.bytes = write.bytes.subarray(PIECE_BYTES)
      else if (write !== undefined) this.#writes.shift()?.done()
      this.#send()
    })
  }
}
