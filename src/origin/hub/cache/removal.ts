// Deletes files that a daemon has downloaded into a Hub cache, for an add or for a pull, and no others.
import { lstat, readdir, readFile, readlink, rm } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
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

/** Each link below the folder, and the name of the blob that it leads to. */
async function linksBelow(folder: string): Promise<Map<string, string>> {
  const links = new Map<string, string>()
  for (const { path, isLink } of await entriesBelow(folder)) {
    const target = isLink ? await ifPresent(readlink(path)) : undefined
    if (target !== undefined) links.set(path, basename(target))
  }
  return links
}

function locksOf(repo: string): string {
  return join(dirname(repo), '.locks', basename(repo))
}

async function unlessFetching(repo: string, work: () => Promise<unknown>): Promise<void> {
  if ((await ifPresent(lstat(locksOf(repo)))) === undefined) return void (await work())
  const lock = new FolderLock(locksOf(repo))
  // Taking the lock writes a file, and a full or read-only disk must not fail a removal that has freed its bytes.
  if (await lock.take(undefined).catch(() => false)) await work().finally(() => lock.release())
}

/** huggingface_hub takes a cache for damaged if a ref names a commit that has no snapshot. */
async function removeIfBare(snapshot: string): Promise<void> {
  if (((await ifPresent(sweepFolders(snapshot))) ?? []).length > 0) return
  const [repo, commit] = [dirname(dirname(snapshot)), basename(snapshot)]
  for (const { path } of await entriesBelow(join(repo, 'refs')))
    if ((await ifPresent(readFile(path, 'utf8')))?.trim() === commit) await rm(path, { force: true })
  await removeIfEmpty(snapshot)
  for (const owner of ['own', 'python'] as const) await rm(listingPath(repo, owner, commit), { force: true })
  await rm(join(repo, '.no_exist', commit), { recursive: true, force: true })
  // A fetch of another commit may be about to write here. A pull has a listing from its start, and any other the lock.
  if ((await entriesBelow(repo)).length > 0) return
  await unlessFetching(repo, () => ifPresent(sweepFolders(repo).then(() => removeIfEmpty(repo))))
}

/**
 * Takes the snapshot's links to these blobs away, and deletes the `paths`, but for those that another snapshot links to
 * or that are needed. It gives the paths that stay. Links go before their blobs, so a kill leaves none that dangles.
 */
export function removeDownloaded(
  snapshot: string,
  paths: string[],
  isNeeded: (path: string) => boolean,
): Promise<string[]> {
  return onDisk(`remove ${snapshot}`, async () => {
    const own = new Set(paths.map((path) => basename(path)))
    for (const [link, blob] of await linksBelow(snapshot)) if (own.has(blob)) await rm(link, { force: true })
    const linked = new Set((await linksBelow(dirname(snapshot))).values())
    const staying: string[] = []
    for (const path of paths) {
      if (linked.has(basename(path)) || isNeeded(path)) staying.push(path)
      else await rm(path, { force: true })
    }
    await removeIfBare(snapshot)
    return staying
  })
}

/** Deletes what a fetch that was cut short has copied from the team for the snapshot's repo, unless one is running. */
export function removeStaged(snapshot: string): Promise<void> {
  const repo = dirname(dirname(snapshot))
  const staging = join(locksOf(repo), 'staging')
  return onDisk(`write to ${locksOf(repo)}`, async () => {
    if ((await ifPresent(lstat(staging))) === undefined) return
    await unlessFetching(repo, () => rm(staging, { recursive: true, force: true }))
  })
}
