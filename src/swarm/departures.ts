import type { Content } from './content.js'
import type { ModelSession } from './model-session.js'

/** A peer that has finished asks before it goes, and stays while it is a neighbour's only source. */
export class Departures {
  readonly #neighbours: ReadonlySet<ModelSession>
  /** Neighbours that want to go, and whether they have been told that they may. */
  readonly #leaving = new Map<ModelSession, boolean>()
  /** Neighbours that have not yet let us go. */
  readonly #holding = new Set<ModelSession>()
  #onReleased = (): void => {}

  constructor(neighbours: ReadonlySet<ModelSession>) {
    this.#neighbours = neighbours
  }

  /** Resolves when every neighbour has let us go. The caller bounds the wait. */
  askToLeave(): Promise<void> {
    for (const neighbour of this.#neighbours) {
      neighbour.announcer?.flush(true)
      neighbour.session.stream.send({ leaving: true })
      if (!neighbour.source?.hasAll) this.#holding.add(neighbour)
    }
    return new Promise((resolve) => {
      this.#onReleased = resolve
      if (this.#holding.size === 0) resolve()
    })
  }

  releasedBy(neighbour: ModelSession): void {
    if (this.#holding.delete(neighbour) && this.#holding.size === 0) this.#onReleased()
  }

  askedBy(neighbour: ModelSession): void {
    if (!this.#leaving.has(neighbour)) this.#leaving.set(neighbour, false)
  }

  left(neighbour: ModelSession): void {
    this.#leaving.delete(neighbour)
    this.releasedBy(neighbour)
  }

  /** Lets go each leaver whose every block is on our disk, or with a neighbour that stays. */
  review({ offered }: Content): void {
    for (const [leaver, isReleased] of this.#leaving) {
      if (isReleased) continue
      const staying = [...this.#neighbours].filter((other) => !this.#leaving.has(other))
      const isOnlySource = leaver.source?.has.some(
        (has, block) => has && !offered[block] && !staying.some(({ source }) => source?.has[block]),
      )
      if (isOnlySource) continue
      this.#leaving.set(leaver, true)
      leaver.session.stream.send({ release: true })
    }
  }
}
