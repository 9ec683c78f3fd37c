// Which commit an hf:// name means, by the word of the Hub, the team or the cache.
import { messageOf, throwIfAborted } from '../errors.js'
import type { LocalPeer } from '../peer/peer.js'
import { answersTo, type CatalogEntry, isHex, type LookUp } from '../team/catalog-entry.js'
import { newestFirst, type Resolution, resolutionAfter } from '../team/resolution.js'
import type { RepoCache } from './hub/cache.js'
import { askRevision, type HubAnswer } from './hub/repo.js'
import { type HubCall, Setback } from './hub/request.js'

/** For this long after a member asked the Hub, the team takes its word for where a branch or tag leads. */
const BELIEVED_MS = 3_600_000
/** How long the Hub is given to answer when the team has an older answer. */
const SECOND_OPINION_MS = 5000

export interface Resolved {
  resolution: Resolution
  /** Who has just said so. A `mirror` is an endpoint that only repeats what its team was told. */
  source: 'hub' | 'mirror' | 'team' | 'cache'
  /** The team's, of that commit. */
  entries: CatalogEntry[]
}

async function lookUpInTeam(peer: LocalPeer, { repo, revision, signal, onWarning }: HubCall): Promise<LookUp> {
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

function newestAnswer(entries: CatalogEntry[], revision: string): Resolution | undefined {
  const [newest] = entries.filter((entry) => answersTo(entry, revision)).sort(newestFirst)
  return newest && { commit: newest.commit, resolvedAt: newest.resolvedAt, order: newest.order }
}

/** Asks briefly, since there is another answer to fall back on. A team's member may have no access of its own. */
async function secondOpinion(call: HubCall, hasTeams: boolean, instead: string): Promise<HubAnswer | undefined> {
  const patience = hasTeams ? { tries: 1, timeoutMs: Math.min(call.timeoutMs, SECOND_OPINION_MS) } : { tries: 2 }
  try {
    return await askRevision({ ...call, ...patience })
  } catch (error) {
    throwIfAborted(call.signal)
    if (!hasTeams && !(error instanceof Setback)) throw error
    call.onWarning(`${messageOf(error)}; ${instead}`)
    return undefined
  }
}

export async function resolveName(peer: LocalPeer, call: HubCall, cache: RepoCache): Promise<Resolved> {
  const { repo, revision, signal, environment } = call
  const found = await lookUpInTeam(peer, call)
  const teams = newestAnswer(found.entries, revision)
  const entriesOf = async (commit: string): Promise<CatalogEntry[]> => {
    if (commit === teams?.commit || !found.isRepoKnown) return found.entries
    return (await peer.catalog.lookUp(repo, commit, signal)).entries
  }
  const taking = async (resolution: Resolution, source: Resolved['source']): Promise<Resolved> => ({
    resolution,
    source,
    entries: await entriesOf(resolution.commit),
  })

  const ref = await cache.ref.read()
  let cached = ref !== undefined && (await cache.paths(ref.commit)).length > 0 ? ref : undefined
  // Python does not record when it asked, but the team may know the same answer.
  if (cached !== undefined && cached.order === undefined)
    cached = newestAnswer(await entriesOf(cached.commit), revision) ?? cached
  const known = [teams, cached].filter((each) => each !== undefined).sort(newestFirst)
  const earlier = found.ofAbsent === undefined ? known : [...known, found.ofAbsent]
  const asTold = ({ relayed, ...answer }: HubAnswer): Promise<Resolved> =>
    relayed === undefined ? taking(resolutionAfter(earlier, answer), 'hub') : taking(relayed, 'mirror')
  if (known.length === 0) return asTold(await askRevision(call))

  const [newest] = known
  const source = newest.commit === teams?.commit ? 'team' : 'cache'
  // The cache's answer is of unknown age, so only the Hub can tell whether the team's is the newer.
  const rival = cached?.resolvedAt === 0 && cached.commit !== newest.commit ? cached.commit : undefined
  const isRecent = isHex(revision, 40) || Math.abs(Date.now() - newest.resolvedAt) < BELIEVED_MS
  if (source === 'team' && isRecent && rival === undefined) return taking(newest, source)

  const doubt = rival === undefined ? '' : `; for the cache's, which may be newer, name hf://${repo}@${rival}`
  const instead = `taking commit ${newest.commit}, which the ${source} has${doubt}`
  if (environment.isOffline && rival !== undefined) call.onWarning(`HF_HUB_OFFLINE is set; ${instead}`)
  const answer = environment.isOffline ? undefined : await secondOpinion(call, teams !== undefined, instead)
  const isOutdated = answer?.relayed !== undefined && newestFirst(newest, answer.relayed) < 0
  return answer === undefined || isOutdated ? taking(newest, source) : asTold(answer)
}
