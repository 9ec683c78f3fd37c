import { availableParallelism } from 'node:os'
import { protocolError } from '../collective/envelope.js'
import type { Frame, FramePool } from '../collective/frame.js'
import { grouped } from '../errors.js'
import { LaneGauge } from '../lane/gauge.js'
import { LaneCount, MAX_LANES } from '../lane/lane-count.js'
import { Flow } from '../lane/rate-balance.js'
import { ExitWatch, type TcpAddress } from './exit-watch.js'
import { FrameConnection, type Pipe } from './frame-connection.js'
import { FrameLog } from './frame-log.js'
import { FrameOrder } from './frame-order.js'
import { type Control, decodeControl, encodeControl, isControl } from './link-control.js'
import { type Stripe, Striping } from './link-stripes.js'
import { ClockOffset } from './metrics/clock-offset.js'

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
/** Both ends may dial at once, while the lanes that they replace are still there. */
const MAX_CONNECTIONS = MAX_LANES + 3
/** Half the cores are left to the arithmetic and to the caller. */
const LANE_THREADS = Math.min(4, availableParallelism() >> 1)
/** A request for lanes that have not come is repeated this often. */
const WIDEN_MS = 2000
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

interface Path extends ConnectionOptions, Stripe {
  isOpen: boolean
  /** The other end has sent its last frame on it. */
  hasEnded: boolean
  /** The numbers that the next frame in each direction has, unless a `resume` or a `skip` comes first. */
  nextIn: number
  nextOut: number
  pingedAgoMs: number
}

/**
 * Frames between two peers of a group, each delivered once and in order. They are spread over as many connections
 * as raise the rate. A link outlives its connections: it keeps what it has sent until that is acknowledged, and sends
 * it again on another one. It ends when either end closes it, when the other process has exited, or when nothing has
 * been heard for the timeout.
 */
export class Link {
  /** The least so far. Infinite until a ping has been answered. */
  roundTripMs = Number.POSITIVE_INFINITY
  readonly clockOffset = new ClockOffset()
  readonly flow = new Flow()
  readonly #frames: FramePool
  readonly #handler: LinkHandler
  /** Undefined at a coordinator, which takes each worker's own. */
  readonly #ownTimeoutMs: number | undefined
  #otherTimeoutMs = 30_000
  readonly #paths = new Set<Path>()
  /** Oldest first. Frames are received on all of them, and sent on as many as `#laneCount` wants. */
  #openPaths: Path[] = []
  readonly #striping = new Striping<Path>()
  readonly #laneCount: LaneCount
  #widened = { count: 1, agoMs: 0 }
  readonly #log = new FrameLog<Path>()
  readonly #order = new FrameOrder()
  /** How many frames the other end sent in all, once it has ended the link. */
  #finalCount = Number.POSITIVE_INFINITY
  readonly #unacknowledged = { frames: 0, bytes: 0 }
  #quietMs = 0
  /** How long ago frames were first sent again, if none has been acknowledged since. */
  #resentAgoMs: number | undefined
  #pongs = 0
  #exitWatch: ExitWatch | undefined
  #isStalled = false
  #state: 'new' | 'open' | 'closed' = 'new'

  constructor(
    frames: FramePool,
    timeoutMs: number | undefined,
    handler: LinkHandler,
    laneCount = new LaneCount(LANE_THREADS),
  ) {
    this.#laneCount = laneCount
    this.#frames = frames
    this.#ownTimeoutMs = timeoutMs
    this.#handler = handler
  }

  /** Adds a connection. Call `ping` once its pipe can be written to, with the descriptor if it is a socket. */
  connect(pipe: Pipe, options: ConnectionOptions = {}): { connection: FrameConnection; ping(fd?: number): void } {
    const connection = new FrameConnection(pipe, this.#frames, {
      frame: (frame) => (isControl(frame) ? this.#control(path, decodeControl(frame)) : this.#receive(path, frame)),
      violated: (reason) => this.close(reason),
      closed: (reason) => this.#lose(path, reason),
    })
    const gauge = new LaneGauge()
    const path: Path = {
      ...options,
      connection,
      gauge,
      isOpen: false,
      hasEnded: false,
      nextIn: 0,
      nextOut: 0,
      pingedAgoMs: 0,
    }
    const spare = [...this.#paths].find(({ isOpen }) => !isOpen) ?? this.#openPaths.at(-1)
    if (this.#paths.add(path).size > MAX_CONNECTIONS) spare?.connection.close('it has been replaced')
    const ping = (fd?: number): void => {
      gauge.fd = fd
      this.#ping(path)
    }
    return { connection, ping }
  }

  /** Takes the reference. */
  send(frame: Frame): void {
    if (this.#state === 'closed') {
      frame.release()
      return
    }
    this.#log.add(frame)
    this.#sendWaiting()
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
    this.#setStalled(isStalled || this.#openPaths.length === 0)
    if (this.#unacknowledged.frames > 0) this.#acknowledge()
    this.#countLanes(elapsedMs)
    this.#sendWaiting()
    this.#exitWatch?.tick(elapsedMs)
  }

  /** Holds the link to this rate, which may be infinite, for as long as bytes wait in its socket. */
  limit(bytesPerMs: number): void {
    const gauge = this.#openPaths[0]?.gauge
    const isLimited = this.flow.isBacklogged && Number.isFinite(bytesPerMs)
    gauge?.limit(isLimited ? bytesPerMs : Number.POSITIVE_INFINITY)
    // Without a limit, a fresh start would overshoot the line.
    if (isLimited && this.flow.takeRest()) gauge?.restartBbr()
  }

  /** Ends the link at both ends. What is queued is still sent. */
  close(reason: string): void {
    if (this.#state === 'closed') return
    this.#state = 'closed'
    this.#exitWatch?.stop()
    this.#sendWaiting()
    for (const path of this.#paths) this.#sendControl(path, 'end', this.#log.end)
    for (const { connection } of this.#paths) connection.close(reason)
    this.#log.clear()
    this.#order.clear()
    this.#handler.closed(reason)
  }

  get #knownRoundTripMs(): number {
    return Number.isFinite(this.roundTripMs) ? this.roundTripMs : 0
  }

  #receive(path: Path, frame: Frame): void {
    if (!path.isOpen) {
      frame.release()
      throw protocolError('a frame before its first ping')
    }
    const unacknowledged = this.#unacknowledged
    for (let due = this.#order.add(path.nextIn++, frame); due !== undefined; due = this.#order.next()) {
      unacknowledged.bytes += due.bytes.length
      if (++unacknowledged.frames >= ACK_AFTER.frames || unacknowledged.bytes >= ACK_AFTER.bytes) this.#acknowledge()
      this.#handler.frame(due)
    }
    this.#closeIfEnded()
  }

  #control(path: Path, { type, count, timeoutMs, sentAt }: Control): void {
    if (type === 'end') {
      path.hasEnded = true
      this.#finalCount = count
      this.#closeIfEnded()
    } else if (type === 'resume' && count > this.#order.count) throw protocolError('frames that follow a gap')
    else if (type === 'resume' || type === 'skip') path.nextIn = count
    else if (type === 'widen') this.#askForLanes(count)
    else {
      // This also turns away a peer that resumes a link which has ended here, before the link opens.
      if (this.#log.acknowledge(count)) this.#resentAgoMs = undefined
      this.#otherTimeoutMs = timeoutMs || this.#otherTimeoutMs
      if (type === 'ping' && path.connection.queuedFrames < MAX_QUEUED_TO_ANSWER)
        this.#sendControl(path, 'pong', this.#order.count, sentAt)
      if (type === 'ping') this.clockOffset.note(sentAt, performance.now())
      if (type === 'pong') this.#measure(path, performance.now() - sentAt)
      if (!path.isOpen) this.#open(path)
      else this.#sendWaiting()
    }
  }

  /** An `end` may overtake the last frames on other lanes, so the link lasts while those can still come. */
  #closeIfEnded(): void {
    if (this.#finalCount === Number.POSITIVE_INFINITY) return
    if (this.#order.count >= this.#finalCount || this.#openPaths.every(({ hasEnded }) => hasEnded))
      this.close('the connection closed')
  }

  #countLanes(elapsedMs: number): void {
    const readings = this.#openPaths.map(({ gauge }) => gauge.read()).slice(0, this.#laneCount.wanted)
    this.#laneCount.tick(elapsedMs, readings, this.#knownRoundTripMs)
    const { wanted } = this.#laneCount
    this.flow.tick(elapsedMs, readings, wanted)
    this.#widened.agoMs += elapsedMs
    if (this.#isStalled || readings.length >= wanted) return
    if (wanted === this.#widened.count && this.#widened.agoMs < WIDEN_MS) return
    this.#widened = { count: wanted, agoMs: 0 }
    // Perhaps only the other end can dial.
    this.#sendControl(this.#openPaths[0], 'widen', wanted)
    this.#askForLanes(wanted)
  }

  #askForLanes(total: number): void {
    const count = Math.min(total, MAX_LANES) - this.#paths.size
    if (count > 0 && this.#state === 'open') this.#handler.wantsLanes?.(count)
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
    this.#openPaths.push(path)
    path.nextOut = this.#log.first
    if (path.nextOut > 0) this.#sendControl(path, 'resume', path.nextOut)
    if (this.#openPaths.length === 1 && this.#log.bytes > 0) this.#resentAgoMs ??= 0
    this.#sendWaiting()
    this.#setStalled(false)
    if (this.#state !== 'new') return
    this.#state = 'open'
    this.#handler.open()
  }

  #sendWaiting(): void {
    while (this.#openPaths.length > 0) {
      const isClosed = this.#state === 'closed'
      const entry = this.#log.nextWaiting(isClosed)
      if (entry === undefined) return
      const { number, frame } = entry
      const stripes = this.#openPaths.slice(0, this.#laneCount.wanted)
      const path = this.#striping.choose(
        stripes,
        frame.bytes.length,
        this.#log.bytesAfter(entry),
        isClosed ? 0 : this.#knownRoundTripMs,
      )
      if (path === undefined) return
      if (path.nextOut !== number) this.#sendControl(path, 'skip', number)
      path.nextOut = number + 1
      path.gauge.wrote(frame.bytes.length)
      entry.path = path
      path.connection.send(frame.retain())
    }
  }

  #lose(path: Path, reason: string): void {
    this.#paths.delete(path)
    this.#openPaths = this.#openPaths.filter((other) => other !== path)
    path.closed?.(reason)
    if (this.#state === 'new' && this.#paths.size === 0) this.close(reason)
    if (path.isOpen) this.#closeIfEnded()
    if (this.#state !== 'open' || !path.isOpen) return
    const hadFrames = this.#log.takeBack(path)
    if (this.#openPaths.length > 0) {
      if (hadFrames) this.#resentAgoMs ??= 0
      this.#sendWaiting()
      return
    }
    this.#quietMs = Math.min(this.#quietMs, path.connection.quietMs)
    if (!LOCAL_FAILURE.test(reason))
      this.#exitWatch = new ExitWatch(path.listensAt, this.#knownRoundTripMs, () => this.close(reason))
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
    this.#sendControl(path, 'ping', this.#order.count, performance.now())
  }

  #acknowledge(): void {
    this.#unacknowledged.frames = 0
    this.#unacknowledged.bytes = 0
    if (this.#openPaths.length > 0) this.#sendControl(this.#openPaths[0], 'ack', this.#order.count)
  }

  #sendControl({ connection }: Path, type: Control['type'], count: number, sentAt = 0): void {
    connection.send(encodeControl(this.#frames, { type, count, sentAt, timeoutMs: this.#ownTimeoutMs ?? 0 }))
  }
}
