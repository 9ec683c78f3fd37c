// Circuit relay v2: reaching, and being reached by, a peer that can only dial out.
import { setTimeout as sleep } from 'node:timers/promises'
import { circuitRelayTransport } from '@libp2p/circuit-relay-v2'
import type { Connection, PeerId, Transport } from '@libp2p/interface'
import type { Ping } from '@libp2p/ping'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import { Refusal, requestAdmission, type Session } from '../session/admission.js'
import { causeOf, nameOf, resolveName, withoutId } from './address.js'
import type { PeerStream } from './peer-stream.js'
import { keepOpen, relayAdmitter } from './relay-admitter.js'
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

const isUnsupported = (error: unknown): boolean => error instanceof Error && error.name === 'UnsupportedProtocolError'

export async function addCircuitTransport(host: ServiceHost): Promise<CircuitTransport> {
  const transport = await host.extend('circuits', circuitRelayTransport({ maxInboundStopStreams: MAX_CIRCUITS_TAKEN }))
  host.components.transportManager.add(transport)
  return transport as CircuitTransport
}

export interface ReservationOptions {
  /** It is proved to the relay, which by default gives places only to its team. */
  teamKey?: Uint8Array | undefined
  proveTeam?: ((stream: PeerStream) => Promise<boolean>) | undefined
  /** How long the first reservation is tried for. */
  waitMs: number
  onWarning(message: string): void
}

/** This peer's place at one relay. */
export class Reservation {
  /** What others dial, without this peer's id. */
  address: Multiaddr | undefined
  readonly #host: ServiceHost
  readonly #transport: CircuitTransport
  readonly #relay: Multiaddr
  readonly #options: ReservationOptions
  /** The session in which this peer proved the team's key. */
  #session: Session | undefined
  #proof: PeerStream | undefined

  constructor(host: ServiceHost, transport: CircuitTransport, relay: Multiaddr, options: ReservationOptions) {
    this.#options = options
    this.#host = host
    this.#transport = transport
    this.#relay = withoutId(relay)
  }

  /** Once made, the reservation is made again whenever it is lost. */
  async make(signal: AbortSignal): Promise<void> {
    void this.#keep(await this.#reserveWithin(this.#options.waitMs, signal))
  }

  async #reserveWithin(waitMs: number, stopped: AbortSignal): Promise<Connection> {
    const isFirst = Number.isFinite(waitMs)
    let [hasWarned, warnedRefusal] = [!isFirst, '']
    for (const until = performance.now() + waitMs; ; await this.#pause()) {
      try {
        return await this.#reserve(Math.min(waitMs, ANSWER_MS))
      } catch (error) {
        throwIfAborted(stopped)
        const refusal = this.#refusalIn(error)
        const problem = refusal ?? causeOf(error)
        if ((isFirst && refusal !== undefined) || performance.now() >= until) {
          const message = `cannot be reached through ${nameOf(this.#relay)}: ${problem}`
          throw new TensorSwapError(refusal === undefined ? 'UNREACHABLE' : 'REFUSED', message, { cause: error })
        }
        if (!hasWarned || (refusal ?? warnedRefusal) !== warnedRefusal)
          this.#options.onWarning(`waiting for the relay at ${nameOf(this.#relay)}: ${problem}`)
        hasWarned = true
        warnedRefusal = refusal ?? warnedRefusal
      }
    }
  }

  /** What to tell the user, if the relay has said no in a way that waiting will not change. */
  #refusalIn(error: unknown): string | undefined {
    if (isUnsupported(error)) return 'it does not relay; run its daemon with --relay'
    if (!messageOf(error).includes('status PERMISSION_DENIED')) return undefined
    const key = (this.#options.teamKey ?? this.#options.proveTeam) === undefined ? 'no key' : 'another key'
    return (
      `it gives places only to its team, and this peer has ${key}; give both the same --secret-file, ` +
      'or run its daemon with --relay-open. Fetching with a ticket needs no --via'
    )
  }

  async #reserve(answerMs: number): Promise<Connection> {
    const signal = AbortSignal.timeout(Math.ceil(answerMs))
    const found = await resolveName(this.#relay)
    const address = found[Math.floor(Math.random() * found.length)]
    let connection = await this.#host.connect(address, signal)
    try {
      // The library never again tries a peer that has once turned out not to relay, so that is found out first.
      ;(await connection.newStream('/libp2p/circuit/relay/0.2.0/hop', { signal })).abort(new Error('only a probe'))
      if (await this.#isTurnedAway(connection, signal)) {
        // A refusal ends its connection, and the relay may still be open to peers outside its team.
        connection.abort(new Error('refused'))
        connection = await this.#host.connect(address, signal)
      }
      await this.#transport.reservationStore.addRelay(connection.remotePeer, 'configured')
    } catch (error) {
      connection.abort(error as Error)
      throw error
    }
    this.address = multiaddr(`${this.#relay}/p2p/${connection.remotePeer}/p2p-circuit`)
    return connection
  }

  /** Proves the team's key, if there is one, and says whether the relay refused it. */
  async #isTurnedAway(connection: Connection, signal: AbortSignal): Promise<boolean> {
    const { teamKey, proveTeam } = this.#options
    if (proveTeam !== undefined) {
      this.#proof?.raw.abort(new Error('it is replaced'))
      try {
        this.#proof = await this.#host.openStream(connection, signal)
        return !(await proveTeam(this.#proof))
      } catch (error) {
        if (isUnsupported(error)) return false
        throw error
      }
    }
    if (teamKey === undefined) return false
    this.#session?.stream.abort('it is replaced')
    try {
      this.#session = await requestAdmission(await this.#host.open(connection, signal), relayAdmitter(teamKey))
      keepOpen(this.#session)
    } catch (error) {
      if (error instanceof Refusal) return true
      // A stock libp2p relay knows nothing of teams.
      if (!isUnsupported(error)) throw error
    }
    return false
  }

  async #keep(first: Connection): Promise<void> {
    const { stopped, node, components } = this.#host
    let relay = first.remotePeer
    for (let quietMs = 0; !stopped.aborted; quietMs += CHECK_EVERY_MS) {
      if (!this.#transport.reservationStore.hasReservation(relay)) {
        this.#options.onWarning(`lost the relay at ${nameOf(this.#relay)}; dialling it again`)
        const again = await this.#reserveWithin(Number.POSITIVE_INFINITY, stopped).catch(() => undefined)
        if (again !== undefined) this.#options.onWarning(`the relay at ${nameOf(this.#relay)} is back`)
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
