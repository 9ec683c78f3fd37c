import type { Neighbour } from '../neighbour.js'
import { WANTED_NEIGHBOURS } from '../neighbours.js'
import { FORWARD_EVERY_MS } from './flood.js'

/** A member of a team waits this long at the start, for news of others that were asked at the same moment. */
const NEWS_MS = 50
/** How long it waits at the start for peers that it is dialling: if it has met some, if none, and if none of a crowd. */
const MEETING_MS = { some: 1000, none: 2500, noneOfCrowd: 10_000 }
/** What a hop takes beyond the network's delay. */
const HANDLING_MS = 10
const MAX_ROUND_TRIP_MS = 500
/** A claim crosses a crowd in three or four hops, and a rival claim must have time to come back. */
const CROWD_HOPS = 6
/** For this long after a member begins, every member that it knows of is taken to be about to claim. */
const OPENING_MS = 2000

export interface PeerCounts {
  /** Dials under way, and sessions that have not started yet. */
  pendingPeers: number
  /** The other members that are known to fetch this model, whether or not they are neighbours. */
  knownPeers: number
}

/** What a member knows of how many others there are, and how long news takes to reach them. */
export class Company {
  /** The members that share the reading, this one included. */
  claimers = 1
  /** The members that are known of, this one included. */
  members = 1
  readonly #met = new Set<Neighbour>()
  readonly #hasTeam: boolean
  /** When this member first wanted a block, which is when it tells the team of its fetch. */
  #wantedAt = Number.POSITIVE_INFINITY
  #beganAt: number | undefined

  constructor(hasTeam: boolean, now: number) {
    this.#hasTeam = hasTeam
    if (!hasTeam) this.#beganAt = now
  }

  /** Whether the wait at the start is over. */
  get hasBegun(): boolean {
    return this.#beganAt !== undefined
  }

  /** Whether others may be starting at this moment, of whom no news has come. */
  get isBlind(): boolean {
    return this.#hasTeam && this.#met.size === 0
  }

  /** When the wait at the start ends, if nobody turns up. */
  get newsAt(): number {
    return this.#wantedAt + NEWS_MS
  }

  /** Whether there are too many members for all to be neighbours. */
  get isCrowd(): boolean {
    return this.members > WANTED_NEIGHBOURS
  }

  /** How long after a claim any rival claim will have been heard of. */
  get settleMs(): number {
    if (this.#met.size === 0) return 0
    const trips = [...this.#met].map(({ source }) => Math.min(source?.roundTripMs ?? 0, MAX_ROUND_TRIP_MS))
    if (!this.isCrowd) return Math.max(...trips) + 2 * HANDLING_MS
    const meanMs = trips.reduce((sum, ms) => sum + ms) / trips.length
    return CROWD_HOPS * (meanMs / 2 + HANDLING_MS + FORWARD_EVERY_MS / 2)
  }

  meet(neighbour: Neighbour): void {
    this.#met.add(neighbour)
  }

  remove(neighbour: Neighbour): void {
    this.#met.delete(neighbour)
  }

  /** This member wants blocks. */
  want(now: number): void {
    this.#wantedAt = Math.min(this.#wantedAt, now)
  }

  update(peers: PeerCounts, neighbourCount: number, otherClaimers: number, now: number): void {
    this.members = 1 + Math.max(peers.knownPeers, neighbourCount, otherClaimers)
    const unmet = peers.pendingPeers + neighbourCount - this.#met.size
    if (this.#beganAt === undefined && now - this.#wantedAt >= this.#waitMs(unmet)) this.#beganAt = now
    const isOpening = this.#hasTeam && now - (this.#beganAt ?? now) < OPENING_MS
    this.claimers = 1 + Math.max(otherClaimers, isOpening ? neighbourCount : 0)
  }

  #waitMs(unmet: number): number {
    if (this.#met.size > 0) return unmet > 0 ? MEETING_MS.some : NEWS_MS
    // In a crowd the first peers that are dialled may all be full.
    if (this.isCrowd) return MEETING_MS.noneOfCrowd
    return unmet > 0 ? MEETING_MS.none : NEWS_MS
  }
}
