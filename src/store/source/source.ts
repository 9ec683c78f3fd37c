import { stat } from 'node:fs/promises'
import { buildManifest, type HashedFile } from '../../dag/build.js'
import { BLOCK_BYTES, blockLengths, DIGEST_BYTES, partsOf } from '../../dag/cut.js'
import type { Manifest } from '../../dag/manifest.js'
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { isSafetensors } from '../../safetensors/index-file.js'
import { checkModel } from '../../safetensors/weight-check.js'
import { inSlices } from '../../slices.js'
import { freshHashes, ifSameCut } from '../blocks/fresh-hashes.js'
import { type HashOptions, hashRange } from '../blocks/hasher.js'
import type { FileLayout } from '../blocks/holding.js'
import { onDisk } from '../disk-error.js'
import { pMapDrained } from '../file-batches.js'
import { pathFilter } from '../glob.js'
import type { Home } from '../home/home.js'
import { sizeIn, stampOf, watchWrites } from '../stamp.js'
import { changedWhileRead, type FileHead, LocalModelFiles, readFileHeads } from './file-heads.js'
import { type ScanOptions, scanSource } from './scan.js'
import type { SourceFile } from './source-file.js'

/** The hashes of files by their names, each with the lengths of the blocks that it was cut into. */
export type KnownHashes = Map<string, { lengths: Uint32Array; digests: Uint8Array }>

export interface SourceOptions extends ScanOptions, Omit<HashOptions, 'onHashed'> {
  home: Home
  /** The root that the source was shared under before. While it has that root, a fault in the model is only a warning. */
  heldRoot?: string | undefined
  /** For files that were hashed as they were written. None is then synced or cached, which is left to `cacheHashes`. */
  written?: KnownHashes
  /** Called once the size is known. What it returns is told of bytes as they are hashed. */
  onTotalBytes?: (totalBytes: number) => (bytes: number) => void
}

/** A folder or file on this machine, read as a model. */
export interface HashedSource {
  /** With every link resolved. */
  path: string
  manifest: Manifest
  layouts: FileLayout[]
}

/** The key of a file's cached hashes. The same bytes are cut into other blocks if they are shared as safetensors. */
export function cacheName(file: SourceFile): string {
  return `${isSafetensors(file.name) ? 'tensors' : 'plain'}:${file.path}`
}

/** The suffix says that `watchWrites` ran before the hashes were cached, so any later write has changed the stamp. */
function cacheStampOf(stamp: string): string {
  return `${stamp}:watched`
}

/** Caches the hashes of a source that was read with `written`. Call it once its files have been synced. */
export async function cacheHashes(home: Home, { layouts }: HashedSource, written: KnownHashes): Promise<void> {
  await pMapDrained(layouts, async ({ file }) => {
    const [{ name, path, stamp = '0' }, digests] = [file, written.get(file.name)?.digests]
    if (digests !== undefined && sizeIn(stamp) > BLOCK_BYTES && (await onDisk(`read ${name}`, () => watchWrites(path))))
      await home.cacheDigests(cacheName(file), cacheStampOf(stamp), digests)
  })
}

/** Reads a source's headers and hashes its blocks, or takes their hashes from the home. It writes only to the home. */
export async function readSource(source: string, options: SourceOptions): Promise<HashedSource> {
  const scan = await scanSource(source, options)
  // A file that the filter leaves out, or that lies beside the one file that is shared, is no sign of a broken model.
  const isWanted = scan.isFolder ? pathFilter(options) : (path: string): boolean => path === scan.files[0].name
  return { path: scan.path, ...(await readModel(source, scan.files, { ...options, isWanted })) }
}

/** What `readSource` does once the files are listed. `name` is what messages call the model. */
export async function readModel(
  name: string,
  listed: SourceFile[],
  options: HashFilesOptions & Pick<SourceOptions, 'isVerbatim' | 'heldRoot'> & { isWanted?(path: string): boolean },
): Promise<Omit<HashedSource, 'path'>> {
  const { isWanted, onWarning } = options
  const files = await readFileHeads(listed)
  const model = new LocalModelFiles(files)
  const pointers = new Set(files.filter((file) => file.isLfsPointer).map(({ name }) => name))
  let fault: TensorSwapError | undefined
  try {
    const warnings = options.isVerbatim ? [] : checkModel(model, await model.withConfigs({ isWanted }), pointers)
    for (const warning of warnings) onWarning(warning)
  } catch (error) {
    if (options.heldRoot === undefined || !(error instanceof TensorSwapError)) throw error
    fault = error
  }
  const manifest = await inSlices(buildManifest(await hashFiles(files, options)))
  if (fault !== undefined) {
    if (manifest.root.toString() !== options.heldRoot) throw fault
    onWarning(`${name} is served as it was before, but ${fault.message}`)
  }
  const byName = new Map(files.map(({ name, path, stamp }) => [name, { name, path, stamp }]))
  const layouts = manifest.files.map(({ path, blocks, offsets }) => ({
    file: byName.get(path) as FileLayout['file'],
    blocks,
    offsets,
  }))
  return { manifest, layouts }
}

/** Without a home, no hash is taken from its cache or put there. */
type HashFilesOptions = Partial<Pick<SourceOptions, 'home'>> &
  Pick<SourceOptions, 'hasher' | 'signal' | 'onTotalBytes' | 'onWarning' | 'written'>

export async function hashFiles(files: FileHead[], options: HashFilesOptions): Promise<HashedFile[]> {
  const { signal, onTotalBytes, onWarning } = options
  const onHashed = onTotalBytes?.(files.reduce((sum, file) => sum + file.size, 0))
  let cacheFailure: unknown
  const hashed = await pMapDrained(files, async (file): Promise<HashedFile> => {
    throwIfAborted(signal)
    const parts = partsOf(file.size, file.header)
    const lengths = blockLengths(parts)
    // A small file is hashed faster than its cache is read.
    const home = file.size > BLOCK_BYTES && options.written === undefined ? options.home : undefined
    const cacheStamp = cacheStampOf(file.stamp)
    const cached = await home?.cachedDigests(cacheName(file), cacheStamp)
    const isCached = cached?.length === lengths.length * DIGEST_BYTES
    const isToCache = home && !isCached && (await onDisk(`read ${file.name}`, () => watchWrites(file.path)))
    const known = isCached
      ? cached
      : (ifSameCut(options.written?.get(file.name), lengths) ?? freshHashes(file.stamp, lengths))
    const digests = known ?? (await hashRange(file.path, 0, lengths, { ...options, onHashed }))
    if (known !== undefined) onHashed?.(file.size)
    const after = await onDisk(`read ${file.name}`, () => stat(file.path, { bigint: true }))
    if (stampOf(after) !== file.stamp) throw changedWhileRead(file.name)
    if (isToCache) {
      await home.cacheDigests(cacheName(file), cacheStamp, digests).catch((error) => {
        cacheFailure = error
      })
    }
    return { path: file.name, parts, digests, keep: file.keep }
  })
  if (cacheFailure !== undefined) onWarning(`${messageOf(cacheFailure)}; the files will be hashed again next time`)
  return hashed
}
