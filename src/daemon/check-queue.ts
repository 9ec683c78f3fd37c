/** Each check opens up to `FILES_AT_ONCE` files, and a few of them keep all the hashing threads busy. */
const CHECKS_AT_ONCE = 4

/** Lets a bounded number of models and channels be checked on disk at a time, in the order in which they ask. */
export class CheckQueue {
  readonly #waiting = new Set<() => void>()
  #taken = 0

  /** `check` starts out of turn once `hurry` aborts. It may end its turn early, when it has no more to do on disk. */
  async run<Result>(hurry: AbortSignal | undefined, check: (endTurn: () => void) => Promise<Result>): Promise<Result> {
    const { promise, resolve } = Promise.withResolvers<void>()
    const start = (): void => {
      this.#waiting.delete(start)
      hurry?.removeEventListener('abort', start)
      this.#taken++
      resolve()
    }
    this.#waiting.add(start)
    hurry?.addEventListener('abort', start)
    if (this.#taken < CHECKS_AT_ONCE || hurry?.aborted) start()
    await promise

    let isOver = false
    const endTurn = (): void => {
      if (isOver) return
      isOver = true
      if (--this.#taken < CHECKS_AT_ONCE) this.#waiting.values().next().value?.()
    }
    try {
      return await check(endTurn)
    } finally {
      endTurn()
    }
  }
}
