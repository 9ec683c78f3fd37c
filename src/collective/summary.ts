// What a member says of its state when the members compare theirs, and whose state the others then take.

import { createHash } from 'node:crypto'

const MAX_DIGEST_CHARACTERS = 64
const MAX_STEP_COUNTS = 4

export interface Summary {
  /** A hash of the whole state. Members with the same one are sent nothing. */
  digest: string
  /** A hash of the names, dtypes and shapes that another state must have to fit this worker. */
  layout: string
  /** How many committed rounds have gone into the state, including those of groups that were lost. */
  rounds: number
  /** How far training has come by the state's own counters, in order of importance. */
  steps: number[]
  /** A hash of the parameters alone, if other parts of the state may rightly differ between members. */
  weights?: string
  /** It is false if a parameter holds NaN or infinity. */
  isFinite?: boolean
  /** The rank that the member had when its state was saved. */
  rank?: number
}

export interface Candidate {
  peerId: string
  summary: Summary
  /** It became a member when the group had its quorum already. */
  isLate?: boolean
  /** It has only just been given another member's state. */
  isNew?: boolean
}

export function isSummary(summary: Summary): boolean {
  const { digest, layout, rounds, steps, weights = '', isFinite: finite = true, rank = 0 } = summary
  return (
    [digest, layout, weights].every((hash) => typeof hash === 'string' && hash.length <= MAX_DIGEST_CHARACTERS) &&
    typeof finite === 'boolean' &&
    [rounds, rank].every((count) => Number.isSafeInteger(count) && count >= 0) &&
    Array.isArray(steps) &&
    steps.length <= MAX_STEP_COUNTS &&
    steps.every(Number.isFinite)
  )
}

/** A site's summary, from those of its shards. Two sites get the same hashes only if all their shards do. */
export function combined(shards: Summary[]): Summary {
  if (shards.length === 1) return shards[0]
  const hashOf = (part: (shard: Summary) => string) =>
    createHash('sha256')
      .update(JSON.stringify(shards.map(part)))
      .digest('base64url')
  // A shard with no tensors may count no steps, and one that was restored from an older checkpoint counts too few.
  const meanAt = (at: number) => shards.reduce((sum, { steps }) => sum + (steps[at] ?? 0) / shards.length, 0)
  return {
    digest: hashOf(({ digest }) => digest),
    layout: hashOf(({ layout }) => layout),
    weights: hashOf(({ weights, digest }) => weights ?? digest),
    rounds: Math.min(...shards.map(({ rounds }) => rounds)),
    steps: Array.from({ length: MAX_STEP_COUNTS }, (_, at) => meanAt(at)),
    isFinite: shards.every((shard) => shard.isFinite !== false),
    rank: shards.find(({ rank }) => rank !== undefined)?.rank,
  }
}

/** Orders members by the ranks that they had. Those that had none fill the gaps, and then follow, in their own order. */
export function inEarlierOrder<Entry extends { summary?: Summary }>(members: Entry[]): Entry[] {
  const rankOf = (member: Entry) => member.summary?.rank ?? Infinity
  const ranked = members.filter((member) => rankOf(member) < Infinity).sort((one, other) => rankOf(one) - rankOf(other))
  const rest = members.filter((member) => rankOf(member) === Infinity)
  return members.flatMap((_, place) => {
    const isRankedNext = rest.length === 0 || (ranked.length > 0 && rankOf(ranked[0]) <= place)
    return (isRankedNext ? ranked : rest).splice(0, 1)
  })
}

/**
 * The member whose state all take. Each of these breaks the ties of the one before:
 * 1. The most rounds.
 * 2. Finite weights, and then the commonest, since members with the same rounds should be equal. This is skipped before
 *    the first round, when it would let fresh workers outvote a checkpoint.
 * 3. The most steps, and then being in the first quorum.
 * 4. The commonest layout, so that one worker with another model cannot make all the others leave.
 * 5. Finite weights, and then the lowest peer id.
 */
export function furthest<Entry extends Candidate>(members: Entry[]): Entry | undefined {
  const counts = new Map<string, number>()
  for (const { summary } of members) counts.set(summary.layout, (counts.get(summary.layout) ?? 0) + 1)
  const weightsOf = ({ weights, digest }: Summary): string => weights ?? digest
  const votes = new Map<string, number>()
  // A new member would only repeat its donor's vote.
  for (const { summary } of members.filter(({ isNew }) => !isNew))
    votes.set(weightsOf(summary), (votes.get(weightsOf(summary)) ?? 0) + 1)
  const meritsOf = ({ summary, isLate }: Entry): number[] => {
    const { rounds, layout, steps } = summary
    const finite = summary.isFinite === false ? 0 : 1
    return [
      rounds,
      ...(rounds > 0 ? [finite, votes.get(weightsOf(summary)) ?? 0] : [0, 0]),
      ...Array.from({ length: MAX_STEP_COUNTS }, (_, at) => steps[at] ?? 0),
      isLate ? 0 : 1,
      counts.get(layout) ?? 0,
      finite,
    ]
  }
  const isAhead = (one: Entry, other: Entry): boolean => {
    const [ours, theirs] = [meritsOf(one), meritsOf(other)]
    const at = ours.findIndex((merit, index) => merit !== theirs[index])
    return at < 0 ? one.peerId < other.peerId : ours[at] > theirs[at]
  }
  return members.reduce<Entry | undefined>((best, one) => (!best || isAhead(one, best) ? one : best), undefined)
}
