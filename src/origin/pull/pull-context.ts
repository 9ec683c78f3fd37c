// What a daemon stores of a pull, and what all its pulls share.
import type { TensorSwapError } from '../../errors.js'
import type { DiskNeed, Reserve } from '../../store/home/disk-need.js'
import type { RepoCard, RepoFile } from '../../team/catalog-entry.js'
import type { Arrival } from './arrival.js'
import type { HubAccess } from './hub-access.js'
import type { FoundRepo, RepoFinder, RepoName } from './repo-finder.js'
import type { PullingPeer } from './transfer.js'

/** A file that was `found` in the user's cache is served, and never deleted. */
export type PulledFile = RepoFile & { state: 'partial' | 'fetched' | 'found' }

export interface PullRecord {
  repo: string
  /** The name that its folder has. */
  askedAs: string
  commit: string
  /** The user's Hub cache, if it is there and not in the daemon's folder. */
  cache?: string
  card?: RepoCard
  names: RepoName[]
  files: PulledFile[]
}

/** What pulls need of their daemon. */
export interface PullHooks {
  /** The daemon's own folder for pulls. */
  folder: string
  /** Tells this daemon's partial files from another's in a cache that they share. */
  owner: string
  signal: AbortSignal
  reserve: Reserve
  /** Throws if the files could not fit even after every eviction. It evicts nothing. */
  checkFit(need: DiskNeed): Promise<void>
  store(): Promise<void>
  storeOrRetry(): Promise<boolean>
  /** Many calls share one later write. Resolves to whether that has succeeded. */
  storeSoon(): Promise<boolean>
  /** Whether a job has the file, or is fetching it. */
  isHeld(found: FoundRepo, path: string): boolean
  /** Whether the daemon has fetched that blob for a pull other than `asker`. */
  owns(blob: string, asker: PullRecord): boolean
  /** Whether that blob is the daemon's own, and an add has it. */
  isAdded(blob: string): boolean
}

export interface PullContext extends PullHooks {
  peer: PullingPeer
  hub: HubAccess
  finder: RepoFinder
  /** Whether the user's cache has symbolic links. */
  usesSymlinks: boolean
  /** By the path of the blob. */
  arrivals: Map<string, { arrival: Arrival; placed: Promise<void> }>
  /** The removals of partial files that are under way, by the path of the blob. A fetch of the blob waits for them. */
  clearings: Map<string, Promise<void>>
  /** The error for a file that no member offers, and that may not come from the Hub. */
  refusalOf(found: FoundRepo, path: string): TensorSwapError
}
