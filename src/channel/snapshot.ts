import { constants } from 'node:fs'
import { copyFile, mkdir, open, stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import pMap from 'p-map'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { onDisk } from '../store/disk-error.js'
import { syncFolder } from '../store/durable.js'
import { FILES_AT_ONCE, pMapDrained } from '../store/file-batches.js'
import type { Home } from '../store/home/home.js'
import { spelledPaths } from '../store/paths.js'
import { type ScanOptions, scanSource } from '../store/source/scan.js'
import type { HashedSource } from '../store/source/source.js'
import type { SourceFile } from '../store/source/source-file.js'
import { stampOf } from '../store/stamp.js'

const BATCHED = { concurrency: FILES_AT_ONCE }

/** A publish has no `--follow-links`, so advice to use it would mislead. */
function withoutShareFlags(error: unknown): never {
  if (!(error instanceof TensorSwapError) || error.code !== 'BAD_PATH') throw error
  const message = error.message
    .replace(', or share it all the same with', ', or publish it all the same with')
    .replace(/pass --follow-links .*/, 'copy what it leads to in its place, or exclude it')
  throw new TensorSwapError(error.code, message)
}

/** Copies the files that `share` would take of a folder or a file into `dir`, sharing extents where the disk can. */
export async function snapshot(source: string, dir: string, signal: AbortSignal, options: ScanOptions): Promise<void> {
  const { files } = await scanSource(source, options).catch(withoutShareFlags)
  const stamp = ({ name, path }: SourceFile): Promise<string> =>
    onDisk(`read ${name}`, async () => stampOf(await stat(path, { bigint: true })))
  const copy = ({ name, path }: SourceFile): Promise<void> =>
    onDisk(`copy ${name} to ${dir}`, async () => {
      throwIfAborted(signal)
      await mkdir(dirname(join(dir, name)), { recursive: true })
      await copyFile(path, join(dir, name), constants.COPYFILE_FICLONE)
    })
  const before = await pMap(files, stamp, BATCHED)
  await pMapDrained(files, copy)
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
export async function privateFilesIn(dir: string, { manifest }: HashedSource, home: Home): Promise<string | undefined> {
  const names = manifest.files.map(({ path }) => path)
  try {
    const taken = new Set((await scanSource(dir, { home, onWarning: () => {} })).files.map(({ name }) => name))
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

export function syncFiles(dir: string, files: SourceFile[]): Promise<void> {
  return onDisk(`write to ${dir}`, async () => {
    const sync = async ({ path }: SourceFile): Promise<void> => {
      const file = await open(path)
      await file.sync().finally(() => file.close())
    }
    await pMap(files, sync, BATCHED)
    for (const folder of new Set([...files.map(({ path }) => dirname(path)), dir, dirname(dir)]))
      await syncFolder(folder)
  })
}
