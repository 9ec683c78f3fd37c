import { constants } from 'node:fs'
import { copyFile, mkdir, open, stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { concurrently, FILES_AT_ONCE } from '../store/concurrently.js'
import { onDisk } from '../store/disk-error.js'
import { syncFolder } from '../store/durable.js'
import type { Home } from '../store/home/home.js'
import { spelledPaths } from '../store/paths.js'
import { type ScanOptions, type SourceFile, scanSource } from '../store/source/scan.js'
import type { HashedSource } from '../store/source/source.js'
import { stampOf } from '../store/stamp.js'

/** A publish has neither `--include` nor `--follow-links`, so advice to use them would mislead. */
function withoutShareFlags(error: unknown): never {
  if (!(error instanceof TensorSwapError) || error.code !== 'BAD_PATH') throw error
  const message = error.message
    .replace(/, or share it all the same with .*/, '')
    .replace(/pass --follow-links .*/, 'copy what it leads to in its place')
  throw new TensorSwapError(error.code, message)
}

/** Copies the files that `share` would take of a folder or a file into `dir`, sharing their extents where the disk can. */
export async function snapshot(source: string, dir: string, signal: AbortSignal, options: ScanOptions): Promise<void> {
  const { files } = await scanSource(source, options).catch(withoutShareFlags)
  const stamps = (): Promise<string[]> =>
    concurrently(files, FILES_AT_ONCE, ({ name, path }) =>
      onDisk(`read ${name}`, async () => stampOf(await stat(path, { bigint: true }))),
    )
  const before = await stamps()
  await concurrently(files, FILES_AT_ONCE, ({ name, path }) =>
    onDisk(`copy ${name} to ${dir}`, async () => {
      throwIfAborted(signal)
      await mkdir(dirname(join(dir, name)), { recursive: true })
      await copyFile(path, join(dir, name), constants.COPYFILE_FICLONE)
    }),
  )
  const changed = (await stamps()).findIndex((stamp, index) => stamp !== before[index])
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

/** Words for what a snapshot would now leave out of a stored one, or refuse it for. Undefined if there is nothing. */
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

/** A checkpoint is written here, so the readers' advice, which is for a download, would mislead. */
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
    await concurrently(files, FILES_AT_ONCE, async ({ path }) => {
      const file = await open(path)
      await file.sync().finally(() => file.close())
    })
    for (const folder of new Set([...files.map(({ path }) => dirname(path)), dir, dirname(dir)]))
      await syncFolder(folder)
  })
}
