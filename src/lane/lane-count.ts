// How many lanes a sender should use. This has no I/O and no clock, and serves both blocks and rounds.
import type { TcpState } from '../kernels/addon.js'

/** The most lanes that one session or one link has. */
export const MAX_LANES = 32
/** A block stays on one lane, so cutting a slow link any finer would keep each block under way for seconds. */
const SLOW = { lanes: 16, laneBytesPerMs: 4000 }
/** A further thread gets a lane when each lane carries this much, which is a fair share of a core. */
const BUSY_LANE_BYTES_PER_MS = 150_000
/** Over a shorter time, a burst could pass for that rate. */
const BUSY_SAMPLE_MS = 20
/** This much in flight nears the limit of one TCP connection's buffers. */
const FULL_PIPE_BYTES = 1.5 * 2 ** 20
/** This much that waits in a socket is a backlog, however large its window. */
const BACKLOG_BYTES = 256 * 1024
/** On a shorter path TCP recovers from a loss too quickly for more lanes to matter. */
const LONG_PATH_MS = 2
/** Each decision rests on this much time in which the lanes had bytes waiting. */
const PERIOD = { leastMs: 200, roundTrips: 6 }
/** A round trip of this many times the least one shows a queue, and so a link that is full. */
export const QUEUED_RATIO = 1.25
/** A trial multiplies the lanes. It is undone unless the rate rises by `gain` in one of its periods. */
const TRIAL = { factor: 4, gain: 1.2, periods: 3 }
/** The pause after a failed trial doubles each time. It ends early if the rate falls to `fall` of the trial's. */
const PAUSE = { firstMs: 10_000, mostMs: 160_000, fall: 0.7 }
/** Lanes that have not opened by then have been refused, or cannot be dialled. */
const OPEN_MS = 5000

/** What one lane has done since the last tick. */
export interface LaneReading {
  sentBytes: number
  /** Undefined where the system does not tell. */
  tcp: TcpState | undefined
}

const newPeriod = () => ({ ms: 0, bytes: 0, laneMs: 0, limitedLaneMs: 0, leastQueueRatio: Number.POSITIVE_INFINITY })

const isPipeFull = (tcp: TcpState): boolean => tcp.inFlightBytes >= FULL_PIPE_BYTES
/** A sender that paces itself leaves a few bytes waiting too, but never a whole window. */
const isBacklogged = (tcp: TcpState): boolean =>
  tcp.unsentBytes >= Math.min(tcp.windowBytes, BACKLOG_BYTES) || isPipeFull(tcp)

/**
 * A slow receiver leaves much of the window unused. BBR sizes its window to suit its rate, and fills it on an empty path
 * only in its pauses to measure the round trip, which more lanes do not help.
 */
function isWindowLimited(tcp: TcpState): boolean {
  if (isPipeFull(tcp)) return true
  return !tcp.hasBbr && tcp.unsentBytes > 0 && !tcp.isInSlowStart && tcp.inFlightBytes >= 0.75 * tcp.windowBytes
}

/**
 * Lanes are added for two reasons. A lane that takes much of a core gets a twin on another thread. Lanes that wait for
 * their TCP windows while the path has no queue are multiplied, as a trial. Bytes that the sender itself holds back, as
 * under an upload limit, do not pile up in a socket, and so cause no trial.
 */
export class LaneCount {
  wanted = 1
  readonly #threads: number
  #period = newPeriod()
  #trial: { lanesBefore: number; rateBefore: number; bestRate: number; periods: number } | undefined
  #pause: { leftMs: number; untilRate: number } | undefined
  #nextPauseMs = PAUSE.firstMs
  #openingMs = 0

  /** `threads` is how many lanes can each have a core. */
  constructor(threads: number) {
    this.#threads = threads
  }

  /** `lanes` are those in use, which are the first `wanted` of those that are open. */
  tick(elapsedMs: number, lanes: LaneReading[], roundTripMs: number): void {
    if (lanes.length === 0 || elapsedMs <= 0) return
    if (this.#pause !== undefined) this.#pause.leftMs -= elapsedMs
    if (this.#pause !== undefined && this.#pause.leftMs <= 0) this.#pause = undefined
    this.#openingMs = lanes.length < this.wanted ? this.#openingMs + elapsedMs : 0
    if (this.#openingMs > OPEN_MS) this.#fallBack(lanes.length, 0)
    if (lanes.length < this.wanted) return

    const bytes = lanes.reduce((sum, { sentBytes }) => sum + sentBytes, 0)
    const laneRate = bytes / elapsedMs / lanes.length
    const states = lanes.flatMap(({ tcp }) => tcp ?? [])
    const seemsFull = states.length === 0 && laneRate * roundTripMs > FULL_PIPE_BYTES
    const isBusy = elapsedMs >= BUSY_SAMPLE_MS && (laneRate > BUSY_LANE_BYTES_PER_MS || seemsFull)
    if (this.wanted < this.#threads && isBusy) {
      this.#trial = undefined
      this.#use(this.wanted + 1)
    } else if (2 * states.filter(isBacklogged).length >= lanes.length) this.#measure(elapsedMs, bytes, states)
  }

  #measure(elapsedMs: number, bytes: number, states: TcpState[]): void {
    // A lane that was opened behind a queue has never seen the path empty, so the least of all lanes counts.
    const leastMs = Math.min(...states.map(({ leastRoundTripMs }) => leastRoundTripMs))
    if (leastMs < LONG_PATH_MS) return
    const period = this.#period
    period.ms += elapsedMs
    period.bytes += bytes
    for (const tcp of states) {
      period.laneMs += elapsedMs
      // Jitter raises some round trips, but only a standing queue raises all of them.
      if (isBacklogged(tcp)) period.leastQueueRatio = Math.min(period.leastQueueRatio, tcp.roundTripMs / leastMs)
      if (isWindowLimited(tcp)) period.limitedLaneMs += elapsedMs
    }
    if (period.ms < Math.max(PERIOD.leastMs, PERIOD.roundTrips * leastMs)) return
    this.#period = newPeriod()
    const hasRoom = 2 * period.limitedLaneMs >= period.laneMs && period.leastQueueRatio < QUEUED_RATIO
    this.#decide(period.bytes / period.ms, hasRoom)
  }

  #decide(rate: number, hasRoom: boolean): void {
    const trial = this.#trial
    if (trial !== undefined && rate < TRIAL.gain * trial.rateBefore) {
      trial.bestRate = Math.max(trial.bestRate, rate)
      if (++trial.periods >= TRIAL.periods) this.#fallBack(trial.lanesBefore, PAUSE.fall * trial.bestRate)
      return
    }
    if (trial !== undefined) this.#nextPauseMs = PAUSE.firstMs
    this.#trial = undefined
    // With no bytes acknowledged the path is down, and any rate would look like a gain.
    if (!hasRoom || rate === 0 || (this.#pause !== undefined && rate >= this.#pause.untilRate)) return
    const most = rate / SLOW.lanes < SLOW.laneBytesPerMs ? SLOW.lanes : MAX_LANES
    if (this.wanted >= most) return
    this.#pause = undefined
    this.#trial = { lanesBefore: this.wanted, rateBefore: rate, bestRate: rate, periods: 0 }
    this.#use(Math.min(most, TRIAL.factor * this.wanted))
  }

  #fallBack(lanes: number, untilRate: number): void {
    this.#trial = undefined
    this.#pause = { leftMs: this.#nextPauseMs, untilRate }
    this.#nextPauseMs = Math.min(2 * this.#nextPauseMs, PAUSE.mostMs)
    this.#use(lanes)
  }

  #use(lanes: number): void {
    this.wanted = lanes
    this.#openingMs = 0
    this.#period = newPeriod()
  }
}
