import { lstat, open, readFile, realpath, rmdir } from 'node:fs/promises'
import { join } from 'node:path'
import { encodeCar } from '../../dag/car.js'
import { TensorSwapError } from '../../errors.js'
import { inSlices } from '../../slices.js'
import type { HashOptions } from '../blocks/hasher.js'
import { createHolding, type Holding, type ModelTable } from '../blocks/holding.js'
import { changedMeanwhile, diskError, ifPresent, onDisk } from '../disk-error.js'
import { writeAtomically } from '../durable.js'
import { pMapDrained } from '../file-batches.js'
import type { NeededFile } from '../home/disk-need.js'
import { FolderLock, type LockOptions } from '../lock.js'
import { spelledPaths } from '../paths.js'
import { stampOf } from '../stamp.js'
import { type BaseVersion, versionIn } from './base-version.js'
import { checkWayIsClear, lockFolder } from './destination.js'
import { checkNames, respellings } from './disk-names.js'
import {
  type FolderState,
  journalPath,
  manifestPath,
  partPath,
  readStates,
  recordOf,
  STATE_FOLDER,
  type StateRecord,
  statePath,
} from './folder-state.js'
import { commit, finishInterruptedCommit, removeLeftovers, type SwitchOptions } from './journal.js'
import { Ownership, type SwitchPlan } from './ownership.js'
import { PartFiles } from './parts.js'
import type { PlannedFile } from './planned-file.js'
import { succeeds } from './succession.js'

export interface FolderDownloadOptions extends HashOptions, LockOptions {
  model: ModelTable
  overwrite: boolean
  /** Asks for room for the parts. What it gives is called when the download is closed. */
  reserve(files: NeededFile[]): Promise<() => void>
  onWarning: (message: string) => void
}

/** What a folder holds of a model before a fetch. */
interface FolderContents {
  /** The files that are right already. */
  whole: Holding
  /** The parts, which take the blocks that are fetched. */
  unfinished: Holding
  /** Other files from which blocks may be copied. */
  old: Holding
  /** The version that deltas may be applied to. */
  older: BaseVersion | undefined
}

/** One model on its way into one folder. It holds the folder's lock from `begin` until `close`. */
export class FolderDownload {
  readonly #dir: string
  readonly #next: FolderState
  readonly #options: FolderDownloadOptions
  /** The lock, or the reason why the folder cannot be written. A fetch then succeeds only if the model is there already. */
  readonly #lock: FolderLock | TensorSwapError
  readonly #parts: PartFiles
  #models: FolderState[] = []
  #ownership: Ownership
  #whole = new Map<PlannedFile, string>()
  #release: (() => void) | undefined

  private constructor(
    dir: string,
    next: FolderState,
    options: FolderDownloadOptions,
    lock: FolderLock | TensorSwapError,
  ) {
    this.#dir = dir
    this.#next = next
    this.#options = options
    this.#lock = lock
    this.#parts = new PartFiles(dir, next.manifest, options)
    this.#ownership = new Ownership(dir, [], options)
  }

  static async begin(given: string, next: FolderState, options: FolderDownloadOptions): Promise<FolderDownload> {
    try {
      const [dir, lock] = (await lockFolder(given, options)) as [string, FolderLock]
      return new FolderDownload(dir, next, options, lock)
    } catch (thrown) {
      const error = diskError(thrown, `write to ${given}`)
      const isUnwritable = error.code === 'PERMISSION_DENIED' || error.code === 'DISK_FULL'
      const dir = isUnwritable ? await onDisk(`read ${given}`, () => ifPresent(realpath(given))) : undefined
      if (dir === undefined) throw error
      return new FolderDownload(dir, next, options, error)
    }
  }

  /** Hashes what is already there. The blocks that `unfinished` lacks are all that is left to get. */
  prepare(): Promise<FolderContents> {
    return onDisk(`write to ${this.#dir}`, async () => {
      const [dir, next, { model }] = [this.#dir, this.#next, this.#options]
      await this.#readFolder()
      const plan = await this.#decide()
      this.#whole = plan.whole
      const files = this.#unfinishedUnder(plan)
      this.#release = await this.#options.reserve(
        files.map(({ path, size }) => ({ path: partPath(dir, path), keptPath: join(dir, path), bytes: size })),
      )
      const unfinished = files.length === 0 ? createHolding(model, 'unfinished', []) : await this.#parts.open(files)
      if (this.#lock instanceof FolderLock) await this.#storeManifest()
      // A model whose files all have new names may still be a close base for deltas.
      const others = this.#models.filter(({ manifest }) => !manifest.root.equals(next.manifest.root))
      const older = others.find((earlier) => succeeds(next, earlier)) ?? others.at(0)
      return {
        older: older && versionIn(dir, older),
        whole: this.#holdingOf(plan.whole),
        unfinished,
        old: createHolding(model, 'old', plan.reusable),
      }
    })
  }

  /** A worker has written this block of the unfinished holding. */
  wrote(unfinished: Holding, block: number): void {
    this.#parts.wrote(unfinished, block)
  }

  /** Call it once no block is lacking. Syncs the files, gives them their names, and returns where the blocks now are. */
  commit(): Promise<Holding> {
    return onDisk(`write to ${this.#dir}`, async () => {
      const [dir, { files }, lock] = [this.#dir, this.#next, this.#lock]
      if (!(lock instanceof FolderLock)) return this.#holdingOf(this.#whole)
      await lock.check()
      const fetched = files.filter((file) => !this.#whole.has(file))
      if (fetched.length > 0) await this.#parts.finish(fetched)
      // A file that was found whole is synced too: whatever put it there may not have.
      await pMapDrained([...this.#whole.keys()], ({ path }) => this.#syncWhole(path))
      const plan = await this.#decide()
      const changed = [...this.#whole.keys()].find((file) => !plan.whole.has(file))
      if (changed !== undefined) throw changedMeanwhile(changed.path)
      await lock.check()
      for (const note of plan.notes) this.#options.onWarning(note)
      await this.#switchTo(plan, fetched)
      const stamps = new Map(plan.whole)
      await pMapDrained(fetched, async (file) => {
        stamps.set(file, stampOf(await lstat(join(dir, file.path), { bigint: true })))
      })
      return this.#holdingOf(stamps)
    })
  }

  close(): Promise<void> {
    return onDisk(`write to ${this.#dir}`, async () => {
      const lock = this.#lock
      this.#release?.()
      if (!(lock instanceof FolderLock)) return
      await this.#parts.close().finally(() => lock.release())
      // A refused fetch leaves the folder as it found it. After any other fetch the folder is not empty, and stays.
      await rmdir(join(this.#dir, STATE_FOLDER)).catch(() => {})
    })
  }

  get #switchOptions(): SwitchOptions {
    return { isOurs: (path) => this.#ownership.isOurs(path), onWarning: this.#options.onWarning }
  }

  /** Learns which files are ours, once any switch that was cut short is finished. */
  async #readFolder(): Promise<void> {
    const [dir, { manifest, files }, lock] = [this.#dir, this.#next, this.#lock]
    const paths = files.map(({ path }) => path)
    const read = async (): Promise<void> => {
      const models = await readStates(dir, manifest, (problem) =>
        this.#options.onWarning(`${problem}; files of an earlier version, if any, are taken to be your own`),
      )
      const earlier = models.flatMap((each) => each.files.map(({ path }) => path))
      const spelled = lock instanceof FolderLock ? await respellings(dir, earlier, paths) : new Map<string, string>()
      const respell = (file: PlannedFile): PlannedFile => ({ ...file, path: spelled.get(file.path) ?? file.path })
      this.#models = models.map((each) => ({ ...each, files: each.files.map(respell) }))
      this.#ownership = new Ownership(dir, this.#models, this.#options)
    }
    if (lock instanceof FolderLock) await checkNames(dir, paths)
    else if (await ifPresent(lstat(journalPath(dir)))) throw lock
    await read()
    if (await finishInterruptedCommit(dir, this.#switchOptions)) await read()
  }

  /** Throws unless the switch can be made. */
  async #decide(): Promise<SwitchPlan> {
    const lock = this.#lock
    const plan = await this.#ownership.decide(this.#next, this.#options.overwrite)
    const files = this.#unfinishedUnder(plan)
    const leaving = [...plan.remove.map(({ path }) => path), ...plan.moveAside]
    const changing = [...files.map(({ path }) => path), ...leaving]
    if (lock instanceof FolderLock) {
      if (changing.length > 0) await checkWayIsClear(this.#dir, files, leaving)
    } else if (changing.length > 0) {
      const message = `${lock.message}; the copy there differs from the model in ${spelledPaths(changing)}`
      throw plan.whole.size === 0 ? lock : new TensorSwapError(lock.code, message)
    } else if (lock.code === 'DISK_FULL' && !this.#isRecorded(plan)) throw lock
    return plan
  }

  async #switchTo(plan: SwitchPlan, fetched: PlannedFile[]): Promise<void> {
    const { remove, replace, moveAside, whole } = plan
    const rename = fetched.filter((file) => !whole.has(file)).map(({ path }) => path)
    const state = this.#recordUnder(plan)
    if (rename.length + remove.length + moveAside.length > 0 || !this.#isRecorded(plan))
      return commit(this.#dir, { remove, rename, replace, moveAside, state }, this.#switchOptions)
    // A whole copy can be served from a full disk. All that may be new is the key, which only lets deltas be asked for.
    const [path, text] = [statePath(this.#dir), `${JSON.stringify(state)}\n`]
    if ((await readFile(path, 'utf8')) !== text) {
      await writeAtomically(path, text).catch((error) => {
        if (diskError(error, `write ${path}`).code !== 'DISK_FULL') throw error
      })
    }
    await removeLeftovers(this.#dir, state)
  }

  #unfinishedUnder({ whole }: SwitchPlan): PlannedFile[] {
    return this.#next.files.filter((file) => !whole.has(file))
  }

  #filesUnder({ carried, adopted }: SwitchPlan): PlannedFile[] {
    return [...this.#next.files, ...carried].map((file) => ({ ...file, isAdopted: adopted.has(file.path) }))
  }

  #recordUnder(plan: SwitchPlan): StateRecord {
    const { manifest, baseKey } = this.#next
    const same = this.#models.find((earlier) => earlier.manifest.root.equals(manifest.root))
    return recordOf({ manifest, files: this.#filesUnder(plan), baseKey: baseKey ?? same?.baseKey }, plan.others)
  }

  /** Whether the folder's record lists the same models and files as it would after the switch. */
  #isRecorded(plan: SwitchPlan): boolean {
    const lines = ({ root, files }: StateRecord): string[] => files.map((file) => root + JSON.stringify(file))
    const listed = (models: FolderState[]): string =>
      models
        .flatMap((model) => lines(recordOf(model)))
        .sort()
        .join()
    const next = { ...this.#next, files: this.#filesUnder(plan) }
    return this.#models.length > 0 && listed(this.#models) === listed([next, ...plan.others])
  }

  async #storeManifest(): Promise<void> {
    const { manifest } = this.#next
    const [path, bytes] = [manifestPath(this.#dir, manifest.root.toString()), await inSlices(encodeCar(manifest))]
    if (!(await ifPresent(readFile(path)))?.equals(bytes)) await writeAtomically(path, bytes)
  }

  async #syncWhole(path: string): Promise<void> {
    const handle = await ifPresent(open(join(this.#dir, path)))
    if (handle === undefined) throw changedMeanwhile(path)
    await handle.sync().finally(() => handle.close())
  }

  #holdingOf(stamps: Map<PlannedFile, string>): Holding {
    const layouts = this.#next.files
      .filter((file) => stamps.has(file))
      .map((file) => {
        const { path: name, blocks, offsets } = file
        return { file: { name, path: join(this.#dir, name), stamp: stamps.get(file) }, blocks, offsets }
      })
    return createHolding(this.#options.model, 'whole', layouts)
  }
}
