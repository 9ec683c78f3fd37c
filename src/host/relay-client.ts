// The client side of libp2p's circuit relay v2, through which a peer that can only dial out is reached.
import { setTimeout as sleep } from 'node:timers/promises'
import type { Connection } from '@libp2p/interface'
import type { Ping } from '@libp2p/ping'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import pRetry from 'p-retry'
import { messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import { causeOf, nameOf, resolveName, withoutId } from './address.js'
import type { CircuitTransport, Host } from './host.js'
import type { PeerStream } from './peer-stream.js'

const ANSWER_MS = 10_000
const CHECK_EVERY_MS = 500
/** This is often enough for a NAT to keep the connection's entry. */
const PING_EVERY_MS = 15_000

const isUnsupported = (error: unknown): boolean => error instanceof Error && error.name === 'UnsupportedProtocolError'

export interface ReservationOptions {
  /**
   * Proves the team's key on the stream, and resolves to whether the relay accepted it. It is undefined if this peer has
   * no key. By default a relay gives reservations only to its team.
   */
  proveTeam: ((stream: PeerStream) => Promise<boolean>) | undefined
  /** How long the first reservation is tried for. */
  waitMs: number
  onWarning(message: string): void
}

/** This peer's reservation at one relay, which lets others dial it there. */
export class Reservation {
  /** The address that others dial, without this peer's id. */
  address: Multiaddr | undefined
  readonly #host: Host
  readonly #transport: CircuitTransport
  readonly #relay: Multiaddr
  readonly #options: ReservationOptions
  /** The stream on which this peer proved the team's key. The proof counts while it is open. */
  #proof: PeerStream | undefined

  private constructor(host: Host, transport: CircuitTransport, relay: Multiaddr, options: ReservationOptions) {
    this.#options = options
    this.#host = host
    this.#transport = transport
    this.#relay = withoutId(relay)
  }

  /** Resolves once others can dial this peer through the relay. The reservation is made again whenever it is lost. */
  static async make(host: Host, relay: Multiaddr, options: ReservationOptions, signal: AbortSignal): Promise<void> {
    const [transport] = await Promise.all([host.circuits(), host.identify()])
    const reservation = new Reservation(host, transport, relay, options)
    void reservation.#keep(await reservation.#reserveWithin(options.waitMs, signal))
    host.reservations.push(reservation)
  }

  /** The first reservation fails at a refusal or after `waitMs`. A lost one is tried again until the host stops. */
  async #reserveWithin(waitMs: number, signal: AbortSignal): Promise<Connection> {
    const isFirst = Number.isFinite(waitMs)
    let [hasWarned, warnedRefusal] = [!isFirst, '']
    const shouldRetry = ({ error }: { error: Error }): boolean => {
      const refusal = this.#refusalIn(error)
      if (signal.aborted || (isFirst && refusal !== undefined)) return false
      if (!hasWarned || (refusal ?? warnedRefusal) !== warnedRefusal)
        this.#options.onWarning(`waiting for the relay at ${nameOf(this.#relay)}: ${refusal ?? causeOf(error)}`)
      hasWarned = true
      warnedRefusal = refusal ?? warnedRefusal
      return true
    }
    const pace = { retries: Number.POSITIVE_INFINITY, minTimeout: CHECK_EVERY_MS, factor: 1, maxRetryTime: waitMs }
    try {
      return await pRetry(() => this.#reserve(Math.min(waitMs, ANSWER_MS)), { ...pace, shouldRetry, signal })
    } catch (error) {
      throwIfAborted(signal)
      const refusal = this.#refusalIn(error)
      const message = `cannot be reached through ${nameOf(this.#relay)}: ${refusal ?? causeOf(error)}`
      throw new TensorSwapError(refusal === undefined ? 'UNREACHABLE' : 'REFUSED', message, { cause: error })
    }
  }

  /** What to tell the user, if the relay has said no in a way that waiting will not change. */
  #refusalIn(error: unknown): string | undefined {
    if (isUnsupported(error)) return 'it does not relay; run its daemon with --relay'
    if (!messageOf(error).includes('status PERMISSION_DENIED')) return undefined
    const key = this.#options.proveTeam === undefined ? 'no key' : 'another key'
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
      // The library never again tries a peer that has once turned out not to relay, so a probe checks that first.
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
    const { proveTeam } = this.#options
    if (proveTeam === undefined) return false
    this.#proof?.raw.abort(new Error('it is replaced'))
    try {
      this.#proof = await this.#host.openStream(connection, signal)
      return !(await proveTeam(this.#proof))
    } catch (error) {
      // A stock libp2p relay knows nothing of teams.
      if (isUnsupported(error)) return false
      throw error
    }
  }

  /** Pings the relay, and makes the reservation again whenever it is lost. */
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
      await sleep(CHECK_EVERY_MS, undefined, { signal: stopped }).catch(() => {})
    }
  }
}
