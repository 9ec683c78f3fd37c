import { BLOCK_BYTES } from '../../dag/cut.js'
import type { Board } from './board.js'
import type { Claim, ClaimName, Span } from './claim.js'
import type { Company } from './company.js'
import type { Flood } from './flood.js'
import type { Layout } from './layout.js'
import type { Pace } from './pace.js'

/** A run below this size costs a round trip and little else, so it does not count as a connection... */
const TINY_BYTES = 256 * 1024
/** ...and this many are read at once. */
const TINY_READS = 16
/** Up to so many more wait their turn, which hides the settle time. */
const TINY_AHEAD = 32
/** A read starts while the one before it is ending, so that no connection idles. This share of them may overlap at once. */
const OVERLAP_SHARE = 0.5
/** The news that a run is done waits for a new claim to travel with. A crowd paces itself by that news. */
const DONE_WAIT_MS = { few: 1500, crowd: 300 }
/** A read that has been silent for this long is not about to end, however little of it is left. */
const SILENT_MS = 1000

/** A read is late if it has had under this share of its part, after so long and once all reads have brought so much. */
const LATE = { share: 0.25, ms: 300, bytes: 6 * BLOCK_BYTES }
const MAX_REPEATS = 3

/** One range request within one file. The planner may lower `end`, so the driver checks it between blocks. */
export type Read = Span

export type ReadAction = { type: 'read'; read: Read } | { type: 'abort'; read: Read }

/** Blocks that this member has claimed, and reads once the claim has settled. */
export interface Run extends ClaimName {
  readonly read: Read
  readonly isTiny: boolean
  /** Whether the other members are told of it. */
  readonly isAnnounced: boolean
  /** Whether it goes on whatever other members have or claim. */
  readonly isForced: boolean
  readonly settlesAt: number
  version: number
  expiresAt: number
  /** The first block that has not been delivered. */
  next: number
  isStarted: boolean
  heardBytes: number
  heardAt: number
  /** When it started, and what all reads had brought by then. */
  start?: { at: number; totalBytes: number }
}

/** This member's own runs, from the claim to the end of the read. It tells the other members of each change. */
export class OwnRuns {
  /** False while this member stores nothing, and so has no blocks to offer. */
  isKeeping = true
  readonly #runs = new Map<Read, Run>()
  readonly #owner: number
  readonly #layout: Layout
  readonly #board: Board
  readonly #company: Company
  readonly #flood: Flood
  readonly #pace: Pace
  readonly #actions: ReadAction[] = []
  /** How often a run has been dropped for being late, by its first block. */
  readonly #repeats = new Map<number, number>()
  #readCount = 0

  constructor(owner: number, parts: { layout: Layout; board: Board; company: Company; flood: Flood; pace: Pace }) {
    this.#owner = owner
    this.#layout = parts.layout
    this.#board = parts.board
    this.#company = parts.company
    this.#flood = parts.flood
    this.#pace = parts.pace
  }

  /** Oldest first. */
  get all(): Run[] {
    return [...this.#runs.values()]
  }

  /** Whether a tiny run is waiting for its turn. */
  get hasTinyAhead(): boolean {
    return this.all.some(({ isTiny, isStarted }) => isTiny && !isStarted)
  }

  takeActions(): ReadAction[] {
    return this.#actions.splice(0)
  }

  isTiny(span: Span): boolean {
    return this.#layout.bytesOf(span) < TINY_BYTES
  }

  /** How many more runs of each kind to claim, if they are to start in `leadMs`. */
  room(connections: number, leadMs: number, now: number): { large: number; tiny: number } {
    const { all } = this
    const tinyCount = all.filter(({ isTiny }) => isTiny).length
    // Behind a stalled read, runs would expire and be claimed again for ever, and so keep the others from them.
    const isStalled = all.some(({ isStarted, heardAt }) => isStarted && now - heardAt >= SILENT_MS)
    return {
      large: connections + this.#endingCount(leadMs, now) - (all.length - tinyCount),
      tiny: TINY_READS + (isStalled || this.#company.isCrowd ? 0 : TINY_AHEAD) - tinyCount,
    }
  }

  /** The claims that a new neighbour must be told of. */
  inForce(now: number): Claim[] {
    return this.all.filter((run) => run.isAnnounced && run.expiresAt > now).map((run) => this.#claimOf(run, now))
  }

  claim(span: Span, settleMs: number, isForced: boolean, now: number): void {
    const run: Run = {
      owner: this.#owner,
      serial: this.#board.nextSerial(),
      version: 0,
      read: { ...span },
      next: span.first,
      isTiny: this.isTiny(span),
      isAnnounced: this.isKeeping,
      isForced,
      isStarted: false,
      settlesAt: now + (this.isKeeping ? settleMs : 0),
      expiresAt: now + settleMs + this.#pace.lifetimeMs,
      heardBytes: 0,
      heardAt: now,
    }
    this.#runs.set(run.read, run)
    this.#announce(run, now)
  }

  /** The runs that have settled, as far as there are connections for them. */
  startable(connections: number, now: number): Run[] {
    const overlap = Math.min(this.#endingCount(0, now), Math.ceil(connections * OVERLAP_SHARE))
    const room = { tiny: TINY_READS, large: connections + overlap }
    const takesRoom = ({ isTiny }: Run): boolean => room[isTiny ? 'tiny' : 'large']-- > 0
    for (const run of this.#runs.values()) if (run.isStarted) takesRoom(run)
    return this.all.filter((run) => !run.isStarted && run.settlesAt <= now && takesRoom(run))
  }

  start(run: Run, now: number): void {
    this.#pace.measure(0, this.#readCount++, now)
    run.isStarted = true
    run.start = { at: now, totalBytes: this.#pace.totalBytes }
    run.heardAt = now
    this.#actions.push({ type: 'read', read: run.read })
    this.#renew(run, now)
  }

  progressed(read: Read, bytes: number, now: number): void {
    const run = this.#runs.get(read)
    if (run === undefined || bytes === 0) return
    this.#pace.measure(bytes, this.#readCount, now)
    if (run.heardBytes === 0) this.#pace.answered(now - run.heardAt)
    run.heardBytes += bytes
    run.heardAt = now
    this.#renew(run, now)
  }

  delivered(read: Read, blockCount: number, now: number): void {
    const run = this.#runs.get(read)
    if (run === undefined) return
    const end = Math.min(run.next + blockCount, read.end)
    this.#board.readHere({ first: run.next, end }, run.isAnnounced && this.isKeeping, now)
    run.next = end
    this.#renew(run, now)
  }

  /** Returns whether the read has ended before its last block, without having been aborted. */
  ended(read: Read, now: number): boolean {
    const run = this.#runs.get(read)
    if (run !== undefined) this.#close(run, true, now)
    return run !== undefined && run.next < read.end
  }

  /** Keeps only these blocks of the run. A run that has started keeps its front. */
  trim(run: Run, { first, end }: Span, now: number): void {
    if (!run.isStarted) run.read.first = run.next = first
    run.read.end = end
    this.#announce(run, now)
  }

  /** Gives up the rest of a run. The others need no word of that if a rival's claim has replaced this one. */
  drop(run: Run, isNews: boolean, now: number): void {
    if (run.isStarted) this.#actions.push({ type: 'abort', read: run.read })
    this.#close(run, isNews || run.next > run.read.first, now)
  }

  /**
   * Drops the reads that are late, so that they are made again, and returns whether there was one. A connection that is
   * opened on a full link may get a tenth of the others' rate for seconds. A run gets only a few such tries, since the origin itself
   * may be slow for that file.
   */
  dropLate(now: number): boolean {
    const { totalBytes, latencyMs } = this.#pace
    const repeatsOf = ({ first }: Read): number => this.#repeats.get(first) ?? 0
    const isLate = ({ start, heardBytes, read }: Run): boolean => {
      if (start === undefined || now - start.at < LATE.ms + 4 * latencyMs || repeatsOf(read) >= MAX_REPEATS)
        return false
      const allBytes = totalBytes - start.totalBytes
      const partBytes = Math.min(allBytes / this.#readCount, this.#layout.bytesOf(read))
      return allBytes > LATE.bytes && heardBytes < LATE.share * partBytes
    }
    const late = this.all.filter(isLate)
    for (const run of late) {
      this.#repeats.set(run.read.first, repeatsOf(run.read) + 1)
      this.drop(run, true, now)
    }
    return late.length > 0
  }

  /** How many reads will have ended by the time that a request made in `leadMs` is answered. */
  #endingCount(leadMs: number, now: number): number {
    const leadBytes = (leadMs + this.#pace.latencyMs) * this.#pace.readBytesPerMs
    const isEnding = ({ isTiny, read, heardBytes, heardAt }: Run): boolean =>
      !isTiny && heardBytes > 0 && now - heardAt < SILENT_MS && this.#layout.bytesOf(read) - heardBytes < leadBytes
    return this.all.filter(isEnding).length
  }

  #close(run: Run, isNews: boolean, now: number): void {
    this.#runs.delete(run.read)
    if (run.isStarted) this.#pace.measure(0, this.#readCount--, now)
    if (!run.isAnnounced || !isNews) return
    run.version++
    const count = this.isKeeping ? run.next - run.read.first : 0
    const claim = { ...this.#claimOf(run, now), count, msLeft: 0, isDone: count > 0 }
    const waitMs = DONE_WAIT_MS[this.#company.isCrowd ? 'crowd' : 'few']
    this.#flood.announce(claim, run.next === run.read.end ? waitMs : 0, now)
  }

  #renew(run: Run, now: number): void {
    const { lifetimeMs } = this.#pace
    if (run.expiresAt - now > lifetimeMs / 2) return
    run.expiresAt = now + lifetimeMs
    this.#announce(run, now)
  }

  #announce(run: Run, now: number): void {
    run.version++
    if (run.isAnnounced) this.#flood.announce(this.#claimOf(run, now), 0, now)
  }

  #claimOf({ owner, serial, version, read, expiresAt }: Run, now: number): Claim {
    const msLeft = Math.max(0, Math.ceil(expiresAt - now))
    return { owner, serial, version, first: read.first, count: read.end - read.first, msLeft, isDone: false }
  }
}
