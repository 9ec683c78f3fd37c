import { TensorSwapError } from '../errors.js'
import { type Header, quoted, type TensorEntry } from './header.js'
import { folderOf } from './index-file.js'
import { computationOrder, pipelineOrder } from './order.js'
import { filesByVariant, groupBy } from './variants.js'

export interface CatalogEntry {
  /** As callers ask for it: `subfolder/name`, unless the subfolder was picked. */
  name: string
  nameInFile: string
  file: string
  dtype: string
  shape: number[]
  /** Counted from the file's first byte. */
  offset: number
  byteLength: number
  layer: number | undefined
  group: string
}

export interface Catalog {
  /** In computation order. */
  tensors: CatalogEntry[]
  /** Names that are not in `tensors` because several files hold them, with those files. */
  ambiguous: Map<string, string[]>
}

type WeightMap = Map<string, string>

/** A tensor's name in its files, and which of them hold it. */
type Holders = Map<string, string[]>

/** The indexes that transformers and diffusers load, which win over others in their folder. */
const STANDARD_INDEX = /(?:^|\/)(?:model|diffusion_pytorch_model)\.[^/]*$/

/** Lists a model's tensors, given the headers and the parsed indexes of its files by path. */
export function catalogTensors(
  headers: Map<string, Header>,
  indexes: Map<string, WeightMap>,
  options: { subfolder?: string; variant?: string } = {},
): Catalog {
  const { base, folders } = pickSubfolder(groupBy([...headers.keys()].sort(), folderOf), options.subfolder)
  const indexesByFolder = groupBy(indexes.keys(), folderOf)
  const holdersByPrefix = new Map<string, Holders>()
  for (const [folder, files] of pickVariant(folders, headers, options.variant)) {
    const weightMaps = usableIndexes(indexesByFolder.get(folder) ?? [], indexes, files)
    holdersByPrefix.set(folder.slice(base.length), findHolders(files, headers, weightMaps))
  }
  const ambiguous = takeAmbiguous(holdersByPrefix)

  const tensors: CatalogEntry[] = []
  let layers = 0
  for (const prefix of pipelineOrder([...holdersByPrefix.keys()])) {
    const holders = holdersByPrefix.get(prefix) as Holders
    const firstLayer = layers
    for (const { name, layer, group } of computationOrder([...holders.keys()])) {
      const [file] = holders.get(name) as string[]
      const header = headers.get(file) as Header
      const { dtype, shape, offset, byteLength } = header.tensors.get(name) as TensorEntry
      if (layer !== undefined) layers = firstLayer + layer + 1
      tensors.push({
        name: prefix + name,
        nameInFile: name,
        file,
        dtype,
        shape,
        offset: header.dataStart + offset,
        byteLength,
        layer: layer === undefined ? undefined : firstLayer + layer,
        group: prefix + group,
      })
    }
  }
  return { tensors, ambiguous }
}

function pickSubfolder(all: Map<string, string[]>, subfolder = ''): { base: string; folders: Map<string, string[]> } {
  const parts = subfolder.split('/').filter((part) => part !== '' && part !== '.')
  const base = parts.map((part) => `${part}/`).join('')
  const folders = new Map([...all].filter(([folder]) => folder.startsWith(base)))
  if (base !== '' && folders.size === 0) {
    const existing = [...all.keys()].filter((folder) => folder !== '').map((folder) => folder.slice(0, -1))
    throw noMatch(`in subfolder ${quoted(subfolder)}`, 'subfolders', existing)
  }
  return { base, folders }
}

/** Keeps each folder's files of the variant, or else its plain files, or else all that it has. */
function pickVariant(
  folders: Map<string, string[]>,
  headers: Map<string, Header>,
  variant = '',
): Map<string, string[]> {
  const picked = new Map<string, string[]>()
  const existing = new Set<string>()
  for (const [folder, files] of folders) {
    const variants = filesByVariant(files, headers, variant)
    for (const name of variants.keys()) if (name !== '') existing.add(name)
    picked.set(folder, variants.get(variant) ?? variants.get('') ?? files)
  }
  if (variant !== '' && !existing.has(variant))
    throw noMatch(`of variant ${quoted(variant)}`, 'variants', [...existing])
  return picked
}

/** Of one folder's indexes, those that name one of its `files`. */
function usableIndexes(paths: string[], indexes: Map<string, WeightMap>, files: string[]): WeightMap[] {
  const usable = paths.filter((path) => {
    const shards = new Set(indexes.get(path)?.values())
    return files.some((file) => shards.has(file))
  })
  const standard = usable.filter((path) => STANDARD_INDEX.test(path))
  return (standard.length > 0 ? standard : usable).map((path) => indexes.get(path) as WeightMap)
}

function findHolders(files: string[], headers: Map<string, Header>, weightMaps: WeightMap[]): Holders {
  const shards = new Set<string>()
  for (const weightMap of weightMaps) for (const shard of weightMap.values()) shards.add(shard)

  const holders: Holders = new Map()
  const contested = new Map<string, string[]>()
  for (const file of files) {
    if (shards.size > 0 && !shards.has(file)) continue
    for (const name of (headers.get(file) as Header).tensors.keys()) {
      const others = holders.get(name)
      if (others) {
        others.push(file)
        contested.set(name, others)
      } else holders.set(name, [file])
    }
  }
  for (const [name, candidates] of contested) {
    const chosen = candidates.filter((file) => weightMaps.some((weightMap) => weightMap.get(name) === file))
    if (chosen.length > 0) holders.set(name, chosen)
  }
  return holders
}

/** Removes and returns the names that more than one file answers to. */
function takeAmbiguous(holdersByPrefix: Map<string, Holders>): Map<string, string[]> {
  const ambiguous = new Map<string, string[]>()
  // Outer folders go first, so that they find all their rivals.
  for (const [prefix, holders] of [...holdersByPrefix].sort(([a], [b]) => a.length - b.length)) {
    for (const [name, files] of holders) {
      // A name may hold slashes itself: `unet/w` in a file at the top meets `w` in the folder `unet`.
      for (let end = name.indexOf('/') + 1; end > 0 && holdersByPrefix.size > 1; end = name.indexOf('/', end) + 1) {
        const inner = holdersByPrefix.get(prefix + name.slice(0, end))
        const rivals = inner?.get(name.slice(end))
        if (!rivals) continue
        files.push(...rivals)
        inner?.delete(name.slice(end))
      }
      if (files.length === 1) continue
      ambiguous.set(prefix + name, files.sort())
      holders.delete(name)
    }
  }
  return ambiguous
}

function noMatch(wanted: string, kind: string, existing: string[]): TensorSwapError {
  const offer = existing.length > 0 ? `its ${kind} are ${existing.sort().join(', ')}` : 'leave the option out'
  return new TensorSwapError('NO_MATCH', `the model has no safetensors files ${wanted}; ${offer}`)
}
