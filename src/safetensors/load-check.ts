// Faults that leave a model's safetensors files readable, and still stop transformers or diffusers from loading it.
import { posix } from 'node:path'
import { TensorSwapError } from '../errors.js'
import { isReadByLoaders, isStandardPickle, isWeightsFile } from './file-roles.js'
import { folderOf } from './index-file.js'
import type { WeightChoice } from './weight-files.js'
import { CONFIG, isHidden, LOADERS, standardNames } from './weight-names.js'

/** The specification's limit. */
export const MAX_POINTER_BYTES = 1024
const POINTER = /^version https:\/\/git-lfs\.\S+\r?\n(?:.*\r?\n)*?oid sha256:/
/** A plain shard of a standard name: its stem and its format. */
const STANDARD_SHARD = /^((?:(?:diffusion_)?pytorch_)?model)-\d+-of-\d+\.(safetensors|bin)$/
const STANDARD_NAMES = LOADERS.flatMap((loader) => standardNames(loader))

/** Whether a file is what git leaves in place of one that LFS has not fetched. */
export function isLfsPointer(bytes: Uint8Array): boolean {
  return POINTER.test(Buffer.from(bytes).toString('latin1'))
}

/** Whether the loader that is given a path's folder, or else the model's, finds safetensors weights there. */
type HasSafetensors = (path: string) => boolean

/** A loader finds shards only through their index, which a trainer writes last. With no config there is no loader. */
export function checkShardsAreIndexed(paths: string[], hasSafetensors: HasSafetensors, choice: WeightChoice): void {
  const all = new Set(paths)
  for (const path of paths) {
    const [folder, [, stem, format] = []] = [folderOf(path), STANDARD_SHARD.exec(posix.basename(path)) ?? []]
    if (stem === undefined || !all.has(folder + CONFIG) || hasSafetensors(path)) continue
    const index = `${folder}${stem}.${format}.index.json`
    const loads = all.has(index) || STANDARD_NAMES.some((name) => all.has(folder + name))
    if (loads || choice.isWanted?.(index) === false) continue
    const advice = 'finish the save or the download, or name the files that you want with include'
    throw new TensorSwapError('BAD_INDEX', `${index} is missing, and no loader finds the shards without it; ${advice}`)
  }
}

/** Throws if a loader would read one of the `pointers`, and returns a warning for each of the others. */
export function checkPointers(
  paths: readonly string[],
  pointers: Set<string>,
  hasSafetensors: HasSafetensors,
): string[] {
  const real = new Set(paths.filter((path) => !pointers.has(path)))
  const hasWeights = [...real].some(isWeightsFile)
  const isNeeded = (path: string): boolean => {
    const [folder, name] = [folderOf(path), posix.basename(path)]
    if (isStandardPickle(path) && !hasSafetensors(path)) return true
    if (isWeightsFile(path)) return !hasWeights
    // A tokenizer is made from `tokenizer.json` where there is one, and a model that loads by itself needs no subfolder.
    if (name.endsWith('.model') && real.has(`${folder}tokenizer.json`)) return false
    return isReadByLoaders(path) && (folder === '' || !hasSafetensors(CONFIG))
  }
  return [...pointers].map((path) => {
    const problem = `${path} is a Git LFS pointer, not the file itself; run \`git lfs pull\``
    if (!isHidden(path) && isNeeded(path)) throw new TensorSwapError('BAD_PATH', problem)
    return `${problem}. The model loads without that file, which travels as it is`
  })
}
