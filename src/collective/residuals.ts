import { allocate } from '../kernels/memory.js'
import { countOf, type Operand } from './operations/plan.js'

/** A residual is freed after this many rounds without its name. One DDP step takes a round for each bucket. */
export const MAX_IDLE_ROUNDS = 4096

/** The weights of a round. The residuals that it leaves are scaled by them. */
export interface Weighting {
  rank: number
  ranks: number
  own: number
  total: number
}

/** A tensor whose residual may be held by the caller. Such a residual never expires, and is not scaled by weights. */
export interface OperandWithResidual extends Operand {
  residual?: { current: Uint8Array; next: Uint8Array }
}

/** A tensor's residual, an f32 for each element, as one attempt uses it: it reads `current` and writes all of `next`. */
export interface Draft {
  /** The tensor's name, and the scope in which that names one tensor. */
  readonly key: string
  readonly shape: string
  readonly generation: number
  /** Absent where it would be all zeros. */
  readonly current: Uint8Array | undefined
  readonly next: Uint8Array
  /** Of the round that left `current`. */
  readonly weighting: Weighting | undefined
  /** Whether `next` is thrown away: the call keeps no residual, or the tensor's result holds a NaN or an infinity. */
  isSpoiled: boolean
  /** Whether both arrays are the caller's, so that nothing is kept here. */
  readonly isHeld?: true
}

interface Residual {
  shape: string
  generation: number
  current: Uint8Array | undefined
  spare: Uint8Array | undefined
  weighting: Weighting
  round: number
}

/**
 * What int8 rounding has kept out of the sums so far, by scope and tensor name. A name has one draft at a time: a second
 * takes the memory of the first.
 */
export class Residuals {
  /** The longest unused comes first. */
  readonly #byKey = new Map<string, Residual>()
  /** The bytes of each residual whose name has come only once, oldest first. */
  readonly #untried = new Map<string, number>()
  readonly #maxUntriedBytes: number
  #untriedBytes = 0
  #round = 0

  /** A caller that puts the step into its names never uses a residual, so those of new names have a budget. */
  constructor(maxUntriedBytes = Number.POSITIVE_INFINITY) {
    this.#maxUntriedBytes = maxUntriedBytes
  }

  /** With a scope of `false` the name does not tell one tensor from another, so only memory is kept for the next call. */
  draft(operand: OperandWithResidual, scope: string | false = '', generation = 0): Draft {
    const key = `${JSON.stringify(scope)}${operand.name}`
    const shape = operand.shape.join()
    if (operand.residual)
      return { key, shape, generation, ...operand.residual, weighting: undefined, isSpoiled: false, isHeld: true }
    const length = 4 * countOf(operand)
    const kept = this.#byKey.get(key)
    const fits = kept?.shape === shape
    const next = kept?.spare?.length === length ? kept.spare : allocate(length)
    if (fits) kept.spare = next
    const current = fits && kept.generation === generation ? kept.current : undefined
    return { key, shape, generation, current, next, weighting: kept?.weighting, isSpoiled: scope === false }
  }

  /** Takes the drafts of a round that has committed. One that is not int8 has none, and only ages the residuals. */
  commit(drafts: Draft[], weighting: Weighting): void {
    this.#round++
    for (const draft of drafts) {
      if (!draft.isHeld) this.#adopt(draft, weighting)
      else if (draft.isSpoiled) draft.next.fill(0)
    }
    for (const [key, { round }] of this.#byKey) {
      if (this.#round - round <= MAX_IDLE_ROUNDS) break
      this.#byKey.delete(key)
      this.#stopCounting(key)
    }
    for (const key of this.#untried.keys()) {
      const residual = this.#byKey.get(key)
      if (this.#untriedBytes <= this.#maxUntriedBytes || !residual || residual.round === this.#round) break
      // The name stays, so that it counts as tried if it comes again.
      this.#byKey.set(key, { ...residual, current: undefined, spare: undefined })
      this.#stopCounting(key)
    }
  }

  /** A step that overflowed is skipped, and its other values are huge, so none of its rounding is worth keeping. */
  #adopt({ key, shape, generation, current, next, weighting: before, isSpoiled }: Draft, now: Weighting): void {
    const buffers = isSpoiled ? { current: undefined, spare: next } : { current: next, spare: current }
    const weighting = { ...now, own: now.own || (before?.own ?? 0) }
    if (this.#byKey.delete(key)) this.#stopCounting(key)
    else {
      this.#untried.set(key, next.length)
      this.#untriedBytes += next.length
    }
    this.#byKey.set(key, { shape, generation, ...buffers, weighting, round: this.#round })
  }

  #stopCounting(key: string): void {
    this.#untriedBytes -= this.#untried.get(key) ?? 0
    this.#untried.delete(key)
  }
}
