import { lstat, mkdir, readdir, readFile, rename, rm, rmdir } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { checkPath } from '../dag/names.js'
import { errnoOf, TensorSwapError } from '../errors.js'
import { concurrently, FILES_AT_ONCE } from './concurrently.js'
import { ifPresent } from './disk-error.js'
import { syncFolder, TEMPORARY_SUFFIX, writeAtomically } from './durable.js'
import {
  journalPath,
  manifestPath,
  partPath,
  partsFolder,
  STATE_FOLDER,
  type StateRecord,
  statePath,
} from './folder-state.js'
import { FORMAT, parseRecord } from './record.js'
import { stampOf } from './stamp.js'

export interface Removal {
  path: string
  /** The file is removed only if it still has this stamp. */
  stamp: string
}

/** The switch from one version of a folder to the next. Every step can be done twice. */
export interface Journal {
  remove: Removal[]
  /** The files whose parts, verified and synced, take their final names. */
  rename: string[]
  state: StateRecord
}

/** The folders above a model path, outermost first. */
export function foldersAbove(path: string): string[] {
  const names = path.split('/').slice(0, -1)
  return names.map((_, index) => names.slice(0, index + 1).join('/'))
}

export function linkInTheWay(path: string): TensorSwapError {
  return new TensorSwapError('BAD_PATH', `${path} is a symbolic link, and nothing is written through one; remove it`)
}

/** Whether the path lies in the folder itself, and not beyond a link. */
export async function isReachedDirectly(dir: string, path: string): Promise<boolean> {
  for (const folder of foldersAbove(path)) {
    if (!(await ifPresent(lstat(join(dir, folder))))?.isDirectory()) return false
  }
  return true
}

async function remove(dir: string, { path, stamp }: Removal): Promise<void> {
  if (!(await isReachedDirectly(dir, path))) return
  const stats = await ifPresent(lstat(join(dir, path), { bigint: true }))
  if (stats !== undefined && stampOf(stats) === stamp) await rm(join(dir, path))
  for (const folder of foldersAbove(path).reverse()) {
    try {
      await rmdir(join(dir, folder))
    } catch (error) {
      if (errnoOf(error) === 'ENOTEMPTY' || errnoOf(error) === 'EEXIST') return
      throw error
    }
  }
}

async function apply(dir: string, journal: Journal): Promise<void> {
  for (const removal of journal.remove) await remove(dir, removal)
  for (const folder of new Set(journal.rename.flatMap(foldersAbove))) {
    const stats = await ifPresent(lstat(join(dir, folder)))
    if (stats === undefined) await mkdir(join(dir, folder))
    else if (stats.isSymbolicLink()) throw linkInTheWay(join(dir, folder))
  }
  await concurrently(journal.rename, FILES_AT_ONCE, (path) => ifPresent(rename(partPath(dir, path), join(dir, path))))
  const touched = new Set([...journal.rename, ...journal.remove.map(({ path }) => path)].flatMap(foldersAbove))
  await concurrently(['', ...touched], FILES_AT_ONCE, (folder) => ifPresent(syncFolder(join(dir, folder))))
  await writeAtomically(statePath(dir), `${JSON.stringify(journal.state)}\n`)

  // The journal goes before the parts can be used again, or a later run could give unfinished ones their names.
  await rm(journalPath(dir))
  await syncFolder(dirname(journalPath(dir)))
  await rm(partsFolder(dir), { recursive: true, force: true })
  const manifest = basename(manifestPath(dir, journal.state.root))
  for (const name of await readdir(join(dir, STATE_FOLDER))) {
    const isStray = name.endsWith(TEMPORARY_SUFFIX) || (name.endsWith('.car') && name !== manifest)
    if (isStray) await rm(join(dir, STATE_FOLDER, name), { force: true })
  }
}

/** Once this has written the journal, the switch happens: now, or at the start of the next run. */
export async function commit(dir: string, journal: Journal): Promise<void> {
  await writeAtomically(journalPath(dir), `${JSON.stringify({ format: FORMAT, ...journal })}\n`)
  await apply(dir, journal)
}

export async function finishInterruptedCommit(dir: string): Promise<void> {
  const path = journalPath(dir)
  const text = await ifPresent(readFile(path, 'utf8'))
  if (text === undefined) return
  const journal = parseRecord(text, path) as unknown as Journal
  const hasLists = Array.isArray(journal.remove) && Array.isArray(journal.rename)
  const names = hasLists ? [...journal.rename, ...journal.remove.map((removal) => removal?.path)] : []
  if (!hasLists || ![journal.state?.root, ...names].every((name) => typeof name === 'string')) {
    throw new TensorSwapError('DAMAGED', `${path} is damaged; delete it and try again`)
  }
  for (const name of names) checkPath(name)
  await apply(dir, journal)
}
