// A lane is a TLS connection with a pre-shared key. This is what the addon's TLS and node:tls have in common.
import type { Socket } from 'node:net'
import { errnoOf } from '../errors.js'
import { addon } from '../kernels/addon.js'
import type { BlockSink, RoundSink } from '../kernels/lane.js'
import type { LaneKey } from './wire.js'

export const HANDSHAKE_MS = 10_000
/** What the kernel may queue behind the bytes in flight. An urgent block cannot overtake it. */
const UNSENT_BYTES = 1024 * 1024

export interface LaneSocket {
  /** Whether it sends a write's pieces without first copying them together. */
  readonly isGathering?: boolean
  /** The pieces may be overwritten once `done` has been called, which it is even if the lane ends first. */
  write(pieces: Uint8Array[], done: () => void): void
  /** Lets what has been written get out first. */
  end(): void
  destroy(): void
}

/** Where the addon's frame loop hands its frames. `roundsOnThread` runs that loop on a native thread. */
export type LaneFrames = { kind: 'blocks'; sink: BlockSink } | { kind: 'rounds' | 'roundsOnThread'; sink: RoundSink }

/** Nothing here is called before the call that was given it has returned. */
export type LaneHandler = LaneFrames & {
  /** The other end has proved the key. The descriptor is only for reading the socket's statistics. */
  open(fd: number | undefined): void
  /** Under node:tls, the bytes come here instead of as frames. They are valid only during the call. */
  push(bytes: Uint8Array): void
  /** Called once, and last. There is no problem if either end closed it. A violation is a malformed frame. */
  closed(problem: string | undefined, isViolation: boolean): void
}

/** What an accepted connection's dialler has sent so far, and the identity that it names there. */
export interface Greeting {
  hello: Uint8Array
  identity: string
}

/** A connection whose dialler has named an identity, and has yet to prove that it has the key. */
export interface AcceptedLane extends Greeting {
  fd: number
}

export interface LaneAddress extends LaneKey {
  host: string
  port: number
  connectMs: number
}

/** Node has no public way to a socket's descriptor. */
export function descriptorOf(socket: Socket): number | undefined {
  const fd = (socket as unknown as { _handle?: { fd?: number } })._handle?.fd
  return fd !== undefined && fd >= 0 ? fd : undefined
}

/** Sets a connected socket's options. */
export function tune(fd: number): void {
  addon?.limitUnsent?.(fd, UNSENT_BYTES)
  addon?.preferBbr?.(fd)
}

/**
 * Calls `fail` unless the returned function is called within `ms`. A thread that has been blocked runs its timers
 * before it reads its sockets, so the wait gets one more turn of the event loop.
 */
export function deadline(ms: number, fail: () => void): () => void {
  let isOver = false
  const timer = setTimeout(() => setImmediate(() => isOver || fail()), ms)
  return () => {
    isOver = true
    clearTimeout(timer)
  }
}

/** Destroys the socket unless it emits `event` within `ms`. */
export function failUnless(socket: Socket, event: string, ms: number, problem: string): void {
  const end = deadline(ms, () => socket.destroy(new Error(problem)))
  socket.once(event, end).once('close', end)
}

/** Ends the socket as soon as the other end does, since a write to one that no longer reads would never end. */
export function reportEnd(socket: Socket, closed: LaneHandler['closed']): void {
  let problem: string | undefined
  socket.on('error', (error) => {
    problem ??= errnoOf(error) ?? error.message
    socket.destroy()
  })
  socket.once('end', () => socket.destroy()).once('close', () => closed(problem, false))
}
