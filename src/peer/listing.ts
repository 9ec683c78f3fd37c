import type { Manifest, ManifestFile } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import { type Catalog, type CatalogEntry, catalogTensors } from '../safetensors/catalog.js'
import { isIndex, isSafetensors } from '../safetensors/index-file.js'
import { globMatcher, pathFilter } from '../store/glob.js'
import { noFileMatches } from '../store/glob-slips.js'
import type { FileMetadata, OpenOptions, TensorMetadata, TensorPick } from './api.js'
import { badArgument, checkInteger, checkKeys, checkStrings } from './settings.js'

export interface Listed extends CatalogEntry {
  /** Its place in computation order. */
  order: number
}

export function isPicking(pick: TensorPick): boolean {
  return pick.layers !== undefined || pick.tensors !== undefined
}

/** As a path in the model. Undefined for the top. */
export function subfolderOf({ subfolder }: OpenOptions): string | undefined {
  if (typeof (subfolder ?? '') !== 'string') throw badArgument('subfolder', 'a string', subfolder)
  return subfolder?.replace(/^\.\/|\/+$/g, '') || undefined
}

/** The files and tensors of a model that a caller has opened. Tensors are worked out when first asked about. */
export class Listing {
  readonly manifest: Manifest
  readonly files: ManifestFile[]
  /** Whether `include` named the files, so that they are wanted beside a pick of tensors. */
  readonly hasInclude: boolean
  readonly #choice: Pick<OpenOptions, 'subfolder' | 'variant'>
  readonly #exclude: string[] | undefined
  #catalog: { entries: Listed[]; byName: Map<string, Listed>; ambiguous: Catalog['ambiguous'] } | undefined
  #metadata: Map<string, TensorMetadata> | undefined
  #byCid: Map<string | undefined, string> | undefined

  constructor(manifest: Manifest, options: OpenOptions) {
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
    const isWanted = pathFilter(options)
    this.manifest = manifest
    this.hasInclude = (options.include?.length ?? 0) > 0
    this.#choice = { subfolder, variant: options.variant }
    this.#exclude = options.exclude
    this.files = inFolder.filter(({ path }) => isWanted(path))
    if (this.files.length === 0 && inFolder.length > 0)
      throw noFileMatches(
        options,
        inFolder.map(({ path }) => path),
      )
    if (options.variant === undefined) return
    const used = new Set(this.entries.map(({ file }) => file))
    const isUsedIndex = (path: string): boolean =>
      [...(manifest.indexes().get(path)?.values() ?? [])].some((shard) => used.has(shard))
    this.files = this.files.filter(({ path }) =>
      isSafetensors(path) ? used.has(path) : !isIndex(path) || isUsedIndex(path),
    )
  }

  /** In computation order. */
  get entries(): Listed[] {
    return this.#tensors().entries
  }

  get fileMetadata(): Map<string, FileMetadata> {
    return new Map(this.files.map(({ path, size, cid }) => [path, { path, size, cid: cid.toString() }]))
  }

  get tensorMetadata(): Map<string, TensorMetadata> {
    this.#metadata ??= new Map(
      this.entries.map((entry) => {
        const { name, dtype, shape, byteLength, file, layer, offset } = entry
        const cid = this.manifest.rangeCid(this.fileOf(entry), offset, byteLength)
        return [name, { dtype, shape: [...shape], byteLength, cid, file, layer }]
      }),
    )
    return this.#metadata
  }

  fileOf(entry: CatalogEntry): ManifestFile {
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

  /** Undefined if the model has no such tensor. Throws if it has several. */
  find(name: string): Listed | undefined {
    const { byName, ambiguous } = this.#tensors()
    const files = ambiguous.get(name)
    if (files === undefined) return byName.get(name)
    const message = `${name} is in ${files.join(' and ')}, and no index decides; choose with a variant, include or exclude`
    throw new TensorSwapError('AMBIGUOUS_NAME', message)
  }

  tensor(nameOrCid: string): Listed {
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

  /** In computation order. Each glob, and the range, must match something. */
  pick(pick: TensorPick): Listed[] {
    const globs = checkStrings('tensors', pick.tensors ?? [])
    const matchers = globs.map(globMatcher)
    const ambiguous = [...this.#tensors().ambiguous.keys()].find(
      (name) => globs.length === 0 || matchers.some((matches) => matches(name)),
    )
    if (ambiguous !== undefined) this.find(ambiguous)
    const { entries } = this
    if (!isPicking(pick)) return entries
    if (entries.length === 0) throw new TensorSwapError('NO_MATCH', 'no safetensors file is left to pick tensors from')

    const tests = matchers.map((matches, index) => ({
      takes: (entry: Listed) => entry.name === globs[index] || matches(entry.name),
      problem: `no tensor matches '${globs[index]}'`,
    }))
    if (pick.layers !== undefined) {
      checkKeys('layers', pick.layers, ['first', 'last'])
      const first = checkInteger('layers.first', pick.layers.first, 0)
      const last = checkInteger('layers.last', pick.layers.last, first)
      const highest = entries.reduce((most, { layer = -1 }) => Math.max(most, layer), -1)
      tests.push({
        takes: ({ layer = -1 }) => layer >= first && layer <= last,
        problem: `no tensor is in layers ${first}-${last}; the model has ${highest < 0 ? 'no numbered layer' : `layers 0-${highest}`}`,
      })
    }
    const idle = tests.find(({ takes }) => !entries.some(takes))
    if (idle !== undefined || tests.length === 0)
      throw new TensorSwapError('NO_MATCH', idle?.problem ?? 'no tensor is picked')
    return entries.filter((entry) => tests.some(({ takes }) => takes(entry)))
  }

  /** For a save. An `include` that names no weights only adds files to the pick, which is then made from all. */
  pickToSave(pick: TensorPick): Listed[] {
    if (this.files.some(({ path }) => isSafetensors(path))) return this.pick(pick)
    return new Listing(this.manifest, { ...this.#choice, exclude: this.#exclude }).pick(pick)
  }

  #findByCid(cid: string): Listed | undefined {
    if (!/^baf[a-z2-7]{50,}$/.test(cid)) return undefined
    this.#byCid ??= new Map([...this.tensorMetadata].reverse().map(([name, metadata]) => [metadata.cid, name]))
    const name = this.#byCid.get(cid)
    return name === undefined ? undefined : this.find(name)
  }

  #tensors(): { entries: Listed[]; byName: Map<string, Listed>; ambiguous: Catalog['ambiguous'] } {
    if (this.#catalog !== undefined) return this.#catalog
    const paths = new Set(this.files.map(({ path }) => path))
    const all = this.manifest.headers()
    const headers = new Map([...all].filter(([path]) => paths.has(path)))
    const catalogOf = (given: typeof all): Catalog =>
      headers.size === 0
        ? { tensors: [], ambiguous: new Map() }
        : catalogTensors(given, this.manifest.indexes(), this.#choice)
    const { tensors, ambiguous } = catalogOf(headers)
    // Layers keep the numbers that they have in the whole model, whichever shards are left out.
    const isFiltered = this.manifest.files.some(
      ({ path }) => all.has(path) && !paths.has(path) && path.startsWith(this.#choice.subfolder ?? ''),
    )
    const layers = new Map(isFiltered ? catalogOf(all).tensors.map(({ name, layer }) => [name, layer]) : [])
    const entries = tensors.map((entry, order) =>
      Object.assign(entry, { order, layer: layers.get(entry.name) ?? entry.layer }),
    )
    this.#catalog = { entries, byName: new Map(entries.map((entry) => [entry.name, entry])), ambiguous }
    return this.#catalog
  }
}
