import { MAX_TICK_MS } from '../exchange/scheduler.js'

/** Calls `tick` until the timer is cleared. `elapsedMs` leaves out time in which this process stood still. */
export function startTicks(everyMs: number, tick: (now: number, elapsedMs: number) => void): NodeJS.Timeout {
  let tickedAt = performance.now()
  return setInterval(() => {
    const now = performance.now()
    const elapsedMs = Math.min(now - tickedAt, Math.max(everyMs, MAX_TICK_MS))
    tickedAt = now
    tick(now, elapsedMs)
  }, everyMs)
}
