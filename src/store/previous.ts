import { join } from 'node:path'
import { DIGEST_BYTES } from '../dag/cut.js'
import { DigestIndex } from '../dag/digest-index.js'
import type { Manifest } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import { concurrently, FILES_AT_ONCE } from './concurrently.js'
import { type FolderState, readState } from './folder-state.js'
import type { HashOptions } from './hasher.js'
import type { FileLayout } from './holding.js'
import { isReachedDirectly, type Removal } from './journal.js'
import { inspect, type PlannedFile, planWhole } from './planned-file.js'

/** What becomes of the files that an earlier `get` left in a folder. */
export interface Inheritance {
  /** Files that were not asked for this time, but are still part of the model. */
  carried: PlannedFile[]
  /** Unmodified files that the new model does not have. */
  remove: Removal[]
  /** Where blocks of the new model can be copied from. */
  reusable: FileLayout[]
  previous?: FolderState
}

async function readPrevious(
  dir: string,
  manifest: Manifest,
  onWarning: (message: string) => void,
): Promise<FolderState | undefined> {
  try {
    return await readState(dir, manifest)
  } catch (error) {
    if (!(error instanceof TensorSwapError) || error.code !== 'DAMAGED') throw error
    onWarning(`${error.message}; files of an earlier version, if any, are left where they are`)
    return undefined
  }
}

/** A team's fetch maps every other model that is here to its own. */
const indexes = new WeakMap<Manifest, DigestIndex>()

/** Maps the blocks of one manifest to those of another, or to -1. */
export function blockMap(from: Manifest, to: Manifest): (block: number) => number {
  if (from === to) return (block) => block
  const index = indexes.get(to) ?? new DigestIndex(to.digests)
  indexes.set(to, index)
  return (block) => index.find(from.digests, block * DIGEST_BYTES) ?? -1
}

/** `settled` holds the planned paths that need no more work, because they are already whole. */
export async function inherit(
  dir: string,
  next: FolderState,
  settled: Set<string>,
  options: HashOptions & { onWarning: (message: string) => void },
): Promise<Inheritance> {
  const inheritance: Inheritance = { carried: [], remove: [], reusable: [] }
  const previous = await readPrevious(dir, next.manifest, options.onWarning)
  if (previous === undefined) return inheritance
  inheritance.previous = previous
  const planned = new Set(next.files.map((file) => file.path))
  const toNew = blockMap(previous.manifest, next.manifest)

  await concurrently(previous.files, FILES_AT_ONCE, async (file) => {
    if (settled.has(file.path) || !(await isReachedDirectly(dir, file.path))) return
    const path = join(dir, file.path)
    // Every block is hashed as it is copied, so a wrong guess here costs one read.
    const blocks = Array.from(file.blocks, toNew)
    inheritance.reusable.push({ file: { name: file.path, path }, blocks, offsets: file.offsets })
    if (planned.has(file.path)) return

    const listed = file.prefix === undefined ? next.manifest.file(file.path) : undefined
    if (listed !== undefined) {
      if (previous.manifest.file(file.path)?.cid.equals(listed.cid)) inheritance.carried.push(planWhole(listed))
      else options.onWarning(`${file.path} is from the earlier version, and stays so because it was not picked`)
      return
    }
    const found = await inspect(previous.manifest, file, path, options)
    if (found?.isWhole) inheritance.remove.push({ path: file.path, stamp: found.stamp })
    else if (found !== undefined) options.onWarning(`${file.path} is not in this version, but is kept: it was modified`)
  })
  return inheritance
}
