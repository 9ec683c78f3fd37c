import { MAX_LANES } from './lane-count.js'
import type { Invitation, LaneListener } from './listener.js'
import { laneOverSocket } from './main-thread-lane.js'
import type { OpenCommand, OpenPort, Port } from './port.js'
import { type LaneKey, LaneMessage, type LaneOffer } from './wire.js'

const CONNECT_MS = 1500
const MAX_REASON_CHARACTERS = 200

type NegotiationMessage =
  { laneOffer: LaneOffer } | { noLane: string } | { wantLanes: number } | { moreLanes: LaneOffer }

/** What a negotiation needs of the session that it takes place in. */
export interface LaneSession {
  readonly isDialer: boolean
  /** Undefined if the connection is not direct. */
  readonly remoteIp: string | undefined
  readonly stream: { send(family: typeof LaneMessage, message: NegotiationMessage): void }
}

export interface NegotiationOptions<Lane extends Port> {
  session: LaneSession
  listener: LaneListener
  /** How many lanes to open at the start. If the two ends differ, the smaller number holds. */
  firstCount: number
  roundTripMs?(): number
  open: OpenPort<Lane>
  opened(lane: Lane): void
  /** Neither end can dial the other's lane port, so the session's stream has to carry the frames. */
  failed(reason: string): void
}

/**
 * Opens the lanes of one session, in whichever direction works. The end that was dialled is known to be reachable, so
 * it offers its lane port first. If that cannot be dialled the other end offers its own, and after that both give up.
 * Further lanes are dialled in the direction that has worked, whichever end wants them.
 */
export class LaneNegotiation<Lane extends Port> {
  /** Why no lane has opened so far, if an attempt has failed. */
  failure: string | undefined
  readonly #options: NegotiationOptions<Lane>
  readonly #handshakes = new Set<Lane>()
  /** Undefined until this end has made its offer. */
  #ownKeys: LaneKey[] | undefined
  /** How many dials the other end's offer has led to. Its port is given up once all of them have failed. */
  #firstDials = 0
  #failedDials = 0
  /** Undefined until a lane has opened. */
  #role: 'dials' | 'accepts' | undefined
  /** The lanes that have been offered or dialled since the first ones, all of which count against the peer's spare lanes. */
  #furtherCount = 0
  #askedCount = 0
  #isClosed = false

  constructor(options: NegotiationOptions<Lane>) {
    this.#options = options
    if (!options.session.isDialer) this.#makeOffer()
  }

  receiveOffer({ port, keys }: LaneOffer): void {
    if (this.#firstDials > 0 || this.#isClosed) return
    this.#firstDials = Math.max(1, Math.min(keys.length, this.#options.firstCount))
    for (let index = 0; index < this.#firstDials; index++) this.#dial(port, keys[index])
  }

  receiveNoLane(text: string): void {
    const reason = text.slice(0, MAX_REASON_CHARACTERS)
    this.failure = this.failure === undefined ? reason : `${this.failure}, and from the other end ${reason}`
    this.#options.failed(this.failure)
  }

  /** Opens lanes until there are `count`, as far as both peers have lanes to spare. */
  grow(count: number): void {
    const { session, listener, firstCount } = this.#options
    const wantLanes = Math.min(count, firstCount + this.#furtherCount + listener.spareLanes)
    if (this.#role !== 'dials') this.receiveWant(count)
    else if (wantLanes > Math.max(this.#askedCount, firstCount + this.#furtherCount)) {
      this.#askedCount = wantLanes
      session.stream.send(LaneMessage, { wantLanes })
    }
  }

  receiveWant(count: number): void {
    const { session, listener, firstCount } = this.#options
    if (this.#role === 'dials' || !this.#ownKeys?.length) return
    const keys = this.#invite(this.#reserve(count - firstCount - this.#furtherCount))
    if (keys.length > 0) session.stream.send(LaneMessage, { moreLanes: { port: listener.port, keys } })
  }

  receiveMore({ port, keys }: LaneOffer): void {
    if (this.#role !== 'dials') return
    for (const key of keys.slice(0, this.#reserve(keys.length))) this.#dial(port, key)
  }

  /** Revokes the keys and ends the handshakes. Lanes that have opened are the caller's to close. */
  close(): void {
    const { listener } = this.#options
    this.#isClosed = true
    listener.spareLanes += this.#furtherCount
    this.#furtherCount = 0
    listener.revoke(this.#ownKeys ?? [])
    for (const lane of this.#handshakes) lane.post({ type: 'close' })
  }

  /** Returns how many of these further lanes may be opened. */
  #reserve(count: number): number {
    const { listener, firstCount } = this.#options
    const room = this.#isClosed ? 0 : Math.min(listener.spareLanes, MAX_LANES - firstCount - this.#furtherCount)
    const granted = Math.max(0, Math.min(count, room))
    listener.spareLanes -= granted
    this.#furtherCount += granted
    return granted
  }

  #invite(count: number): LaneKey[] {
    const { listener, open } = this.#options
    const invitation: Invitation = {
      take: (accepted, redeem) => this.#handshake({ type: 'accept', ...accepted }, redeem),
      takeHere: (socket) => this.#opened(laneOverSocket(open, socket), 'accepts'),
    }
    const keys = Array.from({ length: count }, () => listener.invite(invitation))
    this.#ownKeys = [...(this.#ownKeys ?? []), ...keys]
    return keys
  }

  #makeOffer(): void {
    const { listener, session, firstCount } = this.#options
    const keys = this.#invite(listener.port === 0 ? 0 : firstCount)
    session.stream.send(LaneMessage, { laneOffer: { port: listener.port, keys } })
  }

  #dial(port: number, key: LaneKey | undefined): void {
    const { session, roundTripMs } = this.#options
    const host = session.remoteIp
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
      if (redeem()) this.#opened(lane, command.type === 'dial' ? 'dials' : 'accepts')
      else lane.post({ type: 'close', reason: 'its key has been used' })
    })
    this.#handshakes.add(lane)
  }

  #opened(lane: Lane, role: 'dials' | 'accepts'): void {
    this.#role ??= role
    this.failure = undefined
    this.#options.opened(lane)
  }

  #dialFailed(reason: string): void {
    if (this.#role !== undefined || ++this.#failedDials !== this.#firstDials) return
    this.failure = reason
    if (this.#ownKeys === undefined) this.#makeOffer()
    else {
      this.#options.session.stream.send(LaneMessage, { noLane: reason })
      this.#options.failed(reason)
    }
  }
}
