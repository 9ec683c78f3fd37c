import { grouped, TensorSwapError } from '../errors.js'
import { BLOCK_BYTES } from './cut.js'

/** One entry: a block, with room for a dag-pb node around it. */
export const MAX_NODE_BYTES = BLOCK_BYTES + 256
/** File content inside nodes, which is all in memory with the manifest. */
export const MAX_INLINE_BYTES = 1 << 29
/** Distinct inner nodes and kept raw blocks. Only a tensor of more than one block needs a node. */
export const MAX_ENTRIES = 1 << 21
/** All entries together. A leaf costs about 50 bytes. */
export const MAX_MANIFEST_BYTES = 1 << 30
/** Leaves of all files, repeated and empty ones included: 8 TiB in whole blocks. */
export const MAX_LEAVES = 1 << 23
/** Levels of inner nodes in one file. Ours have at most 4. */
export const MAX_FILE_DEPTH = 32
/** Safetensors headers and index files, counted once for each file, since each is parsed on its own. */
export const MAX_HEADERS_BYTES = 1 << 29
/** Files and folders, a shared folder's counted wherever it appears. */
export const MAX_PATHS = 1_000_000
/** The paths of all files and folders together. */
export const MAX_ALL_PATHS_BYTES = 1 << 27
export const MAX_NAME_BYTES = 255
/** Half of Linux's PATH_MAX, which leaves the other half to the destination folder. */
export const MAX_PATH_BYTES = 2048
export const MAX_PATH_DEPTH = 64

export function checkLimit(count: number, limit: number, what: string): void {
  if (count > limit) {
    throw new TensorSwapError('LIMIT_EXCEEDED', `the model has more than ${grouped(limit)} ${what}, which is the limit`)
  }
}

export function badManifest(problem: string, options?: ErrorOptions): TensorSwapError {
  return new TensorSwapError('BAD_MANIFEST', `the manifest is invalid: ${problem}`, options)
}

export function unsupported(what: string, advice: string): TensorSwapError {
  return new TensorSwapError('UNSUPPORTED_FORMAT', `${what}, which TensorSwap cannot read; ${advice}`)
}
