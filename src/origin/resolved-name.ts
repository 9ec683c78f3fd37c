// One member resolves a name for a whole team, so that all take the same version however late they come to it.
import type { Filter } from '../store/glob.js'
import { type CatalogEntry, isHex, pathsOffered } from '../team/catalog-entry.js'
import { hasValidTimes, type Resolution } from '../team/resolution.js'
import type { Version } from './fetch/version.js'
import { parseOriginName } from './name.js'
import { pickFiles } from './pick.js'
import { isS3Name } from './s3/name.js'

export interface ResolvedName extends Resolution {
  /** The branch or tag that led to the commit. There is none for a name that has the commit, or that is pinned. */
  refs: string[]
}

export function resolvedNameOf({ tree: { commit, resolvedAt, order, refs } }: Version): ResolvedName {
  return { commit, resolvedAt, order, refs }
}

/** Whether what another member has sent can stand for that revision. */
export function isResolvedName(value: unknown, revision: string): value is ResolvedName {
  const { commit, resolvedAt, order, refs, ...rest } = (value ?? {}) as ResolvedName
  if (!isHex(commit, 40) || (isHex(revision, 40) && commit !== revision) || Object.keys(rest).length > 0) return false
  return hasValidTimes({ commit, resolvedAt, order }) && Array.isArray(refs) && refs.every((ref) => ref === revision)
}

/** The Hub is asked for the commit itself, so the branch in this machine's Hub cache stays as its users left it. */
export function nameAt(name: string, resolved: ResolvedName | undefined): string {
  return resolved === undefined ? name : `hf://${parseOriginName(name).repo}@${resolved.commit}`
}

/** Each holder's entry has the branch too, so that the team still knows it when the member that resolved it is gone. */
export function namedAs(version: Version, resolved: ResolvedName | undefined): Version {
  if (!resolved?.refs.length) return version
  const naming = { ...resolved, order: resolved.order }
  return { ...version, tree: { ...version.tree, ...naming }, naming }
}

/** Whether the holder of an entry has every file that the globs would take from its repo. */
export function offersPick(entry: CatalogEntry, { include, exclude }: Filter): boolean {
  const { repo, files } = entry
  const offered = pathsOffered(entry)
  const paths = files.map(({ path }) => path)
  const { picked } = pickFiles(paths, { include, exclude, repo, takesDuplicates: isS3Name(repo) })
  return [...picked].every((path) => offered.has(path))
}
