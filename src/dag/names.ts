import { grouped, TensorSwapError } from '../errors.js'
import { quoted } from '../safetensors/header.js'
import { MAX_NAME_BYTES, MAX_PATH_BYTES, MAX_PATH_DEPTH } from './limits.js'

/** With the `u` flag, letters fold as on a case-insensitive disk, where `ſ` is an `s`. */
const RESERVED = /^\.tensorswap$/iu
const ABSOLUTE = /^([A-Za-z]:)?\//
const LONE_SURROGATE = /\p{Surrogate}/u

/** Refuses a `/`-separated path that could lead out of a model's folder, or that a disk could not hold. */
export function checkPath(path: string): void {
  const problem = problemWith(path)
  if (problem) throw new TensorSwapError('BAD_PATH', `${quoted(path)} cannot be a path in a model: ${problem}`)
}

function problemWith(path: string): string | undefined {
  if (path === '') return 'it is empty'
  if (Buffer.byteLength(path) > MAX_PATH_BYTES) return `it is longer than ${grouped(MAX_PATH_BYTES)} bytes`
  if (ABSOLUTE.test(path)) return 'it is absolute'
  if (path.includes('\0')) return 'it has a NUL'
  if (path.includes('\\')) return 'it has a backslash'
  if (LONE_SURROGATE.test(path)) return 'it is not valid Unicode'
  const names = path.split('/')
  if (names.length > MAX_PATH_DEPTH) return `it is more than ${MAX_PATH_DEPTH} levels deep`
  for (const name of names) {
    if (name === '') return 'it has an empty name'
    if (name === '.' || name === '..') return `it has the name "${name}"`
    if (RESERVED.test(name)) return 'the name .tensorswap is reserved'
    if (Buffer.byteLength(name) > MAX_NAME_BYTES) return `it has a name longer than ${MAX_NAME_BYTES} bytes`
  }
  return undefined
}
