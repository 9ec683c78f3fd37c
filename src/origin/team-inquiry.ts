// The team's part in resolving a name, which is the same for every origin.
import { messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { TeamCatalog } from '../team/catalog.js'
import { type CatalogEntry, type LookUp, listingOf, newestAnswer, type RepoFile } from '../team/catalog-entry.js'
import { type RepoWatch, upTo } from '../team/repo-watch.js'
import { newestFirst, type Resolution } from '../team/resolution.js'

/** How long the origin may be silent when the team has an older answer. */
const SECOND_OPINION_MS = 5000
/** How long a member that cannot use the origin waits for another to list the name. */
const TEAM_GRACE_MS = 5000
const NOTHING: LookUp = { entries: [], isRepoKnown: false, isTeamAway: false }

/** What is needed to ask the team about a repo. */
export interface TeamAccess {
  catalog: TeamCatalog
  settings: { secretFile: string | undefined; peers: readonly unknown[] }
}

export interface Resolved {
  resolution: Resolution
  /** Where the answer came from. A `mirror` is an endpoint that repeats what the Hub once told its team. */
  source: 'hub' | 's3' | 'mirror' | 'team' | 'cache' | 'pin'
  /** Set if the commit was made by `add --as`, so that the Hub must not be asked about it. */
  isTeamOnly?: true
  /** The team's catalog entries for that commit. */
  entries: CatalogEntry[]
  /** The provisional entries of the members that are fetching that commit. */
  fetching: CatalogEntry[]
  /** Every file of that commit, if an entry of either kind lists them. */
  files?: RepoFile[]
}

export interface InquiryOptions {
  repo: string
  revision: string
  signal: AbortSignal
  onWarning(message: string): void
}

export interface RaceOptions {
  /** Whether the team is waited for a while after the origin has failed so. */
  mayTeamHelp(error: unknown): boolean
  isWanted?(answer: Resolution): boolean
}

/** Who answered first. If the team did, `failure` is the origin's error, where it had failed by then. */
type Raced<Answer> = { fromOrigin: Answer } | { fromTeam: Resolution; failure?: unknown }

/** How to ask an origin when the team has an older answer to fall back on. */
export function briefly(timeoutMs: number): { tries: number; timeoutMs: number } {
  return { tries: 1, timeoutMs: Math.min(timeoutMs, SECOND_OPINION_MS) }
}

/** Whether the error is about this member's route or rights, so that another member may fare better. */
export function isShutOut(error: unknown): boolean {
  return error instanceof TensorSwapError && (error.code === 'UNREACHABLE' || error.code === 'REFUSED')
}

function resolutionOf({ commit, resolvedAt, order }: Resolution): Resolution {
  return { commit, resolvedAt, order }
}

/** One resolving of a name. It must be closed. */
export class TeamInquiry {
  readonly #peer: TeamAccess
  readonly #options: InquiryOptions
  /** Undefined if there is no team. */
  readonly #watch: RepoWatch | undefined
  #found = NOTHING
  #fetching: CatalogEntry[] = []

  constructor(peer: TeamAccess, options: InquiryOptions) {
    this.#peer = peer
    this.#options = options
    this.#watch = peer.settings.secretFile === undefined ? undefined : peer.catalog.watch(options.repo)
  }

  get hasTeam(): boolean {
    return this.#watch !== undefined
  }

  /** The team's newest answer to where the revision leads. */
  get answer(): Resolution | undefined {
    const newest = newestAnswer([...this.#found.entries, ...this.#fetching], this.#options.revision)
    return newest && !this.#isOutdated(newest) ? resolutionOf(newest) : undefined
  }

  /** The answers that a new one from the origin must be ordered after. */
  get earlier(): Resolution[] {
    const { entries, ofAbsent } = this.#found
    const move = this.#peer.catalog.pins.lastMove(this.#options.repo, this.#options.revision)
    return [...entries, ofAbsent, move, this.#watch?.notices.at(0)].filter((each) => each !== undefined)
  }

  /** Whether the Hub has since been seen to give another commit, which no member need hold any more. */
  hasMovedFrom(answer: Resolution): boolean {
    return this.#peer.catalog.pins.hasMovedFrom(answer, this.#options.repo, this.#options.revision)
  }

  /** Tells the team if the answer moves the branch. It is good even if that fails. */
  async noteAnswer(answer: Resolution, known: Resolution[]): Promise<void> {
    const { repo, revision, onWarning } = this.#options
    await this.#peer.catalog.pins
      .noteAnswer(answer, known, repo, revision)
      .catch((error) => onWarning(`the team is not told that ${revision} of ${repo} has moved: ${messageOf(error)}`))
  }

  /** Asks the team once. */
  async look(): Promise<void> {
    const { repo, revision, signal, onWarning } = this.#options
    const { catalog, settings } = this.#peer
    const watch = this.#watch
    if (watch !== undefined) {
      const both = await Promise.all([catalog.lookUp(repo, revision, signal), watch.fetching(revision, signal)])
      this.#found = both[0]
      this.#fetching = both[1]
    } else if (catalog.pins.meaningOf(repo, revision).isTeamOnly) {
      // A daemon with no team has given the name itself.
      this.#found = await catalog.lookUp(repo, revision, signal)
    }
    if (this.#found.isRepoKnown || watch?.hasMembers || settings.peers.length === 0 || catalog.team) return
    const unlisted = this.#found.isTeamAway
      ? 'a peer that is named with --peer cannot be reached; check its address, and that it is running'
      : 'no named peer lists it under this --secret-file'
    const why = watch ? unlisted : 'there is no --secret-file to ask the named peers with'
    onWarning(`${repo} does not come from a team: ${why}`)
  }

  /** Takes in the fetches that have begun since the look. */
  async catchUp(): Promise<void> {
    const fetching = (await this.#watch?.fetching(this.#options.revision, this.#options.signal)) ?? []
    if (fetching.length > 0) this.#fetching = fetching
  }

  /** When the team heard that the revision leads to this commit, if it has. */
  async timeOf(commit: string): Promise<Resolution | undefined> {
    const newest = newestAnswer(await this.#entriesOf(commit), this.#options.revision)
    return newest && resolutionOf(newest)
  }

  async resolvedAs(resolution: Resolution, source: Resolved['source']): Promise<Resolved> {
    const { commit } = resolution
    const known = this.#fetching.filter((entry) => entry.commit === commit)
    const [entries, fetching = []] = await Promise.all([
      this.#entriesOf(commit),
      known.length > 0 ? known : this.#watch?.fetching(commit, this.#options.signal),
    ])
    const listed = entries.at(0) ?? fetching.at(0)
    return { resolution, source, entries, fetching, files: listed && listingOf(listed) }
  }

  /** Asks the origin, and gives that up as soon as some member lists an answer. */
  async race<Answer>(ask: (signal: AbortSignal) => Promise<Answer>, options: RaceOptions): Promise<Raced<Answer>> {
    const { revision, signal } = this.#options
    const watch = this.#watch
    if (watch === undefined) return { fromOrigin: await ask(signal) }
    const done = new AbortController()
    const either = AbortSignal.any([signal, done.signal])
    const isWanted = (entry: CatalogEntry): boolean => !this.#isOutdated(entry) && (options.isWanted?.(entry) ?? true)
    const listed = watch.next(revision, either, isWanted).then((entries) => ({ fromTeam: this.#take(entries) }))
    try {
      return await Promise.race([ask(either).then((fromOrigin) => ({ fromOrigin })), listed])
    } catch (failure) {
      throwIfAborted(signal)
      const late = watch.hasMembers && options.mayTeamHelp(failure) && (await upTo(TEAM_GRACE_MS, signal, listed))
      if (!late) throw failure
      return { ...late, failure }
    } finally {
      done.abort()
    }
  }

  close(): void {
    this.#watch?.close()
  }

  /** A branch does not go back to an older commit merely because the holder of the newer one is away. */
  #isOutdated(answer: Resolution): boolean {
    const { ofAbsent } = this.#found
    return ofAbsent !== undefined && ofAbsent.commit !== answer.commit && newestFirst(ofAbsent, answer) < 0
  }

  #take(entries: CatalogEntry[]): Resolution {
    if (entries[0].isProvisional) this.#fetching = entries
    else this.#found = { ...NOTHING, entries, isRepoKnown: true }
    return this.answer as Resolution
  }

  async #entriesOf(commit: string): Promise<CatalogEntry[]> {
    const { entries, isRepoKnown } = this.#found
    if (commit === entries[0]?.commit || !isRepoKnown) return entries
    return (await this.#peer.catalog.lookUp(this.#options.repo, commit, this.#options.signal)).entries
  }
}
