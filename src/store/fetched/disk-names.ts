// Whether a destination's disk can hold a model's names, and tell them apart. Only the disk knows, so it is asked.
import { mkdir, rm, writeFile } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { errnoOf, TensorSwapError } from '../../errors.js'
import { groupBy } from '../../safetensors/variants.js'
import { TEMPORARY_SUFFIX } from '../durable.js'
import { foldersAbove } from '../paths.js'
import { STATE_FOLDER } from './folder-state.js'

/** What the disks and shares that Windows can read may refuse in a name. */
const UNUSUAL = /[<>:"|?*\p{Cc}]|[. ](\/|$)/u
const TAKEN = new Set(['EEXIST', 'EISDIR', 'ENOTDIR'])
const REFUSED = new Set(['EINVAL', 'EILSEQ', 'ENOENT', 'ENAMETOOLONG'])

/** Paths that any disk takes for the same have the same key. */
function foldedKey(path: string): string {
  const folded = path.normalize('NFKD').toUpperCase().toLowerCase().normalize('NFKD')
  return folded.replace(/\p{Default_Ignorable_Code_Point}/gu, '').replace(/(?<![. ])[. ]+(?=\/|$)/g, '')
}

/** Makes the paths as empty files in a trial folder, and gives the first that lands on an earlier one. */
async function firstTaken(dir: string, paths: string[]): Promise<string | undefined> {
  const trial = join(dir, STATE_FOLDER, `names${TEMPORARY_SUFFIX}`)
  await rm(trial, { recursive: true, force: true })
  try {
    for (const path of paths) {
      try {
        await mkdir(dirname(join(trial, path)), { recursive: true })
        await writeFile(join(trial, path), '', { flag: 'wx' })
      } catch (error) {
        if (TAKEN.has(errnoOf(error) ?? '')) return path
        if (!REFUSED.has(errnoOf(error) ?? '')) throw error
        const advice = 'fetch to another disk, or leave the file out with --exclude'
        throw new TensorSwapError('BAD_PATH', `the disk of ${dir} cannot hold the name ${path}; ${advice}`)
      }
    }
    return undefined
  } finally {
    await rm(trial, { recursive: true, force: true })
  }
}

/** Refuses names that the disk cannot hold, or takes for one. For ordinary names it does not touch the disk. */
export async function checkNames(dir: string, paths: string[]): Promise<void> {
  const unusual = paths.filter((path) => UNUSUAL.test(path))
  const folders = groupBy(new Set(paths.flatMap(foldersAbove)), foldedKey)
  for (const [key, files] of groupBy(paths, foldedKey)) {
    const alike = [...files, ...(folders.get(key) ?? [])]
    const taken = alike.length > 1 ? await firstTaken(dir, alike) : undefined
    if (taken === undefined) continue
    const names = `${alike.filter((path) => path !== taken).join(' or ')} and ${taken}`
    const advice = 'fetch to a disk that tells case and Unicode forms apart, or leave one out with --exclude'
    throw new TensorSwapError('BAD_PATH', `the model has both ${names}, which are one name in ${dir}; ${advice}`)
  }
  if (unusual.length > 0) await firstTaken(dir, unusual)
}

/** For each of the `earlier` paths that the disk takes for one of `paths`, though it is spelled otherwise: that one. */
export async function respellings(dir: string, earlier: string[], paths: string[]): Promise<Map<string, string>> {
  const found = new Map<string, string>()
  const exact = new Set(paths)
  const others = earlier.filter((path) => !exact.has(path))
  const byKey = groupBy(others.length === 0 ? [] : paths, foldedKey)
  for (const other of others) {
    for (const path of byKey.get(foldedKey(other)) ?? []) {
      if ((await firstTaken(dir, [other, path])) !== undefined) found.set(other, path)
    }
  }
  return found
}
