import type { Neighbour } from '../neighbour.js'
import { type Claim, type ClaimsBody, keyOf, MAX_CLAIMS_PER_MESSAGE, SUMMARY_VERSION, tagOf } from './claim.js'

/** Others' claims are passed on at most this often. A message costs each end up to 0.4 ms. */
export const FORWARD_EVERY_MS = 100

export interface SendAction {
  type: 'send'
  neighbour: Neighbour
  body: ClaimsBody
}

interface Unsent {
  claim: Claim
  queuedAt: number
  /** The tags of the neighbours that still need it. */
  to: number[]
}

function slotOf(claim: Claim): string {
  return claim.version === SUMMARY_VERSION ? `${claim.first}+${claim.count}` : keyOf(claim)
}

/** Gets each claim to every member, in few messages. Where all are each other's neighbours, nothing is passed on. */
export class Flood {
  /** When `take` will next have something. */
  dueAt = Number.POSITIVE_INFINITY
  readonly #tags = new Map<Neighbour, number>()
  readonly #unsent = new Map<string, Unsent>()
  readonly #greetings = new Map<Neighbour, Claim[]>()
  #sentAt = Number.NEGATIVE_INFINITY

  /** The tag of each neighbour. */
  get tags(): ReadonlyMap<Neighbour, number> {
    return this.#tags
  }

  /** The neighbour's first message holds `claims`, and is sent even if there are none. */
  add(neighbour: Neighbour, claims: Claim[]): void {
    this.#tags.set(neighbour, tagOf(neighbour.peerId))
    this.#greetings.set(neighbour, claims)
  }

  remove(neighbour: Neighbour): void {
    this.#tags.delete(neighbour)
    this.#greetings.delete(neighbour)
  }

  /** Sends one of this member's claims within `waitMs`, or sooner if another message goes. */
  announce(claim: Claim, waitMs: number, now: number): void {
    this.#queue(claim, [...this.#tags.values()], now + waitMs, now)
  }

  /** Passes a claim on to the neighbours that are not among the `informed`. */
  forward(claim: Claim, informed: ReadonlySet<number>, now: number): void {
    const to = [...this.#tags.values()].filter((tag) => tag !== claim.owner && !informed.has(tag))
    this.#queue(claim, to, this.#sentAt + FORWARD_EVERY_MS, now)
  }

  /** A claim has come a second time, which shows that more members have it. */
  heardAgain(claim: Claim, informed: ReadonlySet<number>): void {
    const unsent = this.#unsent.get(slotOf(claim))
    if (unsent?.claim.version === claim.version) unsent.to = unsent.to.filter((tag) => !informed.has(tag))
  }

  take(now: number): SendAction[] {
    if (this.#greetings.size === 0 && now < this.dueAt) return []
    const byTag = now < this.dueAt ? undefined : this.#takeUnsent(now)
    const told = [...this.#tags.values()]
    const actions: SendAction[] = []
    for (const [neighbour, tag] of this.#tags) {
      const greeting = this.#greetings.get(neighbour)
      const claims = [...(greeting ?? []), ...(byTag?.get(tag) ?? [])]
      for (let at = 0; at < claims.length || (at === 0 && greeting !== undefined); at += MAX_CLAIMS_PER_MESSAGE)
        actions.push({ type: 'send', neighbour, body: { claims: claims.slice(at, at + MAX_CLAIMS_PER_MESSAGE), told } })
    }
    this.#greetings.clear()
    return actions
  }

  #takeUnsent(now: number): Map<number, Claim[]> {
    const byTag = new Map([...this.#tags.values()].map((tag): [number, Claim[]] => [tag, []]))
    for (const { claim, queuedAt, to } of this.#unsent.values()) {
      const aged = { ...claim, msLeft: Math.max(0, Math.round(claim.msLeft - (now - queuedAt))) }
      for (const tag of to) byTag.get(tag)?.push(aged)
    }
    this.#unsent.clear()
    this.#sentAt = now
    this.dueAt = Number.POSITIVE_INFINITY
    return byTag
  }

  #queue(claim: Claim, to: number[], dueAt: number, now: number): void {
    if (to.length === 0) {
      this.#unsent.delete(slotOf(claim))
      return
    }
    this.#unsent.set(slotOf(claim), { claim, queuedAt: now, to })
    this.dueAt = Math.min(this.dueAt, this.#unsent.size < MAX_CLAIMS_PER_MESSAGE ? dueAt : now)
  }
}
