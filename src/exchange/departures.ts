import type { ModelBlocks, Neighbour } from './neighbour.js'

/** A peer that has finished asks before it leaves, and stays for as long as it is some neighbour's only source. */
export class Departures {
  readonly #neighbours: ReadonlySet<Neighbour>
  readonly #onReleased: () => void
  /** The neighbours that have asked to leave, and whether each has been told that it may. */
  readonly #leaving = new Map<Neighbour, boolean>()
  /** The neighbours that this peer has asked, and that have not yet let it go. */
  readonly #awaited = new Set<Neighbour>()

  /** `onReleased` is called after `askToLeave`, once every neighbour has let this peer go. */
  constructor(neighbours: ReadonlySet<Neighbour>, onReleased: () => void) {
    this.#neighbours = neighbours
    this.#onReleased = onReleased
  }

  askToLeave(): void {
    for (const neighbour of this.#neighbours) {
      neighbour.announcer?.flush()
      neighbour.send({ leaving: true })
      if (!neighbour.source?.hasAll) this.#awaited.add(neighbour)
    }
    if (this.#awaited.size === 0) this.#onReleased()
  }

  releasedBy(neighbour: Neighbour): void {
    if (this.#awaited.delete(neighbour) && this.#awaited.size === 0) this.#onReleased()
  }

  askedBy(neighbour: Neighbour): void {
    if (!this.#leaving.has(neighbour)) this.#leaving.set(neighbour, false)
  }

  remove(neighbour: Neighbour): void {
    this.#leaving.delete(neighbour)
    this.releasedBy(neighbour)
  }

  /** Releases each leaving neighbour whose blocks are all on this peer's disk, of no use to it, or with a neighbour that stays. */
  review({ inventory, scheduler }: ModelBlocks): void {
    for (const [leaver, isReleased] of this.#leaving) {
      if (isReleased) continue
      const staying = [...this.#neighbours].filter((other) => !this.#leaving.has(other))
      const isOnlySource = leaver.source?.has.some(
        (has, block) =>
          has && !inventory.has[block] && scheduler.mayWant(block) && !staying.some(({ source }) => source?.has[block]),
      )
      if (isOnlySource) continue
      this.#leaving.set(leaver, true)
      leaver.send({ release: true })
    }
  }
}
