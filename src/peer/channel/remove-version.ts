// Prunes one of a follower's versions. Its folder is the user's too, and `--exec` may well have written into it.
import { lstat, readdir, rm } from 'node:fs/promises'
import { join, relative } from 'node:path'
import { concurrently, FILES_AT_ONCE } from '../../store/concurrently.js'
import { ifPresent } from '../../store/disk-error.js'
import { removeIfEmpty } from '../../store/empty-folder.js'
import { type FolderState, readState, STATE_FOLDER, statePath } from '../../store/folder-state.js'
import type { HashOptions } from '../../store/hasher.js'
import { finishInterruptedCommit } from '../../store/journal.js'
import { Ownership } from '../../store/ownership.js'
import { foldersAbove, isReachedDirectly, statsAt } from '../../store/paths.js'
import { baseKeyOf } from '../bases.js'
import { type Channel, modelSecret } from './record.js'

/** What NFS and FUSE rename a deleted file to, until the last program has closed it. */
const DELETED_BUT_OPEN = /(^|\/)\.(nfs|fuse_hidden)[0-9a-f]+$/i
/** What a fetch keeps in `.tensorswap` beside its state. */
const OWN_RECORDS = /^(parts|lock-[0-9a-f]+|.*\.(car|tmp))$/

/** `open`: a program still has a deleted file open, so it is not over. Otherwise, the files that were not ours, and stay. */
export type Removed = 'open' | string[]

/** Only a fetch under the channel's secret stores this key. */
function isOfChannel({ manifest: { root }, baseKey }: FolderState, channel: Channel): boolean {
  return Buffer.from(baseKeyOf(modelSecret(channel, root), root)).equals(baseKey ?? Buffer.alloc(0))
}

async function removeUnedited(dir: string, state: FolderState, options: HashOptions): Promise<void> {
  const { files } = state
  const ownership = new Ownership(dir, [state], options)
  // The state was stored once every file had been found right. Hashing them all again would hold up each update.
  const { mtimeNs: checkedAtNs } = await lstat(statePath(dir), { bigint: true })
  await concurrently(files, FILES_AT_ONCE, async ({ path, size }) => {
    const stats = await statsAt(dir, path)
    const isUntouched = stats?.isFile() && Number(stats.size) === size && stats.ctimeNs <= checkedAtNs
    if (isUntouched || (await ownership.isOurs(path))) await rm(join(dir, path), { force: true })
  })
  const folders = new Set(files.flatMap(({ path }) => foldersAbove(path)))
  for (const folder of [...folders].sort((a, b) => b.length - a.length))
    if (await isReachedDirectly(dir, folder)) await removeIfEmpty(join(dir, folder))
}

async function filesLeftIn(dir: string): Promise<string[]> {
  const entries = await readdir(dir, { recursive: true, withFileTypes: true })
  return entries
    .filter((entry) => !entry.isDirectory())
    .map((entry) => relative(dir, join(entry.parentPath, entry.name)))
}

/** Deletes what fetching a version of the channel has put in `dir`, and nothing else. Every step can be done twice. */
export async function removeVersion(dir: string, channel: Channel, options: HashOptions): Promise<Removed> {
  const records = join(dir, STATE_FOLDER)
  if (!(await ifPresent(lstat(dir)))?.isDirectory()) return []
  if ((await ifPresent(lstat(records)))?.isDirectory()) {
    await finishInterruptedCommit(dir)
    const state = await readState(dir)
    if (state !== undefined && !isOfChannel(state, channel)) return []
    if (state !== undefined) await removeUnedited(dir, state, options)
    if ((await filesLeftIn(dir)).some((name) => DELETED_BUT_OPEN.test(name))) return 'open'
    // A state without its manifest would be taken for damaged, so it goes first.
    await rm(statePath(dir), { force: true })
    for (const name of await readdir(records))
      if (OWN_RECORDS.test(name)) await rm(join(records, name), { recursive: true, force: true })
    await removeIfEmpty(records)
    const left = await filesLeftIn(dir)
    if (left.length > 0) return left
  }
  await removeIfEmpty(dir)
  return []
}
