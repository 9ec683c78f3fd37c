// Circuit relay v2: reaching, and being reached by, a peer that can only dial out.
import { setTimeout as sleep } from 'node:timers/promises'
import { circuitRelayTransport } from '@libp2p/circuit-relay-v2'
import type { Connection, PeerId, Transport } from '@libp2p/interface'
import type { Ping } from '@libp2p/ping'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import { causeOf, nameOf, resolveName, withoutId } from './address.js'
import type { ServiceHost } from './services.js'

const MAX_CIRCUITS_TAKEN = 1024
const ANSWER_MS = 10_000
const CHECK_EVERY_MS = 500
/** Often enough for a NAT to keep the connection's entry. */
const PING_EVERY_MS = 15_000

/** Listening through the transport would leave a listener behind at every reconnection. */
export interface CircuitTransport extends Transport {
  reservationStore: {
    addRelay(relay: PeerId, type: 'configured'): Promise<unknown>
    hasReservation(relay: PeerId): boolean
  }
}

export async function addCircuitTransport(host: ServiceHost): Promise<CircuitTransport> {
  const transport = await host.extend('circuits', circuitRelayTransport({ maxInboundStopStreams: MAX_CIRCUITS_TAKEN }))
  host.components.transportManager.add(transport)
  return transport as CircuitTransport
}

/** This peer's place at one relay. */
export class Reservation {
  /** What others dial, without this peer's id. */
  address: Multiaddr | undefined
  readonly #host: ServiceHost
  readonly #transport: CircuitTransport
  readonly #relay: Multiaddr
  readonly #warn: (message: string) => void

  constructor(host: ServiceHost, transport: CircuitTransport, relay: Multiaddr, warn: (message: string) => void) {
    this.#warn = warn
    this.#host = host
    this.#transport = transport
    this.#relay = withoutId(relay)
  }

  /** Tries for up to `waitMs`. Once made, the reservation is made again whenever it is lost. */
  async make(waitMs: number, signal: AbortSignal): Promise<void> {
    void this.#keep(await this.#reserveWithin(waitMs, signal))
  }

  async #reserveWithin(waitMs: number, stopped: AbortSignal): Promise<Connection> {
    let hasWarned = !Number.isFinite(waitMs)
    for (const until = performance.now() + waitMs; ; await this.#pause()) {
      try {
        return await this.#reserve(Math.min(waitMs, ANSWER_MS))
      } catch (error) {
        const isNoRelay = (error as Error).name === 'UnsupportedProtocolError'
        const problem = isNoRelay ? 'it does not relay; run its daemon with --relay' : causeOf(error)
        const isFinal = isNoRelay && Number.isFinite(waitMs)
        throwIfAborted(stopped)
        if (!isFinal && performance.now() < until) {
          if (!hasWarned) this.#warn(`waiting for the relay at ${nameOf(this.#relay)}: ${problem}`)
          hasWarned = true
          continue
        }
        const message = `cannot be reached through ${nameOf(this.#relay)}: ${problem}`
        throw new TensorSwapError(isNoRelay ? 'REFUSED' : 'UNREACHABLE', message, { cause: error })
      }
    }
  }

  async #reserve(answerMs: number): Promise<Connection> {
    const signal = AbortSignal.timeout(Math.ceil(answerMs))
    const found = await resolveName(this.#relay)
    const connection = await this.#host.connect(found[Math.floor(Math.random() * found.length)], signal)
    try {
      // The library never again tries a peer that has once turned out not to relay, so that is found out first.
      ;(await connection.newStream('/libp2p/circuit/relay/0.2.0/hop', { signal })).abort(new Error('only a probe'))
      await this.#transport.reservationStore.addRelay(connection.remotePeer, 'configured')
    } catch (error) {
      connection.abort(error as Error)
      throw error
    }
    this.address = multiaddr(`${this.#relay}/p2p/${connection.remotePeer}/p2p-circuit`)
    return connection
  }

  async #keep(first: Connection): Promise<void> {
    const { stopped, node, components } = this.#host
    let relay = first.remotePeer
    for (let quietMs = 0; !stopped.aborted; quietMs += CHECK_EVERY_MS) {
      if (!this.#transport.reservationStore.hasReservation(relay)) {
        this.#warn(`lost the relay at ${nameOf(this.#relay)}; dialling it again`)
        const again = await this.#reserveWithin(Number.POSITIVE_INFINITY, stopped).catch(() => undefined)
        if (again !== undefined) this.#warn(`the relay at ${nameOf(this.#relay)} is back`)
        relay = again?.remotePeer ?? relay
      } else if (quietMs >= PING_EVERY_MS) {
        quietMs = 0
        const signal = AbortSignal.timeout(ANSWER_MS)
        await (components.ping as Ping).ping(relay, { signal }).catch((error) => {
          if (signal.aborted) for (const connection of node.getConnections(relay)) connection.abort(error)
        })
      }
      await this.#pause()
    }
  }

  #pause(): Promise<void> {
    return sleep(CHECK_EVERY_MS, undefined, { signal: this.#host.stopped }).catch(() => {})
  }
}
