import { protocolError } from '../collective/envelope.js'
import type { Frame, FramePool } from '../collective/frame.js'
import { grouped } from '../errors.js'
import { ExitWatch, type TcpAddress } from './exit-watch.js'
import { FrameConnection, type Pipe } from './frame-connection.js'
import { FrameLog } from './frame-log.js'
import { type Control, decodeControl, encodeControl, isControl } from './link-control.js'

const PINGS_PER_TIMEOUT = 8
const PING_MS = { least: 50, most: 1000 }
/** A connection that has been silent for so many pings is stalled. */
const STALL_PINGS = 3
/** The first round trip includes the other end's start, so this many are measured at once. */
const FIRST_PINGS = 4
const MAX_QUEUED_TO_ANSWER = 8
/** The receiver acknowledges after this much, and at each tick. It bounds what the sender keeps beyond its windows. */
const ACK_AFTER = { frames: 32, bytes: 2 ** 20 }
const MAX_UNREAD_BYTES = 256 * 2 ** 20
/** Both ends may dial at once, while the connection that they replace is still there. */
const MAX_CONNECTIONS = 4
/** This host has given the connection up, which says nothing about the other process. */
const LOCAL_FAILURE = /ECONNABORTED|ETIMEDOUT|E(HOST|NET)(UNREACH|DOWN)/

export interface LinkHandler {
  /** The other end has been heard from for the first time. */
  open(): void
  /** Takes the reference. An error that it throws ends the link. */
  frame(frame: Frame): void
  /** The link needs a new connection, or no longer does. */
  stalled?(isStalled: boolean): void
  /** The link is about to end for silence. What is sent now is there for the other end, if it wakes. */
  silent?(): void
  /** More lanes would carry more, in one direction or the other. */
  wantsLanes?(count: number): void
  closed(reason: string): void
}

export interface ConnectionOptions {
  /** Where the other process listens, if this end can be expected to reach it there. */
  listensAt?: TcpAddress
  /** The other end has been heard from on this connection. */
  open?(): void
  closed?(reason: string): void
}

interface Path extends ConnectionOptions {
  connection: FrameConnection
  isOpen: boolean
  /** The number of the next frame that comes on it. */
  next: number
  pingedAgoMs: number
}

/**
 * Frames between two peers of a group, each delivered once and in order. A link outlives its connections: it keeps
 * what it has sent until that is acknowledged, and sends it again on the next one. It ends when either end closes it,
 * when the other process has exited, or when nothing has been heard for the timeout.
 */
export class Link {
  /** The least so far. Infinite until a ping has been answered. */
  roundTripMs = Number.POSITIVE_INFINITY
  readonly #frames: FramePool
  readonly #handler: LinkHandler
  /** Undefined at a coordinator, which takes each worker's own. */
  readonly #ownTimeoutMs: number | undefined
  #otherTimeoutMs = 30_000
  /** Frames are received on all of them, and sent on one. */
  readonly #paths = new Set<Path>()
  #sendingPath: Path | undefined
  readonly #log = new FrameLog()
  #receivedCount = 0
  readonly #unacknowledged = { frames: 0, bytes: 0 }
  #quietMs = 0
  /** How long ago frames were first sent again, if none has been acknowledged since. */
  #resentAgoMs: number | undefined
  #pongs = 0
  #exitWatch: ExitWatch | undefined
  #isStalled = false
  #state: 'new' | 'open' | 'closed' = 'new'

  constructor(frames: FramePool, timeoutMs: number | undefined, handler: LinkHandler) {
    this.#frames = frames
    this.#ownTimeoutMs = timeoutMs
    this.#handler = handler
  }

  /** Adds a connection. Call `ping` once its pipe can be written to. */
  connect(pipe: Pipe, options: ConnectionOptions = {}): { connection: FrameConnection; ping(fd?: number): void } {
    const connection = new FrameConnection(pipe, this.#frames, {
      frame: (frame) => (isControl(frame) ? this.#control(path, decodeControl(frame)) : this.#receive(path, frame)),
      violated: (reason) => this.close(reason),
      closed: (reason) => this.#lose(path, reason),
    })
    const path: Path = { ...options, connection, isOpen: false, next: 0, pingedAgoMs: 0 }
    const spare = [...this.#paths].find((other) => other !== this.#sendingPath)
    if (this.#paths.add(path).size > MAX_CONNECTIONS) spare?.connection.close('it has been replaced')
    return { connection, ping: () => this.#ping(path) }
  }

  /** Takes the reference. */
  send(frame: Frame): void {
    if (this.#state === 'closed') {
      frame.release()
      return
    }
    this.#log.add(frame)
    this.#sendingPath?.connection.send(frame.retain())
    this.#checkUnread(this.#log.bytes)
  }

  tick(elapsedMs: number): void {
    const timeoutMs = this.#ownTimeoutMs ?? this.#otherTimeoutMs
    const wantedPingMs = Math.min(timeoutMs, this.#otherTimeoutMs) / PINGS_PER_TIMEOUT
    const pingMs = Math.min(PING_MS.most, Math.max(PING_MS.least, wantedPingMs))
    const stallMs = STALL_PINGS * pingMs
    this.#quietMs += elapsedMs
    if (this.#resentAgoMs !== undefined) this.#resentAgoMs += elapsedMs
    for (const path of this.#paths) {
      path.connection.quietMs += elapsedMs
      path.pingedAgoMs += elapsedMs
      if (path.isOpen) this.#quietMs = Math.min(this.#quietMs, path.connection.quietMs)
      if (path.isOpen && path.pingedAgoMs >= pingMs && !path.connection.isWriting) this.#ping(path)
      this.#checkUnread(path.connection.queuedBytes)
    }
    const isStalled = this.#quietMs > stallMs
    // A path that lets each new connection through and then drops its large packets would otherwise be dialled for ever.
    const isFutile = isStalled && (this.#resentAgoMs ?? 0) > timeoutMs
    if (this.#state !== 'closed' && (this.#quietMs > timeoutMs || isFutile)) {
      this.#handler.silent?.()
      this.close(`it has been silent for ${Number((timeoutMs / 1000).toPrecision(3))} s`)
    }
    if (this.#state !== 'open') return
    // A stalled connection may yet come back, so it is kept until another one works.
    for (const { connection, isOpen } of this.#paths) {
      const isBehind = connection.quietMs > (isOpen ? this.#quietMs + stallMs - pingMs : timeoutMs)
      if (!isBehind || (isOpen && isStalled)) continue
      connection.discard()
      connection.close('no answer')
    }
    this.#setStalled(isStalled || this.#sendingPath === undefined)
    if (this.#unacknowledged.frames > 0) this.#acknowledge()
    this.#exitWatch?.tick(elapsedMs)
  }

  /** Ends the link at both ends. What is queued is still sent. */
  close(reason: string): void {
    if (this.#state === 'closed') return
    this.#state = 'closed'
    this.#exitWatch?.stop()
    // On any other connection, the end could overtake the last frames.
    for (const path of this.#sendingPath ? [this.#sendingPath] : this.#paths) this.#sendControl(path, 'end')
    for (const { connection } of this.#paths) connection.close(reason)
    this.#log.clear()
    this.#handler.closed(reason)
  }

  #receive(path: Path, frame: Frame): void {
    if (!path.isOpen || path.next++ < this.#receivedCount) {
      frame.release()
      if (!path.isOpen) throw protocolError('a frame before its first ping')
      return
    }
    this.#receivedCount++
    const unacknowledged = this.#unacknowledged
    unacknowledged.bytes += frame.bytes.length
    if (++unacknowledged.frames >= ACK_AFTER.frames || unacknowledged.bytes >= ACK_AFTER.bytes) this.#acknowledge()
    this.#handler.frame(frame)
  }

  #control(path: Path, { type, count, timeoutMs, sentAt }: Control): void {
    if (type === 'end') this.close('the connection closed')
    else if (type === 'resume') {
      if (count > this.#receivedCount) throw protocolError('frames that follow a gap')
      path.next = count
    } else {
      // This also turns away a peer that resumes a link which has ended here, before the link opens.
      if (this.#log.acknowledge(count)) this.#resentAgoMs = undefined
      this.#otherTimeoutMs = timeoutMs || this.#otherTimeoutMs
      if (type === 'ping' && path.connection.queuedFrames < MAX_QUEUED_TO_ANSWER)
        this.#sendControl(path, 'pong', sentAt)
      if (type === 'pong') this.#measure(path, performance.now() - sentAt)
      if (!path.isOpen) this.#open(path)
    }
  }

  #measure(path: Path, sampleMs: number): void {
    if (sampleMs >= 0) this.roundTripMs = Math.min(this.roundTripMs, sampleMs)
    if (++this.#pongs < FIRST_PINGS) this.#ping(path)
  }

  #open(path: Path): void {
    path.isOpen = true
    this.#quietMs = 0
    this.#exitWatch?.stop()
    this.#exitWatch = undefined
    path.open?.()
    if (this.#sendingPath === undefined) this.#sendOn(path)
    this.#setStalled(false)
    if (this.#state !== 'new') return
    this.#state = 'open'
    this.#handler.open()
  }

  #sendOn(path: Path): void {
    this.#sendingPath = path
    const { first, frames } = this.#log
    if (first > 0) this.#sendControl(path, 'resume')
    for (const frame of frames) path.connection.send(frame.retain())
    if (frames.length > 0) this.#resentAgoMs ??= 0
  }

  #lose(path: Path, reason: string): void {
    this.#paths.delete(path)
    path.closed?.(reason)
    if (this.#state === 'new' && this.#paths.size === 0) this.close(reason)
    if (this.#state !== 'open' || path !== this.#sendingPath) return
    this.#sendingPath = undefined
    const other = [...this.#paths].findLast(({ isOpen }) => isOpen)
    if (other !== undefined) {
      this.#sendOn(other)
      return
    }
    this.#quietMs = Math.min(this.#quietMs, path.connection.quietMs)
    const roundTripMs = Number.isFinite(this.roundTripMs) ? this.roundTripMs : 0
    if (!LOCAL_FAILURE.test(reason))
      this.#exitWatch = new ExitWatch(path.listensAt, roundTripMs, () => this.close(reason))
    this.#setStalled(true)
  }

  #setStalled(isStalled: boolean): void {
    if (isStalled === this.#isStalled) return
    this.#isStalled = isStalled
    this.#handler.stalled?.(isStalled)
  }

  #checkUnread(bytes: number): void {
    if (bytes <= MAX_UNREAD_BYTES) return
    for (const { connection } of this.#paths) connection.discard()
    this.close(`what it has not read is over the limit of ${grouped(MAX_UNREAD_BYTES)} bytes`)
  }

  #ping(path: Path): void {
    path.pingedAgoMs = 0
    this.#sendControl(path, 'ping', performance.now())
  }

  #acknowledge(): void {
    this.#unacknowledged.frames = 0
    this.#unacknowledged.bytes = 0
    if (this.#sendingPath !== undefined) this.#sendControl(this.#sendingPath, 'ack')
  }

  #sendControl({ connection }: Path, type: Control['type'], sentAt = 0): void {
    const count = type === 'resume' ? this.#log.first : this.#receivedCount
    connection.send(encodeControl(this.#frames, { type, count, sentAt, timeoutMs: this.#ownTimeoutMs ?? 0 }))
  }
}
