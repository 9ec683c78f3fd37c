// Lists and removes the versions that publishers and followers leave in a home, so that a later run can carry on.
import { lstat, readdir, rm } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { storeAndFree } from '../store/durable.js'
import { removeIfEmpty } from '../store/empty-folder.js'
import { STATE_FOLDER } from '../store/fetched/folder-state.js'
import { type RemoveOptions, removeFetched } from '../store/fetched/remove.js'
import type { Home } from '../store/home/home.js'
import { unlessWrong } from '../store/record.js'
import { RecordFile } from '../store/record-file.js'
import { SpareFiles } from '../store/spare-files.js'
import { CURRENT, PATCHING, SPARE, STATE_FILE, StateFolder, VERSIONS } from './folder.js'
import { sweepCopies } from './publish/publisher-folder.js'

/** A folder in the home that holds whole models, or parts of them. */
export interface StoredCopy {
  /** A publisher's versions, those of a follower that named no folder, what a daemon once fetched, files from S3 or the Hub, or Python's snapshot. */
  kind: 'channel' | 'follow' | 'model' | 'origin' | 'cache' | 'snapshot'
  path: string
  /** A publisher's channel. */
  name?: string
  bytes: number
}

/** A missing folder counts as empty, since another process may remove it while it is listed. */
export async function foldersIn(path: string): Promise<string[]> {
  const entries = await onDisk(`list ${path}`, () => ifPresent(readdir(path, { withFileTypes: true })))
  return (entries ?? []).filter((entry) => entry.isDirectory()).map(({ name }) => join(path, name))
}

/** The space that a folder's files take, which for an unfinished one is less than their length. */
export async function bytesIn(path: string): Promise<number> {
  const stats = await onDisk(`read ${path}`, () => ifPresent(lstat(path)))
  if (!stats?.isDirectory()) return Math.min(stats?.size ?? 0, 512 * (stats?.blocks ?? 0))
  let bytes = 0
  for (const each of await pathsIn(path)) bytes += await bytesIn(each)
  return bytes
}

async function pathsIn(path: string): Promise<string[]> {
  return ((await onDisk(`list ${path}`, () => ifPresent(readdir(path)))) ?? []).map((name) => join(path, name))
}

/** What another program has put in a follower's folder, beside its versions. */
async function addedTo(path: string): Promise<string[]> {
  return (await pathsIn(path)).filter((each) => ![CURRENT, VERSIONS, STATE_FOLDER].includes(basename(each)))
}

/** The folders in which a follower that was killed may have left files that belong to no version. */
function scratchOf(path: string): string[] {
  return [PATCHING, SPARE].map((name) => join(path, STATE_FOLDER, name))
}

/** A damaged record's copies are listed with no name, and can still be removed. */
function recordIn(folder: string): Promise<Record<string, unknown> | undefined> {
  return unlessWrong(new RecordFile(join(folder, STATE_FILE)).read())
}

/** `served` are the paths of publishers' folders that the caller lists in its own way. */
export async function storedCopies(home: Home, served: string[] = []): Promise<StoredCopy[]> {
  const copies: StoredCopy[] = []
  for (const path of await foldersIn(join(home.path, 'channels'))) {
    if (served.includes(path) || (await foldersIn(join(path, VERSIONS))).length === 0) continue
    const { name } = (await recordIn(path)) ?? {}
    const bytes = (await bytesIn(join(path, VERSIONS))) + (await bytesIn(join(path, SPARE)))
    copies.push({ kind: 'channel', path, name: typeof name === 'string' ? name : undefined, bytes })
  }
  for (const channel of await foldersIn(join(home.path, 'follows'))) {
    for (const path of await foldersIn(channel)) {
      const kept = [...(await pathsIn(join(path, VERSIONS))), ...(await addedTo(path))]
      let bytes = 0
      for (const each of [...kept, ...scratchOf(path)]) bytes += await bytesIn(each)
      if (kept.length > 0) copies.push({ kind: 'follow', path, bytes })
    }
  }
  return copies
}

/** Gives the paths of the files that stay, because they are the user's. */
async function removeFollowed(path: string, options: RemoveOptions): Promise<string[]> {
  const [current, versions] = [join(path, CURRENT), join(path, VERSIONS)]
  if ((await ifPresent(lstat(current)))?.isSymbolicLink()) await rm(current)
  const left: string[] = []
  for (const each of [...(await pathsIn(versions)), ...(await addedTo(path))]) {
    const isVersion = dirname(each) === versions && /^[1-9]\d*$/.test(basename(each))
    // A version is fetched whole, so its save has checked every file.
    if (isVersion || options.force) left.push(...(await removeFetched(each, { ...options, wasChecked: () => true })))
    else left.push(each)
  }
  await removeIfEmpty(versions)
  for (const each of scratchOf(path)) await rm(each, { recursive: true, force: true })
  return left
}

/**
 * Frees a publisher's or a follower's copies, unless it is running, and gives the paths of the user's files that stay.
 * A publisher's highest number is kept.
 */
export async function removeStoredCopy(
  home: Home,
  { kind, path }: StoredCopy,
  options: RemoveOptions & { signal: AbortSignal },
): Promise<string[]> {
  const busy = (holder: string): string => `${holder} is using ${path}; remove it once that has ended`
  const folder = await StateFolder.lock(kind === 'follow' ? join(path, STATE_FOLDER) : path, options.signal, busy)
  let left: string[]
  try {
    if (kind !== 'follow') {
      const state = await recordIn(path)
      const store = async (): Promise<void> => state && folder.store({ ...state, versions: [] })
      await storeAndFree(store, [
        () => new SpareFiles(join(path, SPARE)).clear(),
        () => sweepCopies(home, path, () => false),
      ])
      return []
    }
    left = await onDisk(`remove ${path}`, () => removeFollowed(path, options))
    await onDisk(`remove ${folder.statePath}`, () => rm(folder.statePath, { force: true }))
  } finally {
    await folder.close()
  }
  for (const emptied of [path, dirname(path)]) await onDisk(`remove ${emptied}`, () => removeIfEmpty(emptied))
  return left
}
