import type { PeerAddresses } from './messages.js'
import type { Neighbour } from './neighbour.js'
import { MAX_PEERS_TOLD } from './neighbours.js'
import { flagged } from './runs.js'
import { sample } from './sample.js'

/** How often a peer that is short of neighbours asks one of them for more peers. */
const SEEK_EVERY_MS = 2000

export interface GossipOptions<Contact> {
  random(): number
  /** Peers that have the model and are worth telling of, although there is no session with them now. */
  otherContacts(): Contact[]
  introduce(to: Neighbour, contacts: Contact[]): void
}

/** What one model's neighbours are told of each other: where they are, and which blocks they have asked this peer for. */
export class Gossip<Contact extends PeerAddresses> {
  readonly #neighbours: ReadonlySet<Neighbour>
  readonly #options: GossipOptions<Contact>
  readonly #contacts = new Map<Neighbour, Contact>()
  /** A flag for each block that has been asked for since this peer last had no neighbour. */
  #asked: Uint8Array | undefined
  #soughtAt: number

  constructor(neighbours: ReadonlySet<Neighbour>, options: GossipOptions<Contact>, now: number) {
    this.#neighbours = neighbours
    this.#options = options
    this.#soughtAt = now
  }

  /** A random few of the peers that the given one could dial. */
  contactsFor(peerId: string): Contact[] {
    const all = [...this.#contacts.values(), ...this.#options.otherContacts()]
    const others = all.filter(({ id, addresses }) => id !== peerId && addresses.length > 0)
    return sample(others, MAX_PEERS_TOLD, this.#options.random)
  }

  /** A newcomer has said where it listens. It is told of the others, and those that cannot be dialled are told of it. */
  located(newcomer: Neighbour, contact: Contact): void {
    if (this.#contacts.has(newcomer)) return
    const { introduce, random } = this.#options
    introduce(newcomer, this.contactsFor(newcomer.peerId))
    const hidden = [...this.#contacts].filter(([, { id, addresses }]) => id !== contact.id && addresses.length === 0)
    if (contact.addresses.length > 0)
      for (const [other] of sample(hidden, MAX_PEERS_TOLD, random)) introduce(other, [contact])
    this.#contacts.set(newcomer, contact)
    if (this.#asked !== undefined) newcomer.announcer?.spread(flagged(this.#asked))
  }

  /** Asks a neighbour for more peers, unless one has been asked lately. */
  seek(now: number): void {
    if (now - this.#soughtAt < SEEK_EVERY_MS) return
    this.#soughtAt = now
    for (const neighbour of sample(this.#neighbours, 1, this.#options.random)) neighbour.send({ morePeers: true })
  }

  /** For a peer that has every block. It tells the other neighbours of a want, and they ask it for other blocks first. */
  asked(asker: Neighbour, blocks: number[], blockCount: number): void {
    this.#asked ??= new Uint8Array(blockCount)
    const asked = this.#asked
    const fresh = blocks.filter((block) => !asked[block])
    for (const block of fresh) asked[block] = 1
    if (fresh.length > 0) for (const other of this.#neighbours) if (other !== asker) other.announcer?.spread(fresh)
  }

  remove(neighbour: Neighbour): void {
    this.#contacts.delete(neighbour)
    if (this.#neighbours.size === 0) this.#asked = undefined
  }
}
