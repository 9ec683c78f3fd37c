import type { Neighbour } from '../neighbour.js'
import type { OriginOutlook, Scheduler } from '../scheduler.js'
import { ORIGIN_TIER, Source } from '../source.js'
import { Board } from './board.js'
import { type ClaimsBody, checkClaims, SUMMARY_VERSION, tagOf } from './claim.js'
import { Claimer, type ClaimerParts } from './claimer.js'
import { Company, type PeerCounts } from './company.js'
import { Flood, type SendAction } from './flood.js'
import { Layout } from './layout.js'
import { Needs } from './needs.js'
import { OwnRuns, type Read, type ReadAction } from './own-runs.js'
import { Pace } from './pace.js'
import { Patience } from './patience.js'

/** What no event announces, such as a new have or an expired claim, is looked for this often... */
const CHECK_EVERY_MS = 50
/** ...and a long search for free blocks is not repeated for a millisecond for each so many of its steps. */
const STEPS_PER_MS = 500
/** After a read has failed, no new one is claimed for this long. */
const FAILURE_REST_MS = 200
/** The claims of a neighbour that has gone hold for this long, in case its session is only being replaced. */
const GONE_MS = 500
/** A consumer is taken to be still reading for this long after its last demand was met. */
const STREAMING_MS = 10_000

export interface OriginPlannerOptions<Tag> {
  localId: string
  /** The length of each block. */
  lengths: Uint32Array
  /** The first block of each file, and then the number of blocks. */
  fileStarts: Uint32Array
  scheduler: Scheduler<Tag>
  random(): number
  /** Without a team there is nobody to wait for. */
  hasTeam: boolean
}

export type OriginAction = ReadAction | SendAction

/**
 * Decides which blocks of one model this member reads from the origin. Events and the time go in, and actions come out
 * of `poll`. It does no I/O and reads no clock: src/swarm drives it with sockets, and the simulator with a model of them.
 */
export class OriginPlanner<Tag> {
  /** Pass it to `Scheduler.received` with the origin's blocks. The scheduler never asks it for any. */
  readonly source: Source<Tag>
  readonly #scheduler: Scheduler<Tag>
  readonly #outlook: OriginOutlook = { isComing: true, isStreaming: false }
  readonly #parts: ClaimerParts<Tag>
  readonly #claimer: Claimer<Tag>
  #hasRoute = true
  #mustRestart = false
  #mustReview = false
  #mustClaim = true
  #demandCount = 0
  #polledAt: number
  #checkAt: number
  #claimAt: number
  #streamedAt = Number.NEGATIVE_INFINITY

  constructor({ localId, lengths, fileStarts, scheduler, random, hasTeam }: OriginPlannerOptions<Tag>, now: number) {
    const owner = tagOf(localId)
    const layout = new Layout(lengths, fileStarts)
    const company = new Company(hasTeam, now)
    const shared = { layout, company, board: new Board(layout), flood: new Flood(), pace: new Pace() }
    this.#parts = {
      ...shared,
      owner,
      random,
      needs: new Needs(scheduler, layout, shared.board),
      patience: new Patience(random, now),
      runs: new OwnRuns(owner, shared),
    }
    this.#claimer = new Claimer(this.#parts)
    this.source = new Source(lengths.length, ORIGIN_TIER)
    this.#scheduler = scheduler
    scheduler.origin = this.#outlook
    this.#polledAt = this.#checkAt = this.#claimAt = now
  }

  /** False if this member cannot reach the origin, or the origin has failed for good. It still passes claims on. */
  get hasRoute(): boolean {
    return this.#hasRoute
  }

  set hasRoute(hasRoute: boolean) {
    this.#mustRestart ||= hasRoute !== this.#hasRoute
    this.#hasRoute = hasRoute
    this.#outlook.isComing ||= hasRoute
  }

  /** False while this member stores nothing. It then reads without claiming, since it could not pass the blocks on. */
  get isKeeping(): boolean {
    return this.#parts.runs.isKeeping
  }

  set isKeeping(isKeeping: boolean) {
    this.#parts.runs.isKeeping = isKeeping
  }

  /** Whether the origin answers every request with the whole file. A change aborts the reads under way. */
  get ignoresRanges(): boolean {
    return this.#claimer.ignoresRanges
  }

  set ignoresRanges(ignoresRanges: boolean) {
    this.#mustRestart ||= ignoresRanges !== this.ignoresRanges
    this.#claimer.ignoresRanges = ignoresRanges
  }

  /** When to poll next, if no event or tick comes first. It is later than the last poll. */
  get wakeAt(): number | undefined {
    const { company, flood, runs } = this.#parts
    const times = [flood.dueAt, ...runs.all.map(({ settlesAt }) => settlesAt)]
    if (!company.hasBegun) times.push(company.newsAt)
    const at = Math.min(...times.filter((time) => time > this.#polledAt))
    return Number.isFinite(at) ? at : undefined
  }

  /** Call it once the neighbour has been sent this member's haves. */
  addNeighbour(neighbour: Neighbour, now: number): void {
    const { board, flood, runs } = this.#parts
    flood.add(neighbour, [...runs.inForce(now), ...board.inForce(now)])
  }

  removeNeighbour(neighbour: Neighbour): void {
    const { board, company, flood, patience } = this.#parts
    const tag = flood.tags.get(neighbour)
    flood.remove(neighbour)
    company.remove(neighbour)
    // In a crowd, sessions end all the time to make room. Among few, the member has most likely gone.
    if (tag === undefined || company.isCrowd || [...flood.tags.values()].includes(tag)) return
    board.shorten(tag, this.#polledAt + GONE_MS)
    patience.lapseBy(this.#polledAt + GONE_MS)
  }

  /** Throws if the message breaks the protocol or a limit. */
  receive(neighbour: Neighbour, body: ClaimsBody, now: number): void {
    const { board, company, flood, layout, owner } = this.#parts
    checkClaims(body, layout.lengths.length)
    company.meet(neighbour)
    const informed = new Set(body.told).add(tagOf(neighbour.peerId))
    for (const claim of body.claims) {
      if (claim.owner === owner && claim.version !== SUMMARY_VERSION) continue
      if (board.hear(claim, now)) {
        flood.forward(claim, informed, now)
        this.#mustReview = true
      } else flood.heardAgain(claim, informed)
    }
  }

  /** Bytes of a read have come, whether or not they end a block. */
  progressed(read: Read, bytes: number, now: number): void {
    this.#parts.runs.progressed(read, bytes, now)
  }

  /** So many more blocks of a read, in order, have been passed to the scheduler or skipped. */
  delivered(read: Read, blockCount: number, now: number): void {
    this.#parts.runs.delivered(read, blockCount, now)
  }

  /** The read has finished, failed or been aborted. Blocks that it did not deliver are claimed again. */
  ended(read: Read, now: number): void {
    const { runs } = this.#parts
    if (runs.ended(read, now)) this.#claimer.restUntil(now + FAILURE_REST_MS)
    this.#mustClaim ||= !runs.isTiny(read) || !runs.hasTinyAhead
  }

  /** These blocks were found wrong. While they are wanted, this member reads them itself, whoever has or claims them. */
  distrust(blocks: Iterable<number>): void {
    this.#parts.board.distrust(blocks)
    this.#mustClaim = true
  }

  /** Call it after each event or new demand, at each tick, and at `wakeAt`. */
  poll(now: number, peers: PeerCounts): OriginAction[] {
    const { board, company, flood, needs, runs } = this.#parts
    this.#polledAt = now
    if (this.#scheduler.ledger.wantedCount > 0) company.want(now)
    company.update(peers, flood.tags.size, board.claimerCount, now)
    needs.refresh()
    if (this.#mustRestart) for (const run of runs.all) runs.drop(run, true, now)
    if (this.#mustRestart || now >= this.#checkAt) this.#check(now)
    this.#mustClaim ||= this.#mustRestart
    this.#mustRestart = false
    if (this.#hasRoute && company.hasBegun) this.#plan(now)
    return [...flood.take(now), ...runs.takeActions()]
  }

  #check(now: number): void {
    const { board, company, needs, patience, runs } = this.#parts
    const { ledger, receivedCount } = this.#scheduler
    this.#checkAt = now + CHECK_EVERY_MS
    this.#mustReview = true
    board.expire(now)
    const isWanting = ledger.wantedCount > 0
    const isReading = runs.all.some(({ isStarted }) => isStarted)
    const state = { isWanting, isReading, isOffered: needs.isAnyOffered, isCrowd: company.isCrowd, receivedCount }
    if (patience.check(state, now)) board.lapse()
    if (needs.isAnyOrdered) this.#streamedAt = now
    this.#outlook.isStreaming = now - this.#streamedAt < STREAMING_MS
    this.#outlook.isComing = this.#hasRoute || (isWanting && !patience.isSelfReliant && this.#isWantedClaimed())
  }

  #isWantedClaimed(): boolean {
    const { ledger } = this.#scheduler
    for (const { first, end } of this.#parts.board.live)
      for (let block = first; block < end; block++) if (ledger.isWanted(block)) return true
    return false
  }

  #plan(now: number): void {
    const { runs } = this.#parts
    const { demandCount, ledger } = this.#scheduler
    const { connections } = this.#claimer
    this.#mustClaim = (!this.ignoresRanges && runs.dropLate(now)) || this.#mustClaim
    const mustReview = this.#mustReview || runs.startable(connections, now).length > 0
    const hasGivenUp = mustReview && this.#claimer.review(now)
    const isDue = hasGivenUp || this.#mustClaim || demandCount !== this.#demandCount || now >= this.#claimAt
    if (isDue && ledger.wantedCount > 0)
      this.#claimAt = now + Math.max(CHECK_EVERY_MS, this.#claimer.claim(now) / STEPS_PER_MS)
    this.#mustReview = this.#mustClaim = false
    this.#demandCount = demandCount
    for (const run of runs.startable(connections, now)) runs.start(run, now)
  }
}
