import type { DiskNeed } from '../../store/home/disk-need.js'
import type { OpenStore, Version } from './version.js'

/** The room that the files which a store lacks will take. */
export function needOf({ tree: { repo, commit } }: Version, store: OpenStore, signal: AbortSignal): DiskNeed {
  const files = store.lacking.map((file) => ({
    path: store.partialPath(file),
    keptPath: store.keptPath(file),
    bytes: file.size,
  }))
  return { name: repo.includes('://') ? repo : `hf://${repo}@${commit}`, files, signal }
}
