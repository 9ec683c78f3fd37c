// Which files a pull has, and which of them the daemon has written itself. Only those are ever deleted.
import { dirname } from 'node:path'
import type { RepoFile } from '../../team/catalog-entry.js'
import type { PulledFile, PullRecord } from './pull-context.js'
import type { PullFolder } from './pull-folder.js'

export class PulledFiles {
  /** Whether the pull may have left anything on the disk. */
  hasWritten: boolean
  readonly #record: PullRecord
  readonly #folder: PullFolder
  readonly #isOthers: (blob: string) => boolean
  readonly #byPath: Map<string, PulledFile>

  /** `isOthers` tells whether the daemon has fetched a blob, or begun to, for another pull. */
  constructor(record: PullRecord, folder: PullFolder, isOthers: (blob: string) => boolean) {
    this.hasWritten = record.files.length > 0
    this.#record = record
    this.#folder = folder
    this.#isOthers = isOthers
    this.#byPath = new Map(record.files.map((file) => [file.path, file]))
  }

  get own(): PulledFile[] {
    return this.#record.files.filter(({ state }) => state !== 'found')
  }

  /** Every file in the daemon's own folder is the daemon's. */
  get isInUsersCache(): boolean {
    return this.#record.cache !== undefined
  }

  get(path: string): PulledFile | undefined {
    return this.#byPath.get(path)
  }

  owns(blob: string): boolean {
    return dirname(blob) === this.#folder.blobs && this.own.some((file) => this.#folder.blob(file) === blob)
  }

  /** Whether the blob of the file, which is here, is one that the daemon has fetched. */
  isFetched(file: RepoFile): boolean {
    const blob = this.#folder.blob(file)
    const isSame = (other: PulledFile): boolean => other.state === 'fetched' && this.#folder.blob(other) === blob
    return !this.isInUsersCache || this.#record.files.some(isSame) || this.#isOthers(blob)
  }

  note(file: RepoFile, state: PulledFile['state']): void {
    const pulled = this.#byPath.get(file.path) ?? { ...file, state }
    pulled.state = state
    this.hasWritten = true
    if (this.#byPath.has(file.path)) return
    this.#byPath.set(file.path, pulled)
    this.#record.files.push(pulled)
  }

  async forgetIfGone(file: RepoFile): Promise<void> {
    const folder = this.#folder
    if ((await folder.seemsHere(file)) || (await folder.hasPartial(file)) || !this.#byPath.delete(file.path)) return
    this.#record.files = [...this.#byPath.values()]
    if (!this.#isOthers(folder.blob(file))) await folder.removePartial(file)
  }

  /** Finishes what a kill has interrupted. */
  async restore(): Promise<void> {
    const folder = this.#folder
    const hasCache = await folder.hasCache()
    for (const file of [...this.#record.files]) {
      if (hasCache) await this.forgetIfGone(file)
      if (file.state !== 'partial' || (await folder.find(file)) === undefined) continue
      // Our partial file becomes the blob by a rename, so if both are here, the blob is another program's.
      file.state = this.isInUsersCache && (await folder.hasPartial(file)) ? 'found' : 'fetched'
      await folder.place(file, false)
      await folder.removePartial(file)
    }
  }

  /** Call it once the pull has stopped. */
  async remove(): Promise<void> {
    const { own } = this
    const isNeeded = (file: RepoFile): boolean => this.#isOthers(this.#folder.blob(file))
    const fetched = own.filter(({ state }) => state === 'fetched' || !this.isInUsersCache)
    for (const file of own) if (!isNeeded(file)) await this.#folder.removePartial(file)
    await this.#folder.remove(fetched, isNeeded)
  }
}
