import { ENVELOPE_BYTES, type Frame, type FramePool, MAX_FRAME_BYTES } from '../collective/frame.js'
import { grouped, messageOf } from '../errors.js'
import type { RoundSink } from '../kernels/lane.js'

const LENGTH_BYTES = 4
/** A pipe that copies a write's pieces to join them gets only small frames together, and one write at a time. */
const JOINING = { bytes: 16 * 1024, writes: 1 }
/** The addon's lane copies nothing to join them. On a thread of its own, it goes on with a second write at once. */
const GATHERING = { bytes: 768 * 1024, writes: 2 }

/** Carries bytes in order: a lane, or a libp2p stream by way of the main thread. */
export interface Pipe {
  readonly isGathering?: boolean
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
  /** The bytes that the pipe has yet to send, including those of the writes that it has. */
  queuedBytes = 0
  /** For the addon's frame loop. Without that, the bytes come by `push`. */
  readonly sink: RoundSink<Frame> = {
    take: (length) => this.#frames.take(length),
    frame: (frame) => (this.#isClosed ? frame.release() : this.#guarded(() => this.#handler.frame(frame))),
    drop: (frame) => frame.release(),
    heard: (bytes) => {
      if (bytes > 0) this.quietMs = 0
    },
  }
  readonly #pipe: Pipe
  readonly #frames: FramePool
  readonly #handler: ConnectionHandler
  readonly #length = Buffer.alloc(LENGTH_BYTES)
  #incoming: Frame | undefined
  #filled = 0
  readonly #queue: Frame[] = []
  #writes = 0
  #isWriteDue = false
  #isClosed = false

  constructor(pipe: Pipe, frames: FramePool, handler: ConnectionHandler) {
    this.#pipe = pipe
    this.#frames = frames
    this.#handler = handler
  }

  get isWriting(): boolean {
    return this.#writes > 0 || this.#queue.length > 0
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
    if (this.#isWriteDue) return
    this.#isWriteDue = true
    queueMicrotask(() => {
      this.#isWriteDue = false
      this.#write()
    })
  }

  /** The portable twin of native/round-reader.cc. */
  push(bytes: Uint8Array): void {
    this.quietMs = 0
    this.#guarded(() => {
      for (let at = 0; at < bytes.length && !this.#isClosed; ) {
        const target = this.#incoming?.bytes ?? this.#length
        const count = Math.min(bytes.length - at, target.length - this.#filled)
        target.set(bytes.subarray(at, at + count), this.#filled)
        at += count
        this.#filled += count
        if (this.#filled === target.length) this.#advance()
      }
    })
  }

  violated(problem: string): void {
    if (!this.#isClosed) this.#handler.violated(`it broke the protocol: ${problem}`)
  }

  /** Drops the frames that have not been written yet. */
  discard(): void {
    this.#release(this.#queue.splice(0))
  }

  /** What is queued is still sent, since it may be a result that the other end is waiting for. */
  close(reason: string): void {
    if (this.#isClosed) return
    this.#isClosed = true
    this.#incoming?.release()
    this.#incoming = undefined
    const last = this.#queue.splice(0)
    if (last.length > 0) this.#hand(last)
    this.#pipe.end()
    this.#handler.closed(reason)
  }

  #guarded(receive: () => void): void {
    try {
      receive()
    } catch (error) {
      this.violated(messageOf(error))
    }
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
    const [queue, most] = [this.#queue, this.#pipe.isGathering ? GATHERING : JOINING]
    while (queue.length > 0 && this.#writes < most.writes) {
      let count = 1
      for (let bytes = queue[0].bytes.length; count < queue.length; count++) {
        bytes += queue[count].bytes.length
        if (bytes > most.bytes) break
      }
      this.#hand(queue.splice(0, count))
    }
  }

  #hand(frames: Frame[]): void {
    this.#writes++
    this.#pipe.write(
      frames.map(({ bytes }) => bytes),
      () => {
        this.#writes--
        this.#release(frames)
        this.#write()
      },
    )
  }

  #release(frames: Frame[]): void {
    for (const frame of frames) {
      this.queuedBytes -= frame.bytes.length
      frame.release()
    }
  }
}
