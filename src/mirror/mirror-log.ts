// The mirror's lines in the daemon's log. None has a request's query or headers, which may carry a token.
import type { Log } from '../daemon/log.js'

const MAX_LINES_A_MINUTE = 600
const MINUTE_MS = 60_000

/**
 * Keeps a flood of requests from becoming one in the log. Each level has its own allowance, so that downloads do not
 * crowd out warnings, and its next line says how many were left out.
 */
export function rationed(log: Log): Log {
  const unused = { since: Number.NEGATIVE_INFINITY, lines: 0, skipped: 0 }
  const levels = { info: { ...unused }, warning: { ...unused } }
  return (level, message, fields) => {
    const used = levels[level]
    if (performance.now() - used.since > MINUTE_MS) Object.assign(used, { since: performance.now(), lines: 0 })
    if (++used.lines > MAX_LINES_A_MINUTE) return void used.skipped++
    log(level, message, { ...fields, skippedLines: used.skipped || undefined })
    used.skipped = 0
  }
}
