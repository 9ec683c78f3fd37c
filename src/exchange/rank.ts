import { BLOCK_BYTES } from '../dag/cut.js'
import { Heap } from './heap.js'

export const LEVELS = { low: 0, normal: 50, high: 100, urgent: 200, critical: 300 } as const
export type Level = keyof typeof LEVELS

/** The highest level that is not above the priority, and `low` below that. */
export function levelOf(priority: number): Level {
  if (priority >= LEVELS.urgent) return priority >= LEVELS.critical ? 'critical' : 'urgent'
  if (priority >= LEVELS.normal) return priority >= LEVELS.high ? 'high' : 'normal'
  return 'low'
}

/** The `order` of blocks that no computation waits for. */
export const UNORDERED = 0xffff_ffff

const HIGH_SLACK_MS = 5000
const URGENT_SLACK_MS = 1000

export interface Rank {
  priority: number
  /** On the local clock; infinite if there is none. */
  deadline: number
  /** The place in computation order. */
  order: number
  /** Counts up as wants are made. */
  arrival: number
}

/** Negative if `a` goes first. The size of a want does not matter. */
export function compareRanks(a: Rank, b: Rank): number {
  if (a.priority !== b.priority) return b.priority - a.priority
  if (a.deadline !== b.deadline) return a.deadline < b.deadline ? -1 : 1
  return a.order - b.order || a.arrival - b.arrival
}

/** A priority, raised as its deadline comes near. `fetchMs` is how long the fetch is expected to take. */
export function lifted(priority: number, msLeft: number, fetchMs: number): number {
  if (msLeft < 0) return Math.max(priority, LEVELS.critical)
  const slackMs = msLeft - fetchMs
  if (slackMs < URGENT_SLACK_MS) return Math.max(priority, LEVELS.urgent)
  return slackMs < HIGH_SLACK_MS ? Math.max(priority, LEVELS.high) : priority
}

/** The oldest want is owed one byte for every so many bytes that overtake it. That gives it a sixteenth of all bytes. */
const OVERTAKES_PER_BYTE = 15

/** Wants in rank order, except that the oldest gets its share of the bytes, so that nothing starves. */
export class RankedQueue<Want extends Rank> {
  readonly #byRank = new Heap<Want>(compareRanks)
  readonly #byAge = new Heap<Want>((a, b) => a.arrival - b.arrival)
  #owedBytes = 0

  /** The want to serve next. */
  get next(): Want | undefined {
    return this.#owedBytes >= BLOCK_BYTES ? this.#byAge.first : this.#byRank.first
  }

  get size(): number {
    return this.#byRank.size
  }

  add(want: Want): void {
    this.#byRank.add(want)
    this.#byAge.add(want)
  }

  delete(want: Want): void {
    this.#byRank.delete(want)
    this.#byAge.delete(want)
  }

  setPriority(want: Want, priority: number): void {
    const queued = this.#byRank.delete(want)
    want.priority = priority
    if (queued) this.#byRank.add(want)
  }

  /** Accounts for bytes given to `next`. Call it before the want is deleted. */
  served(want: Want, bytes: number): void {
    if (want !== this.#byAge.first) this.#owedBytes += bytes / OVERTAKES_PER_BYTE
    else this.#owedBytes = Math.max(0, this.#owedBytes - bytes)
  }
}
