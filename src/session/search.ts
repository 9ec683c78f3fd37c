import { WANTED_NEIGHBOURS } from '../exchange/neighbours.js'
import { sample } from '../exchange/sample.js'
import type { Contacts } from './contacts.js'
import type { Finder } from './finder.js'
import { deriveKey } from './secrets.js'

const FIRST_SEARCH_MS = 250
const LAST_SEARCH_MS = 5000
const FIRST_ANNOUNCE_MS = 1000
/** After this many early repeats a router goes straight to its longest interval, so that an idle daemon stays idle. */
const EARLY_ROUTER_ANNOUNCEMENTS = 3
/**
 * A router stores its own records too. Any other peer's records are lost when a router stops, so it renews them often.
 */
const LAST_ANNOUNCE_MS = { router: 600_000, other: 20_000 }

/** Something done again and again, one at a time, at intervals that double. */
class RepeatedAction {
  /** How many times it has ended since the last reset. */
  count = 0
  #dueAt = 0
  #isRunning = false

  reset(): void {
    this.count = 0
    this.#dueAt = 0
  }

  /** A run that fails counts as one that found nothing, and is repeated in the same way. */
  runIfDue(now: number, firstMs: number, lastMs: number, action: () => Promise<void>): void {
    if (this.#isRunning || now < this.#dueAt) return
    this.#isRunning = true
    const again = (): void => {
      this.#dueAt = performance.now() + Math.min(firstMs * 2 ** this.count++, lastMs)
      this.#isRunning = false
    }
    action().then(again, again)
  }
}

/** Finds the peers of one secret through the DHT and mDNS, and lets them find this one. */
export class Search {
  readonly #finder: Finder
  readonly #contacts: Contacts
  /** Only those who have the secret can compute it, or tell what it stands for. */
  readonly #key: Uint8Array
  readonly #lookups = new RepeatedAction()
  readonly #scans = new RepeatedAction()
  readonly #announcements = new RepeatedAction()
  #generation = 0
  #nearbyCount = 0
  #hasAnnounced = false
  #isClosed = false

  constructor(finder: Finder, contacts: Contacts, secret: Uint8Array, about: Uint8Array) {
    this.#finder = finder
    this.#contacts = contacts
    this.#key = deriveKey(secret, 'dht', about)
  }

  /** Whether further searching can find no one. */
  get isExhausted(): boolean {
    return !this.#finder.mayFindMore(this.#lookups.count > 0)
  }

  /** Call it at each tick while more peers are wanted. The DHT is asked only if `isNeedy`. */
  seek(now: number, isNeedy: boolean): void {
    const finder = this.#finder
    if (finder.nearby.size !== this.#nearbyCount) this.#scans.reset()
    this.#nearbyCount = finder.nearby.size
    if (isNeedy || this.#scans.count === 0) {
      this.#scans.runIfDue(now, 2 * FIRST_SEARCH_MS, LAST_SEARCH_MS, async () => {
        for (const contact of sample(finder.nearby.values(), 2 * WANTED_NEIGHBOURS)) this.#contacts.learn(contact)
      })
    }
    if (!isNeedy) this.#lookups.reset()
    else if (finder.hasRouters || finder.isRouter) {
      this.#lookups.runIfDue(now, FIRST_SEARCH_MS, LAST_SEARCH_MS, async () => {
        for await (const contact of (await finder.dht()).find(this.#key)) this.#contacts.learn(contact)
      })
    }
  }

  /** Call it at each tick while there is something to find here. */
  announce(now: number): void {
    const finder = this.#finder
    if (!finder.hasRouters && !finder.isRouter) return
    if (this.#generation !== finder.generation) this.#announcements.reset()
    this.#generation = finder.generation
    const lastMs = LAST_ANNOUNCE_MS[finder.isRouter ? 'router' : 'other']
    const isSettled = finder.isRouter && this.#announcements.count >= EARLY_ROUTER_ANNOUNCEMENTS
    this.#announcements.runIfDue(now, isSettled ? lastMs : FIRST_ANNOUNCE_MS, lastMs, async () => {
      if (!finder.isDialable) return
      const dht = await finder.dht()
      this.#hasAnnounced = true
      if (!this.#isClosed) await dht.announce(this.#key)
    })
  }

  close(): void {
    this.#isClosed = true
    if (!this.#hasAnnounced) return
    // If this fails the record simply expires. Until then, peers that find it dial us and are refused.
    this.#finder
      .dht()
      .then((dht) => dht.withdraw(this.#key))
      .catch(() => {})
  }
}
