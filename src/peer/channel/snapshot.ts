import { constants } from 'node:fs'
import { copyFile, mkdir, open, stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { TensorSwapError, throwIfAborted } from '../../errors.js'
import { concurrently, FILES_AT_ONCE } from '../../store/concurrently.js'
import { onDisk } from '../../store/disk-error.js'
import { syncFolder } from '../../store/durable.js'
import { type SourceFile, scanSource } from '../../store/scan.js'
import { stampOf } from '../../store/stamp.js'

/** Copies a folder or a file into `dir`, sharing its extents where the disk can. */
export async function snapshot(
  source: string,
  dir: string,
  signal: AbortSignal,
  onWarning: (message: string) => void,
): Promise<void> {
  const { files } = await scanSource(source, { onWarning })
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
  if (changed < 0) return
  const message = `${files[changed].name} changed while it was being copied; publish it once it is written`
  throw new TensorSwapError('SOURCE_CHANGED', message)
}

/** A checkpoint is written here, so the readers' advice, which is for a download, would mislead. */
export function asUnfinished(error: unknown): never {
  if (!(error instanceof TensorSwapError) || !/^BAD_(SAFETENSORS|INDEX)$/.test(error.code)) throw error
  const advice = 'publish it once it is wholly written'
  throw new TensorSwapError(error.code, error.message.replace(/download it again$|finish the download/, advice))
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
