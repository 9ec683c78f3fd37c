// The mirror's errors, in the forms that the Hub's clients know.

import { createHash } from 'node:crypto'
import type { OutgoingHttpHeaders } from 'node:http'
import type { RefusalReason } from '../daemon/mirror-counts.js'
import { asTensorSwapError } from '../errors.js'
import { NotServed } from '../peer/backend/catalog.js'
import { escapeGlob } from '../store/glob.js'

const MAX_HEADER_CHARACTERS = 1500

/** Names come from requests and from peers, so all but printable ASCII is percent-encoded. */
function asHeader(text: string): string {
  const encode = (run: string): string => Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '%$&')
  return text.replace(/[^ -~]+/g, encode).slice(0, MAX_HEADER_CHARACTERS)
}

/** What a request is about. `path` is empty unless that is a file or a folder. */
interface Subject {
  repo: string
  revision: string
  path: string
}

export class HttpRefusal extends Error {
  readonly status: number
  readonly headers: OutgoingHttpHeaders
  readonly reason: RefusalReason

  constructor(
    status: number,
    message: string,
    headers: OutgoingHttpHeaders = {},
    reason: RefusalReason = 'bad_request',
  ) {
    super(message)
    this.status = status
    this.reason = reason
    this.headers = { ...headers, 'x-error-message': asHeader(message) }
  }
}

/** Python's clients replace most errors with words of their own, but print a warning, once for each topic. */
function advice(status: number, message: string, reason: RefusalReason, code?: string): HttpRefusal {
  const topic = `tensorswap-${createHash('sha256').update(message).digest('hex').slice(0, 12)}`
  const headers = { ...(code && { 'x-error-code': code }), 'x-hf-warning': `${topic}; ${asHeader(message)}` }
  return new HttpRefusal(status, message, headers, reason)
}

/** The command is there to be pasted into a shell. */
function shellWord(text: string): string {
  return /^[\w@:./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`
}

function addCommand(repo: string, revision: string): string {
  return `tensorswap add ${shellWord(`hf://${repo}${revision === 'main' ? '' : `@${revision}`}`)}`
}

const REMEDY = 'on a daemon that reaches the Hub, run'

/** Clients store this answer under the commit, and never ask for the file again. */
export function unknownPath(repo: string, commit: string, path: string): HttpRefusal {
  const headers = { 'x-error-code': 'EntryNotFound', 'x-repo-commit': commit }
  return new HttpRefusal(404, `${path} does not exist in ${repo} at ${commit}`, headers, 'not_found')
}

/**
 * For a file that the repo has and the team does not. Clients do not know this code, so they remember nothing, and
 * transformers goes on to the next file that would do. A 503 would have them retry for half a minute first.
 */
export function leftOut(repo: string, commit: string, path: string): HttpRefusal {
  // Clients print the header, where any other character would be percent-encoded.
  const glob = escapeGlob(path).replace(/[^ -~]/gu, '?')
  const add = addCommand(repo, commit)
  const commands = `${add} --include '*' for the whole repo, or ${add} --include ${shellWord(glob)} for this file`
  const message = `${repo} has ${path}, but the team left it out; ${REMEDY}: ${commands}`
  return advice(404, message, 'not_held', 'EntryNotHeld')
}

function teamAway(repo: string, revision: string): HttpRefusal {
  const why = `no daemon within reach holds ${repo} at ${revision}, and some of the team are away`
  return advice(503, `${why}; try again, or ${REMEDY}: ${addCommand(repo, revision)}`, 'unavailable')
}

export function slowLookUp(repo: string, ms: number): HttpRefusal {
  return advice(503, `neither the team nor the Hub has listed ${repo} within ${ms / 1000} s; try again`, 'unavailable')
}

/** Python repeats a request for a file after this status, and not after a 503. */
export function askAgain(why: string): HttpRefusal {
  return new HttpRefusal(429, `${why}; ask again`, { 'retry-after': '1' }, 'busy')
}

export function pullLoop(): HttpRefusal {
  const message = "a daemon's pull has reached this mirror in place of the Hub; unset HF_ENDPOINT for that daemon"
  return new HttpRefusal(508, message, {}, 'bad_request')
}

/** A daemon that pulls has asked the Hub, so no `add` would help, and the pull's own words are the true ones. */
function notServed({ why, message }: NotServed, { repo, revision }: Subject, isPulling: boolean): HttpRefusal {
  const unknown = (code: string, held: string): HttpRefusal =>
    isPulling
      ? advice(404, message, 'not_found', code)
      : advice(404, `${held}; ${REMEDY}: ${addCommand(repo, revision)}`, 'not_held', code)
  switch (why) {
    case 'no-repo':
      return unknown('RepoNotFound', `no daemon of the team holds ${repo}`)
    case 'no-revision':
      return unknown('RevisionNotFound', `the team holds ${repo}, but not at ${revision}`)
    case 'gated':
      return advice(403, message, 'private', 'GatedRepo')
    case 'left-out':
      return advice(404, message, 'not_held', 'EntryNotHeld')
    case 'team-away':
      return isPulling ? advice(503, message, 'unavailable') : teamAway(repo, revision)
  }
}

/** What the client is told of any error. The text of one that is not foreseen stays in the log, as it may name a path. */
export function refusalFor(thrown: unknown, route: Subject | undefined, isPulling: boolean): HttpRefusal {
  if (thrown instanceof HttpRefusal) return thrown
  const failed = (): HttpRefusal => advice(500, "the mirror has failed; see the daemon's log", 'failed')
  if (route === undefined) return failed()
  if (thrown instanceof NotServed) return notServed(thrown, route, isPulling)
  const { code, message, retryable } = asTensorSwapError(thrown)
  const cannot = `the mirror cannot get ${route.path === '' ? route.repo : `${route.path} of ${route.repo}`}`
  // These two errors name the daemon's other models and its paths, so their own words go only to the log.
  if (code === 'DISK_FULL') return advice(507, `${cannot}: the daemon's disk is full (DISK_FULL)`, 'disk_cap')
  if (code === 'OVER_DISK_CAP') {
    const problem = `${cannot}: it does not fit under the daemon's --max-disk (OVER_DISK_CAP)`
    if (retryable) return askAgain(`${problem} until other downloads have ended`)
    return advice(507, `${problem}; raise that, or rm a model that is held; the daemon's log has the sizes`, 'disk_cap')
  }
  if (code === 'BAD_CHECKSUM') return advice(502, `${cannot}: ${message}`, 'bad_hash')
  if (['REFUSED', 'NOT_FOUND', 'PROTOCOL_ERROR', 'LIMIT_EXCEEDED'].includes(code))
    return advice(502, `${cannot}: ${message}`, 'unavailable')
  return retryable || code === 'CLOSED' ? advice(503, `${cannot} just now: ${message}`, 'unavailable') : failed()
}
