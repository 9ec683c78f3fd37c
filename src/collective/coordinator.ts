/** One seat's handle on a group's coordinator: a linearizable compare-and-set register, plus leased presence. */
export interface Coordinator {
  /** Replaces the record if it is still at `version`. Either way, a later record follows. */
  propose(version: number, record: string): void
  /** Gives up the seat's presence. No event follows. */
  close(): void
}

/**
 * Events come in the order in which they happened, and the first `present` comes before the first `record`. So a seat
 * that a record names and the latest `present` does not is gone for good.
 */
export interface CoordinatorEvents {
  /** The current record first ('' and 0 if there is none), then every later one. Versions rise, but may skip. */
  record(version: number, record: string): void
  present(seats: string[]): void
  /** Once. The seat's presence is over, and no event follows. */
  lost(reason: string): void
}
