// Deletes what fetches have put in a folder. Whatever the user has added, edited or had moved aside there stays.
import { lstat, readdir, rm } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { asTensorSwapError, isWrongContent } from '../../errors.js'
import type { HashOptions } from '../blocks/hasher.js'
import { ifPresent, onDisk } from '../disk-error.js'
import { removeIfEmpty } from '../empty-folder.js'
import { pMapDrained } from '../file-batches.js'
import { statsAt } from '../paths.js'
import { unlessWrong } from '../record.js'
import { type FolderState, readManifest, readStates, STATE_FOLDER, statePath } from './folder-state.js'
import { finishInterruptedCommit } from './journal.js'
import { Ownership } from './ownership.js'
import { planWhole } from './planned-file.js'

/** What NFS and FUSE rename a deleted file to, until the last program has closed it. */
const DELETED_BUT_OPEN = /(^|\/)\.(nfs|fuse_hidden)[0-9a-f]+$/i
/** What a fetch keeps in `.tensorswap` beside its state. */
const OWN_RECORDS = /^(parts|lock-[0-9a-f]+|.*\.(car|tmp)|(journal|origin|snapshot)\.json)$/

export interface RemoveOptions extends HashOptions {
  /** Whether the last save verified this file. The state also lists files of earlier picks, which it did not verify. */
  wasChecked?(path: string): boolean
  /** Is offered each of our files that nobody has touched, before it is deleted, and may move it away. */
  retire?: ((path: string, name: string, size: number) => Promise<void>) | undefined
  /** Delete the user's files too. */
  force?: boolean
}

export function isDeletedButOpen(name: string): boolean {
  return DELETED_BUT_OPEN.test(name)
}

export async function removeOwnFiles(dir: string, models: FolderState[], options: RemoveOptions): Promise<void> {
  // A file that has not been touched since it was found right is not hashed again, which would take minutes.
  const checkedAtNs = (await ifPresent(lstat(statePath(dir), { bigint: true })))?.mtimeNs ?? 0n
  const ownership = new Ownership(dir, models, options)
  const files = models.flatMap((model) => model.files)
  await pMapDrained(files, async ({ path, size, isAdopted }) => {
    const stats = await statsAt(dir, path)
    if (stats === undefined || isAdopted) return
    const isUntouched = stats.isFile() && Number(stats.size) === size && stats.ctimeNs <= checkedAtNs
    const isKnown = isUntouched && options.wasChecked?.(path)
    if (isKnown) await options.retire?.(join(dir, path), path, size)
    if (isKnown || (await ownership.isOurs(path))) await rm(join(dir, path), { force: true })
  })
}

/** Removes what fetches keep in `.tensorswap`. With `keepsState`, the state and its manifests stay. */
export async function removeRecords(dir: string, keepsState = false): Promise<void> {
  // A state without its manifest would be taken for damaged, so it goes first.
  if (!keepsState) await rm(statePath(dir), { force: true })
  for (const name of await readdir(join(dir, STATE_FOLDER))) {
    if (OWN_RECORDS.test(name) && !(keepsState && name.endsWith('.car')))
      await rm(join(dir, STATE_FOLDER, name), { recursive: true, force: true })
  }
}

/** Removes the folders that hold no file, and gives the files in the others. */
export async function sweepFolders(dir: string, prefix = ''): Promise<string[]> {
  const left: string[] = []
  for (const entry of await readdir(join(dir, prefix), { withFileTypes: true })) {
    const name = prefix + entry.name
    if (!entry.isDirectory()) left.push(name)
    else {
      const inside = await sweepFolders(dir, `${name}/`)
      left.push(...inside)
      // While it is there, a later attempt knows that the version's folder is a fetched one.
      if (inside.length === 0 && name !== STATE_FOLDER) await removeIfEmpty(join(dir, name))
    }
  }
  return left
}

/** Where the state is lost or behind, a file with the very bytes of a stored manifest's is still known to be ours. */
async function modelsOfManifests(dir: string): Promise<FolderState[]> {
  const models: FolderState[] = []
  for (const name of await readdir(join(dir, STATE_FOLDER))) {
    const manifest = name.endsWith('.car') ? await unlessWrong(readManifest(dir, basename(name, '.car'))) : undefined
    if (manifest !== undefined) models.push({ manifest, files: manifest.files.map(planWhole) })
  }
  return models
}

async function removeRecorded(dir: string, options: RemoveOptions): Promise<void> {
  let isSure = true
  const doubt = (): void => {
    isSure = false
  }
  await finishInterruptedCommit(dir).then(
    (wasInterrupted) => wasInterrupted && doubt(),
    (error) => {
      if (!isWrongContent(error) && asTensorSwapError(error).code !== 'DISK_FULL') throw error
      doubt()
    },
  )
  // Under the home, a file of the model that was adopted is one that a fetch wrote before its record was lost.
  const models = (await readStates(dir, undefined, doubt)).map((model) => ({
    ...model,
    files: model.files.map((file) => ({ ...file, isAdopted: false })),
  }))
  const unsure = { ...options, wasChecked: undefined }
  if (!isSure || models.length === 0) await removeOwnFiles(dir, await modelsOfManifests(dir), unsure)
  await removeOwnFiles(dir, models, isSure ? options : unsure)
  // The state is how a later fetch knows that a file which stands in its way is the user's.
  const isShared = (await sweepFolders(dir)).some(
    (name) => !name.startsWith(`${STATE_FOLDER}/`) && !isDeletedButOpen(name),
  )
  await removeRecords(dir, isShared)
}

/** Frees a fetched folder under the home, even on a full disk, and gives the paths of the files that stay. */
export function removeFetched(dir: string, options: RemoveOptions): Promise<string[]> {
  return onDisk(`remove ${dir}`, async () => {
    const [stats, records] = [await ifPresent(lstat(dir)), join(dir, STATE_FOLDER)]
    if (options.force || stats === undefined || stats.isSymbolicLink()) {
      await rm(dir, { recursive: true, force: true })
      return []
    }
    if (!stats.isDirectory()) return [dir]
    if ((await ifPresent(lstat(records)))?.isDirectory()) await removeRecorded(dir, options)
    const left = await sweepFolders(dir)
    if (!left.includes(STATE_FOLDER)) await removeIfEmpty(records)
    await removeIfEmpty(dir)
    const isRecord = (name: string): boolean => /^\.tensorswap\/(state\.json|[^/]+\.car)$/.test(name)
    return left.filter((name) => !isRecord(name) && !isDeletedButOpen(name)).map((name) => join(dir, name))
  })
}
