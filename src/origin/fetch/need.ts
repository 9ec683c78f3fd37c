import type { DiskNeed, NeededFile } from '../../store/home/disk-need.js'
import type { OpenStore, Version } from './version.js'

export function lackingIn(store: OpenStore): NeededFile[] {
  return store.lacking.map((file) => ({
    path: store.partialPath(file),
    keptPath: store.keptPath(file),
    bytes: file.size,
  }))
}

export function needOf({ tree: { repo, commit } }: Version, files: NeededFile[], signal: AbortSignal): DiskNeed {
  return { name: repo.includes('://') ? repo : `hf://${repo}@${commit}`, files, signal }
}
