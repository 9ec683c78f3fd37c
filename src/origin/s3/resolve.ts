// Decides which listing an s3:// name means. A prefix can be overwritten and a listing is cheap, so S3 is always asked.
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { RepoFile } from '../../team/catalog-entry.js'
import { upTo } from '../../team/repo-watch.js'
import { type Resolution, resolutionAfter } from '../../team/resolution.js'
import { briefly, isShutOut, type Resolved, type TeamAccess, TeamInquiry } from '../team-inquiry.js'
import type { S3Listing, S3Options, S3Origin } from './origin.js'

export interface PrefixOptions extends S3Options {
  /** The name in its one spelling, `s3://bucket/prefix`. */
  repo: string
  /** Fail where S3 does not answer, and do not take the team's answer. */
  refresh?: boolean
  /** The listing to take, also if the prefix has changed since. */
  resolved?: Resolution
  isWanted(path: string): boolean
}

/** How long the member that has named a listing may take to offer it. */
const LISTED_WITHIN_MS = 5000

type ResolvedPrefix = Resolved & { files: RepoFile[] }

async function resolveWith(team: TeamInquiry, origin: S3Origin, options: PrefixOptions): Promise<ResolvedPrefix> {
  const { repo, refresh, isWanted, signal, timeoutMs, onWarning } = options
  const fromS3 = async ({ files, ...answer }: S3Listing): Promise<ResolvedPrefix> => ({
    ...(await team.resolvedAs(resolutionAfter(team.earlier, answer), 's3')),
    files,
  })
  const fromTeam = async (answer: Resolution, failure: unknown): Promise<ResolvedPrefix> => {
    const { files, ...resolved } = await team.resolvedAs(answer, 'team')
    if (files === undefined) throw failure
    const listedAt = new Date(answer.resolvedAt).toISOString()
    onWarning(`${messageOf(failure)}; taking ${repo} as a member of the team listed it at ${listedAt}`)
    return { ...resolved, files }
  }
  // It is not yet known whether the team has an answer to fall back on, so the first try is brief.
  const mayFallBack = team.hasTeam && !refresh
  const listing = origin.list(isWanted, { signal, ...(mayFallBack ? briefly(timeoutMs) : { timeoutMs }) })
  const tried = listing.catch((failure: unknown) => {
    if (!mayFallBack || !isShutOut(failure)) throw failure
    return { failure }
  })
  const [first] = await Promise.all([tried, team.look()])
  throwIfAborted(signal)
  if (!('failure' in first)) return fromS3(first)
  const { failure } = first
  await team.catchUp()
  if (team.answer !== undefined) return fromTeam(team.answer, failure)

  const isRefused = failure instanceof TensorSwapError && failure.code === 'REFUSED'
  const askAgain = (signal: AbortSignal): Promise<S3Listing> =>
    isRefused ? Promise.reject(failure) : origin.list(isWanted, { signal, timeoutMs })
  const second = await team.race(askAgain, { mayTeamHelp: isShutOut })
  return 'fromOrigin' in second ? fromS3(second.fromOrigin) : fromTeam(second.fromTeam, second.failure ?? failure)
}

/** S3 lists only what a prefix has now, so any other listing must come from a member that holds or fetches it. */
async function fromMember(
  peer: TeamAccess,
  team: TeamInquiry,
  wanted: Resolution,
  { repo, signal }: PrefixOptions,
): Promise<ResolvedPrefix> {
  const done = new AbortController()
  const listed = peer.catalog.waitForEntry(repo, wanted.commit, AbortSignal.any([signal, done.signal]))
  await upTo(LISTED_WITHIN_MS, signal, listed).finally(() => done.abort())
  await team.look()
  const { files, ...resolved } = await team.resolvedAs(wanted, 'team')
  if (files !== undefined) return { ...resolved, files }
  const problem = `${repo} has changed since it was ordered, and no member that can be asked holds that version`
  throw new TensorSwapError('NOT_FOUND', `${problem}; give the order again`)
}

/** The team's newest answer is used only if S3 cannot be reached, or refuses this member. */
export async function resolvePrefix(
  peer: TeamAccess,
  origin: S3Origin,
  options: PrefixOptions,
): Promise<ResolvedPrefix> {
  const done = new AbortController()
  const signal = AbortSignal.any([options.signal, done.signal])
  const team = new TeamInquiry(peer, { ...options, signal, revision: 'main' })
  try {
    const found = await resolveWith(team, origin, { ...options, signal })
    const { resolved = found.resolution } = options
    return resolved.commit === found.resolution.commit ? found : await fromMember(peer, team, resolved, options)
  } catch (error) {
    // Whichever of S3 and the team is still being asked is given up.
    done.abort()
    throw error
  } finally {
    team.close()
  }
}
