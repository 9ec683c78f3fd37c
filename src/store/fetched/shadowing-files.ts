import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { folderOf } from '../../safetensors/index-file.js'
import { shadowingFiles } from '../../safetensors/weight-names.js'
import { inSlices } from '../../slices.js'
import { ifPresent } from '../disk-error.js'
import { isReachedDirectly } from '../paths.js'
import type { FolderState } from './folder-state.js'
import { type PlannedFile, planWhole } from './planned-file.js'

/** Everything but folders, in each of the folders that these paths lie in. */
async function filesBeside(dir: string, paths: string[]): Promise<string[]> {
  const found: string[] = []
  for (const folder of new Set(paths.map(folderOf))) {
    if (!(await isReachedDirectly(dir, folder))) continue
    for (const entry of (await ifPresent(readdir(join(dir, folder), { withFileTypes: true }))) ?? [])
      if (!entry.isDirectory()) found.push(folder + entry.name)
  }
  return found
}

/** The files that have the names of shards which an index of the model lists together with one of `own`. */
async function siblingShards({ manifest }: FolderState, own: Set<string>, others: string[]): Promise<string[]> {
  const listed = others.filter((path) => manifest.file(path) !== undefined)
  if (listed.length === 0) return []
  await inSlices(manifest.parse())
  return [...manifest.indexes().values()].flatMap((weightMap) => {
    const shards = new Set(weightMap.values())
    return [...shards].some((shard) => own.has(shard)) ? listed.filter((path) => shards.has(path)) : []
  })
}

/**
 * The folder's other files that a loader would take instead of the model's weights, or along with them. A file of the
 * model that was not picked does not count if it `isWhole`.
 */
export async function findShadowingFiles(
  dir: string,
  model: FolderState,
  isWhole: (file: PlannedFile) => Promise<boolean>,
): Promise<string[]> {
  const own = new Set(model.files.map(({ path }) => path))
  const others = (await filesBeside(dir, [...own])).filter((path) => !own.has(path))
  const shadowing: string[] = []
  for (const path of new Set([...shadowingFiles(own, others), ...(await siblingShards(model, own, others))])) {
    const listed = model.manifest.file(path)
    if (listed === undefined || !(await isWhole(planWhole(listed)))) shadowing.push(path)
  }
  return shadowing
}
