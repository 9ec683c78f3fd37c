import { ENVELOPE_BYTES, type Frame, type FramePool, MAX_FRAME_BYTES } from '../collective/frame.js'
import { grouped, messageOf } from '../errors.js'

const LENGTH_BYTES = 4
const PING = 0
/** The fields of a ping. */
const AT = { isAnswer: 5, timeoutMs: 8, sentAt: 16 }
const FIRST_PINGS = 4
const MAX_QUEUED_TO_ANSWER = 8
/** A worker's sends are bounded by its windows. A coordinator's are not, and it must not hoard them for a non-reader. */
const MAX_COORDINATOR_QUEUE_BYTES = 256 * 2 ** 20
const PINGS_PER_TIMEOUT = 8
const MIN_PING_MS = 50
/** Smaller frames that are sent together go in one write. Larger ones go alone, since joining them would copy them. */
const JOIN_BYTES = 16 * 1024

/** An ordered way for bytes: a lane, or a libp2p stream by way of the main thread. */
export interface Pipe {
  /** The pieces may be overwritten once `done` has been called. */
  write(pieces: Uint8Array[], done: () => void): void
  /** Lets what has been written get out first. */
  end(): void
}

export interface LinkHandler {
  /** The other end has been heard from for the first time. */
  open(): void
  /** Takes the reference. An error that it throws ends the link. */
  frame(frame: Frame): void
  /** The link is about to end for silence. What is sent now is there for the other end, if it wakes. */
  silent?(): void
  closed(reason: string): void
}

/** A group's frames over one pipe, with pings, so that silence means a peer that is frozen or cut off. */
export class FrameLink {
  /** The least so far. Infinite until a ping has been answered. */
  roundTripMs = Number.POSITIVE_INFINITY
  readonly #pipe: Pipe
  readonly #frames: FramePool
  readonly #handler: LinkHandler
  /** Undefined at a coordinator, which takes each worker's own. */
  readonly #ownTimeoutMs: number | undefined
  #otherTimeoutMs = 30_000
  readonly #length = Buffer.alloc(LENGTH_BYTES)
  #incoming: Frame | undefined
  #filled = 0
  readonly #queue: Frame[] = []
  #queuedBytes = 0
  #isWriting = false
  #quietMs = 0
  #pingedAgoMs = 0
  #answers = 0
  #state: 'new' | 'open' | 'closed' = 'new'

  constructor(pipe: Pipe, frames: FramePool, timeoutMs: number | undefined, handler: LinkHandler) {
    this.#pipe = pipe
    this.#frames = frames
    this.#ownTimeoutMs = timeoutMs
    this.#handler = handler
  }

  /** Call it once the pipe can be written to. */
  ping(): void {
    this.#pingedAgoMs = 0
    this.#sendPing(false, performance.now())
  }

  /** Takes the reference. */
  send(frame: Frame): void {
    if (this.#state === 'closed') {
      frame.release()
      return
    }
    this.#queue.push(frame)
    this.#queuedBytes += frame.bytes.length
    if (this.#ownTimeoutMs === undefined && this.#queuedBytes > MAX_COORDINATOR_QUEUE_BYTES) {
      for (const unsent of this.#queue.splice(0)) unsent.release()
      this.close(`what it has not read is over the limit of ${grouped(MAX_COORDINATOR_QUEUE_BYTES)} bytes`)
      return
    }
    if (this.#isWriting) return
    this.#isWriting = true
    queueMicrotask(() => this.#write())
  }

  /** Where the next bytes belong. Those that are put at its start are then pushed without a copy. */
  space(): Uint8Array | undefined {
    return this.#state === 'closed' ? undefined : (this.#incoming?.bytes ?? this.#length).subarray(this.#filled)
  }

  push(bytes: Uint8Array): void {
    this.#quietMs = 0
    try {
      for (let at = 0; at < bytes.length && this.#state !== 'closed'; ) {
        const target = this.#incoming?.bytes ?? this.#length
        const count = Math.min(bytes.length - at, target.length - this.#filled)
        if (bytes.buffer !== target.buffer) target.set(bytes.subarray(at, at + count), this.#filled)
        at += count
        this.#filled += count
        if (this.#filled === target.length) this.#advance()
      }
    } catch (error) {
      this.close(`it broke the protocol: ${messageOf(error)}`)
    }
  }

  tick(elapsedMs: number): void {
    const timeoutMs = this.#ownTimeoutMs ?? this.#otherTimeoutMs
    this.#quietMs += elapsedMs
    this.#pingedAgoMs += elapsedMs
    const everyMs = Math.max(MIN_PING_MS, Math.min(timeoutMs, this.#otherTimeoutMs) / PINGS_PER_TIMEOUT)
    if (this.#quietMs > timeoutMs && this.#state !== 'closed') {
      this.#handler.silent?.()
      this.close(`it has been silent for ${Number((timeoutMs / 1000).toPrecision(3))} s`)
    } else if (this.#state === 'open' && this.#pingedAgoMs >= everyMs && !this.#isWriting) this.ping()
  }

  /** What is queued is still sent, since it may be a result that the other end is waiting for. */
  close(reason: string): void {
    if (this.#state === 'closed') return
    this.#state = 'closed'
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
    if (frame.bytes[LENGTH_BYTES] === PING) this.#pinged(frame)
    else this.#handler.frame(frame)
  }

  #sendPing(isAnswer: boolean, sentAt: number): void {
    const frame = this.#frames.take(ENVELOPE_BYTES)
    frame.bytes.fill(PING, LENGTH_BYTES).writeUInt32LE(Math.ceil(this.#ownTimeoutMs ?? 0), AT.timeoutMs)
    frame.bytes[AT.isAnswer] = Number(isAnswer)
    frame.bytes.writeDoubleLE(sentAt, AT.sentAt)
    this.send(frame)
  }

  #pinged(frame: Frame): void {
    const [isAnswer, sentAt] = [frame.bytes[AT.isAnswer], frame.bytes.readDoubleLE(AT.sentAt)]
    this.#otherTimeoutMs = frame.bytes.readUInt32LE(AT.timeoutMs) || this.#otherTimeoutMs
    frame.release()
    const sampleMs = performance.now() - sentAt
    if (isAnswer && sampleMs >= 0) this.roundTripMs = Math.min(this.roundTripMs, sampleMs)
    if (!isAnswer && this.#queue.length < MAX_QUEUED_TO_ANSWER) this.#sendPing(true, sentAt)
    // The first sample includes the other end's start, so more are taken at once.
    if (isAnswer && ++this.#answers < FIRST_PINGS) this.ping()
    if (this.#state !== 'new') return
    this.#state = 'open'
    this.#handler.open()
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
    for (const { bytes } of frames) this.#queuedBytes -= bytes.length
    this.#pipe.write(
      frames.map(({ bytes }) => bytes),
      () => {
        for (const frame of frames) frame.release()
        done()
      },
    )
  }
}
