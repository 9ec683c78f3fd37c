// A folder that a daemon has filled for the user may have been edited or upgraded on purpose since, and the daemon's
// restart must not undo that.
import { lstat } from 'node:fs/promises'
import { join } from 'node:path'
import pMap from 'p-map'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { HashOptions } from '../blocks/hasher.js'
import { ifPresent, onDisk } from '../disk-error.js'
import { FILES_AT_ONCE } from '../file-batches.js'
import { stampOf } from '../stamp.js'
import { findDamage, readFetched } from './verify.js'

/** For each file, its stamp and then its name, or an empty string if it is not there. */
export function stampsOf(dir: string, names: string[]): Promise<string[]> {
  const stamp = (name: string): Promise<string> =>
    onDisk(`read ${join(dir, name)}`, async () => {
      const stats = await ifPresent(lstat(join(dir, name), { bigint: true }))
      return stats === undefined ? '' : `${stampOf(stats)} ${name}`
    })
  return pMap(names, stamp, { concurrency: FILES_AT_ONCE })
}

/**
 * Throws `DAMAGED` if the folder no longer holds what it did when the `stamps` were taken. Only the files that have been
 * touched since are hashed here, because the save that follows hashes them all.
 */
export async function checkUnchanged(
  { path, root, stamps = [] }: { path: string; root?: string; stamps?: string[] },
  options: HashOptions,
): Promise<void> {
  const state = await readFetched(path, root).catch(async (error) => {
    // A copy that was adopted on a read-only disk has no record, and saving replaces no file there. If the files have
    // gone too, a disk may not be mounted yet, and nothing must be fetched to where it belongs.
    const names = stamps.map((stamp) => stamp.slice(stamp.indexOf(' ') + 1))
    const isUnrecorded = asTensorSwapError(error).code === 'NOT_FOUND' && names.length > 0
    if (!isUnrecorded || (await stampsOf(path, names)).includes('')) throw error
  })
  if (state === undefined) return
  const names = state.files.map((file) => file.path)
  const [before, now] = [new Set(stamps), await stampsOf(path, names)]
  const files = state.files.filter((_, index) => now[index] === '' || !before.has(now[index]))
  const isSameModel = state.manifest.root.toString() === root
  const [damage] = isSameModel ? await findDamage(path, { ...state, files }, options) : []
  if (isSameModel && damage === undefined) return
  const change = damage === undefined ? `it now holds ${state.manifest.root}` : `${damage.file} ${damage.problem}`
  throw new TensorSwapError('DAMAGED', `${path} is left as it is and not served: ${change}; add it again, or rm it`)
}
