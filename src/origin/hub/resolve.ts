// Decides which commit an hf:// name means, from the answers of the Hub, the team and the cache.
import { messageOf, throwIfAborted } from '../../errors.js'
import type { TeamCatalog } from '../../team/catalog.js'
import {
  type CatalogEntry,
  isHex,
  type LookUp,
  listingOf,
  newestAnswer,
  type RepoFile,
} from '../../team/catalog-entry.js'
import { newestFirst, type Resolution, resolutionAfter } from '../../team/resolution.js'
import type { RepoCache } from './cache/repo-cache.js'
import { askRevision, type HubAnswer } from './repo.js'
import { type RepoAccess, TransientError } from './request.js'

/** For this long after a member has asked the Hub, the team uses that member's answer for a branch or tag. */
const BELIEVED_MS = 3_600_000
/** How long the Hub is given to answer when the team has an older answer. */
const SECOND_OPINION_MS = 5000

/** What is needed to ask the team about a repo. */
export interface TeamAccess {
  catalog: TeamCatalog
  settings: { secretFile: string | undefined; peers: readonly unknown[] }
}

export interface Resolved {
  resolution: Resolution
  /** Where the answer came from. A `mirror` is an endpoint that repeats what the Hub once told its team. */
  source: 'hub' | 's3' | 'mirror' | 'team' | 'cache'
  /** The team's catalog entries for that commit. */
  entries: CatalogEntry[]
  /** The provisional entries of the members that are fetching that commit. */
  fetching: CatalogEntry[]
  /** Every file of that commit, if an entry of either kind lists them. */
  files?: RepoFile[]
}

async function lookUpInTeam(peer: TeamAccess, { repo, revision, signal, onWarning }: RepoAccess): Promise<LookUp> {
  const hasTeam = peer.settings.secretFile !== undefined
  const nothing = { entries: [], isRepoKnown: false, isTeamAway: false }
  const found = hasTeam ? await peer.catalog.lookUp(repo, revision, signal) : nothing
  if (!found.isRepoKnown && peer.settings.peers.length > 0 && !peer.catalog.team) {
    const why = hasTeam
      ? 'no named peer lists it under this --secret-file'
      : 'there is no --secret-file to ask the named peers with'
    onWarning(`${repo} does not come from a team: ${why}`)
  }
  return found
}

function newestResolution(entries: CatalogEntry[], revision: string): Resolution | undefined {
  const newest = newestAnswer(entries, revision)
  return newest && { commit: newest.commit, resolvedAt: newest.resolvedAt, order: newest.order }
}

/**
 * Asks the Hub briefly, since there is an older answer to fall back on. If that is the team's, even a refusal is only a
 * warning, because a member may have no access to the Hub of its own.
 */
async function secondOpinion(
  access: RepoAccess,
  hasTeamAnswer: boolean,
  instead: string,
): Promise<HubAnswer | undefined> {
  const patience = hasTeamAnswer ? { tries: 1, timeoutMs: Math.min(access.timeoutMs, SECOND_OPINION_MS) } : { tries: 2 }
  try {
    return await askRevision({ ...access, ...patience })
  } catch (error) {
    throwIfAborted(access.signal)
    if (!hasTeamAnswer && !(error instanceof TransientError)) throw error
    access.onWarning(`${messageOf(error)}; ${instead}`)
    return undefined
  }
}

export async function resolveRevision(
  peer: TeamAccess,
  access: RepoAccess,
  cache: RepoCache,
  { refresh = false }: { refresh?: boolean } = {},
): Promise<Resolved> {
  const { repo, revision, signal, environment } = access
  const found = await lookUpInTeam(peer, access)
  const teamAnswer = newestResolution(found.entries, revision)
  const entriesOf = async (commit: string): Promise<CatalogEntry[]> => {
    if (commit === teamAnswer?.commit || !found.isRepoKnown) return found.entries
    return (await peer.catalog.lookUp(repo, commit, signal)).entries
  }
  const resolvedAs = async (resolution: Resolution, source: Resolved['source']): Promise<Resolved> => {
    const entries = await entriesOf(resolution.commit)
    return { resolution, source, entries, fetching: [], files: entries[0] && listingOf(entries[0]) }
  }

  const ref = await cache.ref.read()
  let cached = ref !== undefined && (await cache.paths(ref.commit)).length > 0 ? ref : undefined
  // huggingface_hub does not record when it asked, but the team may have the same answer with a time.
  if (cached !== undefined && cached.order === undefined)
    cached = newestResolution(await entriesOf(cached.commit), revision) ?? cached
  const known = [teamAnswer, cached].filter((each) => each !== undefined).sort(newestFirst)
  const earlier = found.ofAbsent === undefined ? known : [...known, found.ofAbsent]
  const fromHub = ({ fromMirror, ...answer }: HubAnswer): Promise<Resolved> =>
    fromMirror === undefined ? resolvedAs(resolutionAfter(earlier, answer), 'hub') : resolvedAs(fromMirror, 'mirror')
  if (known.length === 0 || refresh) return fromHub(await askRevision(access))

  const [newest] = known
  const source = newest.commit === teamAnswer?.commit ? 'team' : 'cache'
  // The cache's answer is of unknown age, so only the Hub can tell whether the team's is the newer.
  const rival = cached?.resolvedAt === 0 && cached.commit !== newest.commit ? cached.commit : undefined
  const isRecent = isHex(revision, 40) || Math.abs(Date.now() - newest.resolvedAt) < BELIEVED_MS
  if (source === 'team' && isRecent && rival === undefined) return resolvedAs(newest, source)

  const doubt = rival === undefined ? '' : `; for the cache's, which may be newer, name hf://${repo}@${rival}`
  const instead = `taking commit ${newest.commit}, which the ${source} has${doubt}`
  if (environment.isOffline && rival !== undefined) access.onWarning(`HF_HUB_OFFLINE is set; ${instead}`)
  const answer = environment.isOffline ? undefined : await secondOpinion(access, teamAnswer !== undefined, instead)
  const isOutdated = answer?.fromMirror !== undefined && newestFirst(newest, answer.fromMirror) < 0
  return answer === undefined || isOutdated ? resolvedAs(newest, source) : fromHub(answer)
}
