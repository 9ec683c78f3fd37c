import { isCost, isZoneName, type Place } from '../exchange/zones.js'
import { type Contact, nameOf } from '../host/address.js'
import type { Session } from './admission.js'
import { usable } from './peer-lists.js'
import type { PeerRecord, Roster } from './roster.js'
import { contactToWire } from './ticket.js'
import { HeartbeatMessage, type TicketPeer } from './wire.js'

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

/**
 * The messages that every long-lived session has. Each side sends its addresses and its zone once, and then pings.
 * What comes back goes into the other peer's record in the roster.
 */
export class Heartbeat {
  readonly record: PeerRecord
  /** The round trip of the path when its queues are empty. */
  roundTripMs = 0
  /** How long nothing has been heard, while this process was running. */
  quietMs = 0
  listener: HeartbeatListener
  readonly #session: Session
  readonly #peer: HeartbeatPeer
  readonly #everyMs: number
  #ping = { id: 0, sentAt: 0 }
  #hasPong = false
  #misses = 0

  constructor(session: Session, peer: HeartbeatPeer, everyMs: number, listener: HeartbeatListener = {}) {
    this.listener = listener
    this.#session = session
    this.#peer = peer
    this.#everyMs = everyMs
    this.record = peer.roster.enrol(session.remoteId, session.name, session.stream.gone)
    const { stream } = session
    stream.onAny(() => this.heard())
    stream.on(HeartbeatMessage, {
      ping: (id) => stream.send(HeartbeatMessage, { pong: id }),
      pong: (id) => this.#receivePong(id),
      place: (place) => this.#receivePlace(place),
      here: (here) => this.#receiveHere(here),
    })
    this.#sendPing(performance.now())
    const { place } = peer.settings
    if (place.zone !== undefined || place.egressCostPerGb > 0) stream.send(HeartbeatMessage, { place })
    stream.send(HeartbeatMessage, { here: contactToWire(peer.host.contact) })
  }

  /** Notes a sign of life. Messages count by themselves, so call it for bytes that come another way, such as a lane. */
  heard(): void {
    this.quietMs = 0
    this.#misses = 0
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
    this.#session.stream.send(HeartbeatMessage, { ping: this.#ping.id })
  }

  /** Queues only ever add to a round trip, so a low sample is believed at once and a high one slowly. */
  #receivePong(id: number): void {
    const sampleMs = performance.now() - this.#ping.sentAt
    if (id !== this.#ping.id) return
    this.#ping.id++
    this.roundTripMs = this.#hasPong ? Math.min(sampleMs, this.roundTripMs * 1.25 + 0.1) : sampleMs
    this.#hasPong = true
    this.record.health.answered(sampleMs)
    this.#peer.events.emit('ping', sampleMs)
    this.listener.changed?.()
  }

  #receivePlace({ zone, egressCostPerGb }: { zone?: string; egressCostPerGb: number }): void {
    if (!isCost(egressCostPerGb) || (zone !== undefined && !isZoneName(zone))) return
    this.record.place = { zone, egressCostPerGb }
    this.listener.changed?.()
  }

  #receiveHere(here: TicketPeer): void {
    const { addresses } = usable(here, this.#session)
    // A peer that dialled us is better known by where it listens than by the port that it came from.
    if (!this.#session.isDialer && addresses.length > 0) this.record.address = nameOf(addresses[0])
    this.listener.located?.({ id: this.#session.remoteId, addresses })
  }
}
