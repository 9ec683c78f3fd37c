/** Runs events one at a time, so that an action which calls back into the member finds it in a settled state. */
export class EventQueue {
  /** The event that is being handled, and then those that its actions have caused. */
  readonly #backlog: (() => void)[] = []
  readonly #afterEach: () => void
  readonly #onError: (error: unknown) => void

  constructor(afterEach: () => void, onError: (error: unknown) => void) {
    this.#afterEach = afterEach
    this.#onError = onError
  }

  run(event: () => void): void {
    if (this.#backlog.push(event) > 1) return
    while (this.#backlog.length > 0) {
      try {
        this.#backlog[0]()
        this.#afterEach()
      } catch (error) {
        this.#onError(error)
      } finally {
        this.#backlog.shift()
      }
    }
  }
}
