// What front ends do with folders on this machine. Nothing here needs a running peer or the network.
import { basename, join } from 'node:path'
import type { StoredCopy } from '../../channel/stored.js'
import type { Manifest } from '../../dag/manifest.js'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { CallOptions, FileFilter } from '../../model/api.js'
import { type Contents, contentsOfFetched, contentsOfHashed } from '../../model/contents.js'
import { progressCounter } from '../../model/progress.js'
import { isOwnFolderName, ORIGINS_FOLDER } from '../../origin/own-folder.js'
import { parseTicket } from '../../session/ticket.js'
import type { Hasher } from '../../store/blocks/hasher.js'
import { readManifest, readState, STATE_FOLDER } from '../../store/fetched/folder-state.js'
import { removeFetched } from '../../store/fetched/remove.js'
import { type Damage, findDamage, findShadows, readFetched } from '../../store/fetched/verify.js'
import { pathFilter } from '../../store/glob.js'
import { globWarnings, noFileMatches } from '../../store/glob-warnings.js'
import type { Home } from '../../store/home/home.js'
import { unlessWrong } from '../../store/record.js'
import { SNAPSHOTS_FOLDER } from '../../store/snapshot-folder.js'
import { scanSource } from '../../store/source/scan.js'
import { WorkerPool } from '../../worker/pool.js'

export { ownFolderName } from '../../origin/own-folder.js'
export { checkDestination, checkSaveDestination } from '../../store/fetched/destination.js'
export { checkUnchanged, stampsOf } from '../../store/fetched/unchanged.js'
export { readLocalWeights } from '../../store/source/local-weights.js'
export { type Contents, contentsOfHashed, isOwnFolderName, type StoredCopy }

/** Runs `use` on a peer's threads, or without those on threads that last as long as the call. */
async function withHasher<Result>(
  given: Hasher | undefined,
  use: (hasher: Hasher) => Promise<Result>,
): Promise<Result> {
  if (given !== undefined) return use(given)
  const pool = new WorkerPool()
  return use(pool).finally(() => pool.stop())
}

/** Where a record of that name belongs in a folder that is fetched into, out of the way of the model's files. */
export function recordPath(dir: string, name: string): string {
  return join(dir, STATE_FOLDER, name)
}

/** The manifest that an earlier fetch of the root has left in the folder, unless it is missing or damaged. */
export function storedManifest(dir: string, root: string): Promise<Manifest | undefined> {
  return unlessWrong(readManifest(dir, root))
}

/** Whether the folder has a sound record of a finished fetch. */
export async function isFetched(dir: string): Promise<boolean> {
  return (await unlessWrong(readState(dir))) !== undefined
}

/** What a fetch has put in the folder and the filter takes, or undefined if no fetch has. */
export async function listFetched(
  dir: string,
  filter: FileFilter,
  onWarning: (message: string) => void,
): Promise<Contents | undefined> {
  const state = await readState(dir)
  if (state === undefined) return undefined
  const paths = state.files.map(({ path }) => path)
  const passes = pathFilter(filter)
  const files = state.files.filter(({ path }) => passes(path))
  if (files.length === 0 && paths.length > 0) throw noFileMatches(filter, paths)
  for (const warning of globWarnings(filter, paths)) onWarning(warning)
  return contentsOfFetched(dir, { ...state, files })
}

export interface SharePreview extends FileFilter {
  home: Home
  followLinks?: boolean
  onWarning(message: string): void
}

/** The paths that a share of the folder would take. It hashes nothing. */
export async function pathsToShare(dir: string, options: SharePreview): Promise<string[]> {
  return (await scanSource(dir, options)).files.map(({ name }) => name)
}

export interface Verdict {
  root: string
  /** The count and size of the files that were fetched. */
  files: number
  bytes: number
  /** How many of the model's files were left out, or fetched only in part. */
  filesNotWhole: number
  damage: Damage[]
  /** Files that are not the model's, and that a loader would take in place of its weights. */
  shadows: Damage[]
}

/** Hashes all that was fetched into the folder. Throws if that is nothing, or is not the model of `root`. */
export async function verifyFetched(dir: string, root: string | undefined, options: CallOptions): Promise<Verdict> {
  const expected = root && parseTicket(root).root.toV1().toString()
  const state = await readFetched(dir, expected)
  const { manifest, files } = state
  if (expected !== undefined && expected !== manifest.root.toV1().toString())
    throw new TensorSwapError('DAMAGED', `${dir} holds ${manifest.root}, not ${expected}`)
  const bytes = files.reduce((sum, { size }) => sum + size, 0)
  const { signal, onProgress } = options
  const [damage, shadows] = await withHasher(undefined, (hasher) =>
    Promise.all([
      findDamage(dir, state, { hasher, signal, onHashed: progressCounter(bytes, onProgress) }),
      findShadows(dir, state, { hasher, signal }),
    ]),
  )
  const filesNotWhole = manifest.files.length - files.filter(({ prefix }) => prefix === undefined).length
  return { root: manifest.root.toString(), files: files.length, bytes, filesNotWhole, damage, shadows }
}

/** What publishers and followers have left in the home, but for the publishers' folders in `except`. */
export async function channelCopies(home: Home, except?: string[]): Promise<StoredCopy[]> {
  return (await import('../../channel/stored.js')).storedCopies(home, except)
}

/** `channelCopies`, Python's snapshots, and the models from S3 that peers other than a daemon have left in the home. */
export async function homeCopies(home: Home, except?: string[]): Promise<StoredCopy[]> {
  const origins = (await foldersIn(join(home.path, ORIGINS_FOLDER))).filter((path) => isOwnFolderName(basename(path)))
  const snapshots = await modelCopies(await foldersIn(join(home.path, SNAPSHOTS_FOLDER)), 'snapshot')
  return [...(await modelCopies(origins)), ...snapshots, ...(await channelCopies(home, except))]
}

/** The paths of a folder's subfolders. It has none if it is missing. */
export async function foldersIn(path: string): Promise<string[]> {
  return (await import('../../channel/stored.js')).foldersIn(path)
}

/** The space that a file takes, or a folder's files. */
export async function bytesIn(path: string): Promise<number> {
  return (await import('../../channel/stored.js')).bytesIn(path)
}

/** Gives how much less the folders take after `free`. */
export async function freedIn(folders: string[], free: () => Promise<unknown>): Promise<number> {
  // The figure is only reported, so a folder that cannot be measured is removed all the same.
  const measured = async (): Promise<number> =>
    (await Promise.all(folders.map((path) => bytesIn(path).catch(() => 0)))).reduce((sum, bytes) => sum + bytes, 0)
  const before = await measured()
  await free()
  return Math.max(0, before - (await measured()))
}

/** Deletes those of a snapshot's blobs that nothing else needs, and gives the paths that stay. */
export async function removeDownloaded(
  snapshot: string,
  paths: string[],
  isNeeded: (path: string) => boolean,
): Promise<string[]> {
  return (await import('../../origin/hub/cache/removal.js')).removeDownloaded(snapshot, paths, isNeeded)
}

/** Deletes the copies that a fetch into that snapshot has left beside the Hub cache's locks. */
export async function removeStaged(snapshot: string): Promise<void> {
  return (await import('../../origin/hub/cache/removal.js')).removeStaged(snapshot)
}

/** Measures folders that models have been fetched into. */
export async function modelCopies(paths: string[], kind?: StoredCopy['kind']): Promise<StoredCopy[]> {
  const copies: StoredCopy[] = []
  for (const path of paths)
    copies.push({
      kind: kind ?? (isOwnFolderName(basename(path)) ? 'origin' : 'model'),
      path,
      bytes: await bytesIn(path),
    })
  return copies
}

export interface FreeOptions {
  home: Home
  signal: AbortSignal
  /** A peer's `pool`, if one is running. */
  hasher?: Hasher
  /** Whether what the user has added or edited is deleted too. */
  force?: boolean
  /** Whether the last save found that file of a model right. */
  wasChecked?(path: string): boolean
}

/** Any process of the home may be downloading into a folder for S3 or a snapshot. */
async function checkNotDownloading(path: string, signal: AbortSignal): Promise<void> {
  const { lockForSoleUse } = await import('../../store/sole-use.js')
  const busy = (holder: string): string => `${holder} is downloading into ${path}; remove it once that has ended`
  try {
    await (await lockForSoleUse(join(path, STATE_FOLDER), signal, busy)).release()
  } catch (error) {
    // Removing a copy is how room is made, and no download gets on meanwhile.
    if (asTensorSwapError(error).code !== 'DISK_FULL') throw error
  }
}

/** Deletes what TensorSwap wrote in a copy, and gives the paths of the user's files that stay. */
export function freeCopy({ kind, path }: Pick<StoredCopy, 'kind' | 'path'>, options: FreeOptions): Promise<string[]> {
  return withHasher(options.hasher, async (hasher) => {
    if (kind === 'origin' || kind === 'snapshot') await checkNotDownloading(path, options.signal)
    if (kind !== 'channel' && kind !== 'follow') return removeFetched(path, { ...options, hasher })
    const { removeStoredCopy } = await import('../../channel/stored.js')
    return removeStoredCopy(options.home, { kind, path, bytes: 0 }, { ...options, hasher })
  })
}
