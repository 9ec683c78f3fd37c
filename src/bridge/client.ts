import { checkInteger } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import type { Backend } from '../peer/backend/backend.js'

/**
 * The handler of one call. It declares the type of its own arguments, which arrive as the client sent them: the handler
 * checks those that it uses, and the library those that it is passed. `signal` fires when the client cancels the call
 * or goes away, and `report` sends progress. The result is sent as JSON.
 */
export type CallHandler = (
  args: never,
  client: Client,
  signal: AbortSignal,
  report: (progress: unknown) => void,
) => unknown

export type CallHandlers = Record<string, CallHandler>

/** The arguments of a call that acts on something which an earlier call opened. */
export interface OnHandle {
  handle: number
}

interface Closable {
  close(): unknown
}

/** What the process that runs the peer gives to each of its clients. */
export interface BridgeHost {
  peer: Backend
  onWarning(message: string): void
  /** Where clients that cannot share a memfd put files in its place. */
  sharedFolder: string
  /** Whether the peer outlives the client and has others. */
  isDaemon: boolean
  /** Where a daemon keeps blocks that other clients may ask for. */
  keptFolder?: string
  /** What a daemon holds of its own, which a snapshot need not copy. */
  held?: {
    /** The folders of that model that stay until somebody removes it. */
    foldersOf(root: string): string[]
    /** Keeps a snapshot in the Hub cache from being evicted or replaced. `name` ends with the commit. */
    keepSnapshot(name: string, path: string): Promise<void>
  }
  /** Calls that only this host answers, by their full names. */
  calls?: ReadonlyMap<string, CallHandler>
}

/** One connection: the peer that serves it, and the things that it has open, each under a numbered handle. */
export class Client {
  readonly host: BridgeHost
  readonly peer: Backend
  readonly #held = new Map<number, Closable>()
  #lastHandle = 0

  constructor(host: BridgeHost) {
    this.host = host
    this.peer = host.peer
  }

  /** A call returns the number as `handle`, so that a client that has cancelled the call knows to close it. */
  keep(thing: Closable): number {
    this.#held.set(++this.#lastHandle, thing)
    return this.#lastHandle
  }

  get<Thing extends Closable>(handle: number, kind: abstract new (...args: never[]) => Thing): Thing {
    const thing = this.#held.get(checkInteger('a handle', handle, 0))
    if (thing instanceof kind) return thing
    throw new TensorSwapError('CLOSED', `handle ${handle} has been closed, or is not of the kind that this call takes`)
  }

  async release(handle: number): Promise<void> {
    const thing = this.#held.get(handle)
    this.#held.delete(handle)
    await thing?.close()
  }

  /** Closes the newest first, since later things are built on earlier ones. */
  async close(onError: (error: unknown) => void): Promise<void> {
    for (const handle of [...this.#held.keys()].reverse()) await this.release(handle).catch(onError)
  }
}

export const calls: CallHandlers = {
  close: ({ handle }: OnHandle, client) => client.release(handle),
}
