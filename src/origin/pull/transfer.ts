// One try at getting one file of a pull, from the team or from the Hub.
import type { OpenModel } from '../../model/model.js'
import type { Models } from '../../model/models.js'
import type { RepoFile } from '../../team/catalog-entry.js'
import type { FetchingPeer } from '../fetch/download.js'
import type { PullFolder } from './pull-folder.js'

export type PullingPeer = FetchingPeer & { models: Models; settings: { peers: readonly unknown[] } }

export interface TransferRequest {
  file: RepoFile
  folder: PullFolder
  priority: number
  signal: AbortSignal
  /** The partial file has matched the Hub's hash, and this makes it the blob. */
  keep(): Promise<void>
  /** Some bytes that have been in the partial file may be wrong. */
  onDoubt(): void
  /** So many more bytes are in the partial file. */
  onBytes(bytes: number): void
}

export interface Transfer {
  source: 'team' | 'hub'
  /** The file can be read from it at once, under `path`. */
  model: OpenModel
  path: string
  /** Resolves once the file has matched the Hub's hash, and is in the snapshot. */
  done: Promise<void>
  /** The model stays open while it has users. The caller that made the transfer is the first. */
  users: Users
}

/** Counts the users of something. */
export class Users {
  count = 0
  readonly #onUnused: () => void

  constructor(onUnused: () => void = () => {}) {
    this.#onUnused = onUnused
  }

  add(): this {
    this.count++
    return this
  }

  remove(): void {
    if (--this.count === 0) this.#onUnused()
  }
}
