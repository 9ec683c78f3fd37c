// Which of the Hub's answers about a branch or tag is the newer. No member's clock takes part.

/** One answer to the question of where a revision leads. */
export interface Resolution {
  commit: string
  /** When the Hub answered, by its own clock where it gave the time, in milliseconds since 1970. Zero if unknown. */
  resolvedAt: number
  /** Higher for a later answer. Without one, it is older than every answer that has one. */
  order?: number
}

/** An answer, with those of the Hub's own times that came with it. */
export interface TimedAnswer {
  commit: string
  answeredAt?: number
  committedAt?: number
}

/** Sorts the newest first. The commit decides a tie, so that all members agree. */
export function newestFirst(a: Resolution, b: Resolution): number {
  return (b.order ?? 0) - (a.order ?? 0) || b.resolvedAt - a.resolvedAt || b.commit.localeCompare(a.commit)
}

/**
 * The Hub's clock orders the answers of members that could not reach each other. It counts whole seconds, and a proxy
 * may drop or falsify it, so an answer is also put above all that were `known` when the Hub was asked.
 */
export function resolutionAfter(known: Resolution[], { commit, answeredAt, committedAt }: TimedAnswer): Resolution {
  const order = Math.max(1, answeredAt ?? committedAt ?? 0, ...known.map((each) => (each.order ?? 0) + 1))
  return { commit, resolvedAt: answeredAt ?? Date.now(), order }
}

/** Whether the times of a resolution that was read from a peer or a file can be counted with, and shown as dates. */
export function hasValidTimes({ resolvedAt, order = 0 }: Resolution): boolean {
  return [resolvedAt, order].every((time) => typeof time === 'number' && !Number.isNaN(new Date(time).getTime()))
}
