import { checkInteger } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import type { LocalPeer } from '../peer/peer.js'
import type { Call } from './families.js'

export interface Closable {
  close(): unknown
}

/** What the process that runs the peer gives to each of its clients. */
export interface BridgeHost {
  peer: LocalPeer
  /** Where clients that cannot share a memfd put files in its place. */
  sharedFolder: string
  /** Whether the peer outlives the client and has others. */
  isDaemon: boolean
  /** Where a daemon keeps blocks that other clients may ask for. */
  keptFolder?: string
}

/** One connection's peer, and what it has open, each under a number. */
export class Client {
  readonly host: BridgeHost
  readonly peer: LocalPeer
  readonly #held = new Map<unknown, Closable>()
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

  get<Thing extends Closable>(handle: unknown, kind: abstract new (...args: never[]) => Thing): Thing {
    const thing = this.#held.get(checkInteger('a handle', handle, 0))
    if (thing instanceof kind) return thing
    throw new TensorSwapError('CLOSED', `handle ${handle} has been closed, or is not of the kind that this call takes`)
  }

  async release(handle: unknown): Promise<void> {
    const thing = this.#held.get(handle)
    this.#held.delete(handle)
    await thing?.close()
  }

  /** Newest first, since later things are built on earlier ones. */
  async close(onError: (error: unknown) => void): Promise<void> {
    for (const handle of [...this.#held.keys()].reverse()) await this.release(handle).catch(onError)
  }
}

export const calls: Record<string, Call> = {
  close: ({ handle }, client) => client.release(handle),
}
