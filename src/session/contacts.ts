import { setMaxListeners } from 'node:events'
import type { Multiaddr } from '@multiformats/multiaddr'
import { type Dial, DialPlan, type Ending } from '../exchange/dial-plan.js'
import type { Contact } from '../host/address.js'
import type { Admitter, Session } from './admission.js'
import type { PeerErrors } from './peer-errors.js'
import { type Dialer, dismiss, type ForeignPeer, hasRefused, reach } from './reach.js'

export interface ContactsOptions {
  dialer: Dialer
  admitter: Admitter
  peerErrors: PeerErrors
  isBanned(id: string): boolean
  isConnected(id: string): boolean
  /** Resolves when the session has ended. */
  join(session: Session): Promise<Ending>
  /** The same, for a public model's connection to a plain IPFS node. */
  joinForeign?: (foreign: ForeignPeer) => Promise<Ending>
}

/** Dials the peers of one secret, when its `DialPlan` says so. */
export class Contacts {
  readonly #options: ContactsOptions
  readonly #plan: DialPlan<Contact>
  /** The contacts that the user has named. Only these may be plain IPFS nodes. */
  readonly #named = new WeakSet<Contact>()
  readonly #closed = new AbortController()
  #timer: NodeJS.Timeout | undefined

  constructor(options: ContactsOptions) {
    const { dialer, isBanned, isConnected } = options
    this.#options = options
    this.#plan = new DialPlan({ localId: dialer.host.id, random: Math.random, isBanned, isConnected })
    setMaxListeners(0, this.#closed.signal)
  }

  get size(): number {
    return this.#plan.keptCount
  }

  get dialingCount(): number {
    return this.#plan.dialingCount
  }

  get areHopeless(): boolean {
    return this.#plan.areHopeless
  }

  get areAllTried(): boolean {
    return this.#plan.areAllTried
  }

  isDialingKept(contact: Contact): boolean {
    return this.#plan.isDialingKept(contact)
  }

  /** Dials a peer whenever there is no session with it. `isNamed`: by the user, and not by a ticket. */
  add(contact: Contact, isNamed = false): void {
    if (isNamed) this.#named.add(contact)
    const dial = this.#plan.keep(contact)
    if (dial !== undefined && !this.#closed.signal.aborted) void this.#dial(dial)
  }

  /** Remembers a peer for `widen`. */
  learn(contact: Contact): void {
    this.#plan.learn(contact)
  }

  /** Dials up to `count` of the peers that were learned of. */
  widen(count: number): void {
    for (const dial of this.#plan.takeLearned(count)) void this.#dial(dial)
  }

  close(): void {
    this.#closed.abort()
    clearTimeout(this.#timer)
  }

  get #isNeedy(): boolean {
    return this.#options.admitter.isNeedy ?? false
  }

  #dialDue(): void {
    if (this.#closed.signal.aborted) return
    const now = performance.now()
    for (const dial of this.#plan.takeDue(now, this.#isNeedy)) void this.#dial(dial)
    const waitMs = this.#plan.waitMs(now)
    clearTimeout(this.#timer)
    if (Number.isFinite(waitMs)) this.#timer = setTimeout(() => this.#dialDue(), waitMs).unref()
  }

  async #dial(dial: Dial<Contact>): Promise<void> {
    const { dialer, admitter, peerErrors, join, joinForeign } = this.#options
    const { contact } = dial
    const { signal } = this.#closed
    const acceptsForeign = joinForeign !== undefined && this.#named.has(contact)
    const onAddresses = (addresses: Multiaddr[]): void => {
      if (contact.id === undefined) for (const address of addresses) this.learn({ addresses: [address] })
    }
    const reached = await reach({ dialer, admitter, peerErrors, contact, acceptsForeign, signal, onAddresses })
    if (Array.isArray(reached)) this.#plan.failed(dial, hasRefused(contact, reached), this.#isNeedy, performance.now())
    else if (this.#plan.reached(dial, reached.remoteId, performance.now())) {
      const ending = await ('stream' in reached ? join(reached) : joinForeign?.(reached))
      this.#plan.ended(dial, reached.remoteId, ending, performance.now())
    } else dismiss(reached)
    this.#dialDue()
  }
}
