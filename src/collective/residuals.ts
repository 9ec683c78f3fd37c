import { allocate } from '../kernels/memory.js'
import { countOf, type Operand } from './plan.js'

/** Names that never come again would otherwise take memory for ever. A step of DDP is a round for each bucket. */
export const MAX_IDLE_ROUNDS = 4096

/** The weights of a round, which are the units of what it leaves behind. */
export interface Weighting {
  rank: number
  ranks: number
  own: number
  total: number
}

/** One attempt's hold on a tensor's residual, an f32 for each element. It reads `current` and writes all of `next`. */
export interface Draft {
  readonly name: string
  readonly shape: string
  /** Absent where it would be all zeros. */
  readonly current: Uint8Array | undefined
  readonly next: Uint8Array
  /** Of the round that left `current`. */
  readonly weighting: Weighting | undefined
  /** Whether the tensor's result holds a NaN or an infinity. */
  isSpoiled: boolean
}

interface Residual {
  shape: string
  current: Uint8Array | undefined
  spare: Uint8Array | undefined
  weighting: Weighting
  round: number
}

/**
 * What int8 rounding has kept out of the sums so far, by tensor name. A name has one draft at a time: a second takes
 * the memory of the first.
 */
export class Residuals {
  /** The longest unused comes first. */
  readonly #byName = new Map<string, Residual>()
  #round = 0

  draft(operand: Operand): Draft {
    const { name } = operand
    const shape = operand.shape.join()
    const length = 4 * countOf(operand)
    const kept = this.#byName.get(name)
    const fits = kept?.shape === shape
    const next = kept?.spare?.length === length ? kept.spare : allocate(length)
    if (fits) kept.spare = next
    return { name, shape, current: fits ? kept.current : undefined, next, weighting: kept?.weighting, isSpoiled: false }
  }

  /** Takes the drafts of a round that has committed. */
  commit(drafts: Draft[], weighting: Weighting): void {
    this.#round++
    for (const draft of drafts) this.#adopt(draft, weighting)
    for (const [name, { round }] of this.#byName) {
      if (this.#round - round <= MAX_IDLE_ROUNDS) break
      this.#byName.delete(name)
    }
  }

  /** A step that overflowed is skipped, and its other values are huge, so none of its rounding is worth keeping. */
  #adopt({ name, shape, current, next, weighting: before, isSpoiled }: Draft, now: Weighting): void {
    const buffers = isSpoiled ? { current: undefined, spare: next } : { current: next, spare: current }
    const weighting = { ...now, own: now.own || (before?.own ?? 0) }
    this.#byName.delete(name)
    this.#byName.set(name, { shape, ...buffers, weighting, round: this.#round })
  }
}
