// What a vote says of its sender's part in a round, so that the leader can tell who was slowest.

/** A time or a duration, and the shard of the site that it comes from. */
export interface Reading {
  ms: number
  shard: number
}

/** Of one seat, or of a whole site, for which each reading is the largest of its seats'. */
export interface Timing {
  /** When the call was made. */
  called: Reading
  /** When the round first began here, which earlier rounds may have put off. */
  started: Reading
  /** By rank: for how long its data was on the way here. NaN where there is nothing to judge. */
  busy: Reading[]
  /** By rank: how long that data would take, at the pace that the link showed. */
  projected: Reading[]
}

const READING_BYTES = 10

export const timingBytes = (ranks: number): number => (2 + 2 * ranks) * READING_BYTES

export function writeTiming({ called, started, busy, projected }: Timing, body: Buffer): void {
  for (const [index, { ms, shard }] of [called, started, ...busy, ...projected].entries())
    body.writeUInt16LE(shard, body.writeDoubleLE(ms, index * READING_BYTES))
}

/** Gives the times on this seat's clock. A round never fails for its metrics, so a malformed body is only left out. */
export function readTiming(body: Buffer, ranks: number, aheadMs: number): Timing | undefined {
  if (body.length !== timingBytes(ranks)) return undefined
  const [called, started, ...paths] = Array.from({ length: 2 + 2 * ranks }, (_, index) => ({
    ms: body.readDoubleLE(index * READING_BYTES) - (index < 2 ? aheadMs : 0),
    shard: body.readUInt16LE(index * READING_BYTES + 8),
  }))
  return { called, started, busy: paths.slice(0, ranks), projected: paths.slice(ranks) }
}

const larger = (a: Reading, b: Reading): Reading => (b.ms > a.ms || Number.isNaN(a.ms) ? b : a)

export function merged(a: Timing, b: Timing): Timing {
  const [busy, projected] = (['busy', 'projected'] as const).map((field) =>
    a[field].map((reading, rank) => larger(reading, b[field][rank])),
  )
  return { called: larger(a.called, b.called), started: larger(a.started, b.started), busy, projected }
}
