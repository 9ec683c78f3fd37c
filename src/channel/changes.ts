import { EventEmitter, once } from 'node:events'
import { throwIfAborted } from '../errors.js'

/** Lets a participant of a channel wait for a condition, which is tested again at each change. */
export class Changes {
  readonly #events = new EventEmitter().setMaxListeners(0)

  readonly wake = (): void => void this.#events.emit('change')

  /** Resolves to whether the condition has come to hold, rather than the time run out. */
  async until(holds: () => boolean, signal: AbortSignal, limitMs?: number): Promise<boolean> {
    let isLate = false
    const expire = (): void => {
      isLate = true
      this.wake()
    }
    const timer = limitMs === undefined ? undefined : setTimeout(expire, limitMs)
    signal.addEventListener('abort', this.wake)
    while (!signal.aborted && !isLate && !holds()) await once(this.#events, 'change')
    signal.removeEventListener('abort', this.wake)
    clearTimeout(timer)
    throwIfAborted(signal)
    return !isLate
  }
}
