import type { Connection, MultiaddrConnection } from '@libp2p/interface'
import { FairShare } from '../lane/fair-share.js'
import type { LimitLog } from '../limit-log.js'
import { hostOf } from './address.js'

const MAX_STRANGERS_PER_ADDRESS = 1024
const MAX_STRANGERS = 4096

interface Inbound {
  socket: MultiaddrConnection
  address: string
  sessions: number
}

/**
 * Limits the inbound connections that carry no session: those in a handshake, idle, or used for the DHT, a relay or
 * Bitswap.
 */
export class UnadmittedConnections {
  /** The `timeline` object is the key because it is all that a libp2p connection exposes of its socket. */
  readonly #byTimeline = new WeakMap<object, Inbound>()
  readonly #share: FairShare<Inbound>

  constructor(tell: LimitLog) {
    const shares = { each: MAX_STRANGERS_PER_ADDRESS, all: MAX_STRANGERS }
    this.#share = new FairShare(shares, ({ socket, address }, limit) => {
      socket.abort(new Error('there are too many unauthenticated connections'))
      const what = `unauthenticated connections${limit === 'each' ? ' from one address' : ''}`
      tell(shares[limit], what, `the oldest from ${address} is closed`)
    })
  }

  accepted(socket: MultiaddrConnection): void {
    const inbound = { socket, address: hostOf(socket.remoteAddr) ?? '', sessions: 0 }
    this.#byTimeline.set(socket.timeline, inbound)
    socket.addEventListener('close', () => this.#share.delete(inbound.address, inbound))
    this.#count(inbound)
  }

  /** Stops counting the connection until `gone` resolves, which is when the admitted session has ended. */
  admitted(connection: Connection, gone: Promise<void>): void {
    const inbound = this.#byTimeline.get(connection.timeline)
    if (inbound === undefined) return
    inbound.sessions++
    this.#share.delete(inbound.address, inbound)
    void gone.then(() => --inbound.sessions === 0 && this.#count(inbound))
  }

  #count(inbound: Inbound): void {
    if (inbound.socket.status === 'open') this.#share.add(inbound.address, inbound)
  }
}
