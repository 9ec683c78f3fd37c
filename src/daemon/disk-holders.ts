// Tells the disk cap what else of a daemon's counts, and which pulls must stay.
import { join } from 'node:path'
import type { Backend } from '../peer/backend/backend.js'
import { DiskCap, type Evictable } from './disk-cap.js'
import { isWithin } from './disk-measure.js'
import type { Holder } from './disk-survey.js'
import type { JobList } from './job-list.js'
import type { Log } from './log.js'
import type { DaemonPolicy } from './policy.js'

interface CappedDaemon {
  peer: Backend
  folder: string
  jobs: JobList
  log: Log
  policy: DaemonPolicy
}

/** From then on, the peer reserves room for each download that lands in a folder that counts. */
export function capDisk({ peer, folder, jobs, log, policy }: CappedDaemon): DiskCap {
  const { home } = peer.settings
  const holders = (): Holder[] => [
    ...jobs.all.flatMap(({ record: { order, path, name, root } }) =>
      order.kind !== 'share' && path.startsWith('/') && isWithin(path, home.path)
        ? [{ name: `${name ?? root} (held)`, paths: [path] }]
        : [],
    ),
    { name: 'copies that status lists', paths: [join(folder, 'models')] },
    { name: 'blocks kept for Python', paths: [join(folder, 'kept')] },
    { name: "followers' versions", paths: [join(home.path, 'follows')] },
  ]
  const whyKept = ({ dir }: Evictable): 'held' | 'pinned' | undefined =>
    jobs.all.some(({ record: { path } }) => isWithin(path, dir) || isWithin(dir, path)) ? 'held' : undefined
  const cap = new DiskCap({ capBytes: policy.maxDiskBytes, folder, home, log, holders, whyKept })
  home.reserve = (need) => cap.reserveIfCounted(need)
  return cap
}
