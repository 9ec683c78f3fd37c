import { realpath } from 'node:fs/promises'
import { join } from 'node:path'
import type { Manifest } from '../../dag/manifest.js'
import { asTensorSwapError } from '../../errors.js'
import { isSafetensors } from '../../safetensors/index-file.js'
import { inSlices } from '../../slices.js'
import type { FileLayout } from '../blocks/holding.js'
import { onDisk } from '../disk-error.js'
import { readSource, type SourceOptions } from '../source/source.js'
import { type FolderState, readState } from './folder-state.js'

/**
 * Another version of a model on this machine, whose blocks are reused and which deltas are applied to.
 * Nothing vouches for its files, so what is made from them is hashed.
 */
export interface BaseVersion {
  manifest: Manifest
  /** Under its own block numbers. */
  layouts: FileLayout[]
  baseKey: Uint8Array | undefined
}

export function versionIn(dir: string, { manifest, files, baseKey }: FolderState): BaseVersion {
  const layouts = files.map(({ path, blocks, offsets }) => ({
    file: { name: path, path: join(dir, path) },
    blocks,
    offsets,
  }))
  return { manifest, layouts, baseKey }
}

/** A fetched folder is taken at its word, and any other path is hashed. Undefined, with a warning, if neither works. */
export async function readBaseVersion(given: string, options: SourceOptions): Promise<BaseVersion | undefined> {
  // A link such as a channel's `current` may move on meanwhile.
  const path = await onDisk(`read the base ${given}`, () => realpath(given))
  const state = await readState(path).catch(() => undefined)
  if (state !== undefined) return versionIn(path, state)
  try {
    const { manifest, layouts } = await readSource(path, { ...options, isVerbatim: true })
    await inSlices(manifest.parse())
    // Some shards may be missing or broken. If all are broken, the first one's error says why the base is no use.
    const weights = manifest.files.find((file) => isSafetensors(file.path))
    if (weights !== undefined && manifest.headers().size === 0) manifest.header(weights.path)
    return { manifest, layouts, baseKey: undefined }
  } catch (thrown) {
    if (options.signal?.aborted) throw thrown
    options.onWarning(`the base ${given} is not used: ${asTensorSwapError(thrown).message}`)
    return undefined
  }
}
