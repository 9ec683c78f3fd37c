// Resolves an hf:// name to the files of one commit, which are kept in the Hub cache.
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../../errors.js'
import { literalOf, pathFilter } from '../../store/glob.js'
import type { Home } from '../../store/home/home.js'
import { cardOf, isHex, type RepoFile } from '../../team/catalog-entry.js'
import type { Stored, Version } from '../fetch/version.js'
import { exactly, type PickOptions, pickFiles, spelledPaths } from '../pick.js'
import { isShutOut, TeamInquiry } from '../team-inquiry.js'
import { publicOnly } from './anonymous.js'
import { RepoCache } from './cache/repo-cache.js'
import { hubEnvironment } from './environment.js'
import { parseHubName } from './name.js'
import { HubReader } from './reader.js'
import { filesAt } from './repo.js'
import { notInCache, type RepoAccess, type RepoFacts, withoutCredentials } from './request.js'
import { type Resolved, resolveRevision, type TeamAccess } from './resolve.js'
import { noHolder, refusingReader, refusingStore } from './team-only.js'

/** What a daemon's add is about to put in the Hub cache. */
export interface AddedFiles {
  repo: string
  commit: string
  picked: RepoFile[]
  snapshot: string
}

export interface HubVersionOptions extends PickOptions, Pick<RepoAccess, 'signal' | 'onWarning'> {
  refresh?: boolean
  isAnonymous?: boolean
  /** Gives the cache in which the files are to join those of a pull, if there is one. */
  joinPull?(added: AddedFiles): Promise<string | undefined>
  /** Is told of the blobs that the commit's snapshot is about to link to, and that are not downloaded for it. */
  onReused?(name: string, blobs: string[]): Promise<void>
}

/** huggingface_hub's cached listing is the last choice, because it may come from a mirror that lists only what it holds. */
async function listingOf(
  peer: TeamAccess,
  access: RepoAccess,
  cache: RepoCache | undefined,
  resolved: Resolved,
): Promise<RepoFile[] | undefined> {
  const { resolution, source, files } = resolved
  const known = files ?? (await cache?.listing('own', resolution.commit))
  if (known !== undefined) return known
  if (resolved.isTeamOnly) throw noHolder(access, resolution.commit)
  if (source === 'pin') return pinnedListing(peer, access, cache, resolved)
  if (cache && source !== 'hub' && source !== 'mirror') return cache.listing('python', resolution.commit)
  // A gated repo tells anyone its commit, and refuses only now. Another member may have the token for it.
  const inquiry = new TeamInquiry(peer, { ...access, revision: resolution.commit })
  try {
    const ask = (signal: AbortSignal): Promise<RepoFile[]> => filesAt({ ...access, signal }, resolution.commit)
    const raced = await inquiry.race(ask, { mayTeamHelp: isShutOut })
    return 'fromOrigin' in raced ? raced.fromOrigin : (await inquiry.resolvedAs(resolution, source)).files
  } finally {
    inquiry.close()
  }
}

/** Nothing has shown yet that the Hub has a pinned commit, or can be reached. */
async function pinnedListing(
  peer: TeamAccess,
  access: RepoAccess,
  cache: RepoCache | undefined,
  resolved: Resolved,
): Promise<RepoFile[] | undefined> {
  const { commit } = resolved.resolution
  try {
    return await listingOf(peer, { ...access, revision: commit }, cache, { ...resolved, source: 'hub' })
  } catch (thrown) {
    throwIfAborted(access.signal)
    if (cache && (await cache.paths(commit)).length > 0) return cache.listing('python', commit)
    const { code, message, retryable } = asTensorSwapError(thrown)
    const problem = `hf://${access.repo}@${access.revision} is pinned to commit ${commit}, which no member in reach holds`
    throw new TensorSwapError(code, `${problem}, and ${message}`, { retryable })
  }
}

/** With no listing, a pick is known to be whole only if it names each of its files. */
async function unlisted(access: RepoAccess, cache: RepoCache, commit: string, options: PickOptions): Promise<Stored> {
  const { repo, environment } = access
  const { include = [], exclude, within = '*' } = options
  const dir = cache.snapshot(commit)
  const present = await cache.paths(commit)
  const names = include.flatMap((glob) => literalOf(glob) ?? [])
  const code = environment.isOffline ? 'NOT_FOUND' : 'UNREACHABLE'
  if (names.length === 0 || names.length < include.length) {
    const why = environment.isOffline ? 'HF_HUB_OFFLINE is set' : 'the Hub cannot be reached'
    const problem = `it is unknown which files ${repo} has, since the cache has no listing of it and ${why}`
    const advice = 'run this once with the Hub in reach, or name each file with --include'
    throw new TensorSwapError(code, `${problem}; ${dir} has ${spelledPaths(present)}; ${advice}`)
  }
  const missing = names.filter(pathFilter({ include: [within], exclude })).filter((path) => !present.includes(path))
  if (missing.length > 0) throw notInCache(access, spelledPaths(missing), missing.length)
  const { picked } = pickFiles(present, options)
  await cache.checkUnlisted(commit, [...picked])
  return { dir, include: exactly(picked) }
}

/** If no listing of the repo can be had, it gives the cached files that the caller has named. */
export async function hubVersion(
  peer: TeamAccess & { settings: { home: Home; timeoutMs: number } },
  name: string,
  options: HubVersionOptions,
): Promise<Version | Stored> {
  const { signal, onWarning, refresh, isAnonymous, onReused } = options
  const { home, timeoutMs } = peer.settings
  const environment = isAnonymous ? withoutCredentials(hubEnvironment()) : hubEnvironment()
  let told: RepoFacts | undefined
  const onFacts = (facts: RepoFacts): void => {
    told = facts
  }
  const access = { ...parseHubName(name), environment, signal, timeoutMs, onWarning, onFacts }
  const { repo, revision } = access
  const cache = new RepoCache(access, home)
  const resolved = await resolveRevision(peer, access, cache, { refresh })
  const { resolution, entries, fetching, source } = resolved
  const files = await listingOf(peer, access, isAnonymous ? undefined : cache, resolved)
  if (files === undefined && isAnonymous) throw notInCache(access, `the listing of ${repo}`)
  if (files === undefined) return unlisted(access, cache, resolution.commit, options)

  // An entry must not say that the branch led to a pinned commit, or that would outlast the pin.
  const isByCommit = isHex(revision, 40) || source === 'pin'
  const naming = isByCommit ? {} : { ...resolution, order: resolution.order, refs: [revision] }
  const card = cardOf({ ...(told?.card ?? [...entries, ...fetching].find((each) => each.card)?.card), id: undefined })
  const tree = { repo, ...resolution, refs: [], ...naming, card, files }
  const pick = pickFiles(
    files.map(({ path }) => path),
    { ...options, repo },
  )
  for (const warning of pick.warnings) onWarning(warning)
  const picked = files.filter(({ path }) => pick.picked.has(path))
  const { commit } = resolution
  const joined = await options.joinPull?.({ repo, commit, picked, snapshot: cache.snapshot(commit) })
  const isUsers = joined === undefined || joined === environment.cache
  const kept = isUsers
    ? cache
    : new RepoCache({ ...access, environment: { ...environment, cache: joined, usesSymlinks: true } }, home)
  const store = kept.storeFor(tree, picked, {
    isFetchedByOthers: fetching.length > 0,
    onReused: onReused && ((blobs) => onReused(`hf://${repo}@${commit}`, blobs)),
    onFinished: async () => (isUsers ? cache.ref.write(resolution, source === 'hub' || source === 'pin') : undefined),
  })
  const { isTeamOnly } = resolved
  const reader = isTeamOnly ? refusingReader(access, resolution.commit) : new HubReader(access, resolution.commit)
  const version = { tree, picked, entries, naming, store, reader, isTeamOnly, isBesidePull: joined !== undefined }
  if (!isAnonymous || !isUsers || !(await cache.isUsed())) return version
  return { ...version, store: isTeamOnly ? refusingStore(access, resolution.commit) : publicOnly(access, version) }
}
