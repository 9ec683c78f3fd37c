// Deletes files that a daemon's add has downloaded into the Hub cache, and no others.

import { lstat, readdir, readFile, readlink, rm } from 'node:fs/promises'
import { basename, dirname, join, resolve } from 'node:path'
import { ifPresent, onDisk } from '../../../store/disk-error.js'
import { removeIfEmpty } from '../../../store/empty-folder.js'
import { sweepFolders } from '../../../store/fetched/remove.js'
import { FolderLock } from '../../../store/lock.js'
import { listingPath } from './listing.js'

async function entriesBelow(folder: string): Promise<{ path: string; isLink: boolean }[]> {
  const entries = (await ifPresent(readdir(folder, { recursive: true, withFileTypes: true }))) ?? []
  return entries
    .filter((entry) => !entry.isDirectory())
    .map((entry) => ({ path: join(entry.parentPath, entry.name), isLink: entry.isSymbolicLink() }))
}

/** Each link below the folder, and the path that it leads to. */
async function linksBelow(folder: string): Promise<Map<string, string>> {
  const links = new Map<string, string>()
  for (const { path, isLink } of await entriesBelow(folder)) {
    const target = isLink ? await ifPresent(readlink(path)) : undefined
    if (target !== undefined) links.set(path, resolve(dirname(path), target))
  }
  return links
}

/** huggingface_hub takes a cache for damaged if a ref names a commit that has no snapshot. */
async function removeIfBare(snapshot: string): Promise<void> {
  if (((await ifPresent(sweepFolders(snapshot))) ?? []).length > 0) return
  const [repo, commit] = [dirname(dirname(snapshot)), basename(snapshot)]
  for (const { path } of await entriesBelow(join(repo, 'refs')))
    if ((await ifPresent(readFile(path, 'utf8')))?.trim() === commit) await rm(path, { force: true })
  await removeIfEmpty(snapshot)
  for (const owner of ['own', 'python'] as const) await rm(listingPath(repo, owner, commit), { force: true })
  if ((await entriesBelow(repo)).length === 0) await ifPresent(sweepFolders(repo).then(() => removeIfEmpty(repo)))
}

/**
 * Takes the snapshot's links to these blobs away, and deletes those of the `paths` that no other snapshot links to. It
 * gives the paths that stay.
 */
export function removeDownloaded(snapshot: string, paths: string[]): Promise<string[]> {
  return onDisk(`remove ${snapshot}`, async () => {
    const own = new Set(paths)
    for (const [link, target] of await linksBelow(snapshot)) if (own.has(target)) await rm(link, { force: true })
    const linked = new Set((await linksBelow(dirname(snapshot))).values())
    for (const path of paths) if (!linked.has(path)) await rm(path, { force: true })
    await removeIfBare(snapshot)
    return paths.filter((path) => linked.has(path))
  })
}

/** Deletes what a fetch that was cut short has copied from the team for the snapshot's repo, unless one is running. */
export function removeStaged(snapshot: string): Promise<void> {
  const repo = dirname(dirname(snapshot))
  const locks = join(dirname(repo), '.locks', basename(repo))
  return onDisk(`write to ${locks}`, async () => {
    const [staging, lock] = [join(locks, 'staging'), new FolderLock(locks)]
    if ((await ifPresent(lstat(staging))) === undefined || !(await lock.take(undefined))) return
    await rm(staging, { recursive: true, force: true }).finally(() => lock.release())
  })
}
