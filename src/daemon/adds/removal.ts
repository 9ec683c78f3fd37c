// What `rm` does with a model: it stops the jobs, deletes what is the daemon's own, and says what it has left.
import { existsSync } from 'node:fs'
import { dirname } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import { type FreeOptions, freeCopy, freedIn, type StoredCopy } from '../../peer/backend/disk.js'
import { storeAndFree } from '../../store/durable.js'
import type { DiskCap } from '../disk/cap.js'
import type { HubDownloads } from '../disk/hub-downloads.js'
import type { Job } from '../job.js'
import type { JobList } from '../job-list.js'
import type { JobRecord } from '../lists.js'
import type { Log } from '../log.js'
import type { Kept, Removed } from '../messages.js'
import type { ModelsFolder } from '../models-folder.js'
import type { Pulls } from '../pulls/pulls.js'

export interface Remover {
  jobs: JobList
  models: ModelsFolder
  pulls: Pulls
  cap: DiskCap
  downloads: HubDownloads
  freeing: FreeOptions
  log: Log
}

function snapshotsOf({ order, name, path, snapshots = [] }: JobRecord): string[] {
  return order.kind === 'share' && name !== undefined ? [path, ...snapshots] : snapshots
}

function keptOf(records: JobRecord[], pulled: string[], { jobs, pulls }: Remover): Kept[] {
  const others = jobs.all.map(({ record }) => record)
  const inUse = new Set(others.flatMap((record) => [record.path, ...snapshotsOf(record)]))
  for (const { folder } of pulls.all) inUse.add(folder.snapshot)
  const reasons = new Map<string, Kept['reason']>()
  for (const record of records) {
    const { order, path } = record
    if (order.kind === 'share') reasons.set(path, 'shared')
    else if (order.dir !== undefined) reasons.set(path, 'folder')
    else if (inUse.has(path)) reasons.set(path, 'in-use')
  }
  for (const snapshot of [...records.flatMap(snapshotsOf), ...pulled])
    reasons.set(snapshot, inUse.has(snapshot) ? 'in-use' : 'hub-cache')
  return [...reasons].filter(([path]) => existsSync(path)).map(([path, reason]) => ({ path, reason }))
}

async function removeJobs(removed: Job[], force: boolean, remover: Remover): Promise<Omit<Removed, 'kept'>> {
  const { jobs, models, freeing } = remover
  await jobs.drop(removed, new TensorSwapError('CLOSED', 'the model has been removed from the daemon'))
  const paths = [...new Set(removed.map(({ record }) => record.path))]
  const left: string[] = []
  const frees = paths.map((path) => async () => {
    const last = removed.findLast(({ record }) => record.path === path && record.wasHeld)
    const wasChecked = (name: string): boolean => last?.hasChecked(name) ?? false
    left.push(...(await models.free(path, { ...freeing, force, wasChecked })))
  })
  const underHome = paths.filter((path) => dirname(path) === models.path)
  const freedBytes = await freedIn(underHome, () =>
    storeAndFree(() => jobs.store(), frees).catch((error) => {
      // The model is no longer served, and must not come back at a restart. `status` lists any copy that is left.
      void jobs.storeOrRetry()
      throw error
    }),
  )
  return { paths, left, freedBytes }
}

/** Removes the jobs, and the pulls of `model`. */
export async function removeModel(
  model: string | undefined,
  removed: Job[],
  force: boolean,
  remover: Remover,
): Promise<Removed> {
  const { pulls, cap, downloads, log } = remover
  const records = removed.map(({ record }) => record)
  const ofJobs = removed.length > 0 ? await removeJobs(removed, force, remover) : { paths: [], left: [], freedBytes: 0 }
  const pulled = model === undefined ? [] : pulls.of(model)
  const snapshots = pulled.map(({ folder }) => folder.snapshot)
  const files = pulled.flatMap(({ files, folder }) => files.own.flatMap((file) => folder.pathsOf(file)))
  const ofPulls = await cap.deleting([...new Set(files)], async () => model && pulls.remove(model))
  const freedBytes = ofJobs.freedBytes + ofPulls + (await downloads.sweep())
  if (records.length > 0) log('info', 'removed', { root: records[0].root, name: records[0].name, freedBytes })
  const paths = [...new Set([...ofJobs.paths, ...snapshots])]
  return { paths, left: ofJobs.left, freedBytes, kept: keptOf(records, snapshots, remover) }
}

export async function removeCopy(copy: StoredCopy, force: boolean, remover: Remover): Promise<Removed> {
  const { models, downloads, freeing, log } = remover
  const { kind, path } = copy
  const options = { ...freeing, force }
  let left: string[] = []
  const free = async (): Promise<void> => {
    left = await (kind === 'model' ? models.free(path, options) : freeCopy(copy, options))
  }
  const freedBytes = await (kind === 'cache' ? downloads.removeCopy(path) : freedIn([path], free))
  log('info', 'removed', { path, freedBytes })
  return { paths: [path], left, freedBytes, kept: keptOf([], kind === 'cache' ? [path] : [], remover) }
}
