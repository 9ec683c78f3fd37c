import type { Demand } from '../demand.js'
import { compareRanks } from '../rank.js'
import type { Scheduler } from '../scheduler.js'
import { type Source, UNHEALTHY_TIER } from '../source.js'
import type { Board } from './board.js'
import type { Span } from './claim.js'
import type { Layout } from './layout.js'

/** A survey stops at this many free blocks, however small they are. */
const MAX_SURVEYED_BLOCKS = 8192

/** The front of what is left to read. */
export interface Survey {
  /** Needed blocks that no claim covers, most urgent first. */
  free: Set<number>
  freeBytes: number
  /** The bytes of the needed blocks among or before those that a claim does cover. */
  claimedBytes: number
  /** How many demands and blocks were looked at. */
  steps: number
}

function isDependable<Tag>(source: Source<Tag>): boolean {
  return source.tier !== UNHEALTHY_TIER && !source.isStalled
}

/** Which blocks this member needs somebody to read from the origin. */
export class Needs<Tag> {
  readonly #scheduler: Scheduler<Tag>
  readonly #layout: Layout
  readonly #board: Board
  /** How many of each demand's first blocks are no longer wanted. */
  readonly #passed = new WeakMap<Demand<Tag>, number>()
  #local: Source<Tag>[] = []
  #undependable: Source<Tag>[] = []

  constructor(scheduler: Scheduler<Tag>, layout: Layout, board: Board) {
    this.#scheduler = scheduler
    this.#layout = layout
    this.#board = board
  }

  /** Whether some source that can be depended on has a wanted block. */
  get isAnyOffered(): boolean {
    return [...this.#scheduler.ledger.sources].some((source) => source.wantedCount > 0 && isDependable(source))
  }

  /** Whether some demand takes its blocks in order. */
  get isAnyOrdered(): boolean {
    for (const { bulk } of this.#scheduler.demands) if (!bulk) return true
    return false
  }

  /** Looks at the sources again. Call it before a series of the calls below. */
  refresh(): void {
    const sources = [...this.#scheduler.ledger.sources]
    this.#local = sources.filter(({ isRemote }) => !isRemote)
    this.#undependable = sources.filter((source) => !isDependable(source))
  }

  /** Whether a demand waits for the block, and this member's disk lacks it. */
  isMissing(block: number): boolean {
    return this.#scheduler.ledger.isWanted(block) && !this.#local.some(({ has }) => has[block])
  }

  /** Whether it is missing, and will not come from another member unless one reads it. */
  isNeeded(block: number): boolean {
    const { ledger } = this.#scheduler
    if (this.#board.isDistrusted(block)) return this.isMissing(block)
    if (!ledger.isWanted(block) || this.#board.isReadElsewhere(block)) return false
    let holders = ledger.holders[block]
    for (const { has } of this.#undependable) holders -= has[block]
    return holders === 0
  }

  /** Goes through the needed blocks in the order of their demands, until `isEnough`. */
  survey(
    isNeeded: (block: number) => boolean,
    isClaimed: (block: number) => boolean,
    isEnough: (survey: Survey) => boolean,
  ): Survey {
    const { ledger, demands } = this.#scheduler
    const survey: Survey = { free: new Set(), freeBytes: 0, claimedBytes: 0, steps: demands.size }
    const claimed = new Set<number>()
    for (const demand of [...demands].sort(compareRanks)) {
      const { blocks } = demand
      let at = this.#passed.get(demand) ?? 0
      while (at < blocks.length && !ledger.isWanted(blocks[at])) at++
      this.#passed.set(demand, at)
      for (; at < blocks.length; at++, survey.steps++) {
        const block = blocks[at]
        if (!isNeeded(block) || survey.free.has(block) || claimed.has(block)) continue
        const isFree = !isClaimed(block)
        ;(isFree ? survey.free : claimed).add(block)
        survey[isFree ? 'freeBytes' : 'claimedBytes'] += this.#layout.lengths[block]
        if (survey.free.size >= MAX_SURVEYED_BLOCKS || isEnough(survey)) return survey
      }
    }
    return survey
  }

  /** Joins free blocks into runs of up to `runBytes` within one file, most urgent first. It empties `free`. */
  cut(free: Set<number>, runBytes: number): Span[] {
    const spans: Span[] = []
    for (const block of free) {
      const file = this.#layout.fileOf(block)
      const span = { first: block, end: block + 1 }
      const fits = (other: number): boolean =>
        this.#layout.bytesOf(span) + this.#layout.lengths[other] <= runBytes && free.delete(other)
      free.delete(block)
      while (span.end < file.end && fits(span.end)) span.end++
      while (span.first > file.first && fits(span.first - 1)) span.first--
      spans.push(span)
    }
    return spans
  }

  /** For an origin that ignores ranges: one run for each file that has a free block, from its first to its last. */
  cutByFile(free: Set<number>, isFree: (block: number) => boolean): Span[] {
    const spans = new Map<number, Span>()
    for (const block of free) {
      const span = this.#layout.fileOf(block)
      if (spans.has(span.first)) continue
      spans.set(span.first, span)
      while (!isFree(span.first)) span.first++
      while (!isFree(span.end - 1)) span.end--
    }
    return [...spans.values()]
  }
}
