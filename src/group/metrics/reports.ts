// A round's metrics as its result and the debug log give them.
import { debuglog } from 'node:util'
import type { Outcome } from '../../collective/member-types.js'
import { grouped } from '../../errors.js'
import type { RoundMetrics } from '../api.js'

const debug = debuglog('tensorswap')

export function metricsOf({ contributors, measures }: Outcome): RoundMetrics {
  const { bytesSent = 0, bytesReceived = 0, durationMs = 0, slowest: found } = measures ?? {}
  const id = found && contributors[found.rank]
  const slowest =
    found && id !== undefined
      ? { peerId: id, rank: found.rank, siteRank: found.shard, cause: found.cause, delayMs: found.delayMs }
      : undefined
  return { bytesSent, bytesReceived, durationMs, members: contributors.length, slowest }
}

export function logRound(
  round: number,
  { bytesSent, bytesReceived, durationMs, members, slowest }: RoundMetrics,
): void {
  if (!debug.enabled) return
  const bytes = `sent ${grouped(bytesSent)} bytes and received ${grouped(bytesReceived)}`
  const how = slowest?.cause === 'late' ? 'called late' : 'had a slow link'
  const who =
    slowest &&
    `rank ${slowest.rank} (${slowest.peerId}, site rank ${slowest.siteRank}) ${how}, by ${slowest.delayMs} ms`
  debug(
    '%s',
    `round ${round}: ${members} members, ${bytes} in ${durationMs.toFixed(1)} ms; ${who ?? 'nobody was slow'}`,
  )
}
