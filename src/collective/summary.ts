// What a member says of its state when the members compare theirs, and whose state the others then take.

const MAX_DIGEST_CHARACTERS = 64
const MAX_STEP_COUNTS = 4

export interface Summary {
  /** A hash of the whole state. Members with the same one are sent nothing. */
  digest: string
  /** A hash of the names, dtypes and shapes that another state must have to fit this worker. */
  layout: string
  /** How many committed rounds are behind the state, also in groups that were lost. */
  rounds: number
  /** How far training has come by the state's own counters, the most telling first. */
  steps: number[]
}

export interface Candidate {
  peerId: string
  summary: Summary
  /** It became a member when the group had its quorum already. */
  isLate?: boolean
}

export function isSummary({ digest, layout, rounds, steps }: Summary): boolean {
  return (
    [digest, layout].every((hash) => typeof hash === 'string' && hash.length <= MAX_DIGEST_CHARACTERS) &&
    Number.isSafeInteger(rounds) &&
    rounds >= 0 &&
    Array.isArray(steps) &&
    steps.length <= MAX_STEP_COUNTS &&
    steps.every(Number.isFinite)
  )
}

/**
 * The member whose state all take: the one with most rounds, and then with most steps. Among equals the first quorum
 * wins; then the commonest layout, so that one misfit cannot turn out all the others; and then the lowest id.
 */
export function furthest<Member extends Candidate>(members: Member[]): Member | undefined {
  const counts = new Map<string, number>()
  for (const { summary } of members) counts.set(summary.layout, (counts.get(summary.layout) ?? 0) + 1)
  const meritsOf = ({ summary: { rounds, layout, steps }, isLate }: Member): number[] => [
    rounds,
    ...Array.from({ length: MAX_STEP_COUNTS }, (_, at) => steps[at] ?? 0),
    isLate ? 0 : 1,
    counts.get(layout) ?? 0,
  ]
  const isAhead = (one: Member, other: Member): boolean => {
    const [ours, theirs] = [meritsOf(one), meritsOf(other)]
    const at = ours.findIndex((merit, index) => merit !== theirs[index])
    return at < 0 ? one.peerId < other.peerId : ours[at] > theirs[at]
  }
  return members.reduce<Member | undefined>((best, one) => (!best || isAhead(one, best) ? one : best), undefined)
}
