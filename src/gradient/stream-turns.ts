// Nothing on a stream says which gradient a chunk belongs to. So calls on one stream must neither overlap nor follow
// one that stopped part-way, or the chunks of two gradients could be joined into one that passes every check.
import { abortError, TensorSwapError, throwIfAborted } from '../errors.js'

interface Line {
  /** Whether a call has the stream. */
  isTaken: boolean
  /** The calls that wait for it, in the order in which they were made. */
  waiting: Set<() => void>
  /** What stopped part-way, if anything has. */
  unfinished?: string
}

/** Gives the calls on one side of any stream their turns. */
export class StreamTurns {
  readonly #lines = new WeakMap<object, Line>()

  /** `work` must call `begin` before it moves its first byte. If it fails after that, so does every later call. */
  async take<Result>(
    stream: object,
    what: string,
    signal: AbortSignal | undefined,
    work: (begin: () => void) => Promise<Result>,
  ): Promise<Result> {
    throwIfAborted(signal)
    const line = this.#lines.get(stream) ?? { isTaken: false, waiting: new Set() }
    this.#lines.set(stream, line)
    if (line.isTaken) await waitIn(line, signal)
    line.isTaken = true
    try {
      if (line.unfinished !== undefined) {
        const problem = `an earlier call on this stream stopped in the middle of ${line.unfinished}`
        throw new TensorSwapError('CLOSED', `${problem}, so it cannot carry ${what}; close it and open another`)
      }
      const result = await work(() => {
        line.unfinished = what
      })
      line.unfinished = undefined
      return result
    } finally {
      const [next] = line.waiting
      line.isTaken = next !== undefined
      next?.()
    }
  }
}

/** It needs no timeout, because the call that has the stream has one. */
function waitIn({ waiting }: Line, signal: AbortSignal | undefined): Promise<void> {
  return new Promise((resolve, reject) => {
    const leave = (): void => {
      waiting.delete(leave)
      signal?.removeEventListener('abort', leave)
      if (signal?.aborted) reject(abortError(signal))
      else resolve()
    }
    waiting.add(leave)
    signal?.addEventListener('abort', leave)
  })
}
