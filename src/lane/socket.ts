// A lane is a TLS connection with a pre-shared key. This is what the addon's TLS and node:tls have in common.
import type { Socket } from 'node:net'
import { errnoOf } from '../errors.js'
import { addon } from '../kernels/addon.js'
import type { LaneKey } from './wire.js'

export const HANDSHAKE_MS = 10_000
/** What the kernel may queue behind the bytes in flight. An urgent block cannot overtake it. */
const UNSENT_BYTES = 1024 * 1024

export interface LaneSocket {
  /** The bytes may be overwritten once `done` has been called, which it is even if the lane ends first. */
  write(bytes: Uint8Array, done: () => void): void
  /** Lets what has been written get out first. */
  end(): void
  destroy(): void
}

/** Nothing here is called before the call that was given it has returned. */
export interface LaneHandler {
  /** The other end has proved the key. */
  open(): void
  /** Where the next bytes belong, so that they can be decrypted in place. Undefined once no more are wanted. */
  space(): Uint8Array | undefined
  /** The bytes are valid only during the call. They may lie at the start of the space. */
  push(bytes: Uint8Array): void
  /** Called once, and last. There is no problem if either end closed it. */
  closed(problem: string | undefined): void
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

export function tune(socket: Socket): void {
  socket.setNoDelay(true)
  const fd = descriptorOf(socket)
  if (fd !== undefined) addon?.limitUnsent?.(fd, UNSENT_BYTES)
}

/**
 * Destroys the socket unless it emits `event` within `ms`. A thread that has been blocked runs its timers before it
 * reads its sockets, so the socket gets one more turn of the event loop.
 */
export function failUnless(socket: Socket, event: string, ms: number, problem: string): void {
  let isOver = false
  const timer = setTimeout(() => setImmediate(() => isOver || socket.destroy(new Error(problem))), ms)
  const end = (): void => {
    isOver = true
    clearTimeout(timer)
  }
  socket.once(event, end).once('close', end)
}

/** Ends the socket as soon as the other end does, since a write to one that no longer reads would never end. */
export function reportEnd(socket: Socket, closed: LaneHandler['closed']): void {
  let problem: string | undefined
  socket.on('error', (error) => {
    problem ??= errnoOf(error) ?? error.message
    socket.destroy()
  })
  socket.once('end', () => socket.destroy()).once('close', () => closed(problem))
}
