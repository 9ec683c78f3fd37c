// Which files of a repo are of use only together. Other formats and quantisations of the same weights are other sets.
import { isSafetensors } from '../../safetensors/index-file.js'
import type { RepoFile } from '../../team/catalog-entry.js'

/** A larger file is taken for weights, whatever its name. Tokenizers stay below it. */
const MAX_SMALL_BYTES = 64 * 2 ** 20
/** A `.bin` of up to this size is more likely a trainer's arguments. */
const MAX_TINY_BYTES = 2 ** 20
const WEIGHTS = /\.(bin|pt|pth|ckpt|gguf|onnx|h5|msgpack)$/
const SHARD_NUMBER = /[-_.]\d+-of-(\d+)(?=[^/]*$)/

export function isWeights({ path, size }: RepoFile): boolean {
  return (
    size > MAX_SMALL_BYTES ||
    isSafetensors(path) ||
    (size > MAX_TINY_BYTES && WEIGHTS.test(path)) ||
    SHARD_NUMBER.test(path)
  )
}

/** A repo has many of these, of which a client takes one. A projector goes with any of them. */
export function isQuantised(path: string): boolean {
  return path.endsWith('.gguf') && !path.includes('mmproj')
}

/** The same for all the shards of one set. Any other file is a set of its own. */
export function setKeyOf(path: string): string {
  return path.replace(SHARD_NUMBER, '\0$1')
}
