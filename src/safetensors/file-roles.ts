// What a model's files are for, as far as their names tell.
import { posix } from 'node:path'
import { folderOf } from './index-file.js'
import { ADAPTER_CONFIG, CONFIG, isHidden } from './weight-names.js'

const WEIGHTS =
  /\.(?:safetensors|bin|pt|pth|ckpt|distcp|gguf|ggml|onnx|onnx[._]data|h5|keras|msgpack|ot|pb|tflite|mlmodel|nemo|npz|pdparams|engine)$/i
/** These have the suffixes of weights, but hold a trainer's state or a vocabulary. */
const NOT_WEIGHTS = /^(?:training_args|optimizer|scheduler|scaler|rng_state|random_states|tokenizer|vocab)|optim_states/
const ADAPTER = /(?<![a-z])(?:adapters?|q?lora|learned_embeds)(?![a-z])/i
const WHOLE_MODEL = /^(?:(?:diffusion_)?pytorch_)?model[.-]/
const STANDARD_PICKLE = /^(?:(?:diffusion_)?pytorch|adapter)_model(?:-\d+-of-\d+)?\.bin$/
const PAPERS =
  /^(?:readme|licen[cs]e|copying|notice|authors|citation|changelog|contributing|code_of_conduct|use_policy|model_?card|requirements|sha\d+sums)(?![a-z])/i
const PAGES_AND_PICTURES = /\.(?:md|rst|pdf|png|jpe?g|gif|svg|webp)$/i
const VOCABULARY =
  /^(?:(?:tokenizer|tekken)\.json|(?:\w+[_-])?vocab(?:ulary)?\.(?:json|txt|bpe)|merges\.txt|(?:tokenizer|spiece|sentencepiece(?:\.bpe)?)\.model|.+\.tiktoken)$/
const SETTINGS =
  /^(?:(?:\w*config|model_index|modules|special_tokens_map|added_tokens|\w+\.(?:safetensors|bin)\.index)\.json|chat_template\.(?:jinja|json))$/

/** Weights of a model or of an adapter, in any format. */
export function isWeightsFile(path: string): boolean {
  return WEIGHTS.test(path) && !NOT_WEIGHTS.test(posix.basename(path)) && !isHidden(path)
}

/** What no config, tokenizer or engine reads before the weights: those, and the state that a trainer saves beside them. */
export function isWeightsOrState(path: string): boolean {
  return (
    WEIGHTS.test(path.replace(/(?<=\.onnx[._]data)_\d+$/, '')) && !/^(?:tokenizer|vocab)/.test(posix.basename(path))
  )
}

/** The weights that a loader takes from a folder that has no safetensors. */
export function isStandardPickle(path: string): boolean {
  return STANDARD_PICKLE.test(posix.basename(path))
}

/** What any repo may have, whichever model it holds. */
export function isBoilerplate(path: string): boolean {
  return !isWeightsFile(path) && (isHidden(path) || PAPERS.test(posix.basename(path)) || PAGES_AND_PICTURES.test(path))
}

export function isVocabulary(path: string): boolean {
  return VOCABULARY.test(posix.basename(path))
}

/** A config, an index or a part of a tokenizer. Without it a loader fails, or gives another model than was meant. */
export function isReadByLoaders(path: string): boolean {
  return isVocabulary(path) || SETTINGS.test(posix.basename(path))
}

/** Whether these files have a model's own weights, only an adapter's, or neither. */
export function weightsAmong(paths: string[]): 'model' | 'adapter' | 'none' {
  const all = new Set(paths)
  const isOfAdapter = (path: string): boolean => {
    const [folder, name] = [folderOf(path), posix.basename(path)]
    // An adapter may come with further tensors under any name, such as new embeddings.
    const isBesideAdapter = all.has(folder + ADAPTER_CONFIG) && !all.has(folder + CONFIG)
    return ADAPTER.test(name) || (isBesideAdapter && !WHOLE_MODEL.test(name))
  }
  const weights = paths.filter(isWeightsFile)
  if (weights.length === 0) return 'none'
  return weights.every(isOfAdapter) ? 'adapter' : 'model'
}
