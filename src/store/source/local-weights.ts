import { TensorSwapError } from '../../errors.js'
import { isIndex, isSafetensors } from '../../safetensors/index-file.js'
import { ambiguousName, type ListedTensor, listTensors } from '../../safetensors/tensor-list.js'
import { checkWeightSets } from '../../safetensors/weight-check.js'
import { chooseWeightFiles, type WeightChoice } from '../../safetensors/weight-files.js'
import { inSlices } from '../../slices.js'
import { LocalModelFiles, readFileHeads } from './file-heads.js'
import { scanSource } from './scan.js'

/** The only files that the choice of weights reads. Scanning no others means that no other can stop a load. */
const LOOKED_AT = ['*.safetensors', '*.safetensors.index*.json', '*config.json', '*model_index.json']

/** The tensors that a loader would take from a folder or a file on this machine. Nothing is hashed. */
export async function readLocalWeights(
  path: string,
  options: Pick<WeightChoice, 'subfolder' | 'variant'>,
): Promise<ListedTensor[]> {
  // Nothing leaves the machine, so links lead where they may, and no file is private.
  const scan = await scanSource(path, { include: LOOKED_AT, followLinks: true, isVerbatim: true, onWarning: () => {} })
  if (!scan.files.some(({ name }) => isSafetensors(name) || isIndex(name)))
    throw new TensorSwapError('NO_MATCH', `${path} holds no safetensors file`)
  const model = new LocalModelFiles(await readFileHeads(scan.files))
  const choice = await model.withConfigs(options)
  const sets = chooseWeightFiles(model, choice)
  checkWeightSets(model, sets.values(), { isWanted: () => scan.isFolder })
  const { tensors, ambiguous } = await inSlices(listTensors(model, sets))
  for (const [name, files] of ambiguous) throw ambiguousName(name, files)
  return tensors
}
