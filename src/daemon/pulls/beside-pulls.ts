// An add of a model that has been pulled keeps its files in the pull's snapshot, so that they are on the disk once.
import { stat } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import type { AddedFiles, Pull } from '../../peer/backend/catalog.js'
import { pMapDrained } from '../../store/file-batches.js'
import { noteSnapshot, snapshotsOf } from '../disk/hub-downloads.js'
import type { JobResources } from '../job.js'
import type { JobRecord } from '../lists.js'
import type { Pulls, PullsOptions } from './pulls.js'

type Resources = Pick<PullsOptions, 'jobs' | 'disk'> & { pulls: Pulls }

const repoFolderOf = (snapshot: string): string => dirname(dirname(snapshot))

async function bytesAt(snapshot: string, { picked }: AddedFiles): Promise<number> {
  const sizes = await pMapDrained(picked, ({ path, size }) =>
    stat(join(snapshot, path)).then(
      () => size,
      () => 0,
    ),
  )
  return sizes.reduce((sum, size) => sum + size, 0)
}

/** An add stays where it or an earlier one has begun, and otherwise goes where more of its files are. */
async function isToJoin({ folder }: Pull, added: AddedFiles, { jobs }: Resources): Promise<boolean> {
  const begun = jobs.all.flatMap(({ record }) => snapshotsOf(record))
  if (folder.snapshot === added.snapshot || begun.includes(folder.snapshot)) return true
  if (begun.includes(added.snapshot)) return false
  return (await bytesAt(folder.snapshot, added)) > (await bytesAt(added.snapshot, added))
}

/** Gives the cache of the pull that the add is to join, if any. */
async function joinPull(
  resources: Resources,
  record: JobRecord,
  added: AddedFiles,
  signal: AbortSignal,
): Promise<string | undefined> {
  const { pulls, disk } = resources
  const { repo, commit, picked } = added
  const isOfRepo = ({ folder }: Pull): boolean =>
    basename(repoFolderOf(folder.snapshot)) === basename(repoFolderOf(added.snapshot))
  await pulls.settled(repo)
  const pull = pulls.all.find((each) => isOfRepo(each) && each.record.commit === commit)
  if (pull === undefined) return undefined
  const endUse = disk.pulls.use(pull.name)
  try {
    await pull.fetches.makeWayFor(picked, signal)
    if (!(await isToJoin(pull, added, resources)) || !pulls.all.includes(pull)) return undefined
    // From here on the pull is neither evicted nor removed.
    noteSnapshot(record, pull.folder.snapshot)
    return dirname(repoFolderOf(pull.folder.snapshot))
  } finally {
    endUse()
  }
}

export function joinPullOf(resources: Resources): JobResources['joinPull'] {
  return (...add) => joinPull(resources, ...add)
}
