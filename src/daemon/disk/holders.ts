// Tells the disk cap what else of a daemon's counts, and which pulls must stay.
import { join } from 'node:path'
import type { Backend } from '../../peer/backend/backend.js'
import { SNAPSHOTS_FOLDER } from '../../store/snapshot-folder.js'
import type { JobList } from '../job-list.js'
import type { Log } from '../log.js'
import type { DaemonPolicy } from '../policy.js'
import { DiskCap } from './cap.js'
import type { Evictable } from './evictables.js'
import { HubDownloads } from './hub-downloads.js'
import { isWithin } from './measure.js'
import type { Holder } from './survey.js'

interface CappedDaemon {
  peer: Backend
  folder: string
  jobs: JobList
  log: Log
  policy: DaemonPolicy
}

/** From then on, the peer reserves room for each download that lands in a folder that counts. */
export function capDisk({ peer, folder, jobs, log, policy }: CappedDaemon): { cap: DiskCap; downloads: HubDownloads } {
  const { home } = peer.settings
  const downloads = new HubDownloads({ folder, home, jobs, log, policy, cap: () => cap })
  const holders = (): Holder[] => [
    ...jobs.all.flatMap(({ record: { order, path, name, root } }) =>
      order.kind !== 'share' && path.startsWith('/') && isWithin(path, home.path)
        ? [{ name: `${name ?? root} (held)`, paths: [path] }]
        : [],
    ),
    ...downloads.holders,
    { name: 'copies that status lists', paths: [join(folder, 'models')] },
    { name: 'blocks kept for Python', paths: [join(folder, 'kept')] },
    { name: 'snapshots for Python', paths: [join(home.path, SNAPSHOTS_FOLDER)] },
    { name: "followers' versions", paths: [join(home.path, 'follows')] },
  ]
  const whyKept = (pull: Evictable): 'held' | 'pinned' | undefined => {
    const { repo, commit, dir } = pull
    if (jobs.need(dir) || downloads.wasHandedOut(pull)) return 'held'
    return peer.pins.isPinned(repo, commit) ? 'pinned' : undefined
  }
  const cap: DiskCap = new DiskCap({ capBytes: policy.maxDiskBytes, folder, home, log, holders, whyKept })
  home.reserve = (need) => {
    const commit = /^hf:.*@(\w+)$/.exec(need.name)?.[1]
    return commit && need.files.length > 0 ? downloads.reserve(undefined, need, commit) : cap.reserveIfCounted(need)
  }
  return { cap, downloads }
}
