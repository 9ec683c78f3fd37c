import { constants } from 'node:fs'
import { lstat, open, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { encodeCar } from '../dag/car.js'
import { TensorSwapError } from '../errors.js'
import { concurrently, FILES_AT_ONCE } from './concurrently.js'
import { checkSpace, checkWayIsClear, makeFolder, makeOwnFolder } from './destination.js'
import { ifPresent, onDisk } from './disk-error.js'
import { syncFolder, writeAtomically } from './durable.js'
import { EarlySync } from './early-sync.js'
import { type FolderState, manifestPath, partPath, partsFolder, recordOf, STATE_FOLDER } from './folder-state.js'
import type { HashOptions } from './hasher.js'
import { createHolding, type FileLayout, type Holding, type ModelTable } from './holding.js'
import { commit, finishInterruptedCommit, isReachedDirectly } from './journal.js'
import { FolderLock, type LockOptions } from './lock.js'
import { type OlderVersion, versionIn } from './older.js'
import { type Inspection, inspect, type PlannedFile } from './planned-file.js'
import { type Inheritance, inherit } from './previous.js'
import { stampOf } from './stamp.js'

export interface DownloadOptions extends HashOptions, LockOptions {
  model: ModelTable
  onWarning: (message: string) => void
}

export function changedMeanwhile(path: string): TensorSwapError {
  return new TensorSwapError('SOURCE_CHANGED', `another program changed ${path} during the fetch; run it again`)
}

/** One model on its way into one folder. It holds the folder's lock from `begin` until `close`. */
export class Download {
  readonly #dir: string
  readonly #state: FolderState
  readonly #options: DownloadOptions
  readonly #lock: FolderLock
  readonly #earlySync = new EarlySync()
  readonly #unfinished: PlannedFile[] = []
  /** The stamp of each file that was found whole. */
  readonly #stamps = new Map<PlannedFile, string>()
  #inheritance: Inheritance = { carried: [], remove: [], reusable: [] }

  private constructor(dir: string, state: FolderState, options: DownloadOptions) {
    this.#dir = dir
    this.#state = state
    this.#options = options
    this.#lock = new FolderLock(join(dir, STATE_FOLDER))
  }

  static begin(dir: string, state: FolderState, options: DownloadOptions): Promise<Download> {
    return onDisk(`write to ${dir}`, async () => {
      const download = new Download(await makeFolder(dir), state, options)
      await download.#lock.acquire(options)
      return download
    })
  }

  /** Hashes what is already there. The blocks that `unfinished` lacks are all that is left to get. */
  survey(): Promise<{ whole: Holding; unfinished: Holding; old: Holding; older: OlderVersion | undefined }> {
    return onDisk(`write to ${this.#dir}`, async () => {
      const [dir, { manifest, files }, { model }] = [this.#dir, this.#state, this.#options]
      await finishInterruptedCommit(dir)
      const found = await concurrently(files, FILES_AT_ONCE, async (file) =>
        (await isReachedDirectly(dir, file.path))
          ? inspect(manifest, file, join(dir, file.path), this.#options)
          : undefined,
      )
      const whole: FileLayout[] = []
      const damaged: FileLayout[] = []
      for (const [index, file] of files.entries()) {
        const inspection = found[index]
        if (inspection?.isWhole) {
          whole.push(this.#finalLayout(file, inspection.stamp))
          this.#stamps.set(file, inspection.stamp)
          continue
        }
        this.#unfinished.push(file)
        if (inspection === undefined) continue
        const blocks = Array.from(file.blocks, (block, leaf) => (inspection.good[leaf] ? block : -1))
        damaged.push({ ...this.#finalLayout(file), blocks })
      }
      this.#inheritance = await inherit(dir, this.#state, new Set(whole.map(({ file }) => file.name)), this.#options)
      await checkWayIsClear(dir, this.#unfinished, this.#inheritance.remove)
      const { previous } = this.#inheritance
      return {
        older: previous && !previous.manifest.root.equals(manifest.root) ? versionIn(dir, previous) : undefined,
        whole: createHolding(model, 'whole', whole),
        unfinished: await this.#openParts(),
        old: createHolding(model, 'old', [...damaged, ...this.#inheritance.reusable]),
      }
    })
  }

  /** A worker has written this block of the unfinished holding. */
  wrote(unfinished: Holding, block: number): void {
    const { path } = unfinished.files[unfinished.placeFile[unfinished.firstPlace[block]]]
    this.#earlySync.wrote(path, this.#options.model.lengths[block])
  }

  /** Call it once no block is lacking. Syncs the files, gives them their names, and returns where the blocks now are. */
  commit(): Promise<Holding> {
    return onDisk(`write to ${this.#dir}`, async () => {
      const [dir, { manifest, files }] = [this.#dir, this.#state]
      await this.#lock.check()
      await concurrently(files, FILES_AT_ONCE, (file) => this.#sync(file))
      await this.#earlySync.finish()
      await syncFolder(partsFolder(dir))
      await this.#lock.check()
      const { remove, carried, previous } = this.#inheritance
      const baseKey =
        this.#state.baseKey ?? (previous?.manifest.root.equals(manifest.root) ? previous.baseKey : undefined)
      const state = recordOf({ manifest, files: [...files, ...carried], baseKey })
      await commit(dir, { remove, rename: this.#unfinished.map((file) => file.path), state })
      const layouts = await concurrently(files, FILES_AT_ONCE, async (file) =>
        this.#finalLayout(file, stampOf(await lstat(join(dir, file.path), { bigint: true }))),
      )
      return createHolding(this.#options.model, 'whole', layouts)
    })
  }

  close(): Promise<void> {
    return onDisk(`write to ${this.#dir}`, () => this.#lock.release())
  }

  /** A file that was found whole is synced too: whatever put it there may not have. */
  async #sync(file: PlannedFile): Promise<void> {
    const stamp = this.#stamps.get(file)
    const handle = await (stamp ? open(join(this.#dir, file.path)) : open(partPath(this.#dir, file.path), 'r+'))
    try {
      const stats = await handle.stat({ bigint: true })
      if (!stamp && stats.size > file.size) await handle.truncate(file.size)
      if (stamp ? stampOf(stats) !== stamp : stats.size < file.size) throw changedMeanwhile(file.path)
      await handle.sync()
    } finally {
      await handle.close()
    }
  }

  #finalLayout({ path, blocks, offsets }: PlannedFile, stamp?: string): FileLayout {
    return { file: { name: path, path: join(this.#dir, path), stamp }, blocks, offsets }
  }

  async #openParts(): Promise<Holding> {
    const [dir, { manifest }, files] = [this.#dir, this.#state, this.#unfinished]
    await makeOwnFolder(partsFolder(dir))
    const found = await concurrently(files, FILES_AT_ONCE, (file) => this.#openPart(file))
    const holding = createHolding(
      this.#options.model,
      'unfinished',
      files.map(({ path, blocks, offsets }) => {
        return { file: { name: path, path: partPath(dir, path), finalPath: join(dir, path) }, blocks, offsets }
      }),
    )
    let neededBytes = 0
    for (const [index, file] of files.entries()) {
      for (const [leaf, block] of file.blocks.entries()) if (!found[index]?.good[leaf]) holding.has[block] = 0
      neededBytes += Math.max(0, file.size - (found[index]?.size ?? 0))
    }
    await checkSpace(dir, neededBytes)
    await writeAtomically(manifestPath(dir, manifest.root.toString()), encodeCar(manifest))
    return holding
  }

  async #openPart(file: PlannedFile): Promise<Inspection | undefined> {
    const path = partPath(this.#dir, file.path)
    const stats = await ifPresent(lstat(path))
    // A part with a second name, as a hard-linked snapshot gives it, is not ours alone to write into.
    const isOurs = stats?.isFile() && stats.nlink === 1
    if (stats !== undefined && !isOurs) await rm(path, { recursive: true })
    const found = isOurs ? await inspect(this.#state.manifest, file, path, this.#options) : undefined
    const handle = await open(path, constants.O_WRONLY | constants.O_CREAT | constants.O_NOFOLLOW)
    try {
      if (file.prefix !== undefined) await handle.writeFile(file.prefix)
    } finally {
      await handle.close()
    }
    return found
  }
}
