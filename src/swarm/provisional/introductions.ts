import type { PeerCounts } from '../../exchange/origin/company.js'
import type { Contact } from '../../host/address.js'
import type { Contacts } from '../../session/contacts.js'

/** The members that the team's catalog says are in a provisional swarm. They are dialled without waiting for a tick. */
export class Introductions {
  readonly #contacts: Contacts
  readonly #dialsWanted: () => number
  readonly #ids = new Set<string | undefined>()
  /** Those that are dialled already, since the user has named them, and that have yet to answer. */
  #named: Contact[] = []
  #isDialDue = false

  constructor(contacts: Contacts, dialsWanted: () => number) {
    this.#contacts = contacts
    this.#dialsWanted = dialsWanted
  }

  get counts(): PeerCounts {
    this.#named = this.#named.filter((contact) => this.#contacts.isDialingKept(contact))
    const pendingPeers = this.#contacts.dialingCount + this.#named.length + Number(this.#isDialDue)
    return { pendingPeers, knownPeers: this.#ids.size }
  }

  add(contact: Contact): void {
    this.#contacts.learn(contact)
    if (!this.#ids.has(contact.id) && this.#contacts.isDialingKept(contact)) this.#named.push(contact)
    this.#ids.add(contact.id)
    if (this.#isDialDue) return
    this.#isDialDue = true
    // Many may be introduced at once, and those to dial are picked at random from all of them.
    setImmediate(() => {
      this.#isDialDue = false
      this.#contacts.widen(this.#dialsWanted())
    })
  }
}
