import { BLOCK_BYTES } from '../../dag/cut.js'
import { sample } from '../sample.js'
import type { Board, LiveClaim } from './board.js'
import { beats, type Span } from './claim.js'
import type { Company } from './company.js'
import type { Flood } from './flood.js'
import { coverOf, type Layout } from './layout.js'
import type { Needs, Survey } from './needs.js'
import type { OwnRuns, Run } from './own-runs.js'
import type { Pace } from './pace.js'
import type { Patience } from './patience.js'

/** The next run is claimed this long, plus the settle time, before a read is expected to end. */
const LEAD_MS = 150
/** A crowd may always have this many blocks' worth under claim, and no run takes more than one such share. */
const CROWD_RUNS = 32
/** After a lost race in a crowd a member rests, so that about this many members try in each settle time. */
const CROWD_TRIES = 16
const MAX_REST_MS = 10_000
/** Another member's claim is overdue after this margin, plus so many times what this member would take to read it. */
const OVERDUE = { marginMs: 3000, factor: 4 }
/** A member that takes this long over a block, and is this much slower than the average, would only hold the others up. */
const LAGGARD = { blockMs: 2000, factor: 8 }
/** A member that may have unseen company makes its first claims anywhere within so many bytes of the front. */
const BLIND_BYTES = 128 * BLOCK_BYTES

export interface ClaimerParts<Tag> {
  owner: number
  layout: Layout
  board: Board
  flood: Flood
  company: Company
  needs: Needs<Tag>
  pace: Pace
  patience: Patience
  runs: OwnRuns
  random(): number
}

/** Chooses the runs that this member claims, and gives up what it should no longer read. */
export class Claimer<Tag> {
  ignoresRanges = false
  readonly #parts: ClaimerParts<Tag>
  /** Whether others are likely to be claiming at this same moment: at the start, and after a lost race. */
  #isContended = true
  #restsUntil = Number.NEGATIVE_INFINITY

  constructor(parts: ClaimerParts<Tag>) {
    this.#parts = parts
  }

  get connections(): number {
    return this.#parts.pace.connections(this.#parts.company.claimers)
  }

  /** Makes no claim before then. */
  restUntil(at: number): void {
    this.#restsUntil = Math.max(this.#restsUntil, at)
  }

  /** Claims as many runs as there is room for. Returns how many demands and blocks it has looked at. */
  claim(now: number): number {
    const { company, runs, patience } = this.#parts
    if (now < this.#restsUntil || this.#isLaggard(now)) return 0
    const settleMs = patience.isSelfReliant ? 0 : company.settleMs
    const room = runs.room(this.connections, settleMs > 0 && runs.isKeeping ? settleMs + LEAD_MS : 0, now)
    const { spans, steps } = this.#candidates(now)
    for (const span of this.#spread(spans)) {
      if (room[runs.isTiny(span) ? 'tiny' : 'large']-- <= 0) continue
      runs.claim(span, settleMs, patience.isSelfReliant, now)
      this.#isContended = false
    }
    return steps
  }

  /** Trims or drops the runs whose blocks are no longer needed, or belong to a better claim. Returns whether it did. */
  review(now: number): boolean {
    const { all } = this.#parts.runs
    const claims = all.length > 0 ? this.#respected(now) : []
    return all.filter((run) => run.next < run.read.end && this.#reviewRun(run, claims, now)).length > 0
  }

  /** With ordered blocks, the first matter too much to be left for later. */
  get #startsBlind(): boolean {
    const { company, needs, runs } = this.#parts
    return this.#isContended && company.isBlind && runs.isKeeping && !needs.isAnyOrdered
  }

  #isLaggard(now: number): boolean {
    const { board, company, pace } = this.#parts
    const averageBytesPerMs = board.recentBytesPerMs(now) / company.claimers
    const limit = Math.min(BLOCK_BYTES / LAGGARD.blockMs, averageBytesPerMs / LAGGARD.factor)
    return pace.bytesPerMs > 0 && pace.bytesPerMs < limit && this.#respected(now).length > 0
  }

  /** The other members' claims that this one keeps clear of. */
  #respected(now: number): LiveClaim[] {
    const { board, layout, pace, patience } = this.#parts
    if (patience.isSelfReliant) return []
    const bytesPerMs = this.ignoresRanges ? 0 : pace.readBytesPerMs
    const isOverdue = (claim: LiveClaim): boolean =>
      (now - claim.heardAt - OVERDUE.marginMs) * bytesPerMs >
      OVERDUE.factor * Math.max(layout.bytesOf(claim), BLOCK_BYTES)
    return board.live.filter((claim) => claim.expiresAt > now && !isOverdue(claim))
  }

  /** The free runs at the front of what is left, most urgent first. */
  #candidates(now: number): { spans: Span[]; steps: number } {
    const { board, company, layout, needs, pace, patience, runs } = this.#parts
    const others = this.#respected(now)
    const isOthers = coverOf(others)
    const isOwn = coverOf(
      runs.all.map(({ read, next }) =>
        this.ignoresRanges ? layout.fileOf(read.first) : { first: next, end: read.end },
      ),
    )
    const isNeeded = (block: number): boolean =>
      patience.isSelfReliant ? needs.isMissing(block) : needs.isNeeded(block)
    const isClaimed = (block: number): boolean => isOwn(block) || (isOthers(block) && !board.isDistrusted(block))
    if (this.ignoresRanges) {
      const { free, steps } = needs.survey(isNeeded, isClaimed, () => false)
      return { spans: needs.cutByFile(free, (block) => isNeeded(block) && !isClaimed(block)), steps }
    }
    const { connections } = this
    const fullBytes = pace.runBytes(connections, !needs.isAnyOrdered, company.members === 1)
    if (company.isCrowd && company.claimers > 1) {
      // If the origin's uplink is the limit, more reads only make every block late. So a crowd claims no more than it
      // has read in the last few seconds, which keeps growing for as long as more reads bring more bytes.
      const windowBytes = Math.max(CROWD_RUNS * BLOCK_BYTES, board.recentBytes(now))
      const isFull = ({ freeBytes, claimedBytes }: Survey): boolean => freeBytes + claimedBytes >= windowBytes
      const { free, freeBytes, claimedBytes, steps } = needs.survey(isNeeded, isClaimed, isFull)
      return { spans: needs.cut(free, pace.shrunk(fullBytes, freeBytes + claimedBytes, CROWD_RUNS)), steps }
    }
    const reads = connections * company.claimers
    const horizonBytes = Math.max(pace.horizonBytes(fullBytes, reads), this.#startsBlind ? BLIND_BYTES : 0)
    const { free, freeBytes, claimedBytes, steps } = needs.survey(
      isNeeded,
      isClaimed,
      (survey) => survey.freeBytes >= horizonBytes,
    )
    return { spans: needs.cut(free, pace.shrunk(fullBytes, freeBytes + claimedBytes, reads)), steps }
  }

  /** Puts the runs in the order in which this member tries them, so that members that claim at once seldom collide. */
  #spread(spans: Span[]): Span[] {
    const { company, flood, owner, random, runs } = this.#parts
    if (this.#startsBlind) return [...spans.splice(Math.floor(random() * spans.length)), ...spans]
    if (company.claimers === 1 || !runs.isKeeping) return spans
    if (company.isCrowd) return sample(spans, spans.length, random)
    if (!this.#isContended) return spans
    const tags = [...flood.tags.values()]
    const place = tags.filter((tag) => tag < owner).length
    const isMine = (index: number): boolean => index % (tags.length + 1) === place
    return [...spans.filter((_, index) => isMine(index)), ...spans.filter((_, index) => !isMine(index))]
  }

  #reviewRun(run: Run, claims: LiveClaim[], now: number): boolean {
    const { board, needs, runs } = this.#parts
    const { read } = run
    const hasExpired = run.expiresAt <= now
    // An expired read may be waiting as the origin has told it to. A new request would start its retries afresh.
    const yields = !run.isForced && !hasExpired
    const rivals = claims.filter(
      (claim) => yields && run.isAnnounced && claim.first < read.end && claim.end > run.next && beats(claim, run),
    )
    const isTaken = coverOf(rivals)
    const isKept = (block: number): boolean =>
      yields ? needs.isNeeded(block) && (!isTaken(block) || board.isDistrusted(block)) : needs.isMissing(block)
    const kept = hasExpired && !run.isStarted ? undefined : this.#keptOf(run, isKept, hasExpired)
    if (kept?.first === run.next && kept.end === read.end) return false
    if (rivals.length > 0) this.#lostRace(now)
    if (kept !== undefined) runs.trim(run, kept, now)
    else runs.drop(run, !rivals.some(({ first, end }) => first === read.first && end === read.end), now)
    return true
  }

  /** The part of a run that is still worth reading. */
  #keptOf({ read, next, isStarted }: Run, isKept: (block: number) => boolean, hasExpired: boolean): Span | undefined {
    let [first, end] = [next, read.end]
    if (this.ignoresRanges || hasExpired) {
      while (end > first && !isKept(end - 1)) end--
      return end > first ? { first, end } : undefined
    }
    while (first < read.end && !isKept(first)) first++
    // To read through one needless block costs less than a new request would.
    if (first === read.end || (isStarted && first > next + 1)) return undefined
    for (end = first + 1; end < read.end && isKept(end); ) end++
    return { first: isStarted ? next : first, end }
  }

  #lostRace(now: number): void {
    const { company, random } = this.#parts
    this.#isContended = true
    if (!company.isCrowd) return
    this.restUntil(now + random() * Math.min((2 * company.settleMs * company.members) / CROWD_TRIES, MAX_REST_MS))
  }
}
