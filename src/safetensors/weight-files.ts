// The one place that decides which of a model's files are its weights, by the rules of transformers and diffusers.

import { posix } from 'node:path'
import { isWrongContent, TensorSwapError } from '../errors.js'
import type { Sliced } from '../slices.js'
import { type Header, quoted } from './header.js'
import { folderOf, isIndex, isSafetensors } from './index-file.js'
import { filesByVariant, groupBy } from './variants.js'
import { decidingConfigs, type WeightConfig } from './weight-config.js'
import {
  ADAPTER_CONFIG,
  ADAPTER_WEIGHTS,
  CONFIG,
  isHidden,
  LOADERS,
  PIPELINE_CONFIG,
  standardNames,
} from './weight-names.js'

/** Each tensor's name, and the path of its shard. */
export type WeightMap = Map<string, string>

/** A model, on disk or in a manifest. A file is parsed only when it matters, and then throws if it is malformed. */
export interface ModelFiles {
  readonly paths: readonly string[]
  header(path: string): Header
  index(path: string): WeightMap
}

export interface WeightChoice {
  subfolder?: string
  variant?: string
  /** Those that `configsToRead` names, by path. */
  configs?: ReadonlyMap<string, WeightConfig>
  /** The caller's filter. Where it leaves none of a folder's weights, the choice is made among the files that it leaves. */
  isWanted?: (path: string) => boolean
  /** A test for each `include` glob. One that matches none of the weights adds the files that it does match. */
  includes?: readonly ((path: string) => boolean)[]
}

/** The weights of one folder. */
export interface WeightSet {
  /** Safetensors files. A config or an index may have them in a subfolder. */
  files: string[]
  /** The indexes that list them, by path. */
  indexes: Map<string, WeightMap>
  /** Whether a loader would find them by their names or through the config. */
  isStandard: boolean
  /** Those that one loader reads, in its order. Of two tensors with one name it keeps the later, whatever the index says. */
  loadOrder?: string[]
}

/** Where the Hub's repos keep a model as its makers first released it. */
const ORIGINAL = 'original/'

/** What `read` gives, or undefined if a file that it reads is malformed. */
export function ifWellFormed<Value>(read: () => Value): Value | undefined {
  try {
    return read()
  } catch (error) {
    if (isWrongContent(error)) return undefined
    throw error
  }
}

/** `ifWellFormed` for a computation that pauses. */
export function* ifWellFormedSliced<Value>(read: Sliced<Value>): Sliced<Value | undefined> {
  try {
    return yield* read
  } catch (error) {
    if (isWrongContent(error)) return undefined
    throw error
  }
}

/** The configs that `chooseWeightFiles` must be given. There are none unless a folder has several sets of weights. */
export function configsToRead(model: ModelFiles, choice: WeightChoice = {}): string[] {
  const top = topOf(choice)
  const paths = model.paths.filter((path) => path.startsWith(top))
  const shardsOf = (index: string): Set<string> | undefined => ifWellFormed(() => new Set(model.index(index).values()))
  return decidingConfigs(paths, paths.filter(choice.isWanted ?? (() => true)), shardsOf, choice.variant)
}

/** A model's weights, by the prefix of their tensors' names: '' for the top folder, and `unet/` for a subfolder. */
export function chooseWeightFiles(model: ModelFiles, choice: WeightChoice = {}): Map<string, WeightSet> {
  return new WeightChooser(model, choice).choose()
}

export function isAdapterFile(path: string): boolean {
  return posix.basename(path) === ADAPTER_WEIGHTS
}

function topOf({ subfolder = '' }: WeightChoice): string {
  const parts = subfolder.split('/').filter((part) => part !== '' && part !== '.')
  return parts.map((part) => `${part}/`).join('')
}

class WeightChooser {
  readonly #model: ModelFiles
  readonly #choice: WeightChoice
  readonly #top: string
  readonly #variant: string
  readonly #paths: Set<string>
  readonly #isWanted: (path: string) => boolean
  /** The safetensors files that the filter leaves. Hidden ones count only if it leaves no other. */
  readonly #candidates: Set<string>
  readonly #indexesByFolder: Map<string, string[]>

  constructor(model: ModelFiles, choice: WeightChoice) {
    this.#model = model
    this.#choice = choice
    this.#top = topOf(choice)
    this.#variant = choice.variant ?? ''
    this.#isWanted = choice.isWanted ?? (() => true)
    const paths = model.paths.filter((path) => path.startsWith(this.#top)).sort()
    this.#paths = new Set(paths)
    const isVisible = (path: string): boolean => !isHidden(path.slice(this.#top.length))
    const wanted = paths.filter((path) => isSafetensors(path) && this.#isWanted(path))
    const hidden = (): string[] => wanted.filter((path) => ifWellFormed(() => model.header(path)))
    this.#candidates = new Set(wanted.some(isVisible) ? wanted.filter(isVisible) : hidden())
    this.#indexesByFolder = groupBy(paths.filter(isIndex).filter(isVisible), folderOf)
  }

  choose(): Map<string, WeightSet> {
    const top = this.#top
    const byFolder = groupBy(this.#candidates, folderOf)
    this.#checkOptions(byFolder)
    const configured = [...(this.#choice.configs?.keys() ?? [])].map(folderOf).filter((each) => each.startsWith(top))
    // A folder sorts before those inside it, so it is first to take the files that it names there.
    const folders = [...new Set([top, ...byFolder.keys(), ...configured])].sort()
    const sets = new Map<string, WeightSet>()
    const taken = new Set<string>()
    for (const folder of folders) {
      const free = (byFolder.get(folder) ?? []).filter((file) => !taken.has(file))
      if (free.length === 0 && byFolder.has(folder)) continue
      const main = sets.get(top)
      const set = main && this.#isWholeModel(main) ? this.#part(folder, free, main) : this.#inFolder(folder, free)
      if (set === undefined || set.files.length === 0) continue
      sets.set(folder, set)
      for (const file of set.files) taken.add(file)
    }
    // Diffusers loads a pipeline from its subfolders. The files beside them are the same weights for other programs.
    const isPipeline = this.#paths.has(top + PIPELINE_CONFIG) && [...sets.values()].some((set) => set.isStandard)
    if (isPipeline && sets.get(top)?.isStandard === false) sets.delete(top)
    this.#addIncluded(sets)
    return new Map([...sets].map(([folder, set]) => [folder.slice(top.length), set]))
  }

  #isWholeModel(set: WeightSet): boolean {
    return set.isStandard && [CONFIG, ADAPTER_CONFIG].some((name) => this.#paths.has(this.#top + name))
  }

  /**
   * A subfolder of a model that loads by itself may be a further part, such as a dense layer. It is left out if it is
   * another copy of the model, such as a trainer's checkpoint, or cannot be read: the model's loader does not need it.
   */
  #part(folder: string, files: string[], main: WeightSet): WeightSet | undefined {
    if (folder.startsWith(this.#top + ORIGINAL)) return undefined
    const mainHeaders = main.files.map((file) => this.#model.header(file))
    const isInMain = (name: string): boolean => mainHeaders.some(({ tensors }) => tensors.has(name))
    return ifWellFormed(() => {
      const set = this.#inFolder(folder, files)
      const names = set.files.flatMap((file) => [...this.#model.header(file).tensors.keys()])
      return names.some(isInMain) ? undefined : set
    })
  }

  #inFolder(folder: string, files: string[]): WeightSet {
    const adapter = files.filter((file) => isAdapterFile(file) && this.#paths.has(folder + ADAPTER_CONFIG))
    const rest = files.filter((file) => !adapter.includes(file))
    const base = this.#named(folder) ?? this.#standard(folder, this.#variant) ?? this.#byVariant(folder, rest)
    const extraNames = base.isStandard ? (this.#choice.configs?.get(folder + CONFIG)?.extraFiles ?? []) : []
    const extra = extraNames.map((name) => folder + name).filter((file) => files.includes(file))
    return {
      files: [...new Set([...base.files, ...extra, ...adapter])],
      indexes: base.indexes,
      isStandard: base.isStandard || (base.files.length === 0 && adapter.length > 0),
      loadOrder: base.loadOrder && [...base.loadOrder, ...extra],
    }
  }

  /** The weights that the folder's config names. As in transformers, a variant does not change them. */
  #named(folder: string): WeightSet | undefined {
    const name = this.#choice.configs?.get(folder + CONFIG)?.weights
    if (name === undefined) return undefined
    const path = posix.join(folder, name)
    const isValid = path.startsWith(folder) && this.#paths.has(path) && (isSafetensors(path) || isIndex(path))
    if (isValid) return this.#startingAt(path, folder)
    if (!this.#isWanted(path)) return undefined
    const problem = `${folder + CONFIG} has ${quoted(name)} as its transformers_weights, and the model has no such safetensors file or index`
    throw new TensorSwapError('BAD_INDEX', `${problem}; add that file, or pick others with include`)
  }

  /** The weights under a standard name. A folder that has them for both loaders and no config to decide gives both. */
  #standard(folder: string, variant: string): WeightSet | undefined {
    const firstSet = (names: string[]): WeightSet | undefined => {
      for (const path of names.map((name) => folder + name)) {
        const isReadable = this.#paths.has(path) && (isSafetensors(path) || isIndex(path))
        const set = isReadable ? this.#startingAt(path, folder) : undefined
        if (set !== undefined) return set
      }
      return undefined
    }
    const loader = this.#choice.configs?.get(folder + CONFIG)?.loader
    const own = loader && firstSet(standardNames(loader, variant))
    const sets = own ? [own] : LOADERS.flatMap((each) => firstSet(standardNames(each, variant)) ?? [])
    if (sets.length <= 1) return sets[0]
    const indexes = new Map(sets.flatMap((set) => [...set.indexes]))
    return { files: sets.flatMap((set) => set.files), indexes, isStandard: true }
  }

  /** One file, or the shards of one index. Undefined if the filter leaves none of them. */
  #startingAt(path: string, folder: string): WeightSet | undefined {
    if (isSafetensors(path))
      return this.#isWanted(path)
        ? { files: [path], indexes: new Map(), isStandard: true, loadOrder: [path] }
        : undefined
    let weightMap = this.#isWanted(path) ? this.#model.index(path) : ifWellFormed(() => this.#model.index(path))
    if (weightMap === undefined) return undefined
    // Transformers looks for shards from the model's folder, wherever the index is.
    const ownFolder = folderOf(path)
    if (ownFolder !== folder)
      weightMap = new Map([...weightMap].map(([name, shard]) => [name, folder + shard.slice(ownFolder.length)]))
    const isHere = (shard: string): boolean => isSafetensors(shard) && this.#paths.has(shard) && this.#isWanted(shard)
    const files = [...new Set(weightMap.values())].filter(isHere).sort()
    if (files.length === 0) return undefined
    return { files, indexes: new Map([[path, weightMap]]), isStandard: true, loadOrder: files }
  }

  /** The files of the variant, or else the plain ones, or else all. Any index that names one leaves out the others. */
  #byVariant(folder: string, all: string[]): WeightSet {
    const variants = this.#variantsOf(all)
    const ofVariant = this.#variant === '' ? undefined : variants.get(this.#variant)
    const plain = this.#variant === '' || ofVariant ? undefined : this.#standard(folder, '')
    if (plain !== undefined) return plain
    const files = ofVariant ?? variants.get('') ?? all
    const indexes = new Map<string, WeightMap>()
    const listed = new Set<string>()
    for (const path of files.length === 0 ? [] : (this.#indexesByFolder.get(folder) ?? [])) {
      const weightMap = this.#isWanted(path) ? this.#model.index(path) : ifWellFormed(() => this.#model.index(path))
      const shards = new Set(weightMap?.values())
      if (weightMap === undefined || !files.some((file) => shards.has(file))) continue
      indexes.set(path, weightMap)
      for (const shard of shards) listed.add(shard)
    }
    return { files: files.filter((file) => listed.size === 0 || listed.has(file)), indexes, isStandard: false }
  }

  #variantsOf(files: string[]): Map<string, string[]> {
    return filesByVariant(files, (file) => ifWellFormed(() => this.#model.header(file)), this.#variant)
  }

  #addIncluded(sets: Map<string, WeightSet>): void {
    const chosen = [...sets.values()].flatMap((set) => set.files)
    const idle = (this.#choice.includes ?? []).filter((matches) => !chosen.some(matches))
    const added = [...this.#candidates].filter((file) => idle.some((matches) => matches(file)))
    for (const [folder, files] of groupBy(added, folderOf)) {
      const set = sets.get(folder)
      if (set === undefined) sets.set(folder, this.#inFolder(folder, files))
      else {
        const variants = this.#variantsOf([...set.files, ...files])
        const sameVariant = [...variants.values()].find((each) => each.includes(set.files[0])) ?? []
        set.files.push(...files.filter((file) => sameVariant.includes(file)))
      }
    }
  }

  #checkOptions(byFolder: Map<string, string[]>): void {
    if (this.#top !== '' && byFolder.size === 0) {
      const folders = new Set(this.#model.paths.filter(isSafetensors).map((path) => folderOf(path).slice(0, -1)))
      throw noMatch(`in subfolder ${quoted(this.#choice.subfolder ?? '')}`, 'subfolders', folders)
    }
    if (this.#variant === '') return
    const variants = new Set([...byFolder.values()].flatMap((files) => [...this.#variantsOf(files).keys()]))
    const isFound = (folder: string): boolean => Boolean(this.#named(folder) ?? this.#standard(folder, this.#variant))
    if (!variants.has(this.#variant) && ![this.#top, ...byFolder.keys()].some(isFound))
      throw noMatch(`of variant ${quoted(this.#variant)}`, 'variants', variants)
  }
}

function noMatch(wanted: string, kind: string, existing: Set<string>): TensorSwapError {
  const names = [...existing].filter((name) => name !== '').sort()
  const offer = names.length > 0 ? `its ${kind} are ${names.join(', ')}` : 'leave the option out'
  return new TensorSwapError('NO_MATCH', `the model has no safetensors files ${wanted}; ${offer}`)
}
