// Prunes one of a follower's versions. Its folder is the user's too, and `--exec` may well have written into it.
import { lstat } from 'node:fs/promises'
import { join } from 'node:path'
import { ifPresent } from '../store/disk-error.js'
import { removeIfEmpty } from '../store/empty-folder.js'
import { type FolderState, readState, STATE_FOLDER } from '../store/fetched/folder-state.js'
import { finishInterruptedCommit } from '../store/fetched/journal.js'
import {
  isDeletedButOpen,
  type RemoveOptions,
  removeOwnFiles,
  removeRecords,
  sweepFolders,
} from '../store/fetched/remove.js'
import { baseKeyOf } from '../swarm/bases.js'
import { type Channel, modelSecret } from './record.js'

/** The files that stay because they are not ours, or `open` while a program still has a deleted file open. */
export type Removed = string[] | 'open'

/** Only a fetch under the channel's secret stores this key. */
function isOfChannel({ manifest: { root }, baseKey }: FolderState, channel: Channel): boolean {
  return Buffer.from(baseKeyOf(modelSecret(channel, root), root)).equals(baseKey ?? Buffer.alloc(0))
}

/**
 * Deletes what fetching a version of the channel has put in `dir`, and nothing else. Every step can be done twice.
 * Undefined if the folder is not one of the channel's versions.
 */
export async function removeVersion(
  dir: string,
  channel: Channel,
  options: RemoveOptions,
): Promise<Removed | undefined> {
  const records = join(dir, STATE_FOLDER)
  if (!(await ifPresent(lstat(dir)))?.isDirectory()) return undefined
  if (!(await ifPresent(lstat(records)))?.isDirectory()) return void (await removeIfEmpty(dir))
  await finishInterruptedCommit(dir)
  const state = await readState(dir)
  if (state !== undefined && !isOfChannel(state, channel)) return undefined
  // A version is fetched whole, so its save has checked every file.
  await removeOwnFiles(dir, state ? [state] : [], { ...options, wasChecked: () => true })
  await removeRecords(dir)
  const left = await sweepFolders(dir)
  if (left.some(isDeletedButOpen)) return 'open'
  for (const folder of [records, dir]) await removeIfEmpty(folder)
  return left
}
