// The lines of JSON that pass between a peer's process and its clients: the Python package, and the commands that talk
// to a daemon. See docs/formats/bridge.md.
import type { ErrorCode } from '../errors.js'

/** Both sides must speak the same one. Raise it, here and in `_bridge.py`, with any change to a call or to what it does. */
export const PROTOCOL = 5

export type Arguments = Record<string, unknown>

/** The client's first line. Its form is the same in every release, so that unlike releases can refuse each other. */
export interface Hello {
  command: 'bridge'
  protocol: number
  /** Peer options by their Python names, for a bridge that starts its own peer. */
  options?: Arguments
}

export type ClientMessage = { id: number; call: string; args?: Arguments } | { cancel: number }

export type BridgeMessage =
  | { type: 'ready'; protocol: number }
  | { type: 'progress'; id: number; progress: unknown }
  | { type: 'result'; id: number; result: unknown }
  /** An error with no `id` refuses the hello or a malformed line, and ends the connection. */
  | { type: 'error'; id?: number; code: ErrorCode; message: string; retryable: boolean }
  | { type: 'warning'; message: string }
  | { type: 'alive' }
