import { beats, type Claim, type ClaimName, keyOf, MAX_LIFETIME_MS, type Span, SUMMARY_VERSION } from './claim.js'
import type { Layout } from './layout.js'

/** Claims beyond this many are ignored, which at worst has a block read twice. */
const MAX_LIVE_CLAIMS = 4096
const MAX_ENDED_CLAIMS = 16_384
const MAX_SUMMARY_RUNS = 4096
/** A member counts as a claimer for this long after its last word. */
const CLAIMER_MEMORY_MS = 5000
/** Claims on the same blocks that are heard within this time of each other were made in a race. */
const RACE_MS = 2000
/** `recentBytes` forgets with this time constant. */
const RECENT_MS = 2500
/** Serials from here up are not followed, so that no member can make another's overflow. */
const MAX_FOLLOWED_SERIAL = 2 ** 31

/** What is known of each block. A summary counts only for an unread block, so that stale news cannot undo a lapse. */
const UNREAD = 0
const READ_ELSEWHERE = 1
const READ_HERE = 2
const LAPSED = 3
const DISTRUSTED = 4

/** Another member's claim, while it holds. */
export interface LiveClaim extends ClaimName, Span {
  version: number
  heardAt: number
  expiresAt: number
}

/** What this member knows of the others' claims, and of which blocks have been read from the origin. */
export class Board {
  readonly #layout: Layout
  readonly #states: Uint8Array
  readonly #live = new Map<string, LiveClaim>()
  /** The last version of each claim that has ended, oldest first, so that a late copy does not revive it. */
  readonly #ended = new Map<string, number>()
  /** When each owner was last heard of. */
  readonly #claimers = new Map<number, number>()
  #serial = 0
  #recent = { bytes: 0, at: 0 }

  constructor(layout: Layout) {
    this.#layout = layout
    this.#states = new Uint8Array(layout.lengths.length)
  }

  get live(): LiveClaim[] {
    return [...this.#live.values()]
  }

  /** How many other members have claimed anything lately. */
  get claimerCount(): number {
    return this.#claimers.size
  }

  nextSerial(): number {
    return ++this.#serial
  }

  /** About how many bytes all members together have read from the origin in the last few seconds. */
  recentBytes(now: number): number {
    return this.#recent.bytes * Math.exp(Math.min(0, this.#recent.at - now) / RECENT_MS)
  }

  /** The rate at which they have read them. */
  recentBytesPerMs(now: number): number {
    return this.recentBytes(now) / RECENT_MS
  }

  isReadElsewhere(block: number): boolean {
    return this.#states[block] === READ_ELSEWHERE
  }

  isDistrusted(block: number): boolean {
    return this.#states[block] === DISTRUSTED
  }

  /** Records another member's claim, and returns whether it is news that the neighbours need. */
  hear(claim: Claim, now: number): boolean {
    const { owner, serial, version, first, count } = claim
    const span = { first, end: first + count }
    if (serial < MAX_FOLLOWED_SERIAL) this.#serial = Math.max(this.#serial, serial)
    if (version === SUMMARY_VERSION) return this.#mark(span, (state) => state === UNREAD) > 0
    const key = keyOf(claim)
    const known = this.#live.get(key)
    if (version <= (known?.version ?? this.#ended.get(key) ?? 0)) return false
    if (this.#claimers.size < MAX_LIVE_CLAIMS) this.#claimers.set(owner, now)
    if (claim.isDone) {
      const bytes = this.#mark(span, (state) => state === UNREAD || state === LAPSED)
      this.#countRecent(bytes, now)
    }
    if (claim.isDone || count === 0) {
      this.#end(key, version)
      return true
    }
    const expiresAt = now + Math.min(claim.msLeft, MAX_LIFETIME_MS)
    const live = { owner, serial, version, ...span, heardAt: known?.heardAt ?? now, expiresAt }
    if (known === undefined && (this.#live.size >= MAX_LIVE_CLAIMS || this.#hasLostRace(live, now))) {
      this.#end(key, version)
      return false
    }
    this.#live.set(key, live)
    return true
  }

  /** `isOffered`: other members can have these blocks from this one. */
  readHere(span: Span, isOffered: boolean, now: number): void {
    this.#states.fill(isOffered ? READ_HERE : LAPSED, span.first, span.end)
    this.#countRecent(this.#layout.bytesOf(span), now)
  }

  distrust(blocks: Iterable<number>): void {
    for (const block of blocks) this.#states[block] = DISTRUSTED
  }

  /** Stops waiting for the blocks that others have read. */
  lapse(): void {
    for (let block = 0; block < this.#states.length; block++)
      if (this.#states[block] === READ_ELSEWHERE) this.#states[block] = LAPSED
  }

  /** Has an owner's claims expire by then, unless it renews them. */
  shorten(owner: number, expiresAt: number): void {
    for (const claim of this.#live.values())
      if (claim.owner === owner) claim.expiresAt = Math.min(claim.expiresAt, expiresAt)
  }

  expire(now: number): void {
    for (const [key, claim] of this.#live) if (claim.expiresAt <= now) this.#end(key, claim.version)
    for (const [owner, at] of this.#claimers) if (now - at > CLAIMER_MEMORY_MS) this.#claimers.delete(owner)
  }

  /** What a new neighbour must be told: the claims that hold, and which blocks have been read. */
  inForce(now: number): Claim[] {
    const claims = this.live
      .filter(({ expiresAt }) => expiresAt > now)
      .map(({ owner, serial, version, first, end, expiresAt }) => {
        return { owner, serial, version, first, count: end - first, msLeft: Math.ceil(expiresAt - now), isDone: false }
      })
    const isRead = (block: number): boolean => this.#states[block] === READ_HERE || this.isReadElsewhere(block)
    for (let block = 0, runs = 0; block < this.#states.length && runs < MAX_SUMMARY_RUNS; block++) {
      if (!isRead(block)) continue
      const first = block
      while (isRead(block)) block++
      claims.push({
        owner: 0,
        serial: this.#serial,
        version: SUMMARY_VERSION,
        first,
        count: block - first,
        msLeft: 0,
        isDone: true,
      })
      runs++
    }
    return claims
  }

  /** In a crowd many members claim the same run at once. Only the winner's claim needs to reach everyone. */
  #hasLostRace(claim: LiveClaim, now: number): boolean {
    for (const other of this.#live.values()) {
      const isSameRun = other.first === claim.first && other.end === claim.end
      if (isSameRun && now - other.heardAt < RACE_MS && beats(other, claim)) return true
    }
    return false
  }

  /** Returns the bytes of the blocks that it has marked as read elsewhere. */
  #mark({ first, end }: Span, isOpen: (state: number) => boolean): number {
    let bytes = 0
    for (let block = first; block < end; block++) {
      if (!isOpen(this.#states[block])) continue
      this.#states[block] = READ_ELSEWHERE
      bytes += this.#layout.lengths[block]
    }
    return bytes
  }

  #countRecent(bytes: number, now: number): void {
    this.#recent = { bytes: this.recentBytes(now) + bytes, at: now }
  }

  #end(key: string, version: number): void {
    this.#live.delete(key)
    this.#ended.set(key, version)
    if (this.#ended.size <= MAX_ENDED_CLAIMS) return
    for (const oldest of [...this.#ended.keys()].slice(0, MAX_ENDED_CLAIMS / 2)) this.#ended.delete(oldest)
  }
}
