// Reads a model that lies on this machine for this machine's own use.
import { stat } from 'node:fs/promises'
import { basename } from 'node:path'
import { TensorSwapError, throwIfAborted } from '../../errors.js'
import { isStandardPickle } from '../../safetensors/file-roles.js'
import { isIndex } from '../../safetensors/index-file.js'
import type { WeightChoice } from '../../safetensors/weight-files.js'
import { onDisk } from '../disk-error.js'
import { pMapDrained } from '../file-batches.js'
import { escapeGlob, type Filter, pathFilter } from '../glob.js'
import { readLocalWeights } from './local-weights.js'
import { scanSource } from './scan.js'
import { type HashedSource, readSource, type SourceOptions } from './source.js'

/** No config or tokenizer is larger. */
const MAX_OTHER_FILE_BYTES = 64 << 20

/** Nothing leaves the machine, so links lead where they may, and no file is private. */
const AS_IT_IS = { followLinks: true, isVerbatim: true, onWarning: () => {} }

type Hashing = Omit<SourceOptions, 'onWarning' | 'include' | 'exclude'>

/** A trainer's folder may have checkpoints and optimizer state of many times the model's size, which are not hashed. */
export async function readForLoading(
  path: string,
  choice: Filter & Pick<WeightChoice, 'subfolder' | 'variant'>,
  hashing: Hashing,
): Promise<HashedSource> {
  const { include, exclude, subfolder, variant } = choice
  const { files } = await scanSource(path, { ...AS_IT_IS, exclude })
  const isNamed = include?.length ? pathFilter({ include }) : () => false
  const isFiltered = Boolean(include?.length || exclude?.length)
  // A filter may leave out a broken shard, or the usual weights in favour of others.
  const weights = await readLocalWeights(path, { subfolder, variant }).then(
    (tensors) => new Set(tensors.map(({ file }) => file)),
    (error) => (isFiltered && error instanceof TensorSwapError ? undefined : Promise.reject(error)),
  )
  const present = new Set(files.map(({ name }) => name))
  const isChoiceKept = weights !== undefined && [...weights].every((name) => present.has(name))
  // The client refuses a model whose standard weights are a pickle, so it must see that.
  const needsPickles = ![...(weights ?? [])].some((name) => basename(name).startsWith('model'))
  const areNeeded = await pMapDrained(files, async ({ name, path }) => {
    if (!isChoiceKept || weights.has(name) || isNamed(name) || isIndex(name)) return true
    if (isStandardPickle(name) && (needsPickles || basename(name).startsWith('adapter'))) return true
    return (await onDisk(`read ${path}`, () => stat(path))).size <= MAX_OTHER_FILE_BYTES
  })
  const needed = files.filter((_, index) => areNeeded[index]).map(({ name }) => escapeGlob(name))
  return readSource(path, { ...hashing, ...AS_IT_IS, include: needed })
}

/** Whether the folder has the model of that root, and no other file. One that cannot be read does not. */
export async function hasExactly(path: string, root: string, hashing: Hashing): Promise<boolean> {
  try {
    if (!(await onDisk(`read ${path}`, () => stat(path))).isDirectory()) return false
    return (await readSource(path, { ...hashing, ...AS_IT_IS })).manifest.root.toString() === root
  } catch (error) {
    throwIfAborted(hashing.signal)
    if (error instanceof TensorSwapError) return false
    throw error
  }
}
