import { isCost, isZoneName, type Place } from '../exchange/zones.js'
import { type Contact, nameOf } from '../host/address.js'
import type { Session } from './admission.js'
import { usable } from './peer-lists.js'
import type { PeerRecord, Roster } from './roster.js'
import { contactToWire } from './ticket.js'
import { HeartbeatMessage, type Message } from './wire.js'

/** What a heartbeat needs of the local peer. */
export interface HeartbeatPeer {
  readonly host: { readonly contact: Contact }
  readonly roster: Roster
  readonly settings: { readonly place: Place }
  readonly events: { emit(name: 'ping', roundTripMs: number): unknown }
}

export interface HeartbeatListener {
  /** The other side has said where it can be dialled. */
  located?(contact: Contact): void
  /** Its round trip, its health or its zone may have changed. */
  changed?(): void
}

/** What every session begins with and keeps up: each side says where it is, and pings. It feeds the peer's record. */
export class Heartbeat {
  readonly record: PeerRecord
  /** The path's own delay, without its queues. */
  roundTripMs = 0
  /** How long nothing has been heard, while this process was running. */
  quietMs = 0
  listener: HeartbeatListener
  readonly #session: Session
  readonly #context: HeartbeatPeer
  readonly #everyMs: number
  #ping = { id: 0, sentAt: 0 }
  #hasPong = false
  #misses = 0

  constructor(session: Session, context: HeartbeatPeer, everyMs: number, listener: HeartbeatListener = {}) {
    this.listener = listener
    this.#session = session
    this.#context = context
    this.#everyMs = everyMs
    this.record = context.roster.enrol(session.remoteId, session.name, session.stream.gone)
    const { stream } = session
    stream.onAny(() => this.heard())
    stream.on(HeartbeatMessage, {
      ping: (id) => stream.send(HeartbeatMessage, { pong: id }),
      pong: (pong) => {
        this.receive({ pong })
        this.listener.changed?.()
      },
      place: (place) => {
        this.receive({ place })
        this.listener.changed?.()
      },
      here: (here) => {
        this.receive({ here })
        this.listener.located?.({ ...usable(here, session), id: session.remoteId })
      },
    })
    this.#sendPing(performance.now())
    const { place } = context.settings
    if (place.zone !== undefined || place.egressCostPerGb > 0) session.stream.send({ place })
    session.stream.send({ here: contactToWire(context.host.contact) })
  }

  heard(): void {
    this.quietMs = 0
    this.#misses = 0
  }

  /** Give it every message. Returns whether that was one of its own. */
  receive({ ping, pong, place, here }: Message): boolean {
    this.heard()
    // A peer that dialled us is better known by where it listens than by the port that it came from.
    const [listening] = here === undefined || this.#session.isDialer ? [] : usable(here, this.#session).addresses
    if (listening !== undefined) this.record.address = nameOf(listening)
    if (ping !== undefined) this.#session.stream.send({ pong: ping })
    else if (pong !== undefined) this.#receivePong(pong)
    else if (place === undefined) return false
    else if (isCost(place.egressCostPerGb) && (place.zone === undefined || isZoneName(place.zone)))
      this.record.place = { zone: place.zone, egressCostPerGb: place.egressCostPerGb }
    return true
  }

  /** A ping has failed only if nothing else came either, since a pong may wait behind blocks. */
  tick(now: number, elapsedMs: number): void {
    this.quietMs += elapsedMs
    if (now - this.#ping.sentAt > this.#everyMs) this.#sendPing(now)
    if (this.quietMs < (this.#misses + 1.5) * this.#everyMs) return
    this.#misses++
    this.record.health.failed(now)
  }

  #sendPing(now: number): void {
    this.#ping = { id: this.#ping.id + 1, sentAt: now }
    this.#session.stream.send({ ping: this.#ping.id })
  }

  /** Queues only ever add to a round trip, so a low sample is believed at once and a high one slowly. */
  #receivePong(id: number): void {
    const sampleMs = performance.now() - this.#ping.sentAt
    if (id !== this.#ping.id) return
    this.#ping.id++
    this.roundTripMs = this.#hasPong ? Math.min(sampleMs, this.roundTripMs * 1.25 + 0.1) : sampleMs
    this.#hasPong = true
    this.record.health.answered(sampleMs)
    this.#context.events.emit('ping', sampleMs)
  }
}
