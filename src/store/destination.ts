import { constants } from 'node:fs'
import { access, lstat, mkdir, readdir, realpath, stat, statfs } from 'node:fs/promises'
import { dirname, join, resolve } from 'node:path'
import { grouped, TensorSwapError } from '../errors.js'
import { concurrently, FILES_AT_ONCE } from './concurrently.js'
import { ifPresent, onDisk } from './disk-error.js'
import { syncFolder } from './durable.js'
import { STATE_FOLDER } from './folder-state.js'
import { foldersAbove, linkInTheWay, type Removal } from './journal.js'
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

/** Makes the folder and its `.tensorswap`, and returns the folder's real path. */
export async function makeFolder(dir: string): Promise<string> {
  const outermost = await mkdir(dir, { recursive: true })
  const real = await realpath(dir)
  if (outermost !== undefined) {
    const top = dirname(await realpath(outermost))
    for (let made = real; made !== top && made !== dirname(made); made = dirname(made)) await syncFolder(dirname(made))
  }
  await makeOwnFolder(join(real, STATE_FOLDER))
  return real
}

export async function makeOwnFolder(path: string): Promise<void> {
  if ((await ifPresent(lstat(path)))?.isSymbolicLink()) throw linkInTheWay(path)
  await mkdir(path, { recursive: true })
}

/** Finds now, before anything is fetched, what would keep the files from taking their names. */
export async function checkWayIsClear(dir: string, files: PlannedFile[], remove: Removal[]): Promise<void> {
  const going = new Set(remove.map(({ path }) => path))
  const inTheWay = (path: string, is: string, needed: string): TensorSwapError =>
    new TensorSwapError('BAD_PATH', `${join(dir, path)} is a ${is}, and the model has a ${needed} there; move it away`)
  for (const folder of new Set(files.flatMap((file) => foldersAbove(file.path)))) {
    const stats = await ifPresent(lstat(join(dir, folder)))
    if (stats?.isSymbolicLink()) throw linkInTheWay(join(dir, folder))
    if (stats !== undefined && !stats.isDirectory() && !going.has(folder)) throw inTheWay(folder, 'file', 'folder')
  }
  const emptied = new Set([...going].flatMap(foldersAbove))
  await concurrently(files, FILES_AT_ONCE, async ({ path }) => {
    if (!(await ifPresent(lstat(join(dir, path))))?.isDirectory()) return
    const inside = (await readdir(join(dir, path), { recursive: true })).map((name) => `${path}/${name}`)
    if (![path, ...inside].every((name) => going.has(name) || emptied.has(name))) throw inTheWay(path, 'folder', 'file')
  })
}

export async function checkSpace(dir: string, neededBytes: number): Promise<void> {
  const { bavail, bfree, blocks, bsize } = await statfs(dir)
  const freeBytes = (process.getuid?.() === 0 ? bfree : bavail) * bsize
  // Some network file systems report no size at all.
  if (blocks === 0 || neededBytes <= freeBytes) return
  const sizes = `${grouped(neededBytes)} more bytes are needed and ${grouped(freeBytes)} are free`
  throw new TensorSwapError('DISK_FULL', `the disk of ${dir} is too full: ${sizes}; free some space and try again`)
}
