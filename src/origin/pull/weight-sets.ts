// Which files of a repo are of use only together. Other formats and quantisations of the same weights are other sets.
import { folderOf, isSafetensors } from '../../safetensors/index-file.js'
import { PIPELINE_CONFIG } from '../../safetensors/weight-names.js'
import type { RepoFile } from '../../team/catalog-entry.js'

/** A larger file is taken for weights, whatever its name. Tokenizers stay below it. */
const MAX_SMALL_BYTES = 64 * 2 ** 20
/** A `.bin` of up to this size is more likely a trainer's arguments. */
const MAX_TINY_BYTES = 2 ** 20
const WEIGHTS = /\.(bin|pt|pth|ckpt|gguf|onnx|h5|msgpack)$/
const SHARD_NUMBER = /[-_.]\d+-of-(\d+)(?=[^/]*$)/
/** The name that a loader looks for in the folder of each part of a model, with its variant and its format. */
const PART = /^(?:diffusion_)?(?:pytorch_)?model(\.[^.]+)?\.(safetensors|bin)$/
/** It lists the parts of a sentence-transformers model: the top folder, and folders such as `2_Dense`. */
const MODULES = 'modules.json'

export function isWeights({ path, size }: RepoFile): boolean {
  return (
    size > MAX_SMALL_BYTES ||
    isSafetensors(path) ||
    (size > MAX_TINY_BYTES && WEIGHTS.test(path)) ||
    SHARD_NUMBER.test(path)
  )
}

/** A repo has many of these, of which a client takes one. A projector goes with any of them. */
export function isQuantised(path: string): boolean {
  return path.endsWith('.gguf') && !path.includes('mmproj')
}

/** The same for all the shards of one set. Any other file is a set of its own. */
export function setKeyOf(path: string): string {
  return path.replace(SHARD_NUMBER, '\0$1')
}

function smallestSet(files: RepoFile[]): RepoFile[] {
  const sets = new Map<string, RepoFile[]>()
  for (const file of files) sets.set(setKeyOf(file.path), [...(sets.get(setKeyOf(file.path)) ?? []), file])
  const bytesOf = (set: RepoFile[]): number => set.reduce((sum, { size }) => sum + size, 0)
  return [...sets.values()].sort((a, b) => bytesOf(a) - bytesOf(b))[0] ?? []
}

function formOf(path: string): { variant: string; format: string } | undefined {
  const [, variant = '', format] = PART.exec(path.slice(folderOf(path).length).replace(SHARD_NUMBER, '')) ?? []
  return format === undefined ? undefined : { variant, format }
}

/** Tells the folders of a model's parts, if the repo has a file that says that it has parts. */
function partFoldersOf(all: RepoFile[]): RegExp | undefined {
  if (all.some(({ path }) => path === PIPELINE_CONFIG)) return /^[^/]+\/$/
  return all.some(({ path }) => path === MODULES) ? /^(\d+_[^/]+\/)?$/ : undefined
}

/**
 * The weights of other sets that a loader takes with the file. It goes by names, and where a loader has a choice, it
 * takes the smallest: a file too many would refuse a model that fits.
 */
export function partsBeside(file: RepoFile, all: RepoFile[]): RepoFile[] {
  const { path } = file
  if (isQuantised(path))
    return smallestSet(all.filter((each) => each.path.endsWith('.gguf') && !isQuantised(each.path)))
  if (path.endsWith('.onnx')) return all.filter((each) => each.path.replace(/[._]data(_\d+)?$/, '\0') === `${path}\0`)
  const form = formOf(path)
  const partFolders = form && partFoldersOf(all)
  if (form === undefined || !partFolders?.test(folderOf(path))) return []
  const others = all.filter((each) => folderOf(each.path) !== folderOf(path) && formOf(each.path) !== undefined)
  const folders = [...new Set(others.map((each) => folderOf(each.path)))].filter((folder) => partFolders.test(folder))
  return folders.flatMap((folder) => {
    const having = (variant: string): RepoFile[] =>
      others.filter((each) => folderOf(each.path) === folder && formOf(each.path)?.variant === variant)
    // A part that lacks the variant is loaded in its plain form.
    const forms = having(form.variant).length > 0 ? having(form.variant) : having('')
    const alike = forms.filter((each) => formOf(each.path)?.format === form.format)
    return smallestSet(alike.length > 0 ? alike : forms)
  })
}
