// Decides whether a model is the next version of one that an earlier fetch left in a folder.
import type { Manifest } from '../../dag/manifest.js'
import { isBoilerplate, weightsAmong } from '../../safetensors/file-roles.js'
import { isSafetensors } from '../../safetensors/index-file.js'
import { digestOf } from '../blocks/hasher.js'
import { foldersAbove } from '../paths.js'
import type { FolderState } from './folder-state.js'
import { pickedFrom } from './pick.js'
import type { PlannedFile } from './planned-file.js'

/** A file, and the manifest whose blocks it is made of. */
export interface ModelFile {
  manifest: Manifest
  file: PlannedFile
}

/** A file of a pick also stands for the file that it was cut from. */
function pathsOf({ files }: FolderState): string[] {
  return files.flatMap(({ path, prefix }) => (prefix === undefined ? [path] : [path, pickedFrom(path)]))
}

/**
 * Whether `next` takes the place of `earlier`: it is the same model, or has the same kind of weights and needs a path
 * that the earlier one has. A shared path alone is not enough: an adapter has its base's tokenizer, and every repo a README.
 */
export function succeeds(next: FolderState, earlier: FolderState): boolean {
  if (next.manifest.root.equals(earlier.manifest.root)) return true
  const [has, had] = [next, earlier].map(({ manifest }) => weightsAmong(manifest.files.map(({ path }) => path)))
  if (has !== had && !(has === 'model' && had === 'none')) return false
  const paths = new Set(pathsOf(next).filter((path) => !isBoilerplate(path)))
  const folders = new Set([...paths].flatMap(foldersAbove))
  return pathsOf(earlier).some(
    (path) => folders.has(path) || [path, ...foldersAbove(path)].some((each) => paths.has(each)),
  )
}

/** Those of a folder's models, the latest first, whose place `next` takes. */
export function succeededBy(next: FolderState, models: FolderState[]): Set<FolderState> {
  const roots = new Set<string | undefined>([next.manifest.root.toString()])
  const succeeded = new Set<FolderState>()
  for (const model of models) {
    if (!roots.has(model.successor) && !succeeds(next, model)) continue
    roots.add(model.manifest.root.toString())
    succeeded.add(model)
  }
  return succeeded
}

/** Whether two files are known to have the same bytes or different ones. Undefined if they are hashed in unlike ways. */
export function hasSameBytes(a: ModelFile, b: ModelFile): boolean | undefined {
  if (a.file.size !== b.file.size) return false
  const isCutAlike =
    a.file.blocks.length === b.file.blocks.length && a.file.offsets.every((at, leaf) => at === b.file.offsets[leaf])
  if (!isCutAlike) return undefined
  if (!Buffer.from(a.file.prefix ?? []).equals(Buffer.from(b.file.prefix ?? []))) return false
  const digest = ({ manifest, file }: ModelFile, leaf: number): Buffer => digestOf(manifest.digests, file.blocks[leaf])
  if (a.file.blocks.every((_, leaf) => digest(a, leaf).equals(digest(b, leaf)))) return true
  return a.manifest.wrapped || b.manifest.wrapped ? undefined : false
}

/** Gives a function from an earlier file that was not asked for this time to its plan, if it is still part of `next`. */
export function carriedInto(next: FolderState): (earlier: ModelFile) => PlannedFile | undefined {
  // A pick gives way to any other choice of tensors, but not to a fetch of the small files alone.
  const hasWeights = next.files.some(({ path }) => isSafetensors(path))
  return ({ manifest, file }) => {
    if (file.prefix !== undefined) return !hasWeights && manifest.root.equals(next.manifest.root) ? file : undefined
    const listed = next.manifest.file(file.path)
    return listed !== undefined && manifest.file(file.path)?.cid.equals(listed.cid) ? listed : undefined
  }
}
