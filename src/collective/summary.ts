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
  /** A hash of the parameters alone, if other parts of the state may rightly differ between members. */
  weights?: string
  /** It is false if a parameter holds NaN or infinity. */
  isFinite?: boolean
}

export interface Candidate {
  peerId: string
  summary: Summary
  /** It became a member when the group had its quorum already. */
  isLate?: boolean
  /** It has only just been given another member's state. */
  isNew?: boolean
}

export function isSummary({ digest, layout, rounds, steps, weights = '', isFinite: finite = true }: Summary): boolean {
  return (
    [digest, layout, weights].every((hash) => typeof hash === 'string' && hash.length <= MAX_DIGEST_CHARACTERS) &&
    typeof finite === 'boolean' &&
    Number.isSafeInteger(rounds) &&
    rounds >= 0 &&
    Array.isArray(steps) &&
    steps.length <= MAX_STEP_COUNTS &&
    steps.every(Number.isFinite)
  )
}

/**
 * The member whose state all take: the one with most rounds. Members that have been through the same rounds should be
 * equal, so among them finite weights win, and then the commonest. Before any round that would let fresh workers outvote
 * a checkpoint. Next come most steps; the first quorum; the commonest layout, so that one misfit cannot turn out all the
 * others; finite weights; and the lowest id.
 */
export function furthest<Member extends Candidate>(members: Member[]): Member | undefined {
  const counts = new Map<string, number>()
  for (const { summary } of members) counts.set(summary.layout, (counts.get(summary.layout) ?? 0) + 1)
  const weightsOf = ({ weights, digest }: Summary): string => weights ?? digest
  const votes = new Map<string, number>()
  // A new member would only repeat its donor's vote.
  for (const { summary } of members.filter(({ isNew }) => !isNew))
    votes.set(weightsOf(summary), (votes.get(weightsOf(summary)) ?? 0) + 1)
  const meritsOf = ({ summary, isLate }: Member): number[] => {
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
  const isAhead = (one: Member, other: Member): boolean => {
    const [ours, theirs] = [meritsOf(one), meritsOf(other)]
    const at = ours.findIndex((merit, index) => merit !== theirs[index])
    return at < 0 ? one.peerId < other.peerId : ours[at] > theirs[at]
  }
  return members.reduce<Member | undefined>((best, one) => (!best || isAhead(one, best) ? one : best), undefined)
}
