// Tells by their names which files of a repo are other forms of its safetensors weights. What is in doubt is no
// duplicate: a file too many costs time, and a file too few breaks the model.
import { folderOf } from '../safetensors/index-file.js'
import { LOADERS, standardNames } from '../safetensors/weight-names.js'

const TORCH = 'safetensors|bin|pt|pth|ckpt'
const INDEX = new RegExp(`^(.+)\\.(${TORCH})\\.index(\\.[^.]+)?\\.json$`)
const WEIGHTS = new RegExp(`^(.+)\\.(${TORCH})$`)
const SHARD_NUMBER = /-\d{5}-of-\d{5,6}/
/** A model that has been converted for another framework. A Core ML package is a folder. */
const EXPORT =
  /^(.*?\/)??([^/]+?)(?:\.(?:h5|keras|msgpack|ot|onnx|onnx[._]data(?:_\d+)?|gguf|tflite|mlmodel|nemo)(?:\.index\.json)?|\.mlpackage\/.*|(?<=openvino_[^/]*)\.(?:bin|xml))$/
/** Where converters put their output, beside the weights that they have read. */
const EXPORT_FOLDER = /(?<=^|\/)(?:onnx|openvino|coreml|gguf|tflite)\/.*$/
/** Words that tell a file's framework, precision or hardware, and not which part of a model it is. */
const FORM_WORD =
  /^(?:tf|flax|rust|openvino|ggml|pytorch|diffusion|(?:b?f|fp|float|q?u?int|bnb|i?q|o)?\d+(?:bits?|f16)?|[kmsl]|xx?s|quantized|optimized|merged|avx\d*|vnni|arm64)$/
/** What converters call a whole model, or the halves that they split it into. */
const WHOLE_MODEL = /^(?:(?:encoder |decoder |decoder with past )?model)?$/
/** Where a repo keeps a model as its makers first released it. */
const ORIGINAL = 'original/'

interface Weights {
  folder: string
  /** The same for all the shards, the index and the formats of one set of weights, such as `model.fp16`. */
  name: string
  isSafetensors: boolean
  isShard: boolean
}

function weightsOf(path: string): Weights | undefined {
  const folder = folderOf(path)
  const file = path.slice(folder.length)
  const [, stem, format, variant = ''] = INDEX.exec(file) ?? WEIGHTS.exec(file) ?? []
  if (stem === undefined) return undefined
  const name = stem.replace(SHARD_NUMBER, '').replace(/^(open_clip_)?pytorch_model\b/, '$1model') + variant
  return { folder, name, isSafetensors: format === 'safetensors', isShard: SHARD_NUMBER.test(stem) }
}

/** The names of the sets that are taken whole and can be loaded, by folder. Shards load only through an index. */
function setsTaken(paths: string[], taken: Set<string>): Map<string, Set<string>> {
  const all = paths.flatMap((path) => {
    const weights = weightsOf(path)
    return weights?.isSafetensors ? [{ ...weights, isTaken: taken.has(path) }] : []
  })
  const sets = new Map<string, Set<string>>()
  for (const { folder, name } of all.filter(({ isShard }) => !isShard))
    sets.set(folder, (sets.get(folder) ?? new Set<string>()).add(name))
  for (const { folder, name } of all.filter(({ isTaken }) => !isTaken)) sets.get(folder)?.delete(name)
  return sets
}

/** A name without the words that only tell its form, so `model_quint8_avx2` gives `model`. */
function partOf(stem: string): string {
  const words = stem.replace(SHARD_NUMBER, '').toLowerCase().split(/[-_.]/)
  return words.filter((word) => !FORM_WORD.test(word)).join(' ')
}

/** Those of the `taken` files, among all the `paths` of the repo, whose weights are also taken as safetensors. */
export function duplicatesAmong(taken: Set<string>, paths: string[], repo: string): Set<string> {
  const sets = setsTaken(paths, taken)
  const wholeModels = LOADERS.map((loader) => weightsOf(standardNames(loader)[0])?.name ?? '')
  const hasModel = (folder: string): boolean => wholeModels.some((name) => sets.get(folder)?.has(name))
  const repoName = partOf(repo.slice(repo.indexOf('/') + 1))

  const isExportOfTaken = (ownFolder: string, stem: string): boolean => {
    const part = partOf(stem)
    return [ownFolder, ownFolder.replace(EXPORT_FOLDER, '')].some(
      (folder) => sets.get(folder)?.has(stem) || (hasModel(folder) && (WHOLE_MODEL.test(part) || part === repoName)),
    )
  }
  const isDuplicate = (path: string): boolean => {
    const weights = weightsOf(path)
    if (weights?.isSafetensors) return false
    const [, folder = '', stem] = EXPORT.exec(path) ?? []
    if (path.startsWith(ORIGINAL) && hasModel('') && (stem !== undefined || isOriginalWeights(path))) return true
    if (stem !== undefined) return isExportOfTaken(folder, stem)
    return weights !== undefined && sets.get(weights.folder)?.has(weights.name) === true
  }
  return new Set([...taken].filter(isDuplicate))
}

/** Any other `.bin` may be a vocabulary. */
function isOriginalWeights(path: string): boolean {
  return /(?:(?:model|weights)[^/]*\.bin(?:\.index[^/]*\.json)?|\.(?:pt|pth|ckpt))$/.test(path)
}
