import { grouped, messageOf, TensorSwapError } from '../errors.js'
import { atOnce, endsStep, type Sliced } from '../slices.js'
import { getBOMEncoding } from './decode-text.js'
import { quoted } from './header.js'
import { JsonReader } from './json-reader.js'

const MAX_LISTED_SHARDS = 20

export function isSafetensors(path: string): boolean {
  return path.endsWith('.safetensors')
}

/** Matches `model.safetensors.index.json`, with or without a variant such as `.fp16` before either suffix. */
export function isIndex(path: string): boolean {
  return /\.safetensors\.index(?:\.[^./]+)?\.json$/.test(path)
}

/** The folder of a path within a model: '' at the top, and otherwise with its final slash. */
export function folderOf(path: string): string {
  return path.slice(0, path.lastIndexOf('/') + 1)
}

/** Maps each tensor's name to the path of its shard within the model, given the index's own `path` there. */
export function parseIndex(bytes: Uint8Array, path: string): Map<string, string> {
  return atOnce(parseIndexSliced(bytes, path))
}

/** `JSON.parse` cannot pause, and takes a second over half a million names. */
export function* parseIndexSliced(bytes: Uint8Array, path: string): Sliced<Map<string, string>> {
  let weightMap: Map<string, string> | undefined
  const reader = new JsonReader(decode(bytes, path))
  try {
    if (!reader.isAt('object')) reader.skip()
    else {
      for (let key = reader.firstKey(); key !== undefined; key = reader.nextKey()) {
        if (key === 'weight_map' && reader.isAt('object')) weightMap = yield* readWeightMap(reader, path)
        else reader.skip()
      }
    }
    reader.end()
  } catch (error) {
    throw error instanceof SyntaxError ? notJson(path, error) : error
  }
  if (weightMap === undefined) throw bad(`${path} has no weight_map object`)
  return weightMap
}

/**
 * Checks that every shard of an index is among `paths`. It does not check that a shard holds the tensors listed for
 * it: loaders take only the list of files from an index, so working models are published with stale names in theirs.
 */
export function checkIndex(path: string, shards: Iterable<string>, paths: ReadonlySet<string>): void {
  const missing = [...new Set(shards)].filter((shard) => !paths.has(shard)).sort()
  if (missing.length === 0) return
  const count = missing.length === 1 ? 'a shard that is' : `${grouped(missing.length)} shards that are`
  const unlisted = missing.length - MAX_LISTED_SHARDS
  const list = missing.slice(0, MAX_LISTED_SHARDS).join(', ') + (unlisted > 0 ? ` and ${grouped(unlisted)} more` : '')
  throw bad(`${path} names ${count} missing: ${list}; finish the download, or exclude the index`)
}

function decode(bytes: Uint8Array, path: string): string {
  try {
    // Editors on Windows add a byte-order mark. Unlike `decodeText`, this decoder refuses bytes that are not text.
    return new TextDecoder(getBOMEncoding(bytes) ?? 'utf-8', { fatal: true }).decode(bytes)
  } catch (cause) {
    throw notJson(path, cause)
  }
}

function* readWeightMap(reader: JsonReader, path: string): Sliced<Map<string, string>> {
  const shardPaths = new Map<string, string>()
  const weightMap = new Map<string, string>()
  for (let name = reader.firstKey(); name !== undefined; name = reader.nextKey()) {
    if (!reader.isAt('string')) throw bad(`${path} gives no file name for tensor ${quoted(name)}`)
    const shard = reader.string()
    let shardPath = shardPaths.get(shard)
    if (shardPath === undefined) {
      shardPath = resolveShard(shard, name, path)
      shardPaths.set(shard, shardPath)
    }
    if (endsStep(weightMap.set(name, shardPath).size)) yield
  }
  return weightMap
}

function resolveShard(shard: string, name: string, indexPath: string): string {
  const parts = shard.split('/').filter((part) => part !== '.')
  const outside = parts.length === 0 || parts.includes('') || parts.includes('..') || /^[a-z]:|[\\\p{Cc}]/iu.test(shard)
  if (outside) {
    throw bad(`${indexPath} puts tensor ${quoted(name)} in ${quoted(shard)}, which is not a file inside its folder`)
  }
  return folderOf(indexPath) + parts.join('/')
}

function notJson(path: string, cause: unknown): TensorSwapError {
  return bad(`${path} is not valid JSON (${messageOf(cause)}); download it again`, { cause })
}

function bad(message: string, options?: ErrorOptions): TensorSwapError {
  return new TensorSwapError('BAD_INDEX', message, options)
}
