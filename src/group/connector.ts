import { setTimeout as sleep } from 'node:timers/promises'
import pRetry from 'p-retry'
import { grouped } from '../errors.js'
import { type Contact, hostOf, isRelayed, portOf } from '../host/address.js'
import { LANES_FEATURE } from '../host/names.js'
import { MAX_LANES } from '../lane/lane-count.js'
import type { LaneListener } from '../lane/listener.js'
import type { Admitter, Session } from '../session/admission.js'
import { PeerErrors, peerName } from '../session/peer-errors.js'
import { type Dialer, hasRefused, reach } from '../session/reach.js'
import { deriveKey } from '../session/secrets.js'
import { contactFromWire, contactToWire } from '../session/ticket.js'
import { GoodbyeMessage, TicketPeer } from '../session/wire.js'
import type { GroupThread, RolePort } from './group-thread.js'
import { openConnection } from './open-connection.js'
import type { LinkEvent, LinkTarget } from './thread-messages.js'
import { type GroupHello, GroupMessage } from './wire.js'

/** A lane leaves libp2p, whose limit on connections then no longer counts it. */
const MAX_LINKS = 1024
const HELLO_MS = 10_000
/** The hello must fit the first message of a session. */
const MAX_HELLO_ADDRESS_BYTES = 2048
const RETRY = { retries: Number.POSITIVE_INFINITY, minTimeout: 100, maxTimeout: 1000 }
/** TCP repeats an unanswered SYN ever more slowly, so short attempts find the end of an outage sooner than a long one. */
const REDIAL = { ms: 2000, roundTrips: 10, msPerAddress: 100 }

/** What a group's links need of the peer. */
export interface GroupNetwork extends Dialer {
  /** Its port is 0 if lanes are off. */
  readonly lanes: LaneListener
  readonly settings: { readonly lanes: boolean }
  warnOnce(topic: string, message: string): void
}

export interface ConnectorOptions {
  network: GroupNetwork
  thread: GroupThread
  role: RolePort
  secret: Uint8Array
  /** This worker's seat, or undefined for the coordinator. */
  seat: string | undefined
}

/** How a link's last connection was made, which is how the next one is tried. */
interface Route {
  contact: Contact
  transport: 'lane' | 'stream'
  /** This end has dialled the other, and so is the one that adds lanes. */
  hasDialled: boolean
}

/** What one session with the other end is for. */
interface Purpose {
  features: string[]
  furtherLanes?: number
}

/** Each seat and the coordinator has its own key, so a dialer is admitted only by the one that it means to reach. */
function keyOf(secret: Uint8Array, target: LinkTarget): Uint8Array {
  return deriveKey(secret, 'proof', Buffer.from(target === undefined ? 'coordinator' : `seat ${target}`))
}

/** Makes the connections of one worker or coordinator, by dialling and by admitting those who hold the ticket. */
export class Connector implements Admitter {
  readonly keys: Uint8Array[]
  readonly peerErrors = new PeerErrors()
  readonly #options: ConnectorOptions
  /** One for each link that has opened and not ended. */
  readonly #routes = new Map<LinkTarget, Route>()
  readonly #dials = new Map<LinkTarget, AbortController>()
  /** The dials for further lanes that are under way. */
  readonly #widenings = new Map<LinkTarget, AbortController>()
  #admittingCount = 0

  constructor(options: ConnectorOptions) {
    this.#options = options
    this.keys = [keyOf(options.secret, options.seat)]
  }

  featuresFor(): string[] {
    return this.#options.network.settings.lanes ? [LANES_FEATURE] : []
  }

  async join(session: Session): Promise<void> {
    const hello = await readHello(session)
    if (hello === undefined) return session.stream.close('it named no seat')
    const linkCount = this.#routes.has(hello.seat) ? 0 : this.#routes.size
    if (linkCount + this.#admittingCount >= MAX_LINKS) return this.#refuse(session)
    const furtherLanes = this.#affordable(hello.furtherLanes)
    if (hello.furtherLanes > 0 && (furtherLanes === 0 || !this.#routes.has(hello.seat)))
      return session.stream.close('it has no lane to spare')
    this.#admittingCount++
    await this.#open(session, hello.seat, hello.contact, furtherLanes)
    this.#admittingCount--
  }

  /** Dials until there is a link, or `stopDialing`, or a coordinator refuses. Returns whether there is a link. */
  async dial(target: LinkTarget, contacts: Contact[], delayMs = 0): Promise<boolean> {
    await this.#keepDialing(target, delayMs, async (signal) => {
      let refusals = 0
      for (const contact of contacts)
        if (!signal.aborted && (await this.#isRefusedBy(target, contact, { features: this.featuresFor() }, signal)))
          refusals++
      return target === undefined && refusals === contacts.length
    })
    return this.#routes.has(target)
  }

  stopDialing(target: LinkTarget): void {
    this.#dials.get(target)?.abort()
    this.#dials.delete(target)
  }

  /** Follows what the group thread says of a link. */
  receive(event: LinkEvent): void {
    if (event.type === 'stalled') void this.#redial(event.target, event.roundTripMs)
    else if (event.type === 'wantsLanes') void this.#widen(event.target, event.count)
    else this.stopDialing(event.target)
    if (event.type !== 'unlinked') return
    this.#routes.delete(event.target)
    this.#widenings.get(event.target)?.abort()
  }

  close(): void {
    for (const target of this.#dials.keys()) this.stopDialing(target)
    for (const widening of this.#widenings.values()) widening.abort()
  }

  #affordable(furtherLanes: number): number {
    return Math.max(0, Math.min(furtherLanes, MAX_LANES - 1, this.#options.network.lanes.spareLanes))
  }

  /** Makes one attempt. If it fails, the link goes on with the lanes that it has, and may ask again. */
  async #widen(target: LinkTarget, count: number): Promise<void> {
    const [route, furtherLanes] = [this.#routes.get(target), this.#affordable(count)]
    if (target === undefined || !route?.hasDialled || route.transport !== 'lane') return
    if (furtherLanes === 0 || this.#widenings.has(target)) return
    const widening = new AbortController()
    this.#widenings.set(target, widening)
    try {
      await this.#isRefusedBy(target, route.contact, { features: this.featuresFor(), furtherLanes }, widening.signal)
    } catch (error) {
      if (!widening.signal.aborted) throw error
    } finally {
      this.#widenings.delete(target)
    }
  }

  /** Both ends of a link between workers dial, since either may be behind a NAT. A coordinator waits to be dialled. */
  async #redial(target: LinkTarget, roundTripMs: number): Promise<void> {
    const route = this.#routes.get(target)
    if (!route?.contact.addresses.length || this.#options.seat === undefined) return
    const { contact, transport } = route
    const attemptMs = REDIAL.ms + REDIAL.roundTrips * roundTripMs + REDIAL.msPerAddress * contact.addresses.length
    // Finding out again that no lane can be opened would take seconds of the timeout.
    const features = transport === 'lane' ? this.featuresFor() : []
    await this.#keepDialing(target, 0, async (signal) => {
      const attempt = new AbortController()
      const abort = (): void => attempt.abort()
      const timer = setTimeout(abort, attemptMs)
      signal.addEventListener('abort', abort)
      const isRefused = await this.#isRefusedBy(target, contact, { features }, attempt.signal)
      clearTimeout(timer)
      signal.removeEventListener('abort', abort)
      if (isRefused) this.#options.role.post({ type: 'endLink', target })
      return isRefused
    })
  }

  /** Repeats `attempt` until it says that it was the last, or dialling is stopped, which any new connection does. */
  async #keepDialing(
    target: LinkTarget,
    delayMs: number,
    attempt: (signal: AbortSignal) => Promise<boolean>,
  ): Promise<void> {
    this.stopDialing(target)
    const dial = new AbortController()
    const { signal } = dial
    this.#dials.set(target, dial)
    const attemptOrThrow = async (): Promise<void> => {
      if (!(await attempt(signal))) throw new Error('there is no connection yet')
    }
    try {
      if (delayMs > 0) await sleep(delayMs, undefined, { signal, ref: false })
      await pRetry(attemptOrThrow, { ...RETRY, signal })
    } catch (error) {
      if (!signal.aborted) throw error
    }
  }

  /** Makes one attempt at a connection. Returns whether the peer itself said that the target is not there. */
  async #isRefusedBy(target: LinkTarget, contact: Contact, purpose: Purpose, signal: AbortSignal): Promise<boolean> {
    const { network, secret, seat } = this.#options
    const { peerErrors } = this
    const admitter = { keys: [keyOf(secret, target)], featuresFor: () => purpose.features }
    const reached = await reach({ dialer: network, admitter, peerErrors, contact, signal })
    if (Array.isArray(reached)) return hasRefused(contact, reached)
    if (!('stream' in reached)) return false
    // Other links may have taken the spare lanes during the dial.
    const furtherLanes = this.#affordable(purpose.furtherLanes ?? 0)
    if (purpose.furtherLanes !== undefined && furtherLanes === 0) {
      reached.stream.close('it has no lane to spare')
      return false
    }
    reached.stream.send(GroupMessage, { groupHello: helloOf(seat as string, network.host.contact, furtherLanes) })
    const problem = await this.#open(reached, target, contact, furtherLanes)
    if (problem !== undefined && furtherLanes === 0)
      peerErrors.note(peerName(reached.name, reached.remoteId), 'UNREACHABLE', problem)
    return false
  }

  /** Resolves to undefined once the connection is open, or to why it could not be opened. */
  async #open(
    session: Session,
    target: LinkTarget,
    { addresses }: Contact,
    furtherLanes: number,
  ): Promise<string | undefined> {
    const { network, thread, role } = this.#options
    const { remoteId, remoteIp: host, name } = session
    // A peer whose connection comes from none of its own addresses is behind a NAT, whose ports say nothing about it.
    const direct = addresses.find((address) => !isRelayed(address) && hostOf(address) === host)
    const listensAt = host === undefined || direct === undefined ? undefined : { host, port: portOf(direct) }
    const ends = { roleId: role.id, target, remoteId, listensAt }
    const opened = await openConnection({
      session,
      listener: network.lanes,
      furtherLanes,
      open: (command, onEvent) => thread.openConnection({ ...command, ...ends }, onEvent),
      fellBack: (reason) => {
        const risk = 'a worker whose main thread is busy for longer than the timeout will be dropped'
        const warning = `no lane to ${name} (${reason}); using the slower libp2p stream, on which ${risk}`
        if (network.settings.lanes) network.warnOnce('lanes', warning)
      },
    })
    if ('problem' in opened) return opened.problem
    if (furtherLanes > 0) return undefined
    const hasDialled = session.isDialer || this.#routes.get(target)?.hasDialled === true
    this.#routes.set(target, { contact: { id: remoteId, addresses }, transport: opened.transport, hasDialled })
    this.stopDialing(target)
    return undefined
  }

  #refuse({ stream }: Session): void {
    this.#options.network.host.tellOfLimit(MAX_LINKS, 'links to the workers of one group', 'further ones are refused')
    stream.send(GoodbyeMessage, { goodbye: { reason: `it is at its limit of ${grouped(MAX_LINKS)} links to workers` } })
    stream.close('full')
  }
}

function helloOf(seat: string, { addresses }: Contact, furtherLanes: number): GroupHello {
  let bytes = 0
  const fitting = addresses.filter((address) => {
    bytes += address.bytes.length
    return bytes <= MAX_HELLO_ADDRESS_BYTES
  })
  return { seat, furtherLanes, contact: new Uint8Array(TicketPeer.encode(contactToWire({ addresses: fitting }))) }
}

/** Undefined if the dialer's first message does not come, or is malformed. */
async function readHello({
  stream,
}: Session): Promise<(Omit<GroupHello, 'contact'> & { contact: Contact }) | undefined> {
  try {
    const { groupHello } = await stream.first(GroupMessage, HELLO_MS)
    if (groupHello === undefined || !/^[\w.-]{1,64}$/.test(groupHello.seat)) return undefined
    return { ...groupHello, contact: contactFromWire(TicketPeer.decode(groupHello.contact)) }
  } catch {
    return undefined
  }
}
