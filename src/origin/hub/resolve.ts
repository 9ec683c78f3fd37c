// Decides which commit an hf:// name means, from the answers of the Hub, the team and the cache.
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { isHex } from '../../team/catalog-entry.js'
import { newestFirst, type Resolution, resolutionAfter } from '../../team/resolution.js'
import { briefly, isShutOut, type Resolved, type TeamAccess, TeamInquiry } from '../team-inquiry.js'
import type { RepoCache } from './cache/repo-cache.js'
import { askRevision, type HubAnswer } from './repo.js'
import { type RepoAccess, TransientError } from './request.js'

export type { Resolved, TeamAccess }

/** For this long after a member has asked the Hub, the team uses that member's answer for a branch or tag. */
const BELIEVED_MS = 3_600_000

export function isRecent({ resolvedAt }: Resolution, revision: string): boolean {
  return isHex(revision, 40) || Math.abs(Date.now() - resolvedAt) < BELIEVED_MS
}

/** What the cache says that the revision means, if it has any file of that commit. */
async function cachedResolution(team: TeamInquiry, cache: RepoCache): Promise<Resolution | undefined> {
  const ref = await cache.ref.read()
  if (ref === undefined || (await cache.paths(ref.commit)).length === 0) return undefined
  // huggingface_hub does not record when it asked, but the team may have the same answer with a time.
  return ref.order === undefined ? ((await team.timeOf(ref.commit)) ?? ref) : ref
}

/** Without a listing, the cache can serve only a caller who names each file. */
async function hasListing(cache: RepoCache, commit: string): Promise<boolean> {
  return ((await cache.listing('own', commit)) ?? (await cache.listing('python', commit))) !== undefined
}

async function resolveWith(
  team: TeamInquiry,
  access: RepoAccess,
  cache: RepoCache,
  refresh: boolean,
): Promise<Resolved> {
  const { repo, revision, environment } = access
  const cached = await cachedResolution(team, cache)
  const teamAnswer = team.answer
  const known = [teamAnswer, cached].filter((each) => each !== undefined).sort(newestFirst)
  const earlier = [...known, ...team.earlier]
  const isBelieved = (answer: Resolution): boolean => isRecent(answer, revision) && !team.hasMovedFrom(answer)
  const fromHub = async ({ fromMirror, isPinned, ...answer }: HubAnswer): Promise<Resolved> => {
    if (isPinned) return team.resolvedAs({ commit: answer.commit, resolvedAt: 0 }, 'pin')
    const resolution = fromMirror ?? resolutionAfter(earlier, answer)
    await team.noteAnswer(resolution, known)
    return team.resolvedAs(resolution, fromMirror === undefined ? 'hub' : 'mirror')
  }
  const mayTeamHelp = (error: unknown): boolean => environment.isOffline || isShutOut(error)
  if (refresh) return fromHub(await askRevision(access))
  if (known.length === 0) {
    const first = await team.race((signal) => askRevision({ ...access, signal }), { mayTeamHelp })
    // What the team has come to list may be an old answer, so it is weighed like any other.
    return 'fromOrigin' in first ? fromHub(first.fromOrigin) : resolveWith(team, access, cache, refresh)
  }

  const [newest] = known
  const source = newest.commit === teamAnswer?.commit ? 'team' : 'cache'
  // The cache's answer is of unknown age, so only the Hub can tell whether the team's is the newer.
  const rival = cached?.resolvedAt === 0 && cached.commit !== newest.commit ? cached.commit : undefined
  if (source === 'team' && isBelieved(newest) && rival === undefined) return team.resolvedAs(newest, source)

  const doubt = rival === undefined ? '' : `; for the cache's, which may be newer, name hf://${repo}@${rival}`
  const instead = `taking commit ${newest.commit}, which the ${source} has${doubt}`
  const isWorthWaiting = team.hasTeam && teamAnswer === undefined && !(await hasListing(cache, newest.commit))
  if (environment.isOffline && !isWorthWaiting) {
    if (rival !== undefined) access.onWarning(`HF_HUB_OFFLINE is set; ${instead}`)
    return team.resolvedAs(newest, source)
  }
  // The Hub is asked only briefly, since there is an older answer to fall back on.
  const patience = teamAnswer === undefined ? { tries: 2 } : briefly(access.timeoutMs)
  const second = await team
    .race((signal) => askRevision({ ...access, ...patience, signal }), {
      mayTeamHelp: (error) => isWorthWaiting && mayTeamHelp(error),
      isWanted: (answer) => isBelieved(answer) && newestFirst(answer, newest) < 0,
    })
    .catch((error): undefined => {
      throwIfAborted(access.signal)
      if (environment.isOffline) return
      // Where the team has an answer, even a refusal is only a warning, since a member may have no access of its own.
      if (teamAnswer === undefined && !(error instanceof TransientError)) throw error
      access.onWarning(`${messageOf(error)}; ${instead}`)
    })
  if (second === undefined) return team.resolvedAs(newest, source)
  if ('fromTeam' in second) return resolveWith(team, access, cache, refresh)
  const { fromMirror, isPinned } = second.fromOrigin
  const isOutdated = fromMirror !== undefined && !isPinned && newestFirst(newest, fromMirror) < 0
  return isOutdated ? team.resolvedAs(newest, source) : fromHub(second.fromOrigin)
}

/** The answer that a pin or a given name dictates. Undefined if the revision has neither. */
async function resolvePinned(
  { catalog: { pins } }: TeamAccess,
  team: TeamInquiry,
  access: RepoAccess,
  refresh: boolean,
): Promise<Resolved | undefined> {
  const { repo, revision, onWarning } = access
  const { pinned, isTeamOnly } = pins.meaningOf(repo, revision)
  if (pinned === undefined && !isTeamOnly) return undefined
  const name = `hf://${repo}@${revision}`
  const despite = refresh ? ', also with --refresh' : ''
  if (pins.get('pin', repo, revision) !== undefined)
    onWarning(`${name} is pinned to commit ${pinned} for the team, whatever the Hub says${despite}`)
  else if (refresh) onWarning(`${name} was named with add --as, so the Hub is not asked${despite}`)
  return { ...(await team.resolvedAs({ commit: pinned ?? revision, resolvedAt: 0 }, 'pin')), isTeamOnly }
}

/**
 * A pin comes before all else. Without one, `refresh` has only the Hub's answer count, though the team's entries of that
 * commit are still given.
 */
export async function resolveRevision(
  peer: TeamAccess,
  access: RepoAccess,
  cache: RepoCache,
  { refresh = false }: { refresh?: boolean } = {},
): Promise<Resolved> {
  const team = new TeamInquiry(peer, access)
  try {
    await team.look()
    const pinned = await resolvePinned(peer, team, access, refresh)
    if (pinned !== undefined) {
      // The ref may be moved only from what it has been seen to hold.
      await cache.ref.read()
      return pinned
    }
    if (refresh && access.environment.isOffline) {
      const problem = `${access.repo} cannot be refreshed, since HF_HUB_OFFLINE is set`
      throw new TensorSwapError('UNREACHABLE', `${problem}; unset that, or leave out --refresh`)
    }
    const resolved = await resolveWith(team, access, cache, refresh)
    // A pin may have come while the Hub was being asked.
    return (await resolvePinned(peer, team, access, refresh)) ?? resolved
  } finally {
    team.close()
  }
}
