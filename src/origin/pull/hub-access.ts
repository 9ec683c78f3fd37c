// How a pull asks the Hub. It does so for clients that have shown no credentials, so it has none unless the repo is named.
import { hubEnvironment } from '../hub/environment.js'
import { parseHubName } from '../hub/name.js'
import { HubReader } from '../hub/reader.js'
import { Refusal, type RepoAccess, withoutCredentials } from '../hub/request.js'
import type { OriginReader } from '../reader.js'
import { NotServed } from './not-served.js'

export interface HubAccessOptions {
  /** The daemon's own folder for pulls. Nothing is learned of a repo from the user's cache. */
  folder: string
  /** Whether the Hub may be asked at all. */
  mayPull: boolean
  mayUseToken(repo: string): boolean
  timeoutMs: number
  signal: AbortSignal
  onWarning(message: string): void
}

export class HubAccess {
  readonly #options: HubAccessOptions

  constructor(options: HubAccessOptions) {
    this.#options = options
  }

  get mayPull(): boolean {
    return this.#options.mayPull
  }

  mayUseToken(repo: string): boolean {
    return this.#options.mayUseToken(repo)
  }

  /** Both names come from a client and go into addresses and paths, so they are checked here. */
  to(repo: string, revision: string): RepoAccess {
    const { folder, timeoutMs, signal, onWarning } = this.#options
    const own = { ...hubEnvironment(), cache: folder }
    const name = nameOf(repo, revision)
    const environment = this.mayUseToken(name.repo) ? own : withoutCredentials(own)
    // Node warns of a leak once a signal has more than ten listeners.
    return { ...name, environment, timeoutMs, signal: AbortSignal.any([signal]), onWarning, isForPull: true }
  }

  /** Its reads fail with `NotServed` where the Hub refuses. */
  reader(repo: string, commit: string): OriginReader {
    const reader = new HubReader(this.to(repo, commit), commit)
    const explain = (error: unknown): unknown => this.explain(error, repo)
    return {
      name: reader.name,
      get ignoresRanges() {
        return reader.ignoresRanges
      },
      async *read(...range) {
        try {
          yield* reader.read(...range)
        } catch (error) {
          throw explain(error)
        }
      },
      close: () => reader.close(),
    }
  }

  gated(repo: string): NotServed {
    return new NotServed('gated', `${repo} is gated or private, and the daemon's --hub-private does not name it`)
  }

  /** Turns the Hub's refusal into a `NotServed`, and gives any other error as it is. */
  explain(error: unknown, repo: string): unknown {
    if (!(error instanceof Refusal)) return error
    const { code, status, hubCode, message } = error
    const hasToken = this.mayUseToken(repo)
    if (hubCode === 'RevisionNotFound') return new NotServed('no-revision', message)
    if (code === 'NOT_FOUND' && hubCode !== 'EntryNotFound') {
      const advice = "check the spelling, or if it is private, name it in the daemon's --hub-private"
      return new NotServed('no-repo', hasToken ? message : `the Hub has no public model ${repo}; ${advice}`)
    }
    if (hubCode !== 'GatedRepo' && status !== 401) return error
    return hasToken ? new NotServed('gated', `the Hub refuses the daemon: ${message}`) : this.gated(repo)
  }
}

/** Throws unless the Hub could have such names. */
export function nameOf(repo: string, revision = 'main'): { repo: string; revision: string } {
  const parses = (text: string): boolean => {
    try {
      return parseHubName(text).repo === repo
    } catch {
      return false
    }
  }
  if (!parses(`hf://${repo}`)) throw new NotServed('no-repo', `no model can have the name ${repo}`)
  if (!parses(`hf://${repo}@${encodeURIComponent(revision)}`))
    throw new NotServed('no-revision', `no branch, tag or commit can have the name ${revision}`)
  return { repo, revision }
}
