import { setMaxListeners } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Multiaddr } from '@multiformats/multiaddr'
import { retryMs } from '../exchange/neighbours.js'
import type { Contact } from '../host/address.js'
import type { Admitter, Session } from './admission.js'
import type { PeerErrors } from './peer-errors.js'
import { type Dialer, dismiss, type ForeignPeer, hasRefused, reach } from './reach.js'
import { sample } from './sample.js'

const FIRST_RETRY_MS = 100
const LAST_RETRY_MS = 2000
/** Every refusal costs a handshake, and a daemon may have many models that a named peer lacks. */
const LAST_RETRY_REFUSED_MS = 8000
const RECHECK_MS = 250
const MAX_LEARNED = 512

/** How a session ended: `full` if the other side, or this one, had no room for it. */
export type Ending = 'full' | undefined

export interface ContactsOptions {
  dialer?: Dialer
  context?: Dialer
  admitter: Admitter
  peerErrors: PeerErrors
  isBanned(id: string): boolean
  isConnected(id: string): boolean
  /** Resolves when the session has ended. */
  join(session: Session): Promise<Ending>
  /** The same, for a public model. */
  joinForeign?: (stranger: ForeignPeer) => Promise<Ending>
}

/** Dials the peers of one secret: those in the ticket or named by the user always, and others while they are needed. */
export class Contacts {
  readonly #options: ContactsOptions
  /** Whether each that is always dialled is still worth waiting for. */
  readonly #hope = new Map<string, boolean>()
  /** Those of them that have a session now. */
  readonly #joined = new Set<string>()
  /** Peers that were only heard of. Each is dialled once for each time that it is. */
  readonly #learned = new Map<string, Contact>()
  readonly #dialing = new Set<string>()
  /** The id that each address has lately led to. */
  readonly #idAt = new Map<string, string>()
  readonly #closed = new AbortController()

  constructor(options: ContactsOptions) {
    this.#options = { ...options, dialer: options.dialer ?? options.context }
    setMaxListeners(0, this.#closed.signal)
  }

  get size(): number {
    return this.#hope.size
  }

  get dialingCount(): number {
    return this.#dialing.size
  }

  /** Whether every known peer has refused us or been banned. */
  get areHopeless(): boolean {
    return this.#hope.size > 0 && ![...this.#hope.values()].includes(true) && this.#dialing.size === 0
  }

  /** Whether every known peer has a session, or has been tried in vain. */
  get areAllTried(): boolean {
    const isAwaited = [...this.#hope].some(([key, hasHope]) => hasHope && !this.#joined.has(key))
    return !isAwaited && this.#dialing.size + this.#learned.size === 0
  }

  /** `isNamed`: by the user, and not by a ticket. Only such a peer may be a plain IPFS node. */
  add(contact: Contact, isNamed = false): void {
    const key = contact.addresses.join()
    if (key === '' || this.#hope.has(key) || contact.id === this.#options.dialer?.host.id) return
    this.#hope.set(key, true)
    void this.#keep(key, contact, isNamed)
  }

  learn(contact: Contact): void {
    const { id, addresses } = contact
    if (id === this.#options.dialer?.host.id || addresses.length === 0 || this.#hope.has(addresses.join())) return
    if (this.#learned.size < MAX_LEARNED) this.#learned.set(id ?? addresses.join(), contact)
  }

  /** Dials up to `count` of the peers that were heard of. */
  widen(count: number): void {
    if (count <= 0 || this.#learned.size === 0) return
    const { isBanned, isConnected, join } = this.#options
    const most = this.#dialing.size + count
    for (const [key, contact] of sample(this.#learned, MAX_LEARNED)) {
      if (this.#dialing.size >= most) return
      this.#learned.delete(key)
      const id = contact.id ?? this.#idAt.get(key) ?? ''
      if (isBanned(id) || isConnected(id) || this.#dialing.has(key)) continue
      this.#dialing.add(key)
      void this.#reach(contact, false).then((reached) => {
        this.#dialing.delete(key)
        if (!('stream' in reached)) return
        if (this.#idAt.size >= MAX_LEARNED) this.#idAt.clear()
        if (contact.id === undefined) this.#idAt.set(key, reached.remoteId)
        // If the two dialled each other at once, the session of the lower id stays.
        const isDouble = isConnected(reached.remoteId) && (!contact.id || reached.remoteId < reached.localId)
        if (isDouble) dismiss(reached)
        else void join(reached)
      })
    }
  }

  close(): void {
    this.#closed.abort()
  }

  async #keep(key: string, contact: Contact, isNamed: boolean): Promise<void> {
    const { admitter, join, joinForeign, isBanned } = this.#options
    const { signal } = this.#closed
    let [hasAdmitted, timesFull, waitMs] = [false, 0, FIRST_RETRY_MS]
    while (!signal.aborted) {
      const reached = await this.#reach(contact, isNamed && joinForeign !== undefined)
      let lastMs = LAST_RETRY_MS
      if (Array.isArray(reached)) {
        const isFinal = hasRefused(contact, reached)
        // A daemon that has restarted refuses until it has checked its files again.
        this.#hope.set(key, hasAdmitted || !isFinal)
        if (isFinal && !admitter.isNeedy) lastMs = LAST_RETRY_REFUSED_MS
      } else {
        this.#hope.set(key, true)
        hasAdmitted = true
        const joinedAt = performance.now()
        this.#joined.add(key)
        const ending = await ('stream' in reached ? join(reached) : joinForeign?.(reached))
        this.#joined.delete(key)
        if (isBanned(reached.remoteId)) return void this.#hope.set(key, false)
        if (performance.now() - joinedAt > LAST_RETRY_MS) [timesFull, waitMs] = [0, FIRST_RETRY_MS]
        if (ending === 'full') {
          await this.#waitForRoom(++timesFull)
          continue
        }
      }
      await sleep(waitMs * (0.5 + Math.random()), undefined, { ref: false })
      waitMs = Math.min(2 * waitMs, lastMs)
    }
  }

  /** The wait is cut short if this peer becomes needy meanwhile. */
  async #waitForRoom(timesFull: number): Promise<void> {
    const [since, luck] = [performance.now(), Math.random()]
    const isDue = (): boolean =>
      performance.now() - since >= retryMs(timesFull, this.#options.admitter.isNeedy ?? false, () => luck)
    while (!this.#closed.signal.aborted && !isDue()) await sleep(RECHECK_MS, undefined, { ref: false })
  }

  #reach(contact: Contact, takesStrangers: boolean): ReturnType<typeof reach> {
    const { dialer, admitter, peerErrors } = this.#options
    const onAddresses = (addresses: Multiaddr[]): void => {
      if (contact.id === undefined) for (const address of addresses) this.learn({ addresses: [address] })
    }
    return reach({ dialer, admitter, peerErrors, contact, takesStrangers, signal: this.#closed.signal, onAddresses })
  }
}
