import { TensorSwapError } from '../errors.js'
import { endsStep, forEachSliced, type Sliced } from '../slices.js'
import type { Dtype } from './dtypes.js'
import type { TensorEntry } from './header.js'
import { computationOrder, pipelineOrder, type TensorPosition } from './order.js'
import { groupBy } from './variants.js'
import { isAdapterFile, type ModelFiles, type WeightSet } from './weight-files.js'

export interface ListedTensor {
  /** As callers ask for it: `subfolder/name`, unless the subfolder was picked. */
  name: string
  nameInFile: string
  file: string
  dtype: Dtype
  shape: number[]
  /** Counted from the file's first byte. */
  offset: number
  byteLength: number
  layer: number | undefined
  group: string
}

export interface TensorList {
  /** In computation order. */
  tensors: ListedTensor[]
  /** Names that are not in `tensors` because several files hold them, with those files. */
  ambiguous: Map<string, string[]>
}

/** A tensor's name in its files, and which of them hold it. */
type Holders = Map<string, string[]>

/** PEFT puts this before the name that a module has in the base model. */
const ADAPTER_PREFIX = /^base_model\.model\./

/** Lists the tensors of the weights that `chooseWeightFiles` has chosen. */
export function* listTensors(model: ModelFiles, sets: ReadonlyMap<string, WeightSet>): Sliced<TensorList> {
  const holdersByPrefix = new Map<string, Holders>()
  for (const [prefix, set] of sets) holdersByPrefix.set(prefix, yield* findHolders(model, set))
  const ambiguous = yield* takeAmbiguous(holdersByPrefix)

  const tensors: ListedTensor[] = []
  let layers = 0
  for (const prefix of pipelineOrder([...holdersByPrefix.keys()])) {
    const holders = holdersByPrefix.get(prefix) as Holders
    const firstLayer = layers
    for (const { name, layer, group } of yield* orderWithAdapter(holders)) {
      const [file] = holders.get(name) as string[]
      const header = model.header(file)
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
      if (endsStep(tensors.length)) yield
    }
  }
  return { tensors, ambiguous }
}

export function ambiguousName(name: string, files: string[]): TensorSwapError {
  const message = `${name} is in ${files.join(' and ')}, and no index decides; choose with a variant, include or exclude`
  return new TensorSwapError('AMBIGUOUS_NAME', message)
}

/** An adapter's tensors go with the layers of the base that they adapt, and do not count as further layers. */
function* orderWithAdapter(holders: Holders): Sliced<TensorPosition[]> {
  const names = [...holders.keys()]
  const isAdapted = (name: string): boolean => ADAPTER_PREFIX.test(name) && isAdapterFile(holders.get(name)?.[0] ?? '')
  if (!names.some(isAdapted) || names.every(isAdapted)) return yield* computationOrder(names)
  const byBaseName = groupBy(names, (name) => (isAdapted(name) ? name.replace(ADAPTER_PREFIX, '') : name))
  return (yield* computationOrder([...byBaseName.keys()])).flatMap((placed) =>
    (byBaseName.get(placed.name) as string[]).map((name) => ({ ...placed, name })),
  )
}

function* findHolders(model: ModelFiles, { files, indexes, loadOrder = [] }: WeightSet): Sliced<Holders> {
  const weightMaps = [...indexes.values()]
  const holders: Holders = new Map()
  const contested = new Map<string, string[]>()
  for (const file of files) {
    yield* forEachSliced(model.header(file).tensors.keys(), (name) => {
      const others = holders.get(name)
      if (others) {
        others.push(file)
        contested.set(name, others)
      } else holders.set(name, [file])
    })
    yield
  }
  for (const [name, candidates] of contested) {
    const loaded = loadOrder.filter((file) => candidates.includes(file))
    const chosen =
      loaded.length === candidates.length
        ? loaded.slice(-1)
        : candidates.filter((file) => weightMaps.some((weightMap) => weightMap.get(name) === file))
    if (chosen.length > 0) holders.set(name, chosen)
    yield
  }
  return holders
}

/** Removes and returns the names that more than one file answers to. */
function* takeAmbiguous(holdersByPrefix: Map<string, Holders>): Sliced<Map<string, string[]>> {
  const ambiguous = new Map<string, string[]>()
  // Outer folders go first, so that they find every other file with a tensor of the same name.
  for (const [prefix, holders] of [...holdersByPrefix].sort(([a], [b]) => a.length - b.length)) {
    yield* forEachSliced(holders, ([name, files]) => {
      // A name may hold slashes itself: `unet/w` in a file at the top meets `w` in the folder `unet`.
      for (let end = name.indexOf('/') + 1; end > 0 && holdersByPrefix.size > 1; end = name.indexOf('/', end) + 1) {
        const inner = holdersByPrefix.get(prefix + name.slice(0, end))
        const namesakes = inner?.get(name.slice(end))
        if (!namesakes) continue
        files.push(...namesakes)
        inner?.delete(name.slice(end))
      }
      if (files.length === 1) return
      ambiguous.set(prefix + name, files.sort())
      holders.delete(name)
    })
  }
  return ambiguous
}
