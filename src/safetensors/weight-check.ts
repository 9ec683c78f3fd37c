// Whether the files on a disk are a whole model. Only a file that a loader reads can stop one.
import { grouped, isWrongContent, messageOf, TensorSwapError } from '../errors.js'
import { dtypeBits } from './dtypes.js'
import { checkIndex, folderOf, isIndex, isSafetensors } from './index-file.js'
import { checkPointers, checkShardsAreIndexed } from './load-check.js'
import { groupBy } from './variants.js'
import {
  chooseWeightFiles,
  ifWellFormed,
  type ModelFiles,
  type WeightChoice,
  type WeightMap,
  type WeightSet,
} from './weight-files.js'
import { isHidden } from './weight-names.js'

/** `model-00001-of-00003.safetensors`: what comes before the number, the number, what follows it, and the count. */
const NUMBERED = /^(.*-)(\d+)(-of-(\d+)(?:\.[^/]*)?\.(?:safetensors|bin))$/
const INDEX_VARIANT = /\.safetensors\.index\.([^./]+)\.json$/

/** Throws if a file of these weights is malformed or missing. One that the filter leaves out is not missed. */
export function checkWeightSets(model: ModelFiles, sets: Iterable<WeightSet>, choice: WeightChoice): void {
  const paths = new Set(model.paths)
  for (const { files, indexes } of sets) {
    for (const file of files) model.header(file)
    for (const [path, weightMap] of indexes) checkShards(path, weightMap, paths, choice)
    if (indexes.size === 0) checkNumbering(files, choice)
  }
}

/** Checks a model that is to be shared, and returns a warning for each fault that does not stop it. */
export function checkModel(model: ModelFiles, choice: WeightChoice, lfsPointers: Set<string>): string[] {
  const paths = new Set(model.paths)
  const sets = chooseWeightFiles(model, choice)
  checkWeightSets(model, sets.values(), choice)
  const isTopStandard = sets.get('')?.isStandard === true
  const loadsWithout = (path: string): boolean => sets.get(folderOf(path))?.isStandard ?? isTopStandard
  const visible = model.paths.filter((path) => !isHidden(path))
  checkNumbering(
    visible.filter((path) => path.endsWith('.bin') && !loadsWithout(path)),
    choice,
  )

  checkShardsAreIndexed(visible, loadsWithout, choice)

  const warnings = checkPointers(model.paths, lfsPointers, loadsWithout)
  const checked = new Set([...sets.values()].flatMap(({ indexes }) => [...indexes.keys()]))
  for (const path of visible.filter((each) => isSafetensors(each) || (isIndex(each) && !checked.has(each)))) {
    try {
      if (isIndex(path)) checkShards(path, model.index(path), paths, choice)
      else warnings.push(...unknownDtypes(model, path))
    } catch (error) {
      const isNeeded = isIndex(path) && (!loadsWithout(path) || isPartialVariant(model, path, paths))
      if (isNeeded || !isWrongContent(error)) throw error
      warnings.push(`${messageOf(error)}. The model loads without that file, which travels as it is`)
    }
  }
  return warnings
}

/** Whoever asks for the variant would be given the shards that are here, and take them for the whole. */
function isPartialVariant(model: ModelFiles, index: string, paths: ReadonlySet<string>): boolean {
  const shards = INDEX_VARIANT.test(index) ? ifWellFormed(() => model.index(index))?.values() : undefined
  return [...(shards ?? [])].some((shard) => paths.has(shard))
}

function checkShards(index: string, weightMap: WeightMap, paths: ReadonlySet<string>, choice: WeightChoice): void {
  const shards = [...new Set(weightMap.values())]
  checkIndex(index, choice.isWanted ? shards.filter(choice.isWanted) : shards, paths)
}

/** A trainer writes its index last, so until then only the shards' names show that some are still to come. */
function checkNumbering(files: string[], { isWanted = () => true }: WeightChoice): void {
  const numbered = files.map((file) => NUMBERED.exec(file)).filter((match) => match !== null)
  for (const shards of groupBy(numbered, ([, before, , after]) => `${before}\0${after}`).values()) {
    const [, before, digits, after, count] = shards[0]
    if (shards.length >= Number(count)) continue
    const held = new Set(shards.map(([, , number]) => Number(number)))
    let next = held.has(0) ? 0 : 1
    while (held.has(next)) next++
    const missing = before + String(next).padStart(digits.length, '0') + after
    if (!isWanted(missing)) continue
    throw new TensorSwapError(
      'BAD_INDEX',
      `${missing} is missing: only ${grouped(shards.length)} of ${grouped(Number(count))} shards are here; ` +
        'finish the save or the download, or name the files that you want with include',
    )
  }
}

function unknownDtypes(model: ModelFiles, path: string): string[] {
  const dtypes = new Set<string>()
  for (const { dtype } of model.header(path).tensors.values()) dtypes.add(dtype)
  const unknown = [...dtypes].filter((dtype) => dtypeBits(dtype) === undefined)
  return unknown.length === 0
    ? []
    : [`${path} has the unknown dtype ${unknown.join(', ')}; its bytes travel as they are`]
}
