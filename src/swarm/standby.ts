import type { Ending } from '../exchange/dial-plan.js'
import type { Contact } from '../host/address.js'
import type { Session } from '../session/admission.js'
import type { Heartbeat } from '../session/heartbeat.js'
import { GoodbyeMessage } from '../session/wire.js'
import { StandbyMessage } from './wire.js'

export const STANDBY_FEATURE = 'standby'
/** Far longer than the timeout, because a consumer that computes on its main thread answers no ping meanwhile. */
export const QUIET_LIMIT_MS = 300_000
/** With this many links, the sessions with further peers are not parked. */
const MAX_STANDBY_LINKS = 256

/** The open stream of a session that has ended. */
export interface IdleStream {
  session: Session
  heartbeat: Heartbeat
  /** Where the other peer says that it can be dialled. */
  contact: Contact | undefined
}

interface StandbyLink extends IdleStream {
  /** The models that are parked on it, by tag. Each has a promise that resolves when it is woken. */
  parked: Map<string, PromiseWithResolvers<Ending>>
}

/**
 * Two peers that both hold all of a model need no session for it, so the one that dialled parks it. All the models
 * that it has parked with a peer share one stream, the standby link. When either end loses blocks or closes a model, it
 * wakes the model over that link, and the same peer dials again. So nothing depends on that peer being reachable.
 */
export class Standby {
  readonly #links = new Set<StandbyLink>()
  readonly #confirm: (tag: string) => boolean

  /** `confirm` is called when another peer has parked a model, and says whether this peer holds all of it. */
  constructor(confirm: (tag: string) => boolean) {
    this.#confirm = confirm
  }

  hasRoomFor(peerId: string): boolean {
    return this.#links.size < MAX_STANDBY_LINKS || [...this.#links].some(({ session }) => session.remoteId === peerId)
  }

  /** The peers with which a model is parked. */
  peersOf(tag: string): Contact[] {
    const links = [...this.#links].filter(({ parked }) => parked.has(tag))
    return links.map(({ session, contact }) => contact ?? { id: session.remoteId, addresses: [] })
  }

  /** For the end that dialled. The stream becomes the link, or is closed if there is one. Resolves when woken. */
  park(tag: string, idle: IdleStream): Promise<Ending> {
    const { remoteId, stream } = idle.session
    const isUsable = ({ session }: StandbyLink): boolean =>
      session.isDialer && session.remoteId === remoteId && session.stream.isOpen
    const link = [...this.#links].find(isUsable) ?? this.#open(idle)
    link.session.stream.send(StandbyMessage, { park: tag })
    if (link.session !== idle.session) {
      stream.listen()
      stream.send(GoodbyeMessage, { goodbye: { reason: 'both have the whole model' } })
      stream.close('it was parked')
    }
    return this.#add(link, tag)
  }

  /** For the end that was dialled, when the first model is parked on a session's own stream. */
  accept(tag: string, idle: IdleStream): undefined {
    const link = this.#open(idle)
    if (this.#links.size > MAX_STANDBY_LINKS) link.session.stream.close('there was no room for it')
    else this.#receivePark(link, tag)
  }

  /** Has the model's parked sessions dialled again. Returns whether there were any. */
  wake(tag: string): boolean {
    const links = [...this.#links].filter(({ parked }) => parked.has(tag))
    for (const link of links) {
      link.session.stream.send(StandbyMessage, { wake: tag })
      this.#remove(link, tag)
    }
    return links.length > 0
  }

  /** The pings show when the other peer has restarted or vanished, and keep a NAT's mapping alive. */
  tick(now: number, elapsedMs: number): void {
    for (const { session, heartbeat } of this.#links) {
      heartbeat.tick(now, elapsedMs)
      if (heartbeat.quietMs > QUIET_LIMIT_MS) session.stream.abort('it answers no ping')
    }
  }

  #open(idle: IdleStream): StandbyLink {
    const link: StandbyLink = { ...idle, parked: new Map() }
    const { stream, isDialer } = idle.session
    this.#links.add(link)
    stream.on(StandbyMessage, {
      park: (tag) => isDialer || this.#receivePark(link, tag),
      wake: (tag) => this.#remove(link, tag),
    })
    stream.listen(() => {
      this.#links.delete(link)
      for (const tag of link.parked.keys()) this.#remove(link, tag)
    })
    return link
  }

  #receivePark(link: StandbyLink, tag: string): void {
    if (this.#confirm(tag)) void this.#add(link, tag)
    else {
      link.session.stream.send(StandbyMessage, { wake: tag })
      this.#remove(link, tag)
    }
  }

  #add({ parked }: StandbyLink, tag: string): Promise<Ending> {
    const woken = parked.get(tag) ?? Promise.withResolvers()
    parked.set(tag, woken)
    return woken.promise
  }

  /** A `park` that crosses the closing of a link is not lost, because the end of a link wakes all that is parked on it. */
  #remove({ parked, session }: StandbyLink, tag: string): void {
    parked.get(tag)?.resolve('woken')
    parked.delete(tag)
    if (parked.size === 0) session.stream.close('no model is parked on it')
  }
}
