import { TensorSwapError } from '../errors.js'
import { FOLLOWER_QUIET_MS } from './follower-reports.js'

/** What a follower knows of the program that uses its versions. */
export class Consumer {
  /** The version that it last said was in use, or 0. */
  applied = 0
  isFrozen = false
  readonly #onChange: () => void
  #timer: NodeJS.Timeout | undefined

  constructor(onChange: () => void) {
    this.#onChange = onChange
  }

  /** `newest` is the highest version that the follower has heard of. */
  markApplied(version: number, newest: number): void {
    if (version > newest)
      throw new TensorSwapError(
        'BAD_ARGUMENT',
        `version ${version} cannot have been applied, since it has not come yet`,
      )
    this.applied = version
    this.#onChange()
  }

  /** Only a consumer in another process calls this. After the first call, it counts as frozen while the calls stop. */
  heard(): void {
    clearTimeout(this.#timer)
    this.#timer = setTimeout(() => this.#setFrozen(true), FOLLOWER_QUIET_MS).unref()
    this.#setFrozen(false)
  }

  #setFrozen(isFrozen: boolean): void {
    if (isFrozen === this.isFrozen) return
    this.isFrozen = isFrozen
    this.#onChange()
  }
}
