import { open, stat } from 'node:fs/promises'
import { dirname } from 'node:path'
import pMap from 'p-map'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { FileLayout } from '../../store/blocks/holding.js'
import { onDisk } from '../../store/disk-error.js'
import { syncFolder } from '../../store/durable.js'
import { FILES_AT_ONCE } from '../../store/file-batches.js'
import { spelledPaths } from '../../store/paths.js'
import { type ScanOptions, scanSource } from '../../store/source/scan.js'
import type { HashedSource } from '../../store/source/source.js'
import type { SourceFile } from '../../store/source/source-file.js'
import { stampOf } from '../../store/stamp.js'
import type { Draft } from './draft.js'

const BATCHED = { concurrency: FILES_AT_ONCE }

/** A publish has no `--follow-links`, so advice to use it would mislead. */
function withoutShareFlags(error: unknown): never {
  if (!(error instanceof TensorSwapError) || error.code !== 'BAD_PATH') throw error
  const message = error.message
    .replace(', or share it all the same with', ', or publish it all the same with')
    .replace(/pass --follow-links .*/, 'copy what it leads to in its place, or exclude it')
  throw new TensorSwapError(error.code, message)
}

/** Copies the files that `share` would take of a folder or a file into a draft. */
export async function snapshot(source: string, draft: Draft, options: ScanOptions): Promise<void> {
  const { files } = await scanSource(source, options).catch(withoutShareFlags)
  const stamp = ({ name, path }: SourceFile): Promise<string> =>
    onDisk(`read ${name}`, async () => stampOf(await stat(path, { bigint: true })))
  const before = await pMap(files, stamp, BATCHED)
  await draft.copy(files)
  const changed = (await pMap(files, stamp, BATCHED)).findIndex((after, index) => after !== before[index])
  // A trainer that is still saving adds files, too. Whatever is left out has been told once already.
  const copied = new Set(files.map(({ name }) => name))
  const added = (await scanSource(source, { ...options, onWarning: () => {} })).files.find(
    ({ name }) => !copied.has(name),
  )
  const name = files[changed]?.name ?? added?.name
  if (name === undefined) return
  const message = `${name} changed while it was being copied; publish it once it is written`
  throw new TensorSwapError('SOURCE_CHANGED', message)
}

/**
 * Describes the files of a stored version that a publish would now leave out or refuse. Undefined if there are none.
 */
export async function privateFilesIn(
  dir: string,
  { manifest }: HashedSource,
  options: Pick<ScanOptions, 'home' | 'include'>,
): Promise<string | undefined> {
  const names = manifest.files.map(({ path }) => path)
  try {
    const taken = new Set((await scanSource(dir, { ...options, onWarning: () => {} })).files.map(({ name }) => name))
    const leftOut = names.filter((name) => !taken.has(name))
    return leftOut.length > 0 ? spelledPaths(leftOut) : undefined
  } catch (error) {
    const { code, message } = asTensorSwapError(error)
    if (code === 'NO_MATCH') return spelledPaths(names)
    if (code === 'BAD_PATH') return message.split(';')[0]
    throw error
  }
}

/** Rewords an error that says to download a file again, since a published checkpoint was written on this machine. */
export function asUnfinished(error: unknown): never {
  if (!(error instanceof TensorSwapError) || !/^BAD_(SAFETENSORS|INDEX)$/.test(error.code)) throw error
  const advice = 'publish it once it is wholly written'
  throw new TensorSwapError(
    error.code,
    error.message.replace(/download it again$|finish the (save or the )?download.*/, advice),
  )
}

/** After a power cut the files are then there, so that a restart finds their bytes wrong, and does not wait for them. */
export function syncNames(dir: string, { layouts }: HashedSource): Promise<void> {
  const folders = new Set([...layouts.map(({ file }) => dirname(file.path)), dir, dirname(dir)])
  return onDisk(`write to ${dir}`, async () => void (await pMap(folders, (folder) => syncFolder(folder), BATCHED)))
}

export function syncFiles(dir: string, { layouts }: HashedSource): Promise<void> {
  const sync = async ({ file: { path } }: FileLayout): Promise<void> => {
    const file = await open(path)
    await file.sync().finally(() => file.close())
  }
  return onDisk(`write to ${dir}`, async () => void (await pMap(layouts, sync, BATCHED)))
}
