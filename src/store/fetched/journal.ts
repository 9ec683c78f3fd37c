import type { BigIntStats } from 'node:fs'
import { chmod, chown, lstat, mkdir, mkdtemp, readdir, rename, rm, rmdir } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { checkPath } from '../../dag/names.js'
import { errnoOf, TensorSwapError } from '../../errors.js'
import { ifPresent } from '../disk-error.js'
import { syncFolder, TEMPORARY_SUFFIX, writeAtomically } from '../durable.js'
import { pMapDrained } from '../file-batches.js'
import { foldersAbove, isReachedDirectly, linkInTheWay, makeOwnFolder, statsAt } from '../paths.js'
import { FORMAT, parseRecord, readRecordText, unlessWrong } from '../record.js'
import { stampOf } from '../stamp.js'
import {
  asideFolder,
  journalPath,
  manifestPath,
  partPath,
  partsFolder,
  readManifest,
  STATE_FOLDER,
  type StateRecord,
  statePath,
} from './folder-state.js'
import { pickedAs } from './pick.js'

/** A file as it was seen. It counts as the same file only while it has this stamp. */
export interface StampedPath {
  path: string
  stamp: string
}

/** The switch from one version of a folder to the next. Every step can be done twice. */
export interface Journal {
  remove: StampedPath[]
  /** The files whose parts, verified and synced, take their final names. */
  rename: string[]
  /** What those parts may replace. Whatever else stands at such a name is moved aside first. */
  replace?: StampedPath[]
  /** Files at other names that must make way, and are kept. */
  moveAside?: string[]
  state: StateRecord
}

export interface SwitchOptions {
  /** Asked of a file that has another stamp than the journal's, as all have in a folder that was copied. */
  isOurs(path: string): Promise<boolean>
  onWarning(message: string): void
}

/** The options for a caller that cannot tell whose a changed file is, and so deletes none. */
const KEEP_ALL: SwitchOptions = { isOurs: async () => false, onWarning: () => {} }

/** Only root may give a file away, and some disks keep no owners or modes. */
const CANNOT_SET = new Set(['EPERM', 'EINVAL', 'ENOSYS', 'ENOTSUP'])
/** The folder still has files, or is not ours to remove. */
const FOLDER_STAYS = new Set(['ENOTEMPTY', 'EEXIST', 'EBUSY', 'EACCES', 'EPERM'])

/** Gives a part the owner and permissions of the file that it replaces. Bits such as setuid do not pass to new bytes. */
async function keepMode(part: string, own: BigIntStats, replaced: BigIntStats): Promise<void> {
  const ifAllowed = (error: unknown): void => {
    if (!CANNOT_SET.has(errnoOf(error) ?? '')) throw error
  }
  if (own.mode !== replaced.mode) await chmod(part, Number(replaced.mode) & 0o777).catch(ifAllowed)
  if (own.uid !== replaced.uid || own.gid !== replaced.gid)
    await chown(part, Number(replaced.uid), Number(replaced.gid)).catch(ifAllowed)
}

/** One run through a journal's steps. */
class Switch {
  readonly #dir: string
  readonly #journal: Journal
  readonly #options: SwitchOptions
  /** Each run has a folder of its own for what it moves aside, so that nothing there is ever replaced. */
  #aside: Promise<string> | undefined

  constructor(dir: string, journal: Journal, options: SwitchOptions) {
    this.#dir = dir
    this.#journal = journal
    this.#options = options
  }

  async run(): Promise<void> {
    const [dir, { remove, rename: renamed, replace = [], moveAside = [], state }] = [this.#dir, this.#journal]
    const removed: string[] = []
    try {
      for (const removal of remove) await this.#remove(removal, removed)
    } finally {
      if (removed.length > 0)
        this.#options.onWarning(`removed from ${dir}, as not part of this version: ${removed.sort().join(', ')}`)
    }
    for (const path of moveAside) if (await statsAt(dir, path)) await this.#moveAside(path)
    for (const folder of new Set(renamed.flatMap(foldersAbove))) {
      const stats = await ifPresent(lstat(join(dir, folder)))
      if (stats?.isDirectory()) continue
      if (stats?.isSymbolicLink()) throw linkInTheWay(join(dir, folder))
      if (stats !== undefined) await this.#moveAside(folder)
      await mkdir(join(dir, folder))
    }
    const stamps = new Map(replace.map(({ path, stamp }) => [path, stamp]))
    await pMapDrained(renamed, (path) => this.#place(path, stamps.get(path)))
    const touched = new Set([...renamed, ...removed, ...moveAside].flatMap(foldersAbove))
    await pMapDrained(['', ...touched], (folder) => ifPresent(syncFolder(join(dir, folder))))
    await writeAtomically(statePath(dir), `${JSON.stringify(state)}\n`)

    // The journal goes before the parts can be used again, or a later run could give unfinished ones their names.
    await rm(journalPath(dir))
    await syncFolder(dirname(journalPath(dir)))
    await removeLeftovers(dir, state)
  }

  async #mayDelete(path: string, stats: BigIntStats, stamp: string | undefined): Promise<boolean> {
    return !stats.isDirectory() && (stampOf(stats) === stamp || (await this.#options.isOurs(path)))
  }

  async #remove({ path, stamp }: StampedPath, removed: string[]): Promise<void> {
    const dir = this.#dir
    if (!(await isReachedDirectly(dir, path))) return
    const stats = await statsAt(dir, path)
    if (stats !== undefined && (await this.#mayDelete(path, stats, stamp))) {
      await rm(join(dir, path))
      removed.push(path)
    }
    for (const folder of foldersAbove(path).reverse()) {
      try {
        await rmdir(join(dir, folder))
      } catch (error) {
        if (FOLDER_STAYS.has(errnoOf(error) ?? '')) return
        throw error
      }
    }
  }

  async #place(path: string, stamp: string | undefined): Promise<void> {
    const [part, target] = [partPath(this.#dir, path), join(this.#dir, path)]
    const standing = await ifPresent(lstat(target, { bigint: true }))
    if (standing !== undefined) {
      const own = await ifPresent(lstat(part, { bigint: true }))
      // With no part, an earlier run has taken this step.
      if (own === undefined) return
      if (standing.isFile()) await keepMode(part, own, standing)
      // A journal with no such list leaves the choice to the folder's record.
      const isListed = stamp !== undefined || this.#journal.replace === undefined
      if (!(isListed && (await this.#mayDelete(path, standing, stamp)))) await this.#moveAside(path)
    }
    await ifPresent(rename(part, target))
  }

  async #moveAside(path: string): Promise<void> {
    const [dir, all] = [this.#dir, asideFolder(this.#dir)]
    const time = new Date().toISOString().replace(/[-:]|\.\d+/g, '')
    this.#aside ??= makeOwnFolder(all).then(() => mkdtemp(join(all, `${time}-`)))
    const target = join(await this.#aside, path)
    await mkdir(dirname(target), { recursive: true })
    await rename(join(dir, path), target)
    this.#options.onWarning(`${join(dir, path)} was in the way but may be needed, so it has been moved to ${target}`)
    // Its new name must outlast a power cut before a part takes the old one.
    for (let folder = dirname(target); folder.length > dir.length; folder = dirname(folder)) await syncFolder(folder)
  }
}

/** Keeps the parts of the model's files that are still to come: a fetch that was cut short may be taken up again. */
async function removeSpentParts(dir: string, { root, files }: StateRecord): Promise<void> {
  const folder = partsFolder(dir)
  const names = (await ifPresent(lstat(folder)))?.isDirectory() ? await readdir(folder) : []
  const manifest = names.length === 0 ? undefined : await unlessWrong(readManifest(dir, root))
  const held = new Set(files.map(({ path }) => path))
  const toCome = (manifest?.files ?? []).flatMap(({ path }) => (held.has(path) ? [] : [path, pickedAs(path)]))
  const useful = new Set(toCome.filter((path) => !held.has(path)).map((path) => basename(partPath(dir, path))))
  const spent = names.filter((name) => !useful.has(name))
  for (const path of spent.length === names.length ? [folder] : spent.map((name) => join(folder, name)))
    await rm(path, { recursive: true, force: true })
}

/** Removes the parts, temporary files and manifests that the folder's state has no use for. The caller has the lock. */
export async function removeLeftovers(dir: string, state: StateRecord): Promise<void> {
  await removeSpentParts(dir, state)
  const manifests = new Set([state, ...(state.others ?? [])].map(({ root }) => basename(manifestPath(dir, root))))
  for (const name of await readdir(join(dir, STATE_FOLDER))) {
    const isStray = name.endsWith(TEMPORARY_SUFFIX) || (name.endsWith('.car') && !manifests.has(name))
    if (isStray) await rm(join(dir, STATE_FOLDER, name), { recursive: true, force: true })
  }
}

/** Once this has written the journal, the switch happens: now, or at the start of the next run. */
export async function commit(dir: string, journal: Journal, options = KEEP_ALL): Promise<void> {
  await writeAtomically(journalPath(dir), `${JSON.stringify({ format: FORMAT, ...journal })}\n`)
  await new Switch(dir, journal, options).run()
}

/** Finishes a switch that was cut short, and resolves to whether there was one. */
export async function finishInterruptedCommit(dir: string, options = KEEP_ALL): Promise<boolean> {
  const path = journalPath(dir)
  const text = await readRecordText(path)
  if (text === undefined) return false
  const journal = parseRecord(text, path) as unknown as Journal
  const { remove, rename: renamed, replace = [], moveAside = [], state } = journal
  const others = state?.others ?? []
  const hasLists = [remove, renamed, replace, moveAside, others].every(Array.isArray)
  const names = hasLists ? [...renamed, ...moveAside, ...[...remove, ...replace].map((file) => file?.path)] : []
  const roots = hasLists ? [state, ...others].map((model) => model?.root) : []
  if (!hasLists || ![...roots, ...names].every((name) => typeof name === 'string')) {
    throw new TensorSwapError('DAMAGED', `${path} is damaged; delete it and try again`)
  }
  for (const name of names) checkPath(name)
  await new Switch(dir, journal, options).run()
  return true
}
