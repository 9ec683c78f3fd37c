// The file names that transformers, diffusers and PEFT look for in a folder.
import { folderOf } from './index-file.js'

export const CONFIG = 'config.json'
export const PIPELINE_CONFIG = 'model_index.json'
export const ADAPTER_CONFIG = 'adapter_config.json'
export const ADAPTER_WEIGHTS = 'adapter_model.safetensors'
const ADAPTER_PICKLE = 'adapter_model.bin'

export type Loader = 'transformers' | 'diffusers'

/** A loader takes the first of these that exists. Only diffusers prefers an index to a single file. */
const PRECEDENCE: Record<Loader, string[]> = {
  transformers: [
    'model.safetensors',
    'model.safetensors.index.json',
    'pytorch_model.bin',
    'pytorch_model.bin.index.json',
  ],
  diffusers: [
    'diffusion_pytorch_model.safetensors.index.json',
    'diffusion_pytorch_model.safetensors',
    'diffusion_pytorch_model.bin.index.json',
    'diffusion_pytorch_model.bin',
  ],
}

export const LOADERS = Object.keys(PRECEDENCE) as Loader[]

/** In order of precedence. A variant goes before the last suffix, as in `model.safetensors.index.fp16.json`. */
export function standardNames(loader: Loader, variant = ''): string[] {
  return PRECEDENCE[loader].map((name) =>
    variant === '' ? name : name.replace(/\.\w+$/, (end) => `.${variant}${end}`),
  )
}

/** Hidden files, such as the `._` twins that macOS writes on other systems' disks, and all that is in hidden folders. */
export function isHidden(path: string): boolean {
  return /(?:^|\/)\./.test(path)
}

/**
 * Those of a destination's `otherPaths` that transformers or diffusers would take instead of the model's weights, or
 * apply on top of them as an adapter.
 */
export function shadowingFiles(modelPaths: Iterable<string>, otherPaths: Iterable<string>): string[] {
  const own = new Set(modelPaths)
  const others = new Set([...otherPaths].filter((path) => !own.has(path)))
  const shadowing = new Set<string>()
  for (const path of own) {
    const folder = folderOf(path)
    const name = path.slice(folder.length)
    if (name === ADAPTER_PICKLE && !own.has(folder + ADAPTER_WEIGHTS)) shadowing.add(folder + ADAPTER_WEIGHTS)
    const variant = /^\w+(?:\.(?:safetensors|bin)\.index)?(?:\.(.+))?\.(?:safetensors|bin|json)$/.exec(name)?.[1]
    for (const loader of LOADERS) {
      const names = standardNames(loader, variant)
      if (!names.includes(name)) continue
      const taken = names.findIndex((each) => own.has(folder + each))
      for (const earlier of names.slice(0, taken)) shadowing.add(folder + earlier)
      if (loader === 'transformers' && others.has(folder + ADAPTER_CONFIG))
        for (const each of [ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_PICKLE]) shadowing.add(folder + each)
    }
  }
  return [...shadowing].filter((path) => others.has(path)).sort()
}
