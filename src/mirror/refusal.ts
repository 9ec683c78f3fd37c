// The mirror's errors, in the forms that the Hub's clients know.

import { createHash } from 'node:crypto'
import type { OutgoingHttpHeaders } from 'node:http'
import { escapeGlob } from '../store/glob.js'

const MAX_HEADER_CHARACTERS = 1500

/** Names come from requests and from peers, so all but printable ASCII is percent-encoded. */
function asHeader(text: string): string {
  const encode = (run: string): string => Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '%$&')
  return text.replace(/[^ -~]+/g, encode).slice(0, MAX_HEADER_CHARACTERS)
}

export class HttpRefusal extends Error {
  readonly status: number
  readonly headers: OutgoingHttpHeaders

  constructor(status: number, message: string, headers: OutgoingHttpHeaders = {}) {
    super(message)
    this.status = status
    this.headers = { ...headers, 'x-error-message': asHeader(message) }
  }
}

/** Python's clients replace most errors with words of their own, but print a warning, once for each topic. */
function advice(status: number, message: string, headers: OutgoingHttpHeaders): HttpRefusal {
  const topic = `tensorswap-${createHash('sha256').update(message).digest('hex').slice(0, 12)}`
  return new HttpRefusal(status, message, { ...headers, 'x-hf-warning': `${topic}; ${asHeader(message)}` })
}

/** The command is there to be pasted into a shell. */
function shellWord(text: string): string {
  return /^[\w@:./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`
}

function addCommand(repo: string, revision: string): string {
  return `tensorswap add ${shellWord(`hf://${repo}${revision === 'main' ? '' : `@${revision}`}`)}`
}

const REMEDY = 'on a daemon that reaches the Hub, run'

export function unknownRepo(repo: string, revision: string): HttpRefusal {
  const message = `no daemon of the team holds ${repo}; ${REMEDY}: ${addCommand(repo, revision)}`
  return advice(404, message, { 'x-error-code': 'RepoNotFound' })
}

export function unknownRevision(repo: string, revision: string): HttpRefusal {
  const message = `the team holds ${repo}, but not at ${revision}; ${REMEDY}: ${addCommand(repo, revision)}`
  return advice(404, message, { 'x-error-code': 'RevisionNotFound' })
}

/** Clients store this answer under the commit, and never ask for the file again. */
export function unknownPath(repo: string, commit: string, path: string): HttpRefusal {
  const headers = { 'x-error-code': 'EntryNotFound', 'x-repo-commit': commit }
  return new HttpRefusal(404, `${path} does not exist in ${repo} at ${commit}`, headers)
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
  return advice(404, message, { 'x-error-code': 'EntryNotHeld' })
}

export function teamAway(repo: string, revision: string): HttpRefusal {
  const why = `no daemon within reach holds ${repo} at ${revision}, and some of the team are away`
  return advice(503, `${why}; try again, or ${REMEDY}: ${addCommand(repo, revision)}`, {})
}

export function sourcesAway(repo: string, path: string, why: string): HttpRefusal {
  return advice(503, `cannot get ${path} of ${repo} from the team just now: ${why}`, {})
}
