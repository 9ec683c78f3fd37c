// Which files a pull has, and which of them the daemon has written itself. Only those are ever deleted.
import { basename, dirname } from 'node:path'
import type { RepoFile } from '../../team/catalog-entry.js'
import { blobName } from '../hub/blob.js'
import type { PulledFile, PullHooks, PullRecord } from './pull-context.js'
import type { PullFolder } from './pull-folder.js'

export class PulledFiles {
  /** Whether the pull may have left anything on the disk. */
  hasWritten: boolean
  readonly #record: PullRecord
  readonly #folder: PullFolder
  readonly #hooks: PullHooks
  readonly #byPath = new Map<string, PulledFile>()
  readonly #byBlob = new Map<string, Set<PulledFile>>()
  /** Resolves once the stored list has the pull. */
  #listed: Promise<void> | undefined

  constructor(record: PullRecord, folder: PullFolder, hooks: PullHooks) {
    this.hasWritten = record.files.length > 0
    this.#record = record
    this.#folder = folder
    this.#hooks = hooks
    for (const file of record.files) this.#index(file)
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
    return dirname(blob) === this.#folder.blobs && this.#withBlob(basename(blob)).some(({ state }) => state !== 'found')
  }

  /** Whether the blob of the file, which is here, is one that the daemon has fetched. */
  isFetched(file: RepoFile): boolean {
    if (!this.isInUsersCache || this.#withBlob(blobName(file)).some(({ state }) => state === 'fetched')) return true
    return this.#isOthers(file) || this.#hooks.isAdded(this.#folder.blob(file))
  }

  note(file: RepoFile, state: PulledFile['state']): void {
    const pulled = this.#byPath.get(file.path) ?? { ...file, state }
    pulled.state = state
    this.hasWritten = true
    if (this.#byPath.has(file.path)) return
    this.#index(pulled)
    this.#record.files.push(pulled)
  }

  /**
   * Call it after `note`, and before the file is written. Only the pull's first file waits for the stored list, since
   * that grows with every file. Until the list has a later one, its mark in the folder tells `restore` of it.
   */
  listed(): Promise<void> {
    this.#listed ??= this.#hooks.store().catch((error) => {
      this.#listed = undefined
      throw error
    })
    return this.#listed
  }

  async forgetIfGone(file: RepoFile): Promise<void> {
    const folder = this.#folder
    if ((await folder.seemsHere(file)) || (await folder.hasPartial(file))) return
    const pulled = this.#byPath.get(file.path)
    if (pulled === undefined) return
    this.#byPath.delete(file.path)
    this.#byBlob.get(blobName(file))?.delete(pulled)
    this.#record.files = [...this.#byPath.values()]
    // A pull with no file is left off the stored list.
    if (this.#byPath.size === 0) this.#listed = undefined
    if (!this.#isOthers(file)) await folder.removePartial(file)
  }

  /** Finishes what a kill has interrupted. `listing` has all the files of the commit. */
  async restore(listing: RepoFile[]): Promise<void> {
    const folder = this.#folder
    const [hasCache, marks] = [await folder.hasCache(), await folder.marks()]
    const isMarked = (file: RepoFile): boolean => marks.has(blobName(file))
    for (const file of listing.filter((each) => isMarked(each) && !this.#byPath.has(each.path))) {
      const isNobodys = !this.owns(folder.blob(file)) && !this.#isOthers(file)
      if (isNobodys || (await folder.isPlaced(file))) this.note(file, 'partial')
    }
    for (const file of [...this.#record.files]) {
      if (hasCache) await this.forgetIfGone(file)
      if (file.state !== 'partial' || (await folder.find(file)) === undefined) continue
      // Our partial file becomes the blob by a rename, so if both are here, the blob is another program's.
      file.state = this.isInUsersCache && (await folder.hasPartial(file)) ? 'found' : 'fetched'
      await folder.place(file, false)
    }
    const whole = this.#record.files.filter((file) => isMarked(file) && file.state !== 'partial')
    if (whole.length === 0 || !(await this.#hooks.storeOrRetry())) return
    for (const file of whole) await folder.removePartial(file)
  }

  /** Call it once the pull has stopped. */
  async remove(): Promise<void> {
    const { own } = this
    const { owns, isAdded } = this.#hooks
    const fetched = own.filter(({ state }) => state === 'fetched' || !this.isInUsersCache)
    for (const file of own) if (!this.#isOthers(file)) await this.#folder.removePartial(file)
    await this.#folder.remove(fetched, (blob) => owns(blob, this.#record) || isAdded(blob))
  }

  #index(file: PulledFile): void {
    this.#byPath.set(file.path, file)
    this.#byBlob.set(blobName(file), (this.#byBlob.get(blobName(file)) ?? new Set<PulledFile>()).add(file))
  }

  #withBlob(name: string): PulledFile[] {
    return [...(this.#byBlob.get(name) ?? [])]
  }

  /** Whether the daemon has fetched the file's blob, or begun to, for another pull. */
  #isOthers(file: RepoFile): boolean {
    return this.#hooks.owns(this.#folder.blob(file), this.#record)
  }
}
