import type { Header } from './header.js'

const SHARD = /-\d+-of-\d+(?=\.|$)/
/** Suffixes that mean a variant even with no plain file beside them. */
const USUAL_VARIANT = /^(?:(?:fp|bf|f|float|bfloat|int|nf|mxfp|nvfp)\d+(?:_\w+)?|\d+bit|ema|(?:non?)[_-]?ema)$/i

/**
 * Sorts the files of one folder by variant, with the plain ones under ''. A dot does not make a variant, or
 * `llama-3.1.safetensors` would be one: the suffix must be a usual one, or be `requested`, or mark a second copy of the
 * tensors of the file that lacks it.
 */
export function filesByVariant(
  files: string[],
  headerOf: (file: string) => Header | undefined,
  requested?: string,
): Map<string, string[]> {
  const filesByStem = groupBy(files, stemOf)
  return groupBy(files, (file) => {
    const stem = stemOf(file)
    const dot = stem.lastIndexOf('.')
    const suffix = stem.slice(dot + 1)
    if (dot <= 0 || !/[a-z]/i.test(suffix)) return ''
    if (suffix === requested || USUAL_VARIANT.test(suffix)) return suffix
    const plainFiles = filesByStem.get(stem.slice(0, dot)) ?? []
    return plainFiles.some((plain) => sharesNames(headerOf(file), headerOf(plain))) ? suffix : ''
  })
}

export function groupBy<Item, Key>(items: Iterable<Item>, keyOf: (item: Item) => Key): Map<Key, Item[]> {
  const groups = new Map<Key, Item[]>()
  for (const item of items) {
    const key = keyOf(item)
    const group = groups.get(key)
    if (group) group.push(item)
    else groups.set(key, [item])
  }
  return groups
}

/** `unet/model.fp16-00001-of-00002.safetensors` and `unet/model-00001-of-00002.fp16.safetensors` give `model.fp16`. */
function stemOf(file: string): string {
  return file
    .slice(file.lastIndexOf('/') + 1)
    .replace(/\.safetensors$/, '')
    .replace(SHARD, '')
}

/** Comparing one name is enough, and keeps the cost independent of the number of tensors. */
function sharesNames(header: Header | undefined, other: Header | undefined): boolean {
  const [name] = header?.tensors.keys() ?? []
  return other?.tensors.has(name) ?? false
}
