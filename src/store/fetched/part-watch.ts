import { type FSWatcher, readFileSync, watch } from 'node:fs'
import { type FileHandle, link, open, rm, utimes } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { errnoOf } from '../../errors.js'
import { TEMPORARY_SUFFIX } from '../durable.js'
import { isOnLocalDisk } from '../file-system.js'

/** Watched parts stay open, and all of them together take at most this share of the process's descriptors. */
const SHARE_OF_DESCRIPTORS = 1 / 8
const MAX_EVENT_WAIT_MS = 2000

let spareDescriptors: number | undefined

function descriptorLimit(): number {
  return Number(/^Max open files +(\d+)/m.exec(readFileSync('/proc/self/limits', 'utf8'))?.[1] ?? 0)
}

/**
 * Learns which parts another program has touched, at no cost for each block. A part's times cannot tell, since our own
 * writes move them too. But Linux reports a write to the folder of the name that the file was opened by. So we write
 * through a descriptor that was opened by a second name, which is gone again, and every event in the parts' folder is
 * another program's.
 */
export class PartWatch {
  readonly #folder: string
  readonly #handles = new Map<string, FileHandle>()
  readonly #touched = new Set<string>()
  #catchingUp = Promise.resolve(true)
  #watcher: FSWatcher | undefined
  #onOwnEvent: (() => void) | undefined

  constructor(folder: string) {
    this.#folder = folder
  }

  /** Watches as many of the parts as it can, in order. It need not manage any, since the rest are read back. */
  async start(paths: string[]): Promise<void> {
    try {
      await rm(secondNameIn(this.#folder), { force: true })
      if (paths.length === 0 || !(await isOnLocalDisk(this.#folder))) return
      spareDescriptors ??= Math.floor(descriptorLimit() * SHARE_OF_DESCRIPTORS)
      this.#watcher = watch(this.#folder, { persistent: false }, (_, name) => {
        if (name === basename(this.#folder)) this.#onOwnEvent?.()
        else this.#touched.add(join(this.#folder, name ?? ''))
      }).on('error', () => this.#stopWatching())
      for (const path of paths) {
        if (spareDescriptors <= 0) return
        this.#handles.set(path, await this.#openBySecondName(path))
        spareDescriptors--
      }
    } catch (error) {
      // The system may have no watches, links or descriptors to give.
      if (errnoOf(error) === undefined) throw error
    }
  }

  /** What a watched part must be written through. */
  descriptorOf(path: string): number | undefined {
    return this.#handles.get(path)?.fd
  }

  /** The parts that nobody else is known to have touched up to now. */
  async untouched(): Promise<Set<string>> {
    const untouched = new Set<string>()
    if (!(await this.#catchUp())) return untouched
    for (const [path, handle] of this.#handles) if (await this.#isClean(path, handle)) untouched.add(path)
    return untouched
  }

  /** `untouched`, for one part. Calls may overlap. */
  async isUntouched(path: string): Promise<boolean> {
    const handle = this.#handles.get(path)
    if (handle === undefined) return false
    this.#catchingUp = this.#catchingUp.then(() => this.#catchUp())
    return (await this.#catchingUp) && this.#isClean(path, handle)
  }

  /** No thread may use the descriptors any more. */
  async close(): Promise<void> {
    this.#stopWatching()
    const handles = [...this.#handles.values()]
    this.#handles.clear()
    if (spareDescriptors !== undefined) spareDescriptors += handles.length
    await Promise.all(handles.map((handle) => handle.close()))
  }

  /** A write through a further name would not have been reported here. */
  async #isClean(path: string, handle: FileHandle): Promise<boolean> {
    return !this.#touched.has(path) && (await handle.stat()).nlink === 1
  }

  async #openBySecondName(path: string): Promise<FileHandle> {
    const second = secondNameIn(this.#folder)
    await link(path, second)
    return open(second, 'r+').finally(() => rm(second))
  }

  /** Events come in order, so once one of our own has come, all earlier ones have. False if it does not come. */
  async #catchUp(): Promise<boolean> {
    if (this.#watcher === undefined) return false
    const { promise, resolve } = Promise.withResolvers<boolean>()
    this.#onOwnEvent = () => resolve(true)
    const timer = setTimeout(resolve, MAX_EVENT_WAIT_MS, false)
    utimes(this.#folder, new Date(), new Date()).catch(() => resolve(false))
    return promise.finally(() => clearTimeout(timer))
  }

  #stopWatching(): void {
    this.#watcher?.close()
    this.#watcher = undefined
  }
}

/** A kill can leave this name behind. */
function secondNameIn(partsFolder: string): string {
  return join(dirname(partsFolder), `part${TEMPORARY_SUFFIX}`)
}
