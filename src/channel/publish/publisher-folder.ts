// Reads and sweeps what a publisher keeps in the home, whether or not it is running.
import { readdir, realpath, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import type { Home } from '../../store/home/home.js'
import { cacheName } from '../../store/source/source.js'
import { DEFAULT_KEEP, type StateFolder, VERSIONS } from '../folder.js'
import { type Channel, storedVersion, type VersionRecord } from '../record.js'

const FOLDER_NAME = /^[0-9a-f]{16}$/

/** One version in a publisher's `channel.json`. */
export interface ListedCopy {
  record: VersionRecord
  /** The name of its folder under `versions`. */
  folder: string
  /** The globs that it was published with. A private file that they spell out is there on purpose. */
  include?: readonly string[] | undefined
}

export interface PublisherState {
  highest: number
  keep: number
  copies: ListedCopy[]
}

/** What a publisher's `channel.json` says. */
export async function readPublisherState(folder: StateFolder, channel: Channel): Promise<PublisherState> {
  const { highest, keep, versions } = (await folder.read()) ?? { highest: 0, keep: DEFAULT_KEEP, versions: [] }
  const damaged = (how: string): TensorSwapError =>
    new TensorSwapError('DAMAGED', `${folder.statePath} is damaged: ${how}`)
  if (!Number.isSafeInteger(highest) || !Number.isSafeInteger(keep)) throw damaged('it has no highest number')
  const copies = (versions as ({ signed?: unknown; folder?: unknown; include?: unknown } | null)[]).map((version) => {
    if (typeof version?.folder !== 'string' || !FOLDER_NAME.test(version.folder))
      throw damaged('one of its versions has no folder')
    const include = Array.isArray(version.include) ? version.include.map(String) : undefined
    return { record: storedVersion(channel, version.signed, folder.statePath), folder: version.folder, include }
  })
  return {
    highest: Math.max(0, highest as number, ...copies.map(({ record }) => record.number)),
    keep: Math.max(1, keep as number),
    copies,
  }
}

export function deleteFolder(dir: string): Promise<void> {
  return rm(dir, { recursive: true, force: true })
}

/**
 * Deletes the copies in a publisher's folder that are not wanted, and their cached hashes. It goes on after a failure.
 */
export function sweepCopies(
  home: Home,
  path: string,
  isWanted: (folder: string) => boolean,
  dispose = deleteFolder,
): Promise<void> {
  return onDisk(`remove an old version from ${path}`, async () => {
    const failures: unknown[] = []
    const remove = async (dir: string): Promise<void> => {
      const real = await realpath(dir)
      for (const name of await readdir(real, { recursive: true }))
        await home.forgetDigests(cacheName({ name, path: join(real, name) }))
      await dispose(dir)
    }
    for (const folder of (await ifPresent(readdir(join(path, VERSIONS)))) ?? []) {
      if (FOLDER_NAME.test(folder) && !isWanted(folder))
        await remove(join(path, VERSIONS, folder)).catch((error) => failures.push(error))
    }
    if (failures.length > 0) throw failures[0]
  })
}
