// The policy that keeps a model's neighbours few, however large the swarm, and leaves nobody outside for long.

/** A peer that wants blocks dials until it has this many... */
export const WANTED_NEIGHBOURS = 16
/** ...or this many while none of them has a block for it. That still leaves room for the peers that dial it. */
const STARVED_NEIGHBOURS = 18
/** Each uplink is shared between neighbours, so a peer with far fewer than others falls behind. Keep the three limits close. */
export const MAX_NEIGHBOURS = 24
export const MAX_PEERS_TOLD = 16

/** A neighbour with which no block has moved for this long is idle: it gives way to any newcomer, and needs no lane. */
export const IDLE_MS = 10_000
/** A busy neighbour keeps its place for this long before it gives way to a starved newcomer. */
const TURN_MS = 2000
/** A block has just moved if it did so within this share of the session's age. */
const JUST_MOVED_SHARE = 1 / 8
const NEEDY_RETRY = { firstMs: 6000, lastMs: 1000 }
const FED_RETRY = { firstMs: 15_000, lastMs: 120_000 }

/** What decides which neighbour gives way to a newcomer. */
export interface Standing {
  ageMs: number
  /** The time since a block moved either way, or since the session began if none has. */
  idleMs: number
  /** Whether both ends have every block. */
  isSpent: boolean
}

/** How many more peers to dial, for a peer that wants blocks. `neighbours` includes the dials under way. */
export function dialsWanted(neighbours: number, isStarved: boolean): number {
  return Math.max(0, (isStarved ? STARVED_NEIGHBOURS : WANTED_NEIGHBOURS) - neighbours)
}

/** Whether a newcomer is admitted, and which neighbour must leave to make room. */
export function makeRoom<N>(
  neighbours: N[],
  standingOf: (neighbour: N) => Standing,
  isNewcomerStarved: boolean,
): { admit: boolean; evict?: N } {
  if (neighbours.length < MAX_NEIGHBOURS) return { admit: true }
  const byIdleness = neighbours
    .map((neighbour) => ({ neighbour, ...standingOf(neighbour) }))
    .sort((a, b) => b.idleMs - a.idleMs)
  // A busy neighbour is evicted only just after a block has moved, so that little of its next block is thrown away.
  const hasHadTurn = ({ ageMs, idleMs }: Standing): boolean => ageMs >= TURN_MS && idleMs < ageMs * JUST_MOVED_SHARE
  const leaver =
    byIdleness.find(({ isSpent }) => isSpent) ??
    byIdleness.find(({ idleMs }) => idleMs >= IDLE_MS) ??
    (isNewcomerStarved ? byIdleness.filter(hasHadTurn).at(-1) : undefined)
  return leaver === undefined ? { admit: false } : { admit: true, evict: leaver.neighbour }
}

/**
 * How long to wait before dialling a full peer again. `failures` counts the times in a row that it had no room, from 1.
 * A needy peer, which has no source, tries more often the longer it has waited, so that peers get in roughly in order.
 */
export function retryMs(failures: number, isNeedy: boolean, random: () => number): number {
  const factor = 2 ** Math.max(0, failures - 1)
  const meanMs = isNeedy
    ? Math.max(NEEDY_RETRY.firstMs / factor, NEEDY_RETRY.lastMs)
    : Math.min(FED_RETRY.firstMs * factor, FED_RETRY.lastMs)
  return meanMs * (0.5 + random())
}
