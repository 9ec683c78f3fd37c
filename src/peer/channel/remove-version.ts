// Prunes one of a follower's versions. Its folder is the user's too, and `--exec` may well have written into it.
import { lstat, readdir, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { concurrently, FILES_AT_ONCE } from '../../store/concurrently.js'
import { ifPresent } from '../../store/disk-error.js'
import { removeIfEmpty } from '../../store/empty-folder.js'
import { type FolderState, readState, STATE_FOLDER, statePath } from '../../store/folder-state.js'
import type { HashOptions } from '../../store/hasher.js'
import { finishInterruptedCommit } from '../../store/journal.js'
import { Ownership } from '../../store/ownership.js'
import { statsAt } from '../../store/paths.js'
import { baseKeyOf } from '../bases.js'
import { type Channel, modelSecret } from './record.js'

/** What NFS and FUSE rename a deleted file to, until the last program has closed it. */
const DELETED_BUT_OPEN = /(^|\/)\.(nfs|fuse_hidden)[0-9a-f]+$/i
/** What a fetch keeps in `.tensorswap` beside its state. */
const OWN_RECORDS = /^(parts|lock-[0-9a-f]+|.*\.(car|tmp))$/

/** Once it is over: the files that stay because they are not ours. Until then, a program has a deleted file open. */
export type Removed = string[] | 'open'

/** Only a fetch under the channel's secret stores this key. */
function isOfChannel({ manifest: { root }, baseKey }: FolderState, channel: Channel): boolean {
  return Buffer.from(baseKeyOf(modelSecret(channel, root), root)).equals(baseKey ?? Buffer.alloc(0))
}

async function removeUnedited(dir: string, state: FolderState, options: HashOptions): Promise<void> {
  const ownership = new Ownership(dir, [state], options)
  // The state was stored once every file had been found right. Hashing them all again would hold up each update.
  const { mtimeNs: checkedAtNs } = await lstat(statePath(dir), { bigint: true })
  await concurrently(state.files, FILES_AT_ONCE, async ({ path, size }) => {
    const stats = await statsAt(dir, path)
    const isUntouched = stats?.isFile() && Number(stats.size) === size && stats.ctimeNs <= checkedAtNs
    if (isUntouched || (await ownership.isOurs(path))) await rm(join(dir, path), { force: true })
  })
}

/** Removes the folders that hold no file, and gives the files in the others. */
async function sweepFolders(dir: string, prefix = ''): Promise<string[]> {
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

/**
 * Deletes what fetching a version of the channel has put in `dir`, and nothing else. Every step can be done twice.
 * Undefined if the folder is not one of the channel's versions.
 */
export async function removeVersion(dir: string, channel: Channel, options: HashOptions): Promise<Removed | undefined> {
  const records = join(dir, STATE_FOLDER)
  if (!(await ifPresent(lstat(dir)))?.isDirectory()) return undefined
  if (!(await ifPresent(lstat(records)))?.isDirectory()) return void (await removeIfEmpty(dir))
  await finishInterruptedCommit(dir)
  const state = await readState(dir)
  if (state !== undefined && !isOfChannel(state, channel)) return undefined
  if (state !== undefined) await removeUnedited(dir, state, options)
  // A state without its manifest would be taken for damaged, so it goes first.
  await rm(statePath(dir), { force: true })
  for (const name of await readdir(records))
    if (OWN_RECORDS.test(name)) await rm(join(records, name), { recursive: true, force: true })

  const left = await sweepFolders(dir)
  if (left.some((name) => DELETED_BUT_OPEN.test(name))) return 'open'
  for (const folder of [records, dir]) await removeIfEmpty(folder)
  return left
}
