import pMap from 'p-map'
import { badArgument, checkInteger, checkKeys, checkStrings } from '../arguments.js'
import type { Manifest, ManifestFile } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import { isIndex, isSafetensors } from '../safetensors/index-file.js'
import { ambiguousName, type ListedTensor, listTensors, type TensorList } from '../safetensors/tensor-list.js'
import { MAX_CONFIG_BYTES, parseWeightConfig, type WeightConfig } from '../safetensors/weight-config.js'
import { chooseWeightFiles, configsToRead, ifWellFormedSliced, type WeightChoice } from '../safetensors/weight-files.js'
import { atOnce, forEachSliced, inSlices, type Sliced } from '../slices.js'
import { FILES_AT_ONCE } from '../store/file-batches.js'
import { globMatcher, pathFilter } from '../store/glob.js'
import { noFileMatches } from '../store/glob-warnings.js'
import type { FileMetadata, OpenOptions, TensorMetadata, TensorPick } from './api.js'

export interface OrderedTensor extends ListedTensor {
  /** Its place in computation order. */
  order: number
}

interface TensorTable {
  entries: OrderedTensor[]
  byName: Map<string, OrderedTensor>
  ambiguous: TensorList['ambiguous']
  /** The highest layer number in the whole model, even if some files are left out. It is -1 if no layer is numbered. */
  lastLayer: number
}

export function isPicking(pick: TensorPick): boolean {
  return pick.layers !== undefined || pick.tensors !== undefined
}

/** The `subfolder` option as a path in the model, or undefined for the model's top folder. */
export function subfolderOf({ subfolder }: OpenOptions): string | undefined {
  if (typeof (subfolder ?? '') !== 'string') throw badArgument('subfolder', 'a string', subfolder)
  return subfolder?.replace(/^\.\/|\/+$/g, '') || undefined
}

/** The files and tensors of a model that a caller has opened. Tensors are worked out when first asked about. */
export class Listing {
  readonly manifest: Manifest
  /** Whether `include` named the files, so that they are wanted beside a pick of tensors. */
  readonly hasInclude: boolean
  readonly #wanted: ManifestFile[]
  readonly #choice: WeightChoice
  /**
   * The choice that `save` uses. If `include` names no weights, it only adds files, and tensors are picked from all.
   */
  readonly #savedChoice: WeightChoice
  readonly #hasWeights: boolean
  readonly #configs = new Map<string, WeightConfig>()
  #decidingConfigs: string[] | undefined
  #files: ManifestFile[] | undefined
  #catalog: TensorTable | undefined
  #metadata: Map<string, TensorMetadata> | undefined
  #byCid: Map<string | undefined, string> | undefined

  /** `isHeld` narrows the listing to the files that a local folder holds. */
  constructor(manifest: Manifest, options: OpenOptions, isHeld: (path: string) => boolean = () => true) {
    if (typeof (options.variant ?? '') !== 'string') throw badArgument('variant', 'a string', options.variant)
    const subfolder = subfolderOf(options)
    const inFolder = manifest.files.filter(({ path }) => subfolder === undefined || path.startsWith(`${subfolder}/`))
    if (inFolder.length === 0 && subfolder !== undefined) {
      const folders = new Set(
        manifest.files.filter(({ path }) => path.includes('/')).map(({ path }) => path.split('/')[0]),
      )
      throw new TensorSwapError(
        'NO_MATCH',
        `the model has no folder ${subfolder}; it has ${[...folders].slice(0, 20).join(', ') || 'none'}`,
      )
    }
    const passes = pathFilter(options)
    const isWanted = (path: string): boolean => passes(path) && isHeld(path)
    this.manifest = manifest
    this.hasInclude = (options.include?.length ?? 0) > 0
    this.#wanted = inFolder.filter(({ path }) => isWanted(path))
    if (this.#wanted.length === 0 && inFolder.length > 0)
      throw noFileMatches(
        options,
        inFolder.map(({ path }) => path),
      )
    const choice = { subfolder, variant: options.variant, configs: this.#configs }
    const includes = options.include?.map((glob) => pathFilter({ include: [glob] }))
    this.#choice = { ...choice, isWanted, includes }
    this.#hasWeights = this.#wanted.some(({ path }) => isSafetensors(path))
    this.#savedChoice = this.#hasWeights
      ? this.#choice
      : { ...choice, isWanted: pathFilter({ exclude: options.exclude }) }
  }

  /**
   * Reads the configs that decide which files are the weights, and must come before any question about tensors. An
   * ordinary model has no such config. `read` gives undefined for a file that cannot be had.
   */
  async readConfigs(read: (file: ManifestFile) => Promise<Uint8Array | undefined>, isForSave = false): Promise<void> {
    if (!this.#hasWeights && !isForSave) return
    await inSlices(this.manifest.parse())
    const paths = this.#configPaths.filter((path) => !this.#configs.has(path))
    const readOne = async (path: string): Promise<void> => {
      const file = this.manifest.file(path) as ManifestFile
      const bytes = file.size > MAX_CONFIG_BYTES ? undefined : await read(file)
      this.#configs.set(path, bytes === undefined ? {} : parseWeightConfig(bytes))
    }
    await pMap(paths, readOne, { concurrency: FILES_AT_ONCE })
  }

  /**
   * Works out the tensors ahead of need, since the questions below cannot pause and a large model takes seconds. Call it
   * after `readConfigs`. A fault in the weights is left for the first question to throw, as the files are still of use.
   */
  async prepare(): Promise<void> {
    try {
      this.#catalog ??= await inSlices(this.#list(this.#choice))
    } catch (error) {
      if (!(error instanceof TensorSwapError)) throw error
    }
  }

  /** `tensorMetadata`, for a process that must go on answering others meanwhile. */
  async describeTensors(): Promise<Map<string, TensorMetadata>> {
    await this.prepare()
    this.#metadata ??= await inSlices(this.#describe())
    return this.#metadata
  }

  /** With a variant, the weights of other variants are left out. */
  get files(): ManifestFile[] {
    if (this.#choice.variant === undefined) return this.#wanted
    if (this.#files !== undefined) return this.#files
    const used = new Set([...this.entries.map(({ file }) => file), ...[...this.#tensors().ambiguous.values()].flat()])
    const isUsedIndex = (path: string): boolean =>
      [...(this.manifest.indexes().get(path)?.values() ?? [])].some((shard) => used.has(shard))
    this.#files = this.#wanted.filter(({ path }) =>
      isSafetensors(path) ? used.has(path) : !isIndex(path) || isUsedIndex(path),
    )
    return this.#files
  }

  /** The tensors, in computation order. */
  get entries(): OrderedTensor[] {
    return this.#tensors().entries
  }

  get fileMetadata(): Map<string, FileMetadata> {
    return new Map(this.files.map(({ path, size, cid }) => [path, { path, size, cid: cid.toString() }]))
  }

  get tensorMetadata(): Map<string, TensorMetadata> {
    this.#metadata ??= atOnce(this.#describe())
    return this.#metadata
  }

  fileOf(entry: ListedTensor): ManifestFile {
    return this.manifest.file(entry.file) as ManifestFile
  }

  /** A path is looked for in the subfolder first. */
  file(path: string): ManifestFile {
    const { subfolder } = this.#choice
    const file =
      (subfolder === undefined ? undefined : this.manifest.file(`${subfolder}/${path}`)) ?? this.manifest.file(path)
    if (file === undefined) throw new TensorSwapError('NOT_FOUND', `the model has no file ${path}`)
    return file
  }

  /** Returns undefined if the model has no such tensor, and throws if several files have one of that name. */
  find(name: string): OrderedTensor | undefined {
    const { byName, ambiguous } = this.#tensors()
    const files = ambiguous.get(name)
    if (files === undefined) return byName.get(name)
    throw ambiguousName(name, files)
  }

  tensor(nameOrCid: string): OrderedTensor {
    if (typeof nameOrCid !== 'string') throw badArgument("a tensor's name", 'a string', nameOrCid)
    const entry = this.find(nameOrCid) ?? this.#findByCid(nameOrCid)
    if (entry !== undefined) return entry
    const near = this.entries.find(
      ({ name }) => name.endsWith(`.${nameOrCid}`) || name.endsWith(`/${nameOrCid}`) || nameOrCid.endsWith(`.${name}`),
    )
    const hint = near
      ? `; it has ${near.name}`
      : nameOrCid.endsWith('lm_head.weight')
        ? '; a head that is tied to the embeddings is not stored'
        : ''
    throw new TensorSwapError('NOT_FOUND', `the model has no tensor ${nameOrCid}${hint}`)
  }

  /** The picked tensors in computation order. Each glob must match one, and the layers must all be in the model. */
  pick(pick: TensorPick): OrderedTensor[] {
    return this.#pickFrom(this.#tensors(), pick)
  }

  pickToSave(pick: TensorPick): OrderedTensor[] {
    return this.#pickFrom(this.#hasWeights ? this.#tensors() : atOnce(this.#list(this.#savedChoice)), pick)
  }

  #pickFrom({ entries, ambiguous, lastLayer }: TensorTable, pick: TensorPick): OrderedTensor[] {
    const globs = checkStrings('tensors', pick.tensors ?? [])
    // Whole names are looked up, since a rank may ask for each of a hundred thousand tensors by its name.
    const names = new Set(globs.length === 0 ? [] : entries.map(({ name }) => name))
    const isWholeName = (glob: string): boolean => names.has(glob) && !/[*?[]/.test(glob)
    const named = new Set(globs.filter(isWholeName))
    const patterns = globs.filter((glob) => !named.has(glob))
    const matchers = patterns.map(globMatcher)
    for (const [name, files] of ambiguous)
      if (globs.length === 0 || named.has(name) || matchers.some((matches) => matches(name)))
        throw ambiguousName(name, files)
    if (!isPicking(pick)) return entries
    if (entries.length === 0) throw new TensorSwapError('NO_MATCH', 'no safetensors file is left to pick tensors from')

    const tests = matchers.map((matches, index) => ({
      takes: (entry: OrderedTensor) => entry.name === patterns[index] || matches(entry.name),
      problem: `no tensor matches '${patterns[index]}'`,
    }))
    if (pick.layers !== undefined) {
      checkKeys('layers', pick.layers, ['first', 'last'])
      const first = checkInteger('layers.first', pick.layers.first, 0)
      const last = checkInteger('layers.last', pick.layers.last, first)
      if (last > lastLayer) {
        const has = lastLayer < 0 ? 'no numbered layer' : `layers 0-${lastLayer}`
        const beyond = Math.max(first, lastLayer + 1)
        const lacking = beyond === last ? `layer ${last}` : `layers ${beyond}-${last}`
        throw new TensorSwapError('NO_MATCH', `no tensor is in ${lacking}; the model has ${has}`)
      }
      tests.push({
        takes: ({ layer = -1 }) => layer >= first && layer <= last,
        problem: `no tensor of layers ${first}-${last} is in the files that are left; widen include or exclude`,
      })
    }
    const unmatched = tests.find(({ takes }) => !entries.some(takes))
    if (unmatched !== undefined || tests.length + named.size === 0)
      throw new TensorSwapError('NO_MATCH', unmatched?.problem ?? 'no tensor is picked')
    return entries.filter((entry) => named.has(entry.name) || tests.some(({ takes }) => takes(entry)))
  }

  #findByCid(cid: string): OrderedTensor | undefined {
    if (!/^baf[a-z2-7]{50,}$/.test(cid)) return undefined
    this.#byCid ??= new Map([...this.tensorMetadata].reverse().map(([name, metadata]) => [metadata.cid, name]))
    const name = this.#byCid.get(cid)
    return name === undefined ? undefined : this.find(name)
  }

  get #configPaths(): string[] {
    this.#decidingConfigs ??= configsToRead(this.manifest, this.#savedChoice)
    return this.#decidingConfigs
  }

  #tensors(): TensorTable {
    this.#catalog ??= atOnce(this.#list(this.#choice))
    return this.#catalog
  }

  *#describe(): Sliced<Map<string, TensorMetadata>> {
    const metadata = new Map<string, TensorMetadata>()
    yield* forEachSliced(this.entries, (entry) => {
      const { name, dtype, shape, byteLength, file, layer, offset } = entry
      const cid = this.manifest.rangeCid(this.fileOf(entry), offset, byteLength)
      metadata.set(name, { dtype, shape: [...shape], byteLength, cid, file, layer })
    })
    return metadata
  }

  *#list(choice: WeightChoice): Sliced<TensorTable> {
    const { manifest } = this
    const { subfolder, variant, configs, isWanted = () => true } = choice
    const top = subfolder === undefined ? '' : `${subfolder}/`
    const files = manifest.paths.filter((path) => isSafetensors(path) && path.startsWith(top))
    if (!files.some(isWanted)) return { entries: [], byName: new Map(), ambiguous: new Map(), lastLayer: -1 }
    const unread = this.#configPaths.find((path) => !this.#configs.has(path))
    if (unread !== undefined) throw new TensorSwapError('INTERNAL', `tensors were listed before ${unread} was read`)

    function* catalogOf(given: WeightChoice): Sliced<TensorList> {
      return yield* listTensors(manifest, chooseWeightFiles(manifest, given))
    }
    const { tensors, ambiguous } = yield* catalogOf(choice)
    // Layers keep the numbers that they have in the whole model, whichever shards are left out.
    const whole = files.every(isWanted)
      ? undefined
      : yield* ifWellFormedSliced(catalogOf({ subfolder, variant, configs }))
    const table: TensorTable = { entries: [], byName: new Map(), ambiguous, lastLayer: -1 }
    const layers = new Map<string, number | undefined>()
    yield* forEachSliced(whole?.tensors ?? [], ({ name, layer }) => {
      layers.set(name, layer)
      table.lastLayer = Math.max(table.lastLayer, layer ?? -1)
    })
    yield* forEachSliced(tensors, (tensor, order) => {
      const entry = Object.assign(tensor, { order, layer: layers.get(tensor.name) ?? tensor.layer })
      table.entries.push(entry)
      table.byName.set(entry.name, entry)
      table.lastLayer = Math.max(table.lastLayer, entry.layer ?? -1)
    })
    return table
  }
}
