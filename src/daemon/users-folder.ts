// A folder that `add -o` has filled may have been edited or upgraded on purpose since, and a restart must not undo that.
import { lstat } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { HashOptions } from '../store/blocks/hasher.js'
import { concurrently, FILES_AT_ONCE } from '../store/concurrently.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { findDamage, readFetched } from '../store/fetched/verify.js'
import { stampOf } from '../store/stamp.js'
import type { JobRecord } from './lists.js'

/** Each file's stamp and then its name, or nothing for one that is not there. */
export function stampsOf(dir: string, names: string[]): Promise<string[]> {
  return concurrently(names, FILES_AT_ONCE, (name) =>
    onDisk(`read ${join(dir, name)}`, async () => {
      const stats = await ifPresent(lstat(join(dir, name), { bigint: true }))
      return stats === undefined ? '' : `${stampOf(stats)} ${name}`
    }),
  )
}

/** Throws `DAMAGED` if it has changed. Only files that have been touched are hashed here, because saving hashes them all. */
export async function checkUnchanged({ path, root, stamps = [] }: JobRecord, options: HashOptions): Promise<void> {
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
