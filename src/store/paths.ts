// A model's paths in a folder. Nothing is reached through a symbolic link.
import type { BigIntStats } from 'node:fs'
import { lstat, mkdir } from 'node:fs/promises'
import { join } from 'node:path'
import { TensorSwapError } from '../errors.js'
import { ifPresent } from './disk-error.js'

/** The folders above a model path, outermost first. */
export function foldersAbove(path: string): string[] {
  const names = path.split('/').slice(0, -1)
  return names.map((_, index) => names.slice(0, index + 1).join('/'))
}

export function linkInTheWay(path: string): TensorSwapError {
  return new TensorSwapError('BAD_PATH', `${path} is a symbolic link, and nothing is written through one; remove it`)
}

export async function makeOwnFolder(path: string): Promise<void> {
  // A recursive `mkdir` would report a read-only disk as a missing folder.
  await mkdir(path).catch(async (error) => {
    const stats = await ifPresent(lstat(path))
    if (stats?.isSymbolicLink()) throw linkInTheWay(path)
    if (!stats?.isDirectory()) throw error
  })
}

/** Whether the path lies in the folder itself, and not beyond a link. */
export async function isReachedDirectly(dir: string, path: string): Promise<boolean> {
  for (const folder of foldersAbove(path)) {
    if (!(await ifPresent(lstat(join(dir, folder))))?.isDirectory()) return false
  }
  return true
}

/** What stands at the path, if anything does in the folder itself. */
export async function statsAt(dir: string, path: string): Promise<BigIntStats | undefined> {
  return (await isReachedDirectly(dir, path)) ? ifPresent(lstat(join(dir, path), { bigint: true })) : undefined
}

const MAX_NAMED_PATHS = 10

/** Some paths as a message lists them. */
export function spelledPaths(paths: string[]): string {
  const more = paths.length - MAX_NAMED_PATHS
  return paths.toSorted().slice(0, MAX_NAMED_PATHS).join(', ') + (more > 0 ? ` and ${more} more` : '')
}
