import type { Ending } from '../exchange/dial-plan.js'
import { MAX_PEERS_TOLD } from '../exchange/neighbours.js'
import { sample } from '../exchange/sample.js'
import type { Contact } from '../host/address.js'
import type { Host } from '../host/host.js'
import type { Admitter, Session } from './admission.js'
import { Contacts } from './contacts.js'
import type { Finder } from './finder.js'
import { Heartbeat, type HeartbeatPeer } from './heartbeat.js'
import type { PeerErrors } from './peer-errors.js'
import { onPeers, tell } from './peer-lists.js'
import { Search } from './search.js'
import { deriveKey } from './secrets.js'
import { startTicks } from './ticks.js'

const MAX_SESSIONS = 1024
const QUIET_LIMIT_MS = 60_000

/** What a mesh needs of the local peer. */
export interface MeshPeer extends HeartbeatPeer {
  readonly host: Host
  readonly finder: Finder
  /** The peers and relays that the user has named. Every mesh dials them. */
  readonly named: Contact[]
  warnOnce(topic: string, message: string): void
}

export interface MeshOptions {
  /** The key that admits, and the key in the DHT, are derived from these two. */
  secret: Uint8Array
  about: Uint8Array
  peerErrors: PeerErrors
  tickMs: number
  pingEveryMs: number
  /** The words that are logged when the mesh is full: what is counted, and what happens to newcomers. */
  whenFull: [what: string, then: string]
  /** Why its sessions end when it closes. */
  closeReason: string
}

export interface MeshSession<State> {
  readonly session: Session
  readonly heartbeat: Heartbeat
  /** Where the other side can be dialled. Undefined until it has said so. */
  contact?: Contact
  /** What the subclass keeps about this session. */
  readonly state: State
}

/**
 * The member list of a team or a channel: long-lived sessions, which carry no model, with the peers that have one
 * secret. It finds and dials those peers, pings them, and tells each of the others. A subclass adds its own messages.
 */
export abstract class Mesh<State, Peer extends MeshPeer = MeshPeer> implements Admitter {
  readonly keys: Uint8Array[]
  /** Two peers that dial each other may have two. */
  readonly sessions = new Set<MeshSession<State>>()
  readonly peerErrors: PeerErrors
  protected readonly contacts: Contacts
  protected readonly search: Search
  protected readonly peer: Peer
  readonly #options: MeshOptions
  readonly #timer: NodeJS.Timeout

  constructor(peer: Peer, options: MeshOptions) {
    const { secret, about, peerErrors, tickMs } = options
    this.keys = [deriveKey(secret, 'proof', about)]
    this.peerErrors = peerErrors
    this.peer = peer
    this.#options = options
    this.contacts = this.newContacts()
    this.search = new Search(peer.finder, this.contacts, secret, about)
    // Dialling may read the subclass's `isNeedy`, which does not work until the subclass's constructor has run.
    queueMicrotask(() => {
      for (const contact of peer.named) this.contacts.add(contact)
    })
    this.#timer = startTicks(tickMs, (now, elapsedMs) => this.#tick(now, elapsedMs))
  }

  isConnected(id: string): boolean {
    return [...this.sessions].some(({ session }) => session.remoteId === id)
  }

  /** Takes an admitted session, and resolves when it has ended. */
  async join(session: Session): Promise<Ending> {
    const { stream } = session
    if (this.sessions.size >= MAX_SESSIONS) {
      this.peer.host.tellOfLimit(MAX_SESSIONS, ...this.#options.whenFull)
      this.tellOfOthers(session)
      stream.close('full')
      return 'full'
    }
    const located = (contact: Contact): void => {
      // Of two peers that join together, the later to say where it is learns of the other.
      if (joined.contact === undefined) this.tellOfOthers(session)
      joined.contact = contact
    }
    const heartbeat = new Heartbeat(session, this.peer, this.#options.pingEveryMs, { located })
    const joined: MeshSession<State> = { session, heartbeat, state: this.start(session, heartbeat) }
    this.sessions.add(joined)
    onPeers(session, (contact) => this.contacts.learn(contact))
    stream.listen(() => {
      this.sessions.delete(joined)
      this.ended(session)
    })
    await stream.gone
    return undefined
  }

  close(): void {
    clearInterval(this.#timer)
    this.contacts.close()
    this.search.close()
    for (const { session } of this.sessions) session.stream.close(this.#options.closeReason)
  }

  /** Registers the subclass's handlers on a new session, and sends its first messages. */
  protected abstract start(session: Session, heartbeat: Heartbeat): State

  /** Called once the session is off the list. */
  protected abstract ended(session: Session): void

  /** The subclass decides here how many more peers to seek and to dial. */
  protected abstract tick(now: number): void

  /** A list of peers to dial, whose sessions join this mesh. */
  protected newContacts(): Contacts {
    return new Contacts({
      dialer: this.peer,
      admitter: this,
      peerErrors: this.peerErrors,
      isBanned: () => false,
      isConnected: (id) => this.isConnected(id),
      join: (session) => this.join(session),
    })
  }

  protected tellOfOthers(session: Session): void {
    const others = [...this.sessions].flatMap(({ contact }) => contact ?? [])
    tell(session, sample(others, MAX_PEERS_TOLD))
  }

  #tick(now: number, elapsedMs: number): void {
    for (const { session, heartbeat } of this.sessions) {
      heartbeat.tick(now, elapsedMs)
      if (heartbeat.quietMs > QUIET_LIMIT_MS) session.stream.abort('it answers no ping')
    }
    this.search.announce(now)
    this.tick(now)
  }
}
