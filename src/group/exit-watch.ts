import { connect, type Socket } from 'node:net'
import { errnoOf } from '../errors.js'

/** A live peer that missed the reset finds out with its next ping, within a second, and then dials again. */
const REDIAL_GRACE_MS = 1400
const GRACE_ROUND_TRIPS = 10

export interface TcpAddress {
  host: string
  port: number
}

/**
 * Finds out why the other end of a connection has closed or reset it. Its process may have exited, which must be acted
 * on at once, or something on the path may have cut the connection, which a new one mends. The test is a bare TCP
 * connection to the port that the process listens on: a host refuses it once the process has gone. If the port gives
 * no answer or is not known, as behind a NAT, the peer has a short time in which to dial again.
 */
export class ExitWatch {
  readonly #address: TcpAddress | undefined
  readonly #graceMs: number
  readonly #exited: () => void
  #socket: Socket | undefined
  #unprovenMs = 0

  constructor(address: TcpAddress | undefined, roundTripMs: number, exited: () => void) {
    this.#address = address
    this.#graceMs = REDIAL_GRACE_MS + GRACE_ROUND_TRIPS * roundTripMs
    this.#exited = exited
    this.#probe()
  }

  tick(elapsedMs: number): void {
    // A process that is exiting may still accept the probe, so only one that stays open shows that it lives.
    if (this.#socket?.readyState === 'open') this.#unprovenMs = 0
    else this.#unprovenMs += elapsedMs
    if (this.#unprovenMs > this.#graceMs) this.#exited()
    else if (this.#socket?.destroyed) this.#probe()
  }

  stop(): void {
    this.#socket?.destroy()
  }

  #probe(): void {
    if (this.#address === undefined) return
    this.#socket = connect(this.#address).resume()
    this.#socket.on('error', (error) => errnoOf(error) === 'ECONNREFUSED' && this.#exited())
  }
}
