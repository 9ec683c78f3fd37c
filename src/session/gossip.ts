import { MAX_PEERS_TOLD, SEEK_EVERY_MS } from '../exchange/neighbours.js'
import { flagged } from '../exchange/runs.js'
import type { Contact } from '../host/address.js'
import type { ModelSession } from '../swarm/model-session.js'
import type { Session } from './admission.js'
import type { Contacts } from './contacts.js'
import { tell, usable } from './peer-lists.js'
import { sample } from './sample.js'
import type { TicketPeer } from './wire.js'

/** What one model's neighbours are told of each other: where they are, and which blocks they have asked us for. */
export class Gossip {
  readonly #neighbours: ReadonlySet<ModelSession>
  readonly #contacts: Contacts
  readonly #addresses = new Map<ModelSession, Contact>()
  /** Set for each block that has been asked for since we were last alone. */
  #asked: Uint8Array | undefined
  #soughtAt = performance.now()

  constructor(neighbours: ReadonlySet<ModelSession>, contacts: Contacts) {
    this.#neighbours = neighbours
    this.#contacts = contacts
  }

  /** The newcomer dials the others. Those that cannot be dialled are told to dial it. */
  introduced(newcomer: ModelSession, here: TicketPeer): void {
    if (this.#addresses.has(newcomer)) return
    const contact = { ...usable(here, newcomer.session), id: newcomer.session.remoteId }
    const some = this.#some(contact.id)
    this.#addresses.set(newcomer, contact)
    tell(
      newcomer.session,
      some.map(([, known]) => known),
    )
    for (const [other, { addresses }] of some) if (addresses.length === 0) tell(other.session, [contact])
    if (this.#asked !== undefined) newcomer.announcer?.spread(flagged(this.#asked))
  }

  /** Asks a neighbour for more peers, now and then. */
  seek(now: number): void {
    if (now - this.#soughtAt < SEEK_EVERY_MS) return
    this.#soughtAt = now
    for (const { session } of sample(this.#neighbours, 1)) session.stream.send({ morePeers: true })
  }

  tellOfOthers(session: Session): void {
    tell(
      session,
      this.#some(session.remoteId).map(([, known]) => known),
    )
  }

  /** Ends a session for which there is no room, and says where else to go. */
  sendAway(session: Session): void {
    this.tellOfOthers(session)
    session.stream.send({ goodbye: { reason: 'it has all the neighbours that it takes', full: true } })
    session.stream.close('there was no room for it')
  }

  told(teller: ModelSession, peers: TicketPeer[]): void {
    for (const peer of peers.slice(0, MAX_PEERS_TOLD)) this.#contacts.learn(usable(peer, teller.session))
  }

  /** For a peer that has every block. The others then prefer blocks that it has not yet been asked for. */
  asked(asker: ModelSession, blocks: number[], blockCount: number): void {
    this.#asked ??= new Uint8Array(blockCount)
    const asked = this.#asked
    const fresh = blocks.filter((block) => !asked[block])
    for (const block of fresh) asked[block] = 1
    if (fresh.length > 0) for (const other of this.#neighbours) if (other !== asker) other.announcer?.spread(fresh)
  }

  left(neighbour: ModelSession): void {
    this.#addresses.delete(neighbour)
    if (this.#neighbours.size === 0) this.#asked = undefined
  }

  #some(exceptId: string): [ModelSession, Contact][] {
    return sample(
      [...this.#addresses].filter(([, { id }]) => id !== exceptId),
      MAX_PEERS_TOLD,
    )
  }
}
