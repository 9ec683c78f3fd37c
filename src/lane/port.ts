// A lane runs in a worker thread, or in the thread of a peer's groups. These are the messages that both understand.
import type { AcceptedLane, LaneAddress } from './socket.js'

/** The first command for a lane, which says where its bytes come from. */
export type OpenCommand =
  | { type: 'dial'; address: LaneAddress }
  | ({ type: 'accept' } & AcceptedLane)
  /** The main thread has the connection, and passes its bytes on by `feed` and `write`. */
  | { type: 'mainThread' }

export type PortCommand =
  /** Bytes that have been received. Their buffer moves to the thread. */
  | { type: 'feed'; bytes: Uint8Array }
  /** Answers a `write`. */
  | { type: 'written' }
  | { type: 'close'; reason?: string }

export type PortEvent =
  /** The descriptor stays the thread's own. Others may use it only to read the socket's statistics. */
  { type: 'open'; fd?: number } | { type: 'write'; bytes: Uint8Array } | { type: 'closed'; reason: string }

/** The main thread's handle on a lane. */
export interface Port {
  post(command: PortCommand): void
}

/** Starts a lane in some thread. `onEvent` is never called before this has returned. */
export type OpenPort<Lane extends Port> = (command: OpenCommand, onEvent: (event: PortEvent) => void) => Lane
