import { dirname, join } from 'node:path'
import { bytesIn, foldersIn, type StoredCopy } from '../channel/stored.js'
import { type RemoveOptions, removeFetched } from '../store/fetched/remove.js'
import type { Job } from './job.js'

/** Where a daemon fetches models that are given no folder. It is the only place from which `rm` deletes one. */
export class ModelsFolder {
  readonly path: string
  readonly #jobs: ReadonlySet<Job>

  constructor(daemonFolder: string, jobs: ReadonlySet<Job>) {
    this.path = join(daemonFolder, 'models')
    this.#jobs = jobs
  }

  pathOf(root: string): string {
    return join(this.path, root)
  }

  /** The folders that no job has, as when an `rm` was killed or has left the user's files. */
  async unused(): Promise<string[]> {
    return (await foldersIn(this.path)).filter((path) => this.#isUnused(path))
  }

  async copies(): Promise<StoredCopy[]> {
    const copies: StoredCopy[] = []
    for (const path of await this.unused()) copies.push({ kind: 'model', path, bytes: await bytesIn(path) })
    return copies
  }

  /** Gives the paths of the user's files that stay. It does nothing for a path that lies elsewhere, or that a job has. */
  async free(path: string, options: RemoveOptions): Promise<string[]> {
    return dirname(path) === this.path && this.#isUnused(path) ? removeFetched(path, options) : []
  }

  #isUnused(path: string): boolean {
    return ![...this.#jobs].some(({ record }) => `${record.path}/`.startsWith(`${path}/`))
  }
}
