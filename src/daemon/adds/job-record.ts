// Makes the record of a new job: where its model goes, and what it takes over from the jobs that it replaces.
import { TensorSwapError } from '../../errors.js'
import { checkSaveDestination, ownFolderName } from '../../peer/backend/disk.js'
import { describeTicket, isS3Name } from '../../peer/backend/inputs.js'
import { overlaps } from '../disk/measure.js'
import type { Job } from '../job.js'
import type { JobList } from '../job-list.js'
import type { JobRecord } from '../lists.js'
import type { Order } from '../messages.js'
import type { ModelsFolder } from '../models-folder.js'
import { withPicksOf } from './picks.js'

/** Who wants a model, if that is not a user of this machine. */
export type Asker = Pick<JobRecord, 'by' | 'team' | 'holds'>

/** A prefix has one folder under the home, whatever is picked. But each of the team's orders may be taken back alone. */
function folderFor(order: Order & { kind: 'hub' }, { by }: Asker, named: JobRecord[]): string {
  const own = ownFolderName(order.name, order)
  const folders = named.flatMap(({ folder }) => folder ?? [])
  return by === 'team' || folders.includes(own) ? own : (folders.at(-1) ?? own)
}

/** The earlier picks are in the record from the start, since a restart may not keep the jobs that they come from. */
export async function recordOf(order: Order, asker: Asker, jobs: JobList, models: ModelsFolder): Promise<JobRecord> {
  if (order.kind === 'share') return { ...asker, order, path: order.path }
  const name = order.kind === 'hub' ? order.name : undefined
  const root = order.kind === 'hub' ? undefined : describeTicket(order.model).root
  const same = (): JobRecord[] => jobs.of(name ?? root ?? '').map(({ record }) => record)
  const recordAt = (path: string): JobRecord => {
    const earlier = same().filter((record) => record.path === path)
    return { ...asker, order: withPicksOf(order, earlier), path, root, name }
  }
  if (order.kind === 'hub' && order.dir === undefined) {
    if (!isS3Name(order.name)) return { ...asker, order, name, path: order.name, place: JSON.stringify(order) }
    const folder = folderFor(order, asker, same())
    return { ...recordAt(models.pathOf(folder)), folder }
  }
  const path = order.dir ?? models.pathOf(root ?? '')
  const source = jobs.all.find(({ record }) => record.order.kind === 'share' && overlaps(record.path, path))
  if (source !== undefined) {
    const problem = `${source.record.path} is being shared, so nothing is fetched into it`
    throw new TensorSwapError('BAD_PATH', `${problem}; rm it first`)
  }
  await checkSaveDestination(path)
  return recordAt(path)
}

/** A model stays for as long as anyone wants it: a user's add outlasts `--hold`, and that outlasts the team's order. */
export function takeOver(record: JobRecord, replaced: Job[]): void {
  const all = [record, ...replaced.map((job) => job.record)]
  const holds = [...new Set(all.flatMap((each) => each.holds ?? []))]
  const snapshots = [...new Set(all.flatMap((each) => (each.root === record.root && each.snapshots) || []))]
  if (holds.length > 0) record.holds = holds
  if (snapshots.length > 0) record.snapshots = snapshots
  if (all.every(({ by }) => by === 'team')) return
  record.by = all.some(({ by }) => by === undefined) ? undefined : 'hold'
  record.team = undefined
}
