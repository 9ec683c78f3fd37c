import type { Invitation, LaneListener } from './listener.js'
import { laneOverSocket } from './main-thread-lane.js'
import type { OpenCommand, OpenPort, Port } from './port.js'
import { type LaneKey, LaneMessage, type LaneOffer } from './wire.js'

const CONNECT_MS = 1500
const MAX_REASON_CHARACTERS = 200

/** What a negotiation needs of the session that it takes place in. */
export interface LaneSession {
  readonly isDialer: boolean
  /** Undefined if the connection is not direct. */
  readonly remoteIp: string | undefined
  readonly stream: { send(family: typeof LaneMessage, message: { laneOffer: LaneOffer } | { noLane: string }): void }
}

export interface NegotiationOptions<Lane extends Port> {
  session: LaneSession
  listener: LaneListener
  /** How many keys to offer. Each opens one lane. */
  keyCount: number
  roundTripMs?(): number
  open: OpenPort<Lane>
  opened(lane: Lane): void
  /** Neither end can dial the other's lane port, so the session's stream has to carry the frames. */
  failed(reason: string): void
}

/**
 * Opens the lanes of one session, in whichever direction works. The end that was dialled is known to be reachable, so
 * it offers its lane port first. If that cannot be dialled the other end offers its own, and after that both give up.
 */
export class LaneNegotiation<Lane extends Port> {
  /** Why no lane has opened so far, if an attempt has failed. */
  failure: string | undefined
  readonly #options: NegotiationOptions<Lane>
  readonly #handshakes = new Set<Lane>()
  /** Undefined until this end has made its offer. */
  #ownKeys: LaneKey[] | undefined
  /** The other end's, with the keys that are still unused. */
  #offer: LaneOffer | undefined
  #hasLane = false
  #isClosed = false

  constructor(options: NegotiationOptions<Lane>) {
    this.#options = options
    if (!options.session.isDialer) this.#makeOffer()
  }

  /** Whether a lane is in its handshake, whichever end has dialled it. */
  get isOpening(): boolean {
    return this.#handshakes.size > 0
  }

  receiveOffer(offer: LaneOffer): void {
    if (this.#offer !== undefined || this.#isClosed) return
    this.#offer = offer
    this.#dial()
  }

  receiveNoLane(text: string): void {
    const reason = text.slice(0, MAX_REASON_CHARACTERS)
    this.failure = this.failure === undefined ? reason : `${this.failure}, and from the other end ${reason}`
    this.#options.failed(this.failure)
  }

  /** Opens one more lane, if this is the end that dials and it has a key left. */
  addLane(): void {
    if (!this.isOpening && this.#offer?.keys.length) this.#dial()
  }

  /** Revokes the keys and ends the handshakes. Lanes that have opened are the caller's to close. */
  close(): void {
    this.#isClosed = true
    this.#options.listener.revoke(this.#ownKeys ?? [])
    for (const lane of this.#handshakes) lane.post({ type: 'close' })
  }

  #makeOffer(): void {
    const { listener, session, keyCount, open } = this.#options
    const invitation: Invitation = {
      take: (accepted, redeem) => this.#handshake({ type: 'accept', ...accepted }, redeem),
      takeHere: (socket) => this.#opened(laneOverSocket(open, socket)),
    }
    this.#ownKeys = Array.from({ length: listener.port === 0 ? 0 : keyCount }, () => listener.invite(invitation))
    session.stream.send(LaneMessage, { laneOffer: { port: listener.port, keys: this.#ownKeys } })
  }

  #dial(): void {
    const { session, roundTripMs } = this.#options
    const [host, port, key] = [session.remoteIp, this.#offer?.port ?? 0, this.#offer?.keys.pop()]
    if (host === undefined) this.#dialFailed('the connection is not direct')
    else if (key === undefined || port < 1 || port > 65_535) this.#dialFailed('there is no lane port')
    else {
      const connectMs = CONNECT_MS + 4 * (roundTripMs?.() ?? 0)
      this.#handshake({ type: 'dial', address: { ...key, key: Uint8Array.from(key.key), host, port, connectMs } })
    }
  }

  #handshake(command: OpenCommand, redeem = () => true): void {
    const lane = this.#options.open(command, (event) => {
      if (!this.#handshakes.delete(lane) || this.#isClosed) return
      if (event.type === 'closed' && command.type === 'dial')
        this.#dialFailed(`port ${command.address.port} of ${command.address.host} gave ${event.reason}`)
      if (event.type !== 'open') return
      if (redeem()) this.#opened(lane)
      else lane.post({ type: 'close', reason: 'its key has been used' })
    })
    this.#handshakes.add(lane)
  }

  #opened(lane: Lane): void {
    this.#hasLane = true
    this.failure = undefined
    this.#options.opened(lane)
  }

  #dialFailed(reason: string): void {
    if (this.#offer !== undefined) this.#offer.keys = []
    if (this.#hasLane) return
    this.failure = reason
    if (this.#ownKeys === undefined) this.#makeOffer()
    else {
      this.#options.session.stream.send(LaneMessage, { noLane: reason })
      this.#options.failed(reason)
    }
  }
}
