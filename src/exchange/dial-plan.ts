import type { PeerAddresses } from './messages.js'
import { retryMs } from './neighbours.js'
import { sample } from './sample.js'

const FIRST_RETRY_MS = 100
const LAST_RETRY_MS = 2000
/** Every refusal costs a handshake, and a daemon may have many models that a named peer lacks. */
const LAST_RETRY_REFUSED_MS = 8000
/** How often to check whether this peer has become needy, while that would make a dial due. */
const RECHECK_MS = 250
const MAX_LEARNED = 512

/**
 * How a session ended. `full`: one end had no room for it. `woken`: it was parked while both ends had everything, and
 * is needed again.
 */
export type Ending = 'full' | 'woken' | undefined

export interface DialPlanOptions {
  localId: string
  random(): number
  isBanned(id: string): boolean
  isConnected(id: string): boolean
}

/** A peer to dial. Report the outcome with `failed`, or with `reached` and then `ended`. */
export interface Dial<Contact> {
  readonly key: string
  readonly contact: Contact
  /** Set for a peer that is dialled again and again. */
  readonly retry?: Retry
}

interface Retry {
  state: 'waiting' | 'dialing' | 'joined' | 'banned'
  /** When the next dial is due, if this peer is needy by then and if it is not. */
  dueAt: { needy: number; fed: number }
  backoffMs: number
  timesFull: number
  /** When it last admitted this peer, if it ever has. */
  joinedAt?: number
  /** False once it has refused this peer without ever admitting it, or has been banned. */
  isWorthWaiting: boolean
}

/**
 * Decides whom to dial for one secret, and when. Kept peers, which a ticket or the user names, are dialled whenever
 * there is no session with them. Learned peers are dialled once, and only when more peers are wanted. It does no I/O.
 */
export class DialPlan<Contact extends PeerAddresses> {
  readonly #options: DialPlanOptions
  readonly #kept = new Map<string, Required<Dial<Contact>>>()
  readonly #learned = new Map<string, Contact>()
  /** The keys of the learned peers that are being dialled. */
  readonly #dialing = new Set<string>()
  /** The id that each address without one has lately led to. */
  readonly #idAt = new Map<string, string>()
  readonly #woken: Dial<Contact>[] = []

  constructor(options: DialPlanOptions) {
    this.#options = options
  }

  get keptCount(): number {
    return this.#kept.size
  }

  /** How many learned peers are being dialled. */
  get dialingCount(): number {
    return this.#dialing.size
  }

  /** Whether every known peer has refused this one or been banned. */
  get areHopeless(): boolean {
    return this.#kept.size > 0 && this.#dialing.size === 0 && this.#retries.every((each) => !each.isWorthWaiting)
  }

  /** Whether every known peer has a session, or has been tried in vain. */
  get areAllTried(): boolean {
    const isAwaited = this.#retries.some(({ isWorthWaiting, state }) => isWorthWaiting && state !== 'joined')
    return !isAwaited && this.#dialing.size + this.#learned.size === 0
  }

  get #retries(): Retry[] {
    return [...this.#kept.values()].map(({ retry }) => retry)
  }

  /** Whether it is a kept peer, which `dialingCount` leaves out, and is being dialled. */
  isDialingKept({ addresses }: Contact): boolean {
    return this.#kept.get(addresses.join())?.retry.state === 'dialing'
  }

  /** Returns the first dial, unless the peer is kept already or cannot be dialled. */
  keep(contact: Contact): Dial<Contact> | undefined {
    if (!this.#isNew(contact)) return undefined
    const key = contact.addresses.join()
    const dueAt = { needy: 0, fed: 0 }
    const retry: Retry = { state: 'dialing', dueAt, backoffMs: FIRST_RETRY_MS, timesFull: 0, isWorthWaiting: true }
    return this.#kept.set(key, { key, contact, retry }).get(key)
  }

  learn(contact: Contact): void {
    if (this.#isNew(contact) && this.#learned.size < MAX_LEARNED)
      this.#learned.set(contact.id ?? contact.addresses.join(), contact)
  }

  /** The dials that are due, whether or not more peers are wanted. */
  takeDue(now: number, isNeedy: boolean): Dial<Contact>[] {
    const due = [...this.#kept.values()].filter(
      ({ retry }) => retry.state === 'waiting' && now >= retry.dueAt[isNeedy ? 'needy' : 'fed'],
    )
    for (const { retry } of due) retry.state = 'dialing'
    return [...due, ...this.#woken.splice(0)]
  }

  /** How long until `takeDue` should be called again. Infinite if no dial is waiting. */
  waitMs(now: number): number {
    const waiting = this.#retries.filter(({ state }) => state === 'waiting')
    return Math.min(...waiting.map(({ dueAt }) => (dueAt.needy > now ? dueAt.needy - now : RECHECK_MS)))
  }

  /** Up to `count` dials of learned peers, picked at random. */
  takeLearned(count: number): Dial<Contact>[] {
    const { isBanned, isConnected, random } = this.#options
    const dials: Dial<Contact>[] = []
    for (const [key, contact] of count > 0 ? sample(this.#learned, MAX_LEARNED, random) : []) {
      if (dials.length >= count) break
      this.#learned.delete(key)
      const id = contact.id ?? this.#idAt.get(key) ?? ''
      if (isBanned(id) || isConnected(id) || this.#dialing.has(key)) continue
      this.#dialing.add(key)
      dials.push({ key, contact })
    }
    return dials
  }

  /** `wasRefused`: the peer itself said no. */
  failed({ key, retry }: Dial<Contact>, wasRefused: boolean, isNeedy: boolean, now: number): void {
    if (retry === undefined) {
      this.#dialing.delete(key)
      return
    }
    // A daemon that has restarted refuses until it has checked its files again.
    retry.isWorthWaiting = retry.joinedAt !== undefined || !wasRefused
    this.#backOff(retry, wasRefused && !isNeedy ? LAST_RETRY_REFUSED_MS : LAST_RETRY_MS, now)
  }

  /** The peer has admitted this one. Returns false if the session is a duplicate, which the driver must close. */
  reached({ key, contact, retry }: Dial<Contact>, remoteId: string, now: number): boolean {
    if (retry !== undefined) {
      Object.assign(retry, { state: 'joined', joinedAt: now, isWorthWaiting: true } satisfies Partial<Retry>)
      return true
    }
    this.#dialing.delete(key)
    if (this.#idAt.size >= MAX_LEARNED) this.#idAt.clear()
    if (contact.id === undefined) this.#idAt.set(key, remoteId)
    // If the two have dialled each other at once, the session that the lower id dialled is the one that stays.
    const { isConnected, localId } = this.#options
    return !isConnected(remoteId) || (contact.id !== undefined && localId < remoteId)
  }

  ended(dial: Dial<Contact>, remoteId: string, ending: Ending, now: number): void {
    const { retry } = dial
    const { isBanned, random } = this.#options
    if (retry === undefined) {
      if (ending !== 'woken') return
      this.#dialing.add(dial.key)
      this.#woken.push(dial)
      return
    }
    if (now - (retry.joinedAt ?? now) > LAST_RETRY_MS) [retry.timesFull, retry.backoffMs] = [0, FIRST_RETRY_MS]
    if (isBanned(remoteId)) [retry.state, retry.isWorthWaiting] = ['banned', false]
    else if (ending === 'woken') this.#wait(retry, now)
    else if (ending === 'full') {
      const luck = random()
      const dueAt = (isNeedy: boolean): number => now + retryMs(retry.timesFull, isNeedy, () => luck)
      retry.timesFull++
      this.#wait(retry, dueAt(true), dueAt(false))
    } else this.#backOff(retry, LAST_RETRY_MS, now)
  }

  #isNew({ id, addresses }: Contact): boolean {
    return id !== this.#options.localId && addresses.length > 0 && !this.#kept.has(addresses.join())
  }

  #backOff(retry: Retry, lastMs: number, now: number): void {
    this.#wait(retry, now + retry.backoffMs * (0.5 + this.#options.random()))
    retry.backoffMs = Math.min(2 * retry.backoffMs, lastMs)
  }

  #wait(retry: Retry, needy: number, fed = needy): void {
    retry.state = 'waiting'
    retry.dueAt = { needy, fed }
  }
}
