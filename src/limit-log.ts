import { grouped } from './errors.js'

const QUIET_MS = 60_000

/** `what` comes from a fixed list, and `then` says what is done about it. */
export type LimitLog = (limit: number, what: string, then: string) => void

/** Names each limit that is hit, at most once a minute, so that a flood does not become one in the log. */
export function limitLog(onWarning: (message: string) => void): LimitLog {
  const toldAt = new Map<string, number>()
  return (limit, what, then) => {
    const now = performance.now()
    if (now - (toldAt.get(what) ?? -QUIET_MS) < QUIET_MS) return
    toldAt.set(what, now)
    onWarning(`the limit of ${grouped(limit)} ${what} is reached; ${then}`)
  }
}
