import { decodeText } from './decode-text.js'
import { folderOf, isIndex, isSafetensors } from './index-file.js'
import { ADAPTER_WEIGHTS, CONFIG, isHidden, type Loader, standardNames } from './weight-names.js'

/** A larger file is not a config. The largest real ones list a few megabytes of labels. */
export const MAX_CONFIG_BYTES = 64 * 2 ** 20

/** What a folder's `config.json` says about its weight files. */
export interface WeightConfig {
  loader?: Loader
  /** Its `transformers_weights`: a safetensors file or an index, relative to the folder. */
  weights?: string
  /** Files that its type of model loads after the others, where they exist. */
  extraFiles?: string[]
}

/** The `extra_files` of transformers' config classes, by `model_type`. */
const EXTRA_FILES = new Map<unknown, string[]>([['jev', ['head.safetensors', 'readout.safetensors']]])

/** Python writes these words for floats that JSON lacks. Strings are matched too, in order to step over them. */
const STRING_OR_ODD_FLOAT = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?Infinity|NaN/g

/** A config that no loader could parse says nothing. */
export function parseWeightConfig(bytes: Uint8Array): WeightConfig {
  const text = decodeText(bytes)
  let config: Record<string, unknown> | null
  try {
    config = JSON.parse(text.replace(STRING_OR_ODD_FLOAT, (found) => (found.startsWith('"') ? found : 'null')))
  } catch (error) {
    if (error instanceof SyntaxError || error instanceof RangeError) return {}
    throw error
  }
  const weights = typeof config?.transformers_weights === 'string' ? config.transformers_weights : undefined
  if (weights === undefined && config?._class_name !== undefined) return { loader: 'diffusers' }
  if (weights === undefined && config?.model_type === undefined) return {}
  return { loader: 'transformers', weights, extraFiles: EXTRA_FILES.get(config?.model_type) }
}

/**
 * The configs that could change which of `candidates` are a model's weights. An ordinary model has none: its folder
 * holds one file, or one standard index with its shards, and perhaps an adapter.
 */
export function decidingConfigs(
  paths: readonly string[],
  candidates: readonly string[],
  shardsOf: (index: string) => ReadonlySet<string> | undefined,
  variant: string | undefined,
): string[] {
  const all = new Set(paths)
  const below = new Map<string, string[]>()
  for (const file of candidates.filter(isSafetensors)) {
    for (let above = folderOf(file); ; above = folderOf(above.slice(0, -1))) {
      if (all.has(above + CONFIG) && !isHidden(file.slice(above.length)) && file !== above + ADAPTER_WEIGHTS) {
        if (!below.has(above)) below.set(above, [])
        below.get(above)?.push(file)
      }
      if (above === '') break
    }
  }
  const hasIndex = paths.some(isIndex)
  const isOrdinary = (folder: string, files: string[]): boolean => {
    // A lone file of another name may need the config, to be taken in spite of a variant or through an index elsewhere.
    const isTakenAlone = (file: string): boolean =>
      folderOf(file) === folder && (file.startsWith(`${folder}model.`) || (variant === undefined && !hasIndex))
    if (files.length <= 1 && files.every(isTakenAlone)) return true
    if (files.every((file) => file.startsWith(`${folder}diffusion_pytorch_model`))) return true
    const [single, index] = standardNames('transformers').map((name) => folder + name)
    const shards = all.has(index) && !files.includes(single) ? shardsOf(index) : undefined
    return shards !== undefined && files.every((file) => shards.has(file))
  }
  return [...below].filter(([folder, files]) => !isOrdinary(folder, files)).map(([folder]) => folder + CONFIG)
}
