// Tells which commit a client's repo and revision mean, and which files that has. A client asks this for every file.
import { LRUCache } from 'lru-cache'
import { messageOf } from '../../errors.js'
import {
  type CatalogEntry,
  isCommitsName,
  isHex,
  type LookUp,
  listingOf,
  newestAnswer,
  type RepoCard,
  type RepoFile,
  repoKey,
} from '../../team/catalog-entry.js'
import { newestFirst, type Resolution } from '../../team/resolution.js'
import { RepoCache } from '../hub/cache/repo-cache.js'
import { askRevision, filesAt } from '../hub/repo.js'
import type { RepoFacts } from '../hub/request.js'
import { isRecent, resolveRevision } from '../hub/resolve.js'
import { briefly } from '../team-inquiry.js'
import { type HubAccess, nameOf } from './hub-access.js'
import { NotServed } from './not-served.js'
import type { PullingPeer } from './transfer.js'

/** How long the team's answer is reused while a member is away, which costs each look-up seconds. */
const REUSE_MS = 15_000
/** A look-up takes time for every file of the repo, so without reuse a download would take time by their square. */
const LARGE_REPO = { files: 250, reuseMsPerFile: 1 }
/** When the Hub has not confirmed an old answer, it is asked again after this long, and no client waits for that. */
const ASK_AGAIN_MS = 60_000
/** Clients ask several times for a repo that does not exist, and the Hub counts each request. */
const REFUSAL_LASTS_MS = 5000
const MAX_REMEMBERED_FILES = 250_000

/** A name that has led to a commit. */
export interface RepoName extends Omit<Resolution, 'commit'> {
  repo: string
  /** Undefined if the commit itself was asked for. */
  ref?: string
}

/** One commit of a repo. */
export interface FoundRepo extends Resolution {
  /** Its real name. */
  repo: string
  /** The name that the client has used, and so that of the client's folder in the Hub cache. */
  askedAs: string
  /** The whole listing. It is the same array for as long as it is remembered. */
  files: RepoFile[]
  card?: RepoCard
  /** The team's entries of that commit. */
  entries: CatalogEntry[]
  /** Why the Hub is not asked for a file that the team lacks. */
  whyNoHub?: 'off' | 'gated' | 'team-only'
}

type Listed = Resolution & Pick<FoundRepo, 'files' | 'card'>

interface Answer extends Listed {
  repo: string
  revision: string
  isGated: boolean
  /** On the clock of `performance.now()`. */
  askedAt: number
  /** Unset if it is an old answer, taken because the Hub gave none. */
  isConfirmed: boolean
}

const keyOf = (repo: string, revision: string): string => `${repoKey(repo)}@${revision}`

export class RepoFinder {
  readonly #peer: PullingPeer
  readonly #hub: HubAccess
  readonly #signal: AbortSignal
  readonly #ofTeam = new Map<string, { lookUp: Promise<LookUp>; version: number }>()
  readonly #asking = new Map<string, Promise<Answer>>()
  readonly #answers = new LRUCache<string, Answer>({
    maxSize: MAX_REMEMBERED_FILES,
    sizeCalculation: ({ files }) => 100 + files.length,
  })
  readonly #listings = new WeakMap<CatalogEntry, RepoFile[]>()

  constructor(peer: PullingPeer, hub: HubAccess, signal: AbortSignal) {
    this.#peer = peer
    this.#hub = hub
    this.#signal = signal
  }

  /** An old name leads to the repo's real one, so that both share one pull. */
  async find(repo: string, revision: string): Promise<FoundRepo> {
    const found = await this.#find(repo, revision)
    const real = found.card?.id
    if (real === undefined || repoKey(real) === repoKey(repo)) return found
    // A member has added it under the old name, and its files would be fetched again under the real one.
    if (found.entries.some(({ isPulled }) => !isPulled)) return found
    const { pinned = revision } = this.#peer.catalog.pins.meaningOf(repo, revision)
    return { ...(await this.#find(real, pinned)), askedAs: repo }
  }

  /** Asks the team anew, unless a look-up is under way or is worth reusing. */
  askTeam(repo: string, revision: string): Promise<LookUp> {
    const { catalog } = this.#peer
    const key = keyOf(repo, revision)
    const known = this.#ofTeam.get(key)
    if (known?.version === catalog.version) return known.lookUp
    const asked = { version: catalog.version, lookUp: catalog.lookUp(repo, revision, AbortSignal.any([this.#signal])) }
    const forget = (): unknown => this.#ofTeam.get(key) === asked && this.#ofTeam.delete(key)
    this.#ofTeam.set(key, asked)
    asked.lookUp.then(({ entries, isTeamAway }) => {
      const count = entries.at(0)?.files.length ?? 0
      if (isTeamAway && (count > 0 || this.#hub.mayPull)) setTimeout(forget, REUSE_MS).unref()
      else if (count <= LARGE_REPO.files) forget()
      else setTimeout(forget, Math.min(REUSE_MS, count * LARGE_REPO.reuseMsPerFile)).unref()
    }, forget)
    return asked.lookUp
  }

  /** The names that are known to have led to the commit. A client names its branch once, and then only the commit. */
  namesOf({ repo, askedAs, commit, entries, resolvedAt, order, whyNoHub }: FoundRepo): RepoName[] {
    // A name that was given with `add --as` is a team record, and must end with that.
    if (whyNoHub === 'team-only') return [{ repo, resolvedAt, order }]
    const ofTeam = entries.flatMap(({ repo, refs, resolvedAt, order }) =>
      refs.map((ref) => ({ repo, ref, resolvedAt, order })),
    )
    const spellings = new Set([repoKey(repo), repoKey(askedAs)])
    const ofHub = [...this.#answers.values()]
      .filter((answer) => answer.commit === commit && spellings.has(repoKey(answer.repo)))
      .filter(({ revision }) => !isCommitsName(revision, commit))
      .map(({ repo, revision: ref, resolvedAt, order }) => ({ repo, ref, resolvedAt, order }))
    return [...ofTeam, ...ofHub, { repo, resolvedAt, order }, { repo: askedAs, resolvedAt, order }]
  }

  async #find(repo: string, given: string): Promise<FoundRepo> {
    const team = await this.askTeam(nameOf(repo).repo, given)
    const revision = team.pinned ?? given
    const entry = newestAnswer(team.entries, revision) ?? team.entries.at(0)
    if (!this.#hub.mayPull || team.isTeamOnly) {
      if (entry === undefined) throw notInTeam(repo, revision, team)
      return { ...this.#fromEntry(entry, team.entries, repo), whyNoHub: team.isTeamOnly ? 'team-only' : 'off' }
    }
    const remembered = this.#remembered(repo, revision)
    const isTeamsNewest = entry && (remembered === undefined || newestFirst(entry, remembered) <= 0)
    if (
      isTeamsNewest &&
      (this.#isBelieved(entry, repo, revision) || isCommitsName(revision, entry.commit) || remembered)
    )
      return this.#withAccess(this.#fromEntry(entry, team.entries, repo))
    const { commit, resolvedAt, order, files, card, isGated } =
      remembered ?? (await this.#ask(repo, revision, entry && this.#fromEntry(entry, team.entries, repo)))
    const isListed = entry?.commit === commit
    const { entries } = isListed || (remembered && !team.isRepoKnown) ? team : await this.askTeam(repo, commit)
    if (isGated && entries.length === 0 && !this.#hub.mayUseToken(repo)) throw this.#hub.gated(repo)
    const spelled = card?.id !== undefined && repoKey(card.id) === repoKey(repo) ? card.id : repo
    return this.#withAccess({ repo: spelled, askedAs: repo, commit, resolvedAt, order, files, card, entries })
  }

  #withAccess(found: FoundRepo): FoundRepo {
    const isGated = this.#answers.get(keyOf(found.repo, found.commit))?.isGated
    return isGated && !this.#hub.mayUseToken(found.repo) ? { ...found, whyNoHub: 'gated' } : found
  }

  #fromEntry(entry: CatalogEntry, entries: CatalogEntry[], askedAs: string): FoundRepo {
    const { repo, commit, resolvedAt, order } = entry
    const files = this.#listings.get(entry) ?? listingOf(entry)
    this.#listings.set(entry, files)
    const card = entry.card ?? entries.find((each) => each.card !== undefined)?.card
    return { repo, askedAs, commit, resolvedAt, order, files, card, entries }
  }

  #isBelieved(answer: Resolution, repo: string, revision: string): boolean {
    return isRecent(answer, revision) && !this.#peer.catalog.pins.hasMovedFrom(answer, repo, revision)
  }

  /** Undefined if the Hub has to be asked first. */
  #remembered(repo: string, revision: string): Answer | undefined {
    const answer = this.#answers.get(keyOf(repo, revision))
    if (answer === undefined || this.#isBelieved(answer, repo, revision)) return answer
    if (answer.isConfirmed && this.#peer.catalog.pins.hasMovedFrom(answer, repo, revision)) return undefined
    if (performance.now() - answer.askedAt < ASK_AGAIN_MS) return answer
    if (answer.isConfirmed) return undefined
    answer.askedAt = performance.now()
    void this.#ask(repo, revision, answer)
    return answer
  }

  /** With an `older` answer to fall back on, the Hub is asked only briefly, and this does not reject. */
  #ask(repo: string, revision: string, older?: Listed): Promise<Answer> {
    const key = keyOf(repo, revision)
    const running = this.#asking.get(key)
    const asking = running ?? this.#share(key, this.#resolve(repo, revision, older !== undefined), repo)
    if (older === undefined) return asking
    return asking.catch((error) => {
      const { commit, resolvedAt, order, files, card } = older
      const kept = { repo, revision, commit, resolvedAt, order, files, card, askedAt: performance.now() }
      const answer = { isGated: false, ...kept, isConfirmed: false }
      if (running === undefined && !this.#signal.aborted)
        this.#peer.settings.onWarning(`${messageOf(error)}; taking commit ${commit}, which the team has`)
      this.#answers.set(key, answer)
      return answer
    })
  }

  #share(key: string, resolving: Promise<Answer>, repo: string): Promise<Answer> {
    const asking = resolving.catch((error) => Promise.reject(this.#hub.explain(error, repo)))
    const forget = (): unknown => this.#asking.delete(key)
    this.#asking.set(key, asking)
    asking.then(forget, (error) =>
      error instanceof NotServed ? setTimeout(forget, REFUSAL_LASTS_MS).unref() : forget(),
    )
    return asking
  }

  async #resolve(repo: string, revision: string, isBrief: boolean): Promise<Answer> {
    let told: RepoFacts | undefined
    const onFacts = (facts: RepoFacts): void => {
      told = facts
    }
    const patient = this.#hub.to(repo, revision)
    const access = { ...patient, ...(isBrief && briefly(patient.timeoutMs)), onFacts }
    try {
      const resolved = await resolveRevision(this.#peer, access, new RepoCache(access, this.#peer.settings.home))
      const { resolution, entries, fetching, source } = resolved
      const { commit } = resolution
      const earlier = this.#answers.get(keyOf(repo, commit))
      const listed = resolved.files ?? earlier?.files
      if (listed === undefined && told?.commit !== commit) await askRevision({ ...access, revision: commit })
      const fresh = told?.commit === commit ? told : undefined
      const card = fresh?.card ?? earlier?.card ?? [...entries, ...fetching].find((each) => each.card)?.card
      const isGated = fresh?.isGated ?? earlier?.isGated ?? false
      const files = listed ?? (await filesAt(access, commit))
      const isConfirmed = source === 'hub' || this.#isBelieved(resolution, repo, revision)
      const answer = { ...resolution, repo, revision, files, card, isGated, askedAt: performance.now(), isConfirmed }
      // A pin that has come meanwhile says nothing of where the branch leads at the Hub.
      if (this.#peer.catalog.pins.meaningOf(repo, revision).pinned === undefined)
        this.#answers.set(keyOf(repo, revision), answer)
      if (!isHex(revision, 40)) this.#answers.set(keyOf(repo, commit), { ...answer, revision: commit })
      return answer
    } finally {
      access.environment.network.closeIdle()
    }
  }
}

function notInTeam(repo: string, revision: string, { isTeamAway, isRepoKnown, isTeamOnly, pinned }: LookUp): NotServed {
  if (isTeamAway || isTeamOnly)
    return new NotServed('team-away', `no member that can be asked holds ${repo} at ${revision}, and some are away`)
  const advice = `run: tensorswap add hf://${repo}@${revision}, or start the daemon with --hub-pull`
  if (pinned !== undefined)
    return new NotServed('no-revision', `the team has pinned ${repo} to ${pinned}, which no member holds; ${advice}`)
  if (isRepoKnown) return new NotServed('no-revision', `the team does not hold ${repo} at ${revision}; ${advice}`)
  return new NotServed('no-repo', `the team does not hold ${repo}; ${advice}`)
}
