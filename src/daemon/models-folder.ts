import { dirname, join } from 'node:path'
import { type FreeOptions, foldersIn, freeCopy, modelCopies, type StoredCopy } from '../peer/backend/disk.js'
import type { JobList } from './job-list.js'

export function modelsFolderIn(daemonFolder: string): string {
  return join(daemonFolder, 'models')
}

/** Where a daemon fetches models that are given no folder. It is the only place from which `rm` deletes one. */
export class ModelsFolder {
  readonly path: string
  readonly #jobs: JobList

  constructor(daemonFolder: string, jobs: JobList) {
    this.path = modelsFolderIn(daemonFolder)
    this.#jobs = jobs
  }

  /** `name` is a root, or the `ownFolderName` of a model from S3. */
  pathOf(name: string): string {
    return join(this.path, name)
  }

  /** The folders that no job has, as when an `rm` was killed or has left the user's files. */
  async unused(): Promise<string[]> {
    return (await foldersIn(this.path)).filter((path) => this.#isUnused(path))
  }

  async copies(): Promise<StoredCopy[]> {
    return modelCopies(await this.unused())
  }

  /** Gives the paths of the user's files that stay. It does nothing for a path that lies elsewhere, or that a job has. */
  async free(path: string, options: FreeOptions): Promise<string[]> {
    return dirname(path) === this.path && this.#isUnused(path) ? freeCopy({ kind: 'model', path }, options) : []
  }

  #isUnused(path: string): boolean {
    return !this.#jobs.all.some(({ record }) => `${record.path}/`.startsWith(`${path}/`))
  }
}
