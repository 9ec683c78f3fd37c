import { setTimeout as sleep } from 'node:timers/promises'
import type { Multiaddr } from '@multiformats/multiaddr'
import { errnoOf, messageOf } from '../errors.js'
import { type Contact, nameOf, resolveName } from '../net/address.js'
import { type Door, knock, Refusal, type Session } from '../net/admission.js'
import type { Context } from './context.js'
import { peerName, type Troubles } from './troubles.js'

const DIAL_MS = 10_000
/** A peer's addresses are tried side by side, this far apart, so that a dead one costs little. */
const STAGGER_MS = 100
const FIRST_RETRY_MS = 100
const LAST_RETRY_MS = 2000
/** Peers that were only heard of are dialled until there are this many sessions. */
const WANTED_NEIGHBOURS = 12
const MAX_LEARNED = 256

const CAUSES: Record<string, string> = {
  ECONNREFUSED: 'connection refused, so nothing listens there',
  ECONNRESET: 'connection reset',
  EHOSTUNREACH: 'no route to the host',
  ENETUNREACH: 'no route to the network',
  ENOTFOUND: 'the name does not resolve',
  EAI_AGAIN: 'the name does not resolve',
}

function causeOf(error: unknown): string {
  const isSilence = error instanceof Error && /^(Timeout|Abort)Error$/.test(error.name)
  return CAUSES[errnoOf(error) ?? ''] ?? (isSilence ? 'no answer' : messageOf(error))
}

export interface ContactsOptions {
  context: Context
  door: Door
  troubles: Troubles
  isBanned(id: string): boolean
  isConnected(id: string): boolean
  /** Resolves when the session has ended. */
  join(session: Session): Promise<void>
}

/** Keeps a session open with each known peer of one model, dialling again whenever it ends. */
export class Contacts {
  readonly #options: ContactsOptions
  /** Whether each is still worth waiting for. */
  readonly #hope = new Map<string, boolean>()
  readonly #attempts = new Set<AbortController>()
  /** Peers that neighbours have told of, by id. Each is dialled once for each time that it is told of. */
  readonly #learned = new Map<string, Contact>()
  readonly #dialing = new Set<string>()
  #isClosed = false

  constructor(options: ContactsOptions) {
    this.#options = options
  }

  get size(): number {
    return this.#hope.size
  }

  /** Whether every known peer has refused us or been banned. */
  get areHopeless(): boolean {
    return this.#hope.size > 0 && ![...this.#hope.values()].includes(true) && this.#dialing.size === 0
  }

  add(contact: Contact): void {
    const key = contact.addresses.join()
    if (key === '' || this.#hope.has(key) || contact.id === this.#options.context.host.id) return
    this.#hope.set(key, true)
    void this.#keep(key, contact)
  }

  learn(contact: Contact): void {
    const { id, addresses } = contact
    if (id === undefined || id === this.#options.context.host.id || addresses.length === 0) return
    if (this.#learned.size < MAX_LEARNED && !this.#hope.has(addresses.join())) this.#learned.set(id, contact)
  }

  /** Call it while blocks are wanted. */
  widen(neighbourCount: number): void {
    const { isBanned, isConnected, join } = this.#options
    for (const [id, contact] of this.#learned) {
      if (neighbourCount + this.#dialing.size >= WANTED_NEIGHBOURS) return
      this.#learned.delete(id)
      if (isBanned(id) || isConnected(id) || this.#dialing.has(id)) continue
      this.#dialing.add(id)
      void this.#reach(contact).then((reached) => {
        this.#dialing.delete(id)
        if (Array.isArray(reached)) return
        // If the two dialled each other at once, the session of the lower id stays.
        if (isConnected(reached.remoteId) && reached.remoteId < reached.localId) reached.stream.close('not needed')
        else return join(reached)
      })
    }
  }

  close(): void {
    this.#isClosed = true
    for (const attempt of this.#attempts) attempt.abort()
  }

  async #keep(key: string, contact: Contact): Promise<void> {
    let hasAdmitted = false
    for (let retryMs = FIRST_RETRY_MS; !this.#isClosed; retryMs = Math.min(2 * retryMs, LAST_RETRY_MS)) {
      const reached = await this.#reach(contact)
      if (Array.isArray(reached)) {
        // An address in a ticket may be private, and lead to a stranger here. Only the peer's own word is final.
        const isFinal = (error: unknown): boolean =>
          error instanceof Refusal && error.peerId === (contact.id ?? error.peerId)
        // A daemon that has restarted refuses until it has checked its files again.
        this.#hope.set(key, hasAdmitted || !reached.some(isFinal))
      } else {
        this.#hope.set(key, true)
        hasAdmitted = true
        const joinedAt = performance.now()
        await this.#options.join(reached)
        if (this.#options.isBanned(reached.remoteId)) return void this.#hope.set(key, false)
        if (performance.now() - joinedAt > LAST_RETRY_MS) retryMs = FIRST_RETRY_MS
      }
      await sleep(retryMs * (0.5 + Math.random()), undefined, { ref: false })
    }
  }

  /** The first session that any of the addresses gives, or else what went wrong with each. */
  async #reach(contact: Contact): Promise<Session | unknown[]> {
    const { context, door, troubles } = this.#options
    const attempt = new AbortController()
    const timer = setTimeout(() => attempt.abort(), DIAL_MS)
    this.#attempts.add(attempt)
    const errors: unknown[] = []
    let winner: Session | undefined

    const noting = async (address: Multiaddr, action: () => Promise<unknown>): Promise<void> => {
      const name = peerName(nameOf(address), contact.id)
      const waiting = setTimeout(() => troubles.note(name, 'UNREACHABLE', 'no answer'), 2 * STAGGER_MS)
      try {
        await action()
      } catch (error) {
        errors.push(error)
        if (winner === undefined)
          troubles.note(name, error instanceof Refusal ? 'REFUSED' : 'UNREACHABLE', causeOf(error))
      } finally {
        clearTimeout(waiting)
      }
    }
    const { promise: won, resolve: win } = Promise.withResolvers<void>()
    let turn = 0
    const dial = async (address: Multiaddr): Promise<void> => {
      if (turn++ > 0) await sleep((turn - 1) * STAGGER_MS, undefined, { signal: attempt.signal })
      const session = await knock(await context.host.dial(address, attempt.signal), door)
      if (winner !== undefined || this.#isClosed) return session.stream.close('not needed')
      winner = session
      win()
    }
    const all = contact.addresses.map((named) =>
      noting(named, async () => {
        const found = await resolveName(named)
        await Promise.any(found.map(dial)).catch((error: AggregateError) => {
          throw error.errors.find((cause) => cause instanceof Refusal) ?? error.errors[0]
        })
      }),
    )
    await Promise.race([won, Promise.all(all)])
    clearTimeout(timer)
    attempt.abort()
    this.#attempts.delete(attempt)
    return winner ?? errors
  }
}
