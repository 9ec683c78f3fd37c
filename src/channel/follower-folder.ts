import { lstat, mkdir, readdir, readlink, rename, rm, symlink } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError, isWrongContent, messageOf, TensorSwapError } from '../errors.js'
import type { HashOptions } from '../store/blocks/hasher.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { storeAndFree, syncFolder, TEMPORARY_SUFFIX } from '../store/durable.js'
import { makeFolder } from '../store/fetched/destination.js'
import { STATE_FOLDER } from '../store/fetched/folder-state.js'
import type { RemoveOptions } from '../store/fetched/remove.js'
import { spelledPaths } from '../store/paths.js'
import { CURRENT, StateFolder, VERSIONS } from './folder.js'
import { type Channel, idOf, spellVersion, storedVersion, type VersionRecord } from './record.js'
import { removeVersion } from './remove-version.js'

/** How many follows of one channel may share a home without naming folders. */
const MAX_FOLDERS = 64

export interface FollowerFolderOptions extends HashOptions {
  signal: AbortSignal
  overwrite: boolean
  /** The version at which `current` is to stay. */
  pinned?: number | undefined
  onWarning(message: string): void
}

function notOurs(path: string): TensorSwapError {
  return new TensorSwapError('WOULD_OVERWRITE', `${path} was not made by a follow; move it away, or pass --overwrite`)
}

/**
 * A follower's folder. A version is listed only once it is whole, `current` leads only to a listed version. A
 * version is taken off the list before it is deleted, unless the disk is too full to store the list first.
 */
export class FollowerFolder {
  readonly dir: string
  /** The whole versions, oldest first. */
  versions: VersionRecord[] = []
  /** The highest version that has been announced. */
  seen: VersionRecord | undefined
  /** The last version that the consumer has said it is done with, or 0 if `current` has gone back since. */
  handled = 0
  /** The number that `current` leads to. */
  current: number | undefined
  /** The number whose folder is being filled, or is to be resumed. */
  unfinished: number | undefined
  /** Whether a pruned version still takes space, because a program has one of its files open. */
  hasOpenLeftovers = false
  /** Is offered the files of pruned versions. */
  retire: RemoveOptions['retire']
  readonly #channel: Channel
  readonly #state: StateFolder
  readonly #options: FollowerFolderOptions
  /** Pruned versions that are not looked at again, since whatever is in their folders belongs to other programs. */
  readonly #finished = new Set<number>()

  private constructor(dir: string, channel: Channel, state: StateFolder, options: FollowerFolderOptions) {
    this.dir = dir
    this.#channel = channel
    this.#state = state
    this.#options = options
  }

  static async open(given: string, channel: Channel, options: FollowerFolderOptions): Promise<FollowerFolder> {
    const dir = await onDisk(`write to ${given}`, () => makeFolder(given))
    const busy = (holder: string): string =>
      `${holder} is already following into ${dir}; give each follow its own folder`
    const folder = new FollowerFolder(
      dir,
      channel,
      await StateFolder.lock(join(dir, STATE_FOLDER), options.signal, busy),
      options,
    )
    try {
      await onDisk(`write to ${dir}`, () => folder.#restore())
      return folder
    } catch (error) {
      await folder.close()
      throw error
    }
  }

  /** Takes the first of the channel's folders under the home that no other follower has. */
  static async openUnder(home: string, channel: Channel, options: FollowerFolderOptions): Promise<FollowerFolder> {
    const parent = join(home, 'follows', idOf(channel))
    await onDisk(`write to the home ${home}`, () => mkdir(parent, { recursive: true, mode: 0o700 }))
    for (let number = 1; ; number++) {
      try {
        return await FollowerFolder.open(join(parent, String(number)), channel, options)
      } catch (error) {
        if (asTensorSwapError(error).code !== 'FOLDER_BUSY' || number === MAX_FOLDERS) throw error
      }
    }
  }

  get pinned(): number | undefined {
    return this.#options.pinned
  }

  recordOf(number: number): VersionRecord | undefined {
    return this.versions.find((each) => each.number === number)
  }

  pathOf(number: number): string {
    return join(this.dir, VERSIONS, String(number))
  }

  async see(record: VersionRecord): Promise<void> {
    if (record.number <= (this.seen?.number ?? 0)) return
    this.seen = record
    await this.#store()
  }

  markHandled(number: number): Promise<void> {
    this.handled = number
    return this.#store()
  }

  /** Call it once the version's folder is whole and synced. */
  switchTo(record: VersionRecord): Promise<void> {
    return onDisk(`write to ${this.dir}`, async () => {
      if (this.recordOf(record.number) === undefined)
        this.versions = [...this.versions, record].sort((a, b) => a.number - b.number)
      // After a rollback the consumer has to act again, both on this version and on the newer ones that it had handled.
      if (record.number < Math.max(this.current ?? 0, this.handled)) this.handled = 0
      await this.#store()
      await this.#link(record.number)
    })
  }

  /** Takes the numbers off the list, and deletes each version that is not on it. Resolves to whether all have gone. */
  async tidy(dropped: number[]): Promise<boolean> {
    this.versions = this.versions.filter(({ number }) => !dropped.includes(number))
    const failures: unknown[] = []
    let isDone = true
    const sweep = async (): Promise<void> => {
      const names = await onDisk(`list ${this.dir}`, () => ifPresent(readdir(join(this.dir, VERSIONS))))
      for (const number of (names ?? []).filter((name) => /^[1-9]\d*$/.test(name)).map(Number)) {
        const isWanted = number === this.unfinished || number === this.pinned || this.recordOf(number) !== undefined
        if (isWanted || this.#finished.has(number) || number > (this.seen?.number ?? 0)) continue
        const isRemoved = await this.#remove(number).catch((error) => void failures.push(error))
        if (isRemoved === false) isDone = false
        // It is never fetched again, so whatever appears under its name is another program's, and may be half written.
        if (isRemoved && dropped.includes(number) && number < (this.current ?? 0)) this.#finished.add(number)
      }
    }
    await storeAndFree(() => this.#store(), [sweep])
    this.hasOpenLeftovers = !isDone
    if (failures.length > 0) throw failures[0]
    return isDone
  }

  close(): Promise<void> {
    return this.#state.close()
  }

  /** Resolves to false while a program keeps one of its files open. */
  async #remove(number: number): Promise<boolean> {
    const [path, { onWarning }] = [this.pathOf(number), this.#options]
    try {
      const options = { ...this.#options, retire: this.retire }
      const left = await onDisk(`remove ${path}`, () => removeVersion(path, this.#channel, options))
      if (left === 'open') return false
      if (left?.length === 0) return true
      if (left !== undefined)
        onWarning(`${path} is pruned but for ${spelledPaths(left)}, which another program has written`)
    } catch (error) {
      if (!isWrongContent(error)) throw error
      onWarning(`${messageOf(error)}; nothing says which files are ours, so delete ${path} yourself`)
    }
    this.#finished.add(number)
    return true
  }

  async #restore(): Promise<void> {
    const { dir } = this
    const state = await this.#state.read()
    if (state === undefined) {
      for (const name of [CURRENT, VERSIONS]) {
        if (!this.#options.overwrite && (await ifPresent(lstat(join(dir, name))))) throw notOurs(join(dir, name))
      }
      return this.#store()
    }
    if (state.channel !== idOf(this.#channel))
      throw new TensorSwapError('BAD_PATH', `${dir} holds another channel; follow into another folder, or delete it`)
    const read = (text: unknown): VersionRecord => storedVersion(this.#channel, text, this.#state.statePath)
    this.versions = state.versions.map(read).sort((a, b) => a.number - b.number)
    this.seen = state.seen === undefined ? undefined : read(state.seen)
    this.handled = Number.isSafeInteger(state.handled) ? (state.handled as number) : 0
    this.unfinished = this.seen?.number
    const newest = this.versions.at(-1)
    if (newest === undefined) return
    // A link that leads to an older version stays there until the next one has been checked, as after a rollback.
    const linked = (await this.#readLink()) ?? (this.pinned === undefined ? newest.number : undefined)
    if (linked !== undefined) await this.#link(linked)
  }

  /** The number that `current` leads to, if it is a link that a follow made. Throws if it may not be replaced. */
  async #readLink(): Promise<number | undefined> {
    const path = join(this.dir, CURRENT)
    const stats = await ifPresent(lstat(path))
    if (stats === undefined) return undefined
    if (stats.isDirectory())
      throw new TensorSwapError('BAD_PATH', `${path} is a folder, and a follow keeps a link there; move it away`)
    const target = stats.isSymbolicLink() ? await readlink(path) : ''
    const linked = this.versions.find(({ number }) => target === join(VERSIONS, String(number)))
    // One that was pointed at an older version by hand leads nowhere once that has been pruned.
    const isPruned = /^versions\/\d+$/.test(target) && !(await ifPresent(lstat(join(this.dir, target))))
    if (linked === undefined && !isPruned && !this.#options.overwrite) throw notOurs(path)
    return linked?.number
  }

  async #link(number: number): Promise<void> {
    if ((await this.#readLink()) !== number) {
      const temporary = join(this.dir, STATE_FOLDER, CURRENT + TEMPORARY_SUFFIX)
      await rm(temporary, { force: true })
      await symlink(join(VERSIONS, String(number)), temporary)
      await rename(temporary, join(this.dir, CURRENT))
    }
    await syncFolder(this.dir)
    this.current = number
  }

  #store(): Promise<void> {
    return this.#state.store({
      channel: idOf(this.#channel),
      seen: this.seen && spellVersion(this.seen),
      versions: this.versions.map(spellVersion),
      handled: this.handled,
    })
  }
}
