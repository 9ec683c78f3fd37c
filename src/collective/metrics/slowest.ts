// Picks the member that held a round up most. docs/internals/rounds.md explains the measures.
import type { Timing } from './timing.js'

/** A smaller delay may be an error in the estimate of another's clock. */
const LEAST_DELAY_MS = 5
/** Links that are alike differ by about this part of their time from round to round. */
const LINK_NOISE = 0.1

/** As the record holds it. */
export interface Slowest {
  rank: number
  shard: number
  cause: 'late' | 'link'
  delayMs: number
}

/** One direction between two sites. */
interface Path {
  from: number
  to: number
  ms: number
  shard: number
}

/** `round` chooses between two middle values. NaN for none. */
function median(values: number[], round: (index: number) => number): number {
  return values.sort((a, b) => a - b)[round((values.length - 1) / 2)] ?? Number.NaN
}

const mean = (paths: Path[]): number => paths.reduce((sum, { ms }) => sum + ms, 0) / (paths.length || 1)

/** The first of them, in a tie. */
function most<Item>(items: Item[], score: (item: Item) => number): Item {
  return items.reduce((best, item) => (score(item) > score(best) ? item : best))
}

function latest(timings: Timing[]): Slowest {
  const rank = most([...timings.keys()], (each) => timings[each].called.ms)
  const { ms, shard } = timings[rank].called
  const others = timings.filter((_, other) => other !== rank)
  // The earlier of two, so that if two members of three are late, one still stands out.
  const usualAt = median(
    others.map(({ started }) => started.ms),
    Math.floor,
  )
  return { rank, shard, cause: 'late', delayMs: ms - usualAt }
}

function slowestLink(timings: Timing[]): Slowest | undefined {
  const paths = timings
    .flatMap(({ busy }, to) => busy.map((reading, from): Path => ({ from, to, ...reading })))
    .filter(({ from, to, ms }) => from !== to && Number.isFinite(ms))
  if (paths.length === 0) return undefined
  // With two members, what one sends is what the other receives, and the sender is named.
  const sides = (['from', 'to'] as const).flatMap((end) => {
    const own = timings.map((): Path[] => [])
    for (const path of paths) own[path[end]].push(path)
    return own.map((those, rank) => ({ rank, those, ms: mean(those) })).filter(({ those }) => those.length > 0)
  })
  const { rank, those } = most(sides, ({ ms }) => ms)
  const worst = most(those, ({ ms }) => ms)
  const others = paths.filter((path) =>
    timings.length === 2 ? path !== worst : path.from !== rank && path.to !== rank,
  )
  // The suspect is judged by the least that it took, and the others by the most, so that a doubt blames no link.
  const usualMs = median(
    others.map(({ from, to, ms }) => Math.max(ms, timings[to].projected[from].ms)),
    Math.ceil,
  )
  const delayMs = worst.ms - usualMs
  return delayMs > LINK_NOISE * usualMs ? { rank, shard: worst.shard, cause: 'link', delayMs } : undefined
}

/** `timings` has one for each site, in rank order, and all on one clock. */
export function slowestOf(timings: Timing[]): Slowest | undefined {
  if (timings.length < 2) return undefined
  const [late, link] = [latest(timings), slowestLink(timings)]
  const found = link !== undefined && link.delayMs > late.delayMs ? link : late
  const delayMs = Math.round(10 * found.delayMs) / 10
  return delayMs >= LEAST_DELAY_MS && Number.isFinite(delayMs) ? { ...found, delayMs } : undefined
}

export function isSlowest({ rank, shard, cause, delayMs }: Slowest): boolean {
  const areCounts = [rank, shard].every((value) => Number.isSafeInteger(value) && value >= 0)
  return areCounts && (cause === 'late' || cause === 'link') && Number.isFinite(delayMs) && delayMs >= 0
}
