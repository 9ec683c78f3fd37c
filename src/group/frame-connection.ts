import { ENVELOPE_BYTES, type Frame, type FramePool, MAX_FRAME_BYTES } from '../collective/frame.js'
import { grouped, messageOf } from '../errors.js'

const LENGTH_BYTES = 4
/** Smaller frames that are sent together go in one write. Larger ones go alone, since joining them would copy them. */
const JOIN_BYTES = 16 * 1024

/** Carries bytes in order: a lane, or a libp2p stream by way of the main thread. */
export interface Pipe {
  /** The pieces may be overwritten once `done` has been called. */
  write(pieces: Uint8Array[], done: () => void): void
  /** Lets what has been written get out first. */
  end(): void
}

export interface ConnectionHandler {
  /** Takes the reference, and throws on a protocol error. */
  frame(frame: Frame): void
  /** The other end has broken the protocol. The handler must close the connection. */
  violated(reason: string): void
  closed(reason: string): void
}

/** A group's frames over one pipe. */
export class FrameConnection {
  /** How long no byte has come. Its owner adds the time that passes. */
  quietMs = 0
  queuedBytes = 0
  readonly #pipe: Pipe
  readonly #frames: FramePool
  readonly #handler: ConnectionHandler
  readonly #length = Buffer.alloc(LENGTH_BYTES)
  #incoming: Frame | undefined
  #filled = 0
  readonly #queue: Frame[] = []
  #isWriting = false
  #isClosed = false

  constructor(pipe: Pipe, frames: FramePool, handler: ConnectionHandler) {
    this.#pipe = pipe
    this.#frames = frames
    this.#handler = handler
  }

  get isWriting(): boolean {
    return this.#isWriting
  }

  get queuedFrames(): number {
    return this.#queue.length
  }

  /** Takes the reference. */
  send(frame: Frame): void {
    if (this.#isClosed) {
      frame.release()
      return
    }
    this.#queue.push(frame)
    this.queuedBytes += frame.bytes.length
    if (this.#isWriting) return
    this.#isWriting = true
    queueMicrotask(() => this.#write())
  }

  /** Where the next bytes belong. Those that are put at its start are then pushed without a copy. */
  space(): Uint8Array | undefined {
    return this.#isClosed ? undefined : (this.#incoming?.bytes ?? this.#length).subarray(this.#filled)
  }

  push(bytes: Uint8Array): void {
    this.quietMs = 0
    try {
      for (let at = 0; at < bytes.length && !this.#isClosed; ) {
        const target = this.#incoming?.bytes ?? this.#length
        const count = Math.min(bytes.length - at, target.length - this.#filled)
        if (bytes.buffer !== target.buffer) target.set(bytes.subarray(at, at + count), this.#filled)
        at += count
        this.#filled += count
        if (this.#filled === target.length) this.#advance()
      }
    } catch (error) {
      this.#handler.violated(`it broke the protocol: ${messageOf(error)}`)
    }
  }

  /** Drops the frames that have not been written yet. */
  discard(): void {
    for (const frame of this.#queue.splice(0)) frame.release()
    this.queuedBytes = 0
  }

  /** What is queued is still sent, since it may be a result that the other end is waiting for. */
  close(reason: string): void {
    if (this.#isClosed) return
    this.#isClosed = true
    this.#incoming?.release()
    this.#incoming = undefined
    const last = this.#queue.splice(0)
    if (last.length > 0) this.#hand(last, () => {})
    this.#pipe.end()
    this.#handler.closed(reason)
  }

  #advance(): void {
    const frame = this.#incoming
    if (frame === undefined) {
      const length = this.#length.readUInt32LE()
      if (length < ENVELOPE_BYTES || length > MAX_FRAME_BYTES)
        throw new Error(
          `a frame has ${grouped(length)} bytes, and the limits are ${ENVELOPE_BYTES} and ${grouped(MAX_FRAME_BYTES)}`,
        )
      this.#incoming = this.#frames.take(length)
      return
    }
    this.#incoming = undefined
    this.#filled = 0
    this.#handler.frame(frame)
  }

  #write(): void {
    const queue = this.#queue
    this.#isWriting = queue.length > 0
    if (!this.#isWriting) return
    let count = 1
    for (let bytes = queue[0].bytes.length; count < queue.length; count++) {
      bytes += queue[count].bytes.length
      if (bytes > JOIN_BYTES) break
    }
    this.#hand(queue.splice(0, count), () => this.#write())
  }

  #hand(frames: Frame[], done: () => void): void {
    for (const { bytes } of frames) this.queuedBytes -= bytes.length
    this.#pipe.write(
      frames.map(({ bytes }) => bytes),
      () => {
        for (const frame of frames) frame.release()
        done()
      },
    )
  }
}
