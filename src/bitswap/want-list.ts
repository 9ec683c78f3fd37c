import { Heap } from '../exchange/heap.js'
import { digestIn, type WantEntry } from './message.js'

/** Kubo and Helia drop a peer's wants past this many, and say nothing. */
const MAX_SENT_WANTS = 1024
/** Replies overtake each other on their separate streams, so an overtaken want counts as lost only after this long. */
const OVERTAKEN_MS = 5000

interface Want<Owner> {
  readonly cid: string
  readonly owners: Set<Owner>
  kind: 'block' | 'have'
  priority: number
  /** Counts up as wants are made, and again as they are sent. */
  turn: number
  overtakenMs: number
}

/**
 * All that this peer wants from one Bitswap peer, by digest. It covers all our models, as that peer's copy of it does.
 */
export class WantList<Owner> {
  readonly #wants = new Map<string, Want<Owner>>()
  readonly #waiting = new Heap<Want<Owner>>((a, b) => b.priority - a.priority || a.turn - b.turn)
  readonly #sent = new Set<Want<Owner>>()
  readonly #staleMs: number
  readonly #onCancelled: (digest: string) => void
  #cancels: string[] = []
  #turns = 0
  #lastAnswered: Pick<Want<Owner>, 'priority' | 'turn'> | undefined
  #quietMs = 0
  #patienceMs: number

  /** `onCancelled` hears of each want that has ended after it was sent, for which a block may yet come. */
  constructor(staleMs: number, onCancelled: (digest: string) => void) {
    this.#staleMs = staleMs
    this.#patienceMs = staleMs
    this.#onCancelled = onCancelled
  }

  /**
   * Adding a want that is already listed can raise its priority or turn a `have` into a `block`, but never the reverse.
   */
  add(owner: Owner, cid: string, kind: 'block' | 'have', priority: number): void {
    const digest = digestIn(cid) as string
    const known = this.#wants.get(digest)
    const want = known ?? { cid, owners: new Set<Owner>(), kind, priority, turn: this.#turns++, overtakenMs: 0 }
    this.#wants.set(digest, want)
    want.owners.add(owner)
    if (known !== undefined && priority <= known.priority && (kind === 'have' || known.kind === 'block')) return
    this.#withdraw(want)
    want.priority = Math.max(want.priority, priority)
    if (kind === 'block') want.kind = kind
    this.#waiting.add(want)
  }

  cancel(owner: Owner, digest: string): void {
    const want = this.#wants.get(digest)
    if (want === undefined || !want.owners.delete(owner) || want.owners.size > 0) return
    this.#wants.delete(digest)
    this.#withdraw(want)
  }

  /**
   * Ends the want that this answers, and returns whose it was. It is cancelled too, since DONT_HAVE leaves it in place.
   */
  answer(digest: string, answer: 'block' | 'have' | 'dontHave'): Owner[] {
    const want = this.#wants.get(digest)
    if (want === undefined || (answer === 'have' && want.kind === 'block')) return []
    if (this.#sent.has(want)) this.#lastAnswered = want
    this.#wants.delete(digest)
    this.#withdraw(want)
    this.#patienceMs = this.#staleMs
    this.heard()
    return [...want.owners]
  }

  /** Reports that bytes of a block are arriving, so the peer is not silent. */
  heard(): void {
    this.#quietMs = 0
  }

  /**
   * Kubo drops a reply whose stream fails, so wants are sent again when all is quiet, or later ones are answered first.
   */
  tick(elapsedMs: number): void {
    this.#quietMs = this.#sent.size > 0 ? this.#quietMs + elapsedMs : 0
    if (this.#quietMs >= this.#patienceMs) {
      this.#patienceMs *= 2
      this.sendAllAgain()
    }
    const last = this.#lastAnswered
    if (last === undefined) return
    for (const want of this.#sent) {
      if (want.overtakenMs > 0 || (want.turn < last.turn && want.priority >= last.priority))
        want.overtakenMs += elapsedMs
      if (want.overtakenMs >= OVERTAKEN_MS) this.#sendAgain(want)
    }
  }

  sendAllAgain(): void {
    this.#quietMs = 0
    for (const want of this.#sent) this.#sendAgain(want)
  }

  /**
   * The entries of the next message, if any. Cancels go first and on their own: that keeps the other side under its
   * limit, Helia ignores a repeated want without one, and in one message a cancel would swallow the new want.
   */
  take(): WantEntry[] {
    const cancels = this.#cancels.splice(0, MAX_SENT_WANTS)
    if (cancels.length > 0) return cancels.map((cid) => ({ cid, kind: 'cancel', priority: 0, sendDontHave: false }))
    const entries: WantEntry[] = []
    for (let want = this.#waiting.first; want && this.#sent.size < MAX_SENT_WANTS; want = this.#waiting.first) {
      this.#waiting.delete(want)
      this.#sent.add(want)
      want.turn = this.#turns++
      want.overtakenMs = 0
      entries.push({ cid: want.cid, kind: want.kind, priority: want.priority, sendDontHave: true })
    }
    return entries
  }

  #sendAgain(want: Want<Owner>): void {
    this.#withdraw(want)
    this.#waiting.add(want)
  }

  #withdraw(want: Want<Owner>): void {
    this.#waiting.delete(want)
    if (!this.#sent.delete(want)) return
    this.#cancels.push(want.cid)
    this.#onCancelled(digestIn(want.cid) as string)
  }
}
