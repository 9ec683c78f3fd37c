import { randomBytes } from 'node:crypto'
import { open, readdir, rename, rm } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { asTensorSwapError, errnoOf } from '../errors.js'

export const TEMPORARY_SUFFIX = '.tmp'

export async function syncFolder(path: string): Promise<void> {
  const folder = await open(path, 'r')
  try {
    await folder.sync()
  } catch (error) {
    // Some network and user-space file systems have no way to sync a folder.
    if (errnoOf(error) !== 'EINVAL' && errnoOf(error) !== 'ENOTSUP') throw error
  } finally {
    await folder.close()
  }
}

export interface WriteOptions {
  mode?: number
  /** Gives the finished temporary file its name. The default replaces whatever is there. */
  place?: (temporary: string, path: string) => Promise<void>
}

/** After a crash the path holds all of the old bytes or all of the new. */
export async function writeAtomically(
  path: string,
  bytes: Uint8Array | string,
  options: WriteOptions = {},
): Promise<void> {
  const temporary = `${path}.${randomBytes(6).toString('hex')}${TEMPORARY_SUFFIX}`
  const file = await open(temporary, 'wx', options.mode)
  try {
    try {
      await file.writeFile(bytes)
      await file.sync()
    } finally {
      await file.close()
    }
    await (options.place ?? rename)(temporary, path)
  } finally {
    await rm(temporary, { force: true })
  }
  await syncFolder(dirname(path))
}

/** Removes what writes that were cut short have left in a folder, whose lock the caller holds. */
export async function removeTemporaries(folder: string): Promise<void> {
  for (const name of await readdir(folder)) if (name.endsWith(TEMPORARY_SUFFIX)) await rm(join(folder, name))
}

/** Stores a list before freeing what it no longer names. On a disk too full for that, the freeing makes the room. */
export async function storeAndFree(store: () => Promise<void>, frees: (() => Promise<void>)[]): Promise<void> {
  let isStored = true
  await store().catch((error) => {
    if (asTensorSwapError(error).code !== 'DISK_FULL') throw error
    isStored = false
  })
  for (const free of frees) await free()
  if (!isStored) await store()
}
