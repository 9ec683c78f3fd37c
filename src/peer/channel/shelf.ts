import { lstat, mkdir, readdir, rename, rm, symlink } from 'node:fs/promises'
import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import { makeFolder } from '../../store/destination.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { storeAndFree, syncFolder, TEMPORARY_SUFFIX } from '../../store/durable.js'
import { STATE_FOLDER } from '../../store/folder-state.js'
import { StateFolder } from './folder.js'
import { type Channel, idOf, spellVersion, storedVersion, type VersionRecord } from './record.js'

const VERSIONS = 'versions'
const CURRENT = 'current'
/** How many follows of one channel may share a home without naming folders. */
const MAX_PLACES = 64

/**
 * A follower's folder. A version is listed only once it is whole, `current` leads only to one that is listed, and
 * only one that is not listed is deleted, except to make room for the list.
 */
export class Shelf {
  readonly dir: string
  /** The whole versions, oldest first. */
  versions: VersionRecord[] = []
  /** The highest that has been announced. */
  seen: VersionRecord | undefined
  /** The highest that the consumer has said it is done with. */
  handled = 0
  readonly #channel: Channel
  readonly #state: StateFolder

  private constructor(dir: string, channel: Channel, state: StateFolder) {
    this.dir = dir
    this.#channel = channel
    this.#state = state
  }

  static async open(given: string, channel: Channel, signal: AbortSignal): Promise<Shelf> {
    const dir = await onDisk(`write to ${given}`, () => makeFolder(given))
    const busy = (holder: string): string =>
      `${holder} is already following into ${dir}; give each follow its own folder`
    const shelf = new Shelf(dir, channel, await StateFolder.lock(join(dir, STATE_FOLDER), signal, busy))
    try {
      await onDisk(`write to ${dir}`, () => shelf.#restore())
      return shelf
    } catch (error) {
      await shelf.close()
      throw error
    }
  }

  /** Takes the first of the channel's folders under the home that no other follower has. */
  static async openUnder(home: string, channel: Channel, signal: AbortSignal): Promise<Shelf> {
    const places = join(home, 'follows', idOf(channel))
    await onDisk(`write to the home ${home}`, () => mkdir(places, { recursive: true, mode: 0o700 }))
    for (let place = 1; ; place++) {
      try {
        return await Shelf.open(join(places, String(place)), channel, signal)
      } catch (error) {
        if (asTensorSwapError(error).code !== 'FOLDER_BUSY' || place === MAX_PLACES) throw error
      }
    }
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
  async switchTo(record: VersionRecord): Promise<void> {
    this.versions = [...this.versions.filter(({ number }) => number !== record.number), record]
    await this.#store()
    await onDisk(`write to ${this.dir}`, () => this.#link(record.number))
  }

  async drop(numbers: number[]): Promise<void> {
    this.versions = this.versions.filter(({ number }) => !numbers.includes(number))
    await storeAndFree(
      () => this.#store(),
      numbers.map((number) => () => this.#remove(number)),
    )
  }

  /** Deletes what fetches and removals that were cut short have left, except the fetch that is to be resumed. */
  async sweep(resumed: number | undefined): Promise<void> {
    const names = await onDisk(`list ${this.dir}`, () => ifPresent(readdir(join(this.dir, VERSIONS))))
    for (const number of (names ?? []).filter((name) => /^[1-9]\d*$/.test(name)).map(Number))
      if (number !== resumed && !this.versions.some((each) => each.number === number)) await this.#remove(number)
  }

  close(): Promise<void> {
    return this.#state.close()
  }

  #remove(number: number): Promise<void> {
    const path = this.pathOf(number)
    return onDisk(`remove ${path}`, () => rm(path, { recursive: true, force: true }))
  }

  async #restore(): Promise<void> {
    const { dir } = this
    const state = await this.#state.read()
    if (state === undefined) {
      for (const name of [CURRENT, VERSIONS]) {
        if (await ifPresent(lstat(join(dir, name))))
          throw new TensorSwapError('BAD_PATH', `${join(dir, name)} was not made by a follow; move it away`)
      }
      return this.#store()
    }
    if (state.channel !== idOf(this.#channel))
      throw new TensorSwapError('BAD_PATH', `${dir} holds another channel; follow into another folder, or delete it`)
    const read = (text: unknown): VersionRecord => storedVersion(this.#channel, text, this.#state.statePath)
    this.versions = state.versions.map(read)
    this.seen = state.seen === undefined ? undefined : read(state.seen)
    this.handled = Number(state.handled) || 0
    const newest = this.versions.at(-1)
    if (newest !== undefined) await this.#link(newest.number)
    await this.sweep(this.seen?.number)
  }

  async #link(number: number): Promise<void> {
    const temporary = join(this.dir, STATE_FOLDER, CURRENT + TEMPORARY_SUFFIX)
    await symlink(join(VERSIONS, String(number)), temporary)
    await rename(temporary, join(this.dir, CURRENT))
    await syncFolder(this.dir)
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
