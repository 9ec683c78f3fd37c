import { constants } from 'node:fs'
import { access, lstat, mkdir, readdir, realpath, stat } from 'node:fs/promises'
import { dirname, join, resolve } from 'node:path'
import { asTensorSwapError, errnoOf, grouped, TensorSwapError } from '../../errors.js'
import { ifPresent, onDisk } from '../disk-error.js'
import { syncFolder } from '../durable.js'
import { pMapDrained } from '../file-batches.js'
import { freeSpace } from '../file-system.js'
import { FolderLock, type LockOptions } from '../lock.js'
import { foldersAbove, linkInTheWay, makeOwnFolder } from '../paths.js'
import { STATE_FOLDER } from './folder-state.js'
import type { PlannedFile } from './planned-file.js'

/** Finds a folder that cannot be written before any peer is waited for. It makes nothing. */
export function checkDestination(dir: string): Promise<void> {
  return onDisk(`write to ${dir}`, async () => {
    let nearest = resolve(dir)
    while ((await ifPresent(stat(nearest))) === undefined) nearest = dirname(nearest)
    if (!(await stat(nearest)).isDirectory())
      throw new TensorSwapError('BAD_PATH', `${nearest} is a file, not a folder`)
    await access(nearest, constants.W_OK | constants.X_OK)
  })
}

/** The same, except that a read-only folder passes if it has anything in it, since that may be a whole copy. */
export async function checkSaveDestination(dir: string): Promise<void> {
  try {
    await checkDestination(dir)
  } catch (error) {
    const isReadOnly = asTensorSwapError(error).code === 'PERMISSION_DENIED'
    if (!isReadOnly || !(await onDisk(`read ${dir}`, () => ifPresent(readdir(dir))))?.length) throw error
  }
}

/** Makes the folder and its `.tensorswap`, and returns the folder's real path. */
export async function makeFolder(dir: string): Promise<string> {
  const outermost = await mkdir(dir, { recursive: true }).catch(async (error) => {
    // Node reports a read-only disk as a missing folder here.
    await checkDestination(dir)
    throw error
  })
  const real = await realpath(dir)
  if (outermost !== undefined) {
    const top = dirname(await realpath(outermost))
    for (let made = real; made !== top && made !== dirname(made); made = dirname(made)) await syncFolder(dirname(made))
  }
  await makeOwnFolder(join(real, STATE_FOLDER))
  return real
}

/** Makes the folder and takes its lock, and gives its real path. Without `waiting`, it gives nothing if the folder is locked. */
export async function lockFolder(
  given: string,
  waiting: LockOptions | undefined,
): Promise<[string, FolderLock] | undefined> {
  for (let isFirst = true; ; isFirst = false) {
    const dir = await makeFolder(given)
    const lock = new FolderLock(join(dir, STATE_FOLDER))
    try {
      return (await lock.take(waiting)) ? [dir, lock] : undefined
    } catch (error) {
      // The process that held the lock removes `.tensorswap` as it leaves, if it has written nothing.
      if (!isFirst || errnoOf(error) !== 'ENOENT') throw error
    }
  }
}

/** Finds now, before anything is fetched, what would keep the files from taking their names. */
export async function checkWayIsClear(dir: string, files: PlannedFile[], leaving: string[]): Promise<void> {
  const going = new Set(leaving)
  const { dev } = await stat(join(dir, STATE_FOLDER))
  const inTheWay = (path: string, is: string, needed: string): TensorSwapError =>
    new TensorSwapError('BAD_PATH', `${join(dir, path)} is a ${is}, and the model has a ${needed} there; move it away`)
  for (const folder of new Set(files.flatMap((file) => foldersAbove(file.path)))) {
    const stats = await ifPresent(lstat(join(dir, folder)))
    if (stats?.isSymbolicLink()) throw linkInTheWay(join(dir, folder))
    if (stats !== undefined && !stats.isDirectory() && !going.has(folder)) throw inTheWay(folder, 'file', 'folder')
    if (stats?.isDirectory() && stats.dev !== dev) {
      const problem = `${join(dir, folder)} is on another file system than ${dir}, so no file can be moved into it`
      throw new TensorSwapError('BAD_PATH', `${problem}; fetch to another folder`)
    }
  }
  for (const folder of new Set([...files.map(({ path }) => path), ...going].map((path) => dirname(join(dir, path)))))
    await onDisk(`write to ${folder}`, async () => {
      if ((await ifPresent(lstat(folder)))?.isDirectory()) await access(folder, constants.W_OK | constants.X_OK)
    })
  const emptied = new Set([...going].flatMap(foldersAbove))
  await pMapDrained(files, async ({ path }) => {
    if (!(await ifPresent(lstat(join(dir, path))))?.isDirectory()) return
    const inside = (await readdir(join(dir, path), { recursive: true })).map((name) => `${path}/${name}`)
    if (![path, ...inside].every((name) => going.has(name) || emptied.has(name))) throw inTheWay(path, 'folder', 'file')
  })
}

export async function checkSpace(dir: string, neededBytes: number): Promise<void> {
  const space = neededBytes === 0 ? undefined : await freeSpace(dir)
  if (space === undefined) return
  const freeBytes = process.getuid?.() === 0 ? space.freeBytes : space.availableBytes
  if (neededBytes <= freeBytes) return
  const sizes = `${grouped(neededBytes)} more bytes are needed and ${grouped(freeBytes)} are free`
  throw new TensorSwapError('DISK_FULL', `the disk of ${dir} is too full: ${sizes}; free some space and try again`)
}
