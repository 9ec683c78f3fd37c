// What a daemon stores of a pull, and what all its pulls share.
import type { TensorSwapError } from '../../errors.js'
import type { Reserve } from '../../store/home/disk-need.js'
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
  store(): Promise<void>
  storeOrRetry(): Promise<void>
  /** Whether a job has the file, or is fetching it. */
  isHeld(found: FoundRepo, path: string): boolean
  /** Whether the daemon has fetched that blob for a pull other than `asker`. */
  owns(blob: string, asker: PullRecord): boolean
}

export interface PullContext extends PullHooks {
  peer: PullingPeer
  hub: HubAccess
  finder: RepoFinder
  /** Whether the user's cache has symbolic links. */
  usesSymlinks: boolean
  /** By the path of the blob. */
  arrivals: Map<string, { arrival: Arrival; placed: Promise<void> }>
  /** The error for a file that no member offers, and that may not come from the Hub. */
  refusalOf(found: FoundRepo, path: string): TensorSwapError
}
