import { type FileHandle, open, stat } from 'node:fs/promises'
import { setTimeout as sleep } from 'node:timers/promises'
import { buildManifest, type HashedFile } from '../dag/build.js'
import { BLOCK_BYTES, blockLengths, DIGEST_BYTES, partsOf } from '../dag/cut.js'
import type { Manifest } from '../dag/manifest.js'
import { grouped, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import { dtypeBits } from '../safetensors/dtypes.js'
import { type Header, headerSize, parseHeader } from '../safetensors/header.js'
import { checkIndex, isIndex, isSafetensors, parseIndex } from '../safetensors/index-file.js'
import { concurrently, FILES_AT_ONCE } from './concurrently.js'
import { onDisk } from './disk-error.js'
import { pathFilter } from './glob.js'
import { type HashOptions, hashRange } from './hasher.js'
import type { FileLayout } from './holding.js'
import type { Home } from './home.js'
import { keyIn, MAX_KEY_FILE_BYTES } from './key-file.js'
import { type ScanOptions, type SourceFile, scanSource } from './scan.js'
import { msUntilSettled, stampOf } from './stamp.js'

const PREFIX_BYTES = 256
const MAX_INDEX_BYTES = 256 * BLOCK_BYTES

export interface SourceOptions extends ScanOptions, Omit<HashOptions, 'onHashed'> {
  home: Home
  /** Called once the size is known. What it returns is told of bytes as they are hashed. */
  onSurveyed?: (totalBytes: number) => (bytes: number) => void
}

/** A folder or file on this machine, read as a model. */
export interface Source {
  /** With every link resolved. */
  path: string
  manifest: Manifest
  layouts: FileLayout[]
}

interface Surveyed extends SourceFile {
  size: number
  stamp: string
  header?: Header
  keep?: Uint8Array
}

/** One file's bytes are cut in two ways, depending on the name that they go by. */
export function cacheName(file: SourceFile): string {
  return `${isSafetensors(file.name) ? 'tensors' : 'plain'}:${file.path}`
}

function changedWhileRead(name: string): TensorSwapError {
  return new TensorSwapError('SOURCE_CHANGED', `${name} changed while it was being read; try again once it is written`)
}

async function readStart(handle: FileHandle, length: number, name: string): Promise<Uint8Array> {
  const bytes = new Uint8Array(length)
  for (let done = 0; done < length; ) {
    const { bytesRead } = await handle.read(bytes, done, length - done, done)
    if (bytesRead === 0) throw changedWhileRead(name)
    done += bytesRead
  }
  return bytes
}

async function survey(file: SourceFile): Promise<Surveyed> {
  const handle = await open(file.path, 'r')
  try {
    const stats = await handle.stat({ bigint: true })
    const waitMs = msUntilSettled(stats)
    if (waitMs > 0) await sleep(waitMs)
    const surveyed: Surveyed = { ...file, size: Number(stats.size), stamp: stampOf(stats) }
    const { name, size } = surveyed
    if (isSafetensors(name)) {
      const length = headerSize(await readStart(handle, Math.min(size, PREFIX_BYTES), name), size, name)
      surveyed.keep = await readStart(handle, length, name)
      surveyed.header = parseHeader(surveyed.keep, { fileName: name, fileSize: size })
    } else if (isIndex(name)) {
      if (size > MAX_INDEX_BYTES) {
        throw new TensorSwapError('BAD_INDEX', `${name} is over the limit of ${grouped(MAX_INDEX_BYTES)} bytes`)
      }
      surveyed.keep = await readStart(handle, size, name)
    } else if (size <= MAX_KEY_FILE_BYTES && keyIn(await readStart(handle, size, name)) !== undefined) {
      throw new TensorSwapError('BAD_PATH', `${name} is a team's key, which is never shared; move it or exclude it`)
    }
    return surveyed
  } finally {
    await handle.close()
  }
}

function checkTensors(files: Surveyed[], options: SourceOptions): void {
  const { onWarning } = options
  const isWanted = pathFilter(options)
  const headers = new Map<string, Header>()
  for (const { name, header } of files) {
    if (header === undefined) continue
    headers.set(name, header)
    const dtypes = new Set<string>()
    for (const tensor of header.tensors.values()) dtypes.add(tensor.dtype)
    const unknown = [...dtypes].filter((dtype) => dtypeBits(dtype) === undefined)
    if (unknown.length > 0)
      onWarning(`${name} has the unknown dtype ${unknown.join(', ')}; its bytes travel as they are`)
  }
  for (const { name, keep } of files) {
    if (keep === undefined || !isIndex(name)) continue
    // A shard that the filter leaves out is the user's choice, and no sign of a broken download.
    checkIndex(name, new Map([...parseIndex(keep, name)].filter(([, shard]) => isWanted(shard))), headers)
  }
}

/** Reads a source's headers and hashes its blocks, or takes their hashes from the home. It writes only to the home. */
export async function readSource(source: string, options: SourceOptions): Promise<Source> {
  const { home, signal, onSurveyed, onWarning } = options
  const scan = await scanSource(source, options)
  const files = await concurrently(scan.files, FILES_AT_ONCE, (file) => onDisk(`read ${file.name}`, () => survey(file)))
  checkTensors(files, options)

  const onHashed = onSurveyed?.(files.reduce((sum, file) => sum + file.size, 0))
  let cacheFailure: unknown
  const hashed = await concurrently(files, FILES_AT_ONCE, async (file): Promise<HashedFile> => {
    throwIfAborted(signal)
    const parts = partsOf(file.size, file.header)
    const lengths = blockLengths(parts)
    const isWorthCaching = file.size > BLOCK_BYTES
    let digests = isWorthCaching ? await home.cachedDigests(cacheName(file), file.stamp) : undefined
    const isCached = digests?.length === lengths.length * DIGEST_BYTES
    if (digests === undefined || !isCached) digests = await hashRange(file.path, 0, lengths, { ...options, onHashed })
    else onHashed?.(file.size)
    const after = await onDisk(`read ${file.name}`, () => stat(file.path, { bigint: true }))
    if (stampOf(after) !== file.stamp) throw changedWhileRead(file.name)
    if (isWorthCaching && !isCached) {
      await home.cacheDigests(cacheName(file), file.stamp, digests).catch((error) => {
        cacheFailure = error
      })
    }
    return { path: file.name, parts, digests, keep: file.keep }
  })
  if (cacheFailure !== undefined) onWarning(`${messageOf(cacheFailure)}; the files will be hashed again next time`)

  const manifest = buildManifest(hashed)
  const byName = new Map(files.map(({ name, path, stamp }) => [name, { name, path, stamp }]))
  const layouts = manifest.files.map(({ path, blocks, offsets }) => ({
    file: byName.get(path) as FileLayout['file'],
    blocks,
    offsets,
  }))
  return { path: scan.path, manifest, layouts }
}
