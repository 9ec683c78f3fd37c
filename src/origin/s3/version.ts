// Resolves an s3:// name to the objects that it has now, which are kept in a folder of their own.
import { join } from 'node:path'
import { isWeightsOrState } from '../../safetensors/file-roles.js'
import { pathFilter } from '../../store/glob.js'
import type { SaveTo, Version } from '../fetch/version.js'
import type { TeamAccess } from '../hub/resolve.js'
import { parseOriginName } from '../name.js'
import { ownFolderName } from '../own-folder.js'
import { isNeverShared, type PickOptions, pickFiles } from '../pick.js'
import { FolderStore, type FolderStoreOptions } from './folder-store.js'
import { openS3 } from './origin.js'
import { type PrefixOptions, resolvePrefix } from './resolve.js'

export interface S3VersionOptions extends PickOptions {
  signal: AbortSignal
  refresh?: boolean
  isAnonymous?: boolean
  resolved?: PrefixOptions['resolved']
  saveTo?: SaveTo
  onWarning(message: string): void
}

/** Where the home has more of the files than the caller's folder, the fetch goes on there, and the caller gets a copy. */
async function fullerOf(callers: FolderStore, own: FolderStore): Promise<FolderStore> {
  // A home that cannot be read only costs a download.
  const ownBytes = await own.heldBytes().catch(() => 0)
  return ownBytes > 0 && ownBytes > (await callers.heldBytes()) ? own : callers
}

export async function s3Version(
  peer: TeamAccess & FolderStoreOptions['peer'] & { originsFolder: string },
  name: string,
  options: S3VersionOptions,
): Promise<Version> {
  const { signal, refresh, onWarning, include = [], exclude = [], within, withoutWeights } = options
  const { timeoutMs } = peer.settings
  const { repo, revision } = parseOriginName(name)
  const picks = [options, ...(options.also ?? [])].map(pathFilter)
  const filters = [(path: string) => picks.some((takes) => takes(path)), pathFilter({ include: [within ?? '*'] })]
  const isWanted = (path: string): boolean =>
    filters.every((passes) => passes(path)) && !isNeverShared(path) && !(withoutWeights && isWeightsOrState(path))
  const reader = await openS3(repo, { signal, timeoutMs, onWarning, isAnonymous: options.isAnonymous })
  try {
    const asking = { repo, refresh, resolved: options.resolved, isWanted, signal, timeoutMs, onWarning }
    const { resolution, entries, files } = await resolvePrefix(peer, reader, asking)
    const naming = { ...resolution, order: resolution.order, refs: [revision] }
    const pick = pickFiles(
      files.map(({ path }) => path),
      { ...options, repo, takesDuplicates: true },
    )
    for (const warning of pick.warnings) onWarning(warning)
    const picked = files.filter(({ path }) => pick.picked.has(path))
    // No path starts with a slash, so the mark cannot be taken for a glob of the caller's.
    const folder = ownFolderName(name, {
      include: within === undefined ? include : [...include, within],
      exclude: withoutWeights ? [...exclude, '/weights'] : exclude,
    })
    const storeIn = (saveTo: SaveTo): FolderStore =>
      new FolderStore({ peer, repo, files: picked, isWanted, saveTo, onWarning })
    // Only TensorSwap writes in a folder of its own, so whatever is in the way there is left from an earlier run.
    const own = storeIn({ dir: join(peer.originsFolder, folder), overwrite: true })
    const store = options.saveTo === undefined ? own : await fullerOf(storeIn(options.saveTo), own)
    return { tree: { repo, ...naming, files }, picked, entries, naming, store, reader }
  } catch (error) {
    reader.close()
    throw error
  }
}
