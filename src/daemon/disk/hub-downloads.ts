// What adds and Python's calls have downloaded into the Hub cache. Other programs write there too, so only a stored list can tell.
import { readdir } from 'node:fs/promises'
import { dirname, isAbsolute, join } from 'node:path'
import { asTensorSwapError } from '../../errors.js'
import { bytesIn, removeDownloaded, removeStaged, type StoredCopy } from '../../peer/backend/disk.js'
import { ifPresent } from '../../store/disk-error.js'
import { removeIfEmpty } from '../../store/empty-folder.js'
import type { DiskNeed } from '../../store/home/disk-need.js'
import type { Home } from '../../store/home/home.js'
import { RecordFile } from '../../store/record-file.js'
import type { JobList } from '../job-list.js'
import { type JobRecord, readList } from '../lists.js'
import type { Log } from '../log.js'
import type { DaemonPolicy } from '../policy.js'
import { checkFields } from '../request.js'
import type { DiskCap } from './cap.js'
import type { Evictable } from './evictables.js'
import { isWithin, RealPaths } from './measure.js'
import type { Holder } from './survey.js'

interface Download {
  name: string
  snapshot: string
  /** The blobs, and the partial files that they are made from. */
  paths: string[]
  /** Whether they are deleted once no job needs them. Otherwise they become the user's then, and stop counting. */
  isOwn: boolean
  /** Set if a Python call has asked for them. Its caller may still use their paths, so they stay until `rm`. */
  isForClient?: boolean
}

interface HubDownloadsOptions {
  folder: string
  home: Home
  jobs: JobList
  log: Log
  policy: DaemonPolicy
  cap(): Pick<DiskCap, 'reserve' | 'pulls'>
}

function repoFolderOf(snapshot: string): string {
  return dirname(dirname(snapshot))
}

/** huggingface_hub reports a repo's folder as corrupt if it has no snapshots, as after a refused download. */
async function removeIfUnused(repo: string): Promise<void> {
  if (String(await ifPresent(readdir(repo))) !== 'blobs') return
  for (const folder of [join(repo, 'blobs'), repo]) await removeIfEmpty(folder)
}

function checkDownload(download: Download): Download {
  checkFields(download, ['name', 'snapshot', 'paths[]'])
  const { snapshot, paths } = download
  const blobs = join(repoFolderOf(snapshot), 'blobs')
  if (!isAbsolute(snapshot) || !/\/snapshots\/[0-9a-f]{40}$/.test(snapshot)) throw new Error('a snapshot is none')
  if (!paths?.every((path) => dirname(path) === blobs)) throw new Error('a file is no blob of its repo')
  return download
}

export function snapshotsOf({ path, snapshots = [] }: JobRecord): string[] {
  return [path, ...snapshots]
}

export function noteSnapshot(record: JobRecord, snapshot: string): void {
  record.snapshots = [...new Set([...(record.snapshots ?? []), snapshot])]
}

/** Nobody at this machine has asked for what --hold and the team add, so nobody would clean up after them. */
function isOwnFor(record: JobRecord | undefined, isOwnCache: boolean): boolean {
  return isOwnCache || record?.by !== undefined
}

async function sizeOf(paths: string[]): Promise<number> {
  return (await Promise.all(paths.map(bytesIn))).reduce((sum, bytes) => sum + bytes, 0)
}

export class HubDownloads {
  readonly #options: HubDownloadsOptions
  readonly #file: RecordFile
  #downloads: Download[] = []
  /** Changes are made one after another. */
  #turn: Promise<unknown> = Promise.resolve()

  constructor(options: HubDownloadsOptions) {
    this.#options = options
    this.#file = new RecordFile(join(options.folder, 'hub-downloads.json'))
  }

  get holders(): Holder[] {
    return this.#downloads.map(({ name, paths, isForClient }) => ({
      name: `${name} (${isForClient ? 'for Python' : 'held'})`,
      paths,
    }))
  }

  /** Whether the blob is the daemon's to delete, and is listed for an add. */
  isAdded(blob: string): boolean {
    const isOfAdd = ({ snapshot, isOwn, isForClient }: Download): boolean =>
      isOwn && !isForClient && repoFolderOf(snapshot) === dirname(dirname(blob))
    return this.#downloads.some((download) => isOfAdd(download) && download.paths.includes(blob))
  }

  /**
   * An add is about to link to blobs that are there. Those that the daemon has written go on its list too, so that they
   * count, and are deleted with their links, whichever of their commits goes last. `name` ends with the commit.
   */
  async reuse(record: JobRecord, name: string, blobs: string[]): Promise<void> {
    const snapshot = join(dirname(dirname(blobs[0])), 'snapshots', name.replace(/.*@/, ''))
    const downloaded = this.#downloads.flatMap(({ isOwn, paths }) => (isOwn ? paths : []))
    const written = new Set([...downloaded, ...this.#options.cap().pulls.paths])
    const paths = blobs.filter((blob) => written.has(blob))
    if (paths.length === 0) return
    noteSnapshot(record, snapshot)
    await this.#note({ name, snapshot, isOwn: isOwnFor(record, await this.#isOwnCache(snapshot)) }, paths)
  }

  /** A Python call has been given the snapshot's path, so what the daemon would otherwise delete of it stays until `rm`. */
  async keepForClient(name: string, snapshot: string): Promise<void> {
    const pulls = this.#options.cap().pulls.all.filter(({ dir }) => dir === snapshot)
    const isOwn = this.#downloads.some((each) => each.snapshot === snapshot && each.isOwn)
    if (pulls.length === 0 && !isOwn) return
    const pulled = pulls.flatMap((pull) => pull.paths())
    await this.#note({ name, snapshot, isOwn: true, isForClient: true }, pulled)
  }

  isKeptForClient(snapshot: string): boolean {
    return this.#downloads.some((each) => each.snapshot === snapshot && each.isForClient)
  }

  /** Whether Python has been given files that are the pull's own. Other files of the same commit do not hold a pull. */
  wasHandedOut(pull: Evictable): boolean {
    const kept = this.#downloads.filter(({ snapshot, isForClient }) => snapshot === pull.dir && isForClient)
    const paths = new Set(kept.flatMap((download) => download.paths))
    return paths.size > 0 && pull.paths().some((path) => paths.has(path))
  }

  /** What was downloaded for Python, and is none of the daemon's models. */
  copies(): Promise<StoredCopy[]> {
    const held = new Set(this.#options.jobs.all.flatMap(({ record }) => snapshotsOf(record)))
    const copies = this.#downloads.filter(({ snapshot, isForClient }) => isForClient && !held.has(snapshot))
    return Promise.all(
      copies.map(async ({ snapshot, paths }) => ({ kind: 'cache', path: snapshot, bytes: await sizeOf(paths) })),
    )
  }

  /** Deletes one of the `copies`, and gives the bytes that this has freed. */
  removeCopy(snapshot: string): Promise<number> {
    for (const download of this.#downloads) if (download.snapshot === snapshot) download.isForClient = undefined
    return this.sweep()
  }

  async read(): Promise<void> {
    const advice = 'what it listed stays in the Hub cache without being counted'
    this.#downloads = await readList(this.#file, 'downloads', advice, checkDownload)
    await this.#removeStaged()
  }

  /** Makes room for files of a commit, and lists them before any is written, so that a kill leaves none uncounted. */
  async reserve(record: JobRecord | undefined, need: DiskNeed, commit: string): Promise<() => void> {
    const [{ path, keptPath = path }] = need.files
    const snapshot = join(dirname(dirname(keptPath)), 'snapshots', commit)
    const [isOwnCache, hasCap] = [await this.#isOwnCache(snapshot), this.#options.policy.maxDiskBytes !== undefined]
    if (record !== undefined) noteSnapshot(record, snapshot)
    // With no job, it is for Python, which fills a cache that is its user's as huggingface_hub would.
    if (record === undefined ? !(hasCap && isOwnCache) : !(hasCap || isOwnCache)) return () => {}
    const isOwn = isOwnFor(record, isOwnCache)
    const cap = this.#options.cap()
    // The files may be copied from the pull of the same commit, which should therefore be the last to go.
    cap.pulls.touch(need.name)
    const release = await cap.reserve(need).catch(async (error) => {
      await removeIfUnused(repoFolderOf(snapshot)).catch((failure) => this.#warn(failure))
      throw error
    })
    const paths = need.files.flatMap(({ path, keptPath = path }) => [keptPath, path, `${path}.blocks`])
    await this.#note({ name: need.name, snapshot, isOwn, isForClient: record === undefined }, paths).catch((error) => {
      release()
      throw error
    })
    return release
  }

  async #isOwnCache(snapshot: string): Promise<boolean> {
    const { policy, home, folder } = this.#options
    if (policy.ownHubCache || isWithin(snapshot, folder)) return true
    const real = new RealPaths()
    return isWithin(await real.ofFolder(snapshot), await real.ofFolder(home.path))
  }

  async #note(download: Omit<Download, 'paths'>, files: string[]): Promise<void> {
    const { snapshot, isOwn } = download
    await this.#options.jobs.store()
    await this.#inTurn(() => {
      const same = this.#downloads.find((each) => each.snapshot === snapshot && each.isOwn === isOwn)
      const blobs = join(repoFolderOf(snapshot), 'blobs')
      const added = files.filter((path) => dirname(path) === blobs)
      const paths = [...new Set([...(same?.paths ?? []), ...added])]
      const isForClient = download.isForClient || same?.isForClient
      this.#downloads = [...this.#downloads.filter((each) => each !== same), { ...download, paths, isForClient }]
      return this.#store()
    })
  }

  /** Lets go of what no job needs any more, and gives the bytes that this has freed. What fails is left for the next call. */
  sweep(): Promise<number> {
    return this.#inTurn(async () => {
      let freedBytes = 0
      await this.#removeStaged()
      const unneeded = this.#downloads.filter((download) => !download.isForClient && !this.#isNeeded(download))
      for (const download of unneeded) freedBytes += await this.#letGo(download).catch((error) => this.#warn(error))
      if (unneeded.length > 0) await this.#store().catch((error) => this.#warn(error))
      return freedBytes
    })
  }

  /** They are not measured, so they may last only as long as their reservation. */
  async #removeStaged(): Promise<void> {
    for (const { snapshot } of this.#downloads) await removeStaged(snapshot).catch((error) => this.#warn(error))
  }

  /** An add that is looking at the repo may have found some of the blobs there, and not have linked them yet. */
  #isNeeded({ name, snapshot }: Download): boolean {
    const { jobs } = this.#options
    const repo = name.replace(/@.*/, '').toLowerCase()
    const isNeededBy = ({ record, state }: JobList['all'][number]): boolean =>
      snapshotsOf(record).includes(snapshot) ||
      (state === 'fetching' && record.order.kind === 'hub' && record.name?.replace(/@.*/, '').toLowerCase() === repo)
    return jobs.all.some(isNeededBy)
  }

  /** A blob that another commit has too passes to that commit, if the daemon holds it, and a pull keeps what it has fetched too. */
  async #letGo(download: Download): Promise<number> {
    const { snapshot, isOwn } = download
    const { jobs, home, cap } = this.#options
    const { pulls } = cap()
    const pulled = new Set(pulls.paths)
    // The pull of the same commit needs the links too.
    const linked = new Set(pulls.all.flatMap((pull) => (pull.dir === snapshot ? pull.paths() : [])))
    const paths = download.paths.filter((path) => !linked.has(path))
    const isOfRepo = (other: string): boolean => repoFolderOf(other) === repoFolderOf(snapshot)
    const others = this.#downloads.filter((each) => each !== download)
    const listed = new Set(others.flatMap((each) => (each.snapshot === snapshot ? [] : each.paths)))
    const before = await sizeOf(paths)
    let staying = paths
    if (isOwn && (paths.length > 0 || linked.size === 0)) {
      const real = await new RealPaths().ofFiles(paths)
      staying = await removeDownloaded(snapshot, paths, (path) => pulled.has(path) || listed.has(path))
      await home.forgetFiles([...new Set([...paths, ...real])].filter((path) => !staying.includes(path)))
    }
    const heir = others.find((each) => each.isOwn && isOfRepo(each.snapshot))
    const held = jobs.all.flatMap(({ record }) => snapshotsOf(record)).find(isOfRepo)
    const left = isOwn ? staying.filter((path) => !pulled.has(path) && !listed.has(path)) : []
    if (heir !== undefined) heir.paths = [...new Set([...heir.paths, ...left])]
    else if (held !== undefined && left.length > 0) others.push({ ...download, snapshot: held, paths: left })
    this.#downloads = others
    return before - (await sizeOf(staying))
  }

  #inTurn<Result>(change: () => Promise<Result>): Promise<Result> {
    const changed = this.#turn.then(change)
    this.#turn = Promise.allSettled([changed])
    return changed
  }

  #store(): Promise<void> {
    return this.#file.store(() => ({ downloads: this.#downloads }))
  }

  #warn(thrown: unknown): number {
    const { code, message } = asTensorSwapError(thrown)
    this.#options.log('warning', message, { code })
    return 0
  }
}
