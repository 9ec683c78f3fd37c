import { posix } from 'node:path'
import { isSafetensors } from '../safetensors/index-file.js'
import { escapeGlob, type Filter, pathFilter } from '../store/glob.js'
import { noFileMatches } from '../store/glob-slips.js'

/** No share takes these. */
const NEVER = /(^|\/)\.(git|cache|env)(\/|$)/
const OTHER_FRAMEWORK =
  /\.(h5|keras|msgpack|ot|onnx|onnx[._]data(_\d+)?|gguf|tflite|mlmodel|nemo)(\.index\.json)?$|\.mlpackage\/|(^|\/)openvino_[^/]*\.(bin|xml)$/
const PICKLE = /((model|weights)[^/]*\.bin(\.index[^/]*\.json)?|\.(pt|pth|ckpt))$/

/** With no `include`, weights in other formats are left out of a repo that has safetensors. */
export function pickPaths(paths: string[], filter: Filter & { within?: string }): Set<string> {
  const converted = new Set(filter.include?.length ? [] : paths.filter(isSafetensors).map(posix.dirname))
  // A pickle in a folder with no safetensors may be a part that has no other form, such as a dense layer.
  const isTwin = (path: string): boolean =>
    OTHER_FRAMEWORK.test(path) ||
    (PICKLE.test(path) && (converted.has(posix.dirname(path)) || path.startsWith('original/')))
  const within = { include: [filter.within ?? '*'] }
  const inFolder = paths.filter(pathFilter(within))
  if (inFolder.length === 0) throw noFileMatches(within, paths)
  const picked = inFolder
    .filter(pathFilter(filter))
    .filter((path) => !NEVER.test(path) && !(converted.size > 0 && isTwin(path)))
  if (picked.length === 0) throw noFileMatches({ ...filter, include: filter.include ?? within.include }, inFolder)
  return new Set(picked)
}

/** Globs that match these paths and no other. */
export function exactly(paths: Iterable<string>): string[] {
  return [...paths].map(escapeGlob)
}
