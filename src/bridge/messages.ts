// What passes between the bridge and a client in another language, each a line of JSON. See docs/reference/python.md.
import type { ErrorCode } from '../errors.js'

/**
 * A client must speak exactly this one, and so must a command that talks to a daemon. Raise it with any change to the
 * calls or to the daemon's requests, or to what they do, here and in `_bridge.py`.
 */
export const PROTOCOL = 2

export type Arguments = Record<string, unknown>

/** The client's first line. It sends no other until this one is answered. */
export interface Hello {
  command: 'bridge'
  protocol: number
  /** Peer options by their Python names, for a bridge that starts its own peer. */
  options?: Arguments
}

export type ClientMessage = { id: number; call: string; args?: Arguments } | { cancel: number }

export type BridgeMessage =
  | { type: 'ready'; protocol: number }
  | { type: 'result'; id: number; result: unknown }
  /** With no `id`, it answers the hello. */
  | { type: 'error'; id?: number; code: ErrorCode; message: string; retryable: boolean }
  | { type: 'warning'; message: string }
  | { type: 'alive' }
