import { rmdir } from 'node:fs/promises'
import { errnoOf } from '../errors.js'
import { ifPresent } from './disk-error.js'

/** Removes a folder unless something is in it. */
export async function removeIfEmpty(path: string): Promise<void> {
  try {
    await ifPresent(rmdir(path))
  } catch (error) {
    // A mount point answers EBUSY.
    if (!['ENOTEMPTY', 'EEXIST', 'EBUSY'].includes(errnoOf(error) ?? '')) throw error
  }
}
