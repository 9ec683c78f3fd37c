// A publisher's view of its followers, and its wait for them to reach a version.
import { checkDuration, checkInteger, oneOf } from '../arguments.js'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import { spelledDuration } from '../session/peer-errors.js'
import type { FollowerReports } from './follower-reports.js'
import type { FollowerReport } from './wire.js'

/** How many followers an error names. */
const MAX_NAMED = 8

export interface FollowerStatus {
  /** Its peer's id, a slash, and a mark that is new each time that the follower starts. */
  id: string
  /** Its peer's `host:port`. Undefined for a follower in the publisher's own peer. */
  address: string | undefined
  /** The versions that it has whole and verified, oldest first. */
  holds: number[]
  /** The version that it last said was in use. Undefined before the first. */
  applied: number | undefined
}

export interface FollowerWait {
  until: 'applied' | 'held'
  /** A later version will do too. */
  version: number
  /** Default: every follower that is not pinned to an earlier version, and at least one. */
  followers?: number | undefined
  /** Default: no limit. */
  timeoutMs?: number | undefined
}

export function statusesOf(reports: FollowerReports | undefined): FollowerStatus[] {
  return (reports?.all ?? [])
    .map(({ id, address, holds, applied }) => ({
      id,
      address: address || undefined,
      holds,
      applied: applied || undefined,
    }))
    .sort((a, b) => (a.id < b.id ? -1 : 1))
}

function reachedBy({ applied, holds }: FollowerReport, { until }: FollowerWait): number {
  return until === 'applied' ? applied : Math.max(0, ...holds)
}

function tally(all: FollowerReport[], wait: FollowerWait): { reached: number; wanted: number } {
  const { version, followers } = wait
  const reached = all.filter((report) => reachedBy(report, wait) >= version).length
  const coming = all.filter((it) => reachedBy(it, wait) < version && (it.pinnedTo === 0 || it.pinnedTo >= version))
  return { reached, wanted: followers ?? Math.max(1, reached + coming.length) }
}

function described({ id, address, holds, applied, pinnedTo }: FollowerReport): string {
  const pinned = pinnedTo === 0 ? '' : `, pinned to ${pinnedTo},`
  const state = `has applied ${applied || 'nothing'} and holds ${holds.slice(-3).join(', ') || 'nothing'}`
  return `${id}${address && ` at ${address}`}${pinned} ${state}`
}

function timedOut(all: FollowerReport[], wait: FollowerWait): TensorSwapError {
  const { reached, wanted } = tally(all, wait)
  const verb = wait.until === 'applied' ? 'applied' : 'fetched'
  const count = `${reached} of ${wanted} followers ${verb} version ${wait.version} within ${spelledDuration(wait.timeoutMs ?? 0)}`
  const connected = all.length === 0 ? 'none is connected' : `${all.length} connected`
  const behindFirst = all.toSorted((a, b) => reachedBy(a, wait) - reachedBy(b, wait))
  const more = all.length > MAX_NAMED ? [`and ${all.length - MAX_NAMED} more, which are no further behind`] : []
  const parts = [`${count} (${connected})`, ...behindFirst.slice(0, MAX_NAMED).map(described), ...more]
  return new TensorSwapError('TIMEOUT', parts.join('; '))
}

/** `highest` is the highest number that the channel has reached. */
export async function waitForFollowers(
  reports: FollowerReports,
  wait: FollowerWait,
  highest: number,
  signal: AbortSignal,
): Promise<void> {
  const { until, version, followers, timeoutMs } = wait
  oneOf('until', until, ['applied', 'held'])
  checkInteger('version', version, 1)
  if (followers !== undefined) checkInteger('followers', followers, 1)
  if (timeoutMs !== undefined) checkDuration('timeout', timeoutMs, 0)
  if (version > highest) {
    const newest = highest === 0 ? 'the channel has no version yet' : `the newest is ${highest}`
    throw new TensorSwapError('NOT_FOUND', `version ${version} has not been published; ${newest}`)
  }
  throwIfAborted(signal)
  const { promise, resolve, reject } = Promise.withResolvers<void>()
  // Each report is looked at as it comes, since a follower may leave right after it has applied its last version.
  const check = (): void => {
    const { reached, wanted } = tally(reports.all, wait)
    if (reached >= wanted) resolve()
  }
  const timer = timeoutMs === undefined ? undefined : setTimeout(() => reject(timedOut(reports.all, wait)), timeoutMs)
  const abort = (): void => resolve()
  signal.addEventListener('abort', abort)
  reports.listeners.add(check)
  check()
  await promise.finally(() => {
    clearTimeout(timer)
    signal.removeEventListener('abort', abort)
    reports.listeners.delete(check)
  })
  throwIfAborted(signal)
}
