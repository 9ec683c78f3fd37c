/** Lets `await using` close the value. A copy that is given another `close` is closed by that one. */
export function disposable<Value extends { close(): Promise<void> }>(value: Value): Value & AsyncDisposable {
  return Object.assign(value, {
    [Symbol.asyncDispose](this: Value): Promise<void> {
      return this.close()
    },
  })
}

/**
 * A generator queues `return` behind a `next` that is pending, so leaving a loop would wait for the very fetch that
 * it should cancel. The generator returned here aborts the signal `left` first, and a pending `next` then reports done.
 */
export function abortOnReturn<Value>(
  run: (left: AbortSignal) => AsyncGenerator<Value, void>,
): AsyncGenerator<Value, void> {
  const left = new AbortController()
  const inner = run(left.signal)
  const [next, finish, fail] = [inner.next.bind(inner), inner.return.bind(inner), inner.throw.bind(inner)]
  const doneIfLeft = (error: unknown): IteratorResult<Value, void> => {
    if (!left.signal.aborted) throw error
    return { done: true, value: undefined }
  }
  const leave = <Result>(end: () => Result): Result => {
    left.abort('the loop was left')
    return end()
  }
  return Object.assign(inner, {
    next: () => next().catch(doneIfLeft),
    return: (value: void | PromiseLike<void>) => leave(() => finish(value)),
    throw: (error: unknown) => leave(() => fail(error)),
    async [Symbol.asyncDispose](): Promise<void> {
      await inner.return()
    },
  })
}
