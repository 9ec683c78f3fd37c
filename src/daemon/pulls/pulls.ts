// What the Hub mirror serves: the files of the daemon's jobs, and its pulls, which are all that it fetches for clients.
import { dirname, join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { abortError, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import type { FoundRepo, OpenFile, Pull, Puller, RepoFile, RepoRefs } from '../../peer/backend/catalog.js'
import type { DiskCap } from '../disk/cap.js'
import type { HubDownloads } from '../disk/hub-downloads.js'
import type { JobList } from '../job-list.js'
import type { Log } from '../log.js'
import type { ModelStatus } from '../messages.js'
import { type DaemonPolicy, mayUseCredentials } from '../policy.js'
import { isRepeated, jobWith, openHeld } from './held-files.js'
import { PullList } from './pull-list.js'
import { isOf, statusOf } from './pull-names.js'

const TICK_MS = 1000
/** A start waits this long for its pulls to be shared. Longer means that their files have to be hashed again. */
const RESTORE_WAITS_MS = 3000

export interface PullsOptions {
  peer: Backend
  /** The daemon's folder. */
  folder: string
  policy: DaemonPolicy
  jobs: JobList
  disk: DiskCap
  downloads: HubDownloads
  log: Log
}

/** A pull on the list. */
interface Listed {
  pull: Pull
  /** How many requests are opening or reading its files. */
  requests: number
  unregister(): void
}

const keyOf = ({ repo, commit }: { repo: string; commit: string }): string => `${repo.toLowerCase()}@${commit}`

/** The work goes on when the caller gives up, so that the client's next try finds it. */
function unlessAborted<Value>(
  work: Promise<Value>,
  signal: AbortSignal,
  late?: (value: Value) => void,
): Promise<Value> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(abortError(signal))
    if (signal.aborted) abort()
    signal.addEventListener('abort', abort)
    work
      .then((value) => (signal.aborted ? late?.(value) : resolve(value)), reject)
      .finally(() => signal.removeEventListener('abort', abort))
  })
}

export class Pulls {
  readonly #options: PullsOptions
  readonly #stored: PullList
  readonly #stopped = new AbortController()
  readonly #listed = new Map<string, Listed>()
  /** Pulls that are being restored or deleted, which requests for their repos wait for. */
  readonly #changing = new Map<Pull, Promise<unknown>>()
  /** Pulls whose files are being deleted. They stay on the stored list until that is done. */
  readonly #leaving = new Set<Pull>()
  #puller: Promise<Puller> | undefined
  #timer: NodeJS.Timeout | undefined

  constructor(options: PullsOptions) {
    this.#options = options
    const records = (): Pull['record'][] => [...this.#leaving, ...this.all].map(({ record }) => record)
    this.#stored = new PullList(options.folder, records, options.log)
    options.peer.events.on('spoiled', (_, path) => {
      for (const pull of this.all) if (dirname(path) === pull.folder.blobs) pull.spoil(path).catch(this.#warn)
    })
  }

  get all(): Pull[] {
    return [...this.#listed.values()].map(({ pull }) => pull)
  }

  async restore(): Promise<void> {
    for (const record of await this.#stored.read()) this.#list((await this.#load()).restore(record))
    for (const pull of this.all) void this.#change(pull, pull.restore().catch(this.#warn))
    await Promise.race([Promise.all(this.#changing.values()), sleep(RESTORE_WAITS_MS, undefined, { ref: false })])
  }

  /** Which commit the revision means, and its files. It fetches none of them. */
  lookUp(repo: string, revision: string, signal: AbortSignal): Promise<FoundRepo> {
    const lookUp = async (): Promise<FoundRepo> => {
      await this.settled(repo)
      const found = await (await this.#load()).find(repo, revision)
      this.#listed.get(keyOf(found))?.pull.learn(found)
      return found
    }
    return unlessAborted(lookUp(), signal)
  }

  /** The Hub's branches and tags. Undefined if it may not be asked, or gives none. */
  async refs(repo: string, signal: AbortSignal): Promise<RepoRefs | undefined> {
    return unlessAborted((await this.#load()).refs(repo), signal)
  }

  /** Throws if the file has no source, as far as that can be known without fetching. */
  async admit(found: FoundRepo, path: string): Promise<void> {
    const { disk } = this.#options
    const puller = await this.#load()
    if (jobWith(this.#options.jobs, puller.holdersOf(found, path), path) !== undefined) return
    const listed = this.#listed.get(keyOf(found))?.pull
    if (listed !== undefined) disk.pulls.touch(listed.name)
    if (!listed?.has(path)) puller.checkSource(found, path)
  }

  /** The file is not evicted until it is released. Its fetch goes on after that, and after the signal aborts. */
  open(found: FoundRepo, path: string, signal: AbortSignal): Promise<OpenFile> {
    return unlessAborted(this.#open(found, path), signal, (opened) => opened.release())
  }

  status(): ModelStatus[] {
    return this.all
      .filter(({ record }) => record.files.length > 0)
      .map((pull) => statusOf(pull, this.#changing.has(pull)))
  }

  of(model: string): Pull[] {
    return this.all.filter((pull) => isOf(pull, model))
  }

  /**
   * Deletes the pulls of a root, a path or an `hf://` name, and gives their paths. There may be none. One whose snapshot
   * an add shares stays, so that its files still count, and can go once the add has.
   */
  async remove(model: string): Promise<string[]> {
    const pulls = this.of(model).filter((pull) => !this.#options.jobs.need(pull.folder.snapshot))
    const reason = new TensorSwapError('CLOSED', 'the model has been removed from the daemon')
    // One at a time, or each would leave a blob that they share to the other.
    for (const pull of pulls) await this.#delete(pull, reason)
    for (const { name } of pulls) this.#options.log('info', 'removed', { name })
    return pulls.map(({ folder }) => folder.snapshot)
  }

  /** Resolves once no pull of the repo is being restored or deleted. */
  async settled(repo: string): Promise<void> {
    const isOfRepo = ({ record }: Pull): boolean =>
      [record.repo, record.askedAs].some((name) => name.toLowerCase() === repo.toLowerCase())
    for (const [pull, ended] of this.#changing) if (isOfRepo(pull)) await ended
  }

  /** Partial files stay, and are resumed when a client asks for them again. */
  async stop(reason: TensorSwapError): Promise<void> {
    this.#stopped.abort(reason)
    clearInterval(this.#timer)
    await Promise.allSettled([...this.all.map((pull) => pull.stop(reason)), ...this.#changing.values()])
    await this.#stored.stop()
  }

  /** The code for origins is loaded only by a daemon that has pulls, or whose mirror is asked. */
  #load(): Promise<Puller> {
    const { peer, folder, policy, disk, downloads } = this.#options
    this.#timer ??= setInterval(() => this.#tick(), TICK_MS).unref()
    this.#puller ??= peer.repos.puller({
      folder: join(folder, 'hub'),
      owner: this.#stored.owner,
      usesHubCache: policy.ownHubCache,
      mayPull: policy.hubPull,
      mayUseToken: (repo) => mayUseCredentials(policy, `hf://${repo}`),
      signal: this.#stopped.signal,
      reserve: (need) => disk.reserve(need),
      checkFit: (need) => disk.checkFit(need),
      store: () => this.#stored.store(),
      storeOrRetry: () => this.#stored.storeOrRetry(),
      storeSoon: () => this.#stored.storeSoon(),
      isAdded: (blob) => downloads.isAdded(blob),
      isHeld: ({ entries }, path) => jobWith(this.#options.jobs, entries, path) !== undefined,
      owns: (blob, asker) => this.all.some((pull) => pull.record !== asker && pull.files.owns(blob)),
    })
    return this.#puller
  }

  readonly #warn = (error: unknown): void => {
    if (!this.#stopped.signal.aborted) this.#options.log('warning', messageOf(error))
  }

  #tick(): void {
    const { disk, jobs } = this.#options
    for (const [key, { pull, requests, unregister }] of this.#listed) {
      pull.tick(performance.now())
      if (pull.isSending()) disk.pulls.touch(pull.name)
      if (requests > 0 || pull.fetches.isRunning || this.#changing.has(pull) || jobs.need(pull.folder.snapshot))
        continue
      // Its first file may have been refused, or the user may have deleted them all.
      if (pull.record.files.length > 0 && (!isRepeated(pull, this.#options) || pull.isBusy)) continue
      if (pull.files.hasWritten) this.#delete(pull, new TensorSwapError('CLOSED', 'it is needless')).catch(this.#warn)
      else if (this.#listed.delete(key)) unregister()
    }
  }

  #list(pull: Pull): Listed {
    const { name, record, folder } = pull
    const unregister = this.#options.disk.pulls.register({
      id: name,
      name,
      repo: record.repo,
      commit: record.commit,
      dir: folder.snapshot,
      paths: () => pull.files.own.flatMap((file) => folder.pathsOf(file)),
      isBusy: () => pull.isBusy || this.#changing.has(pull),
      evict: () => this.#delete(pull, new TensorSwapError('CLOSED', `${name} has been evicted`)),
    })
    const listed = { pull, requests: 0, unregister }
    this.#listed.set(keyOf(record), listed)
    return listed
  }

  #change(pull: Pull, work: Promise<void>): Promise<void> {
    const ended: Promise<unknown> = Promise.allSettled([work]).then(
      () => this.#changing.get(pull) === ended && this.#changing.delete(pull),
    )
    this.#changing.set(pull, ended)
    return work
  }

  async #open(found: FoundRepo, path: string): Promise<OpenFile> {
    const puller = await this.#load()
    const file = fileOf(found, path)
    const held = jobWith(this.#options.jobs, puller.holdersOf(found, path), path)
    try {
      if (held !== undefined) return await openHeld(this.#options, held, file)
    } catch (error) {
      // The job's own source may be away, while the Hub or another member's root has the file.
      const isElsewhere = puller.holdersOf(found, path).some(({ root }) => root !== held?.entry.root)
      if (found.whyNoHub !== undefined && !isElsewhere) throw error
    }
    await this.settled(found.repo)
    const earlier = this.#listed.get(keyOf(found))?.pull
    if (!earlier?.has(path)) puller.checkSource(found, path)
    // With no id, the cap may evict the pull itself.
    const need = await earlier?.fetches.needInPlaceOfOthers(found, file)
    const release = need && (await this.#options.disk.reserve({ ...need, id: undefined, signal: this.#stopped.signal }))
    return this.#openPulled(puller, found, file).finally(release)
  }

  async #openPulled(puller: Puller, found: FoundRepo, file: RepoFile): Promise<OpenFile> {
    await this.settled(found.repo)
    throwIfAborted(this.#stopped.signal)
    const listed = this.#listed.get(keyOf(found)) ?? this.#list(puller.create(found))
    const endUse = this.#options.disk.pulls.use(listed.pull.name)
    listed.requests++
    let opened: OpenFile | undefined
    let isReleased = false
    const release = (): void => {
      if (isReleased) return
      isReleased = true
      listed.requests--
      opened?.release()
      endUse()
    }
    try {
      opened = await listed.pull.open(found, file)
      return { ...opened, release }
    } catch (error) {
      release()
      throw error
    }
  }

  /** No request finds the pull from this tick on. If its files cannot be deleted, it is back on the list afterwards. */
  #delete(pull: Pull, reason: TensorSwapError): Promise<void> {
    const listed = this.#listed.get(keyOf(pull.record))
    if (listed?.pull !== pull) return Promise.resolve()
    const { record } = pull
    const earlier = this.#changing.get(pull)
    this.#listed.delete(keyOf(record))
    this.#leaving.add(pull)
    const deleteFiles = async (): Promise<void> => {
      await Promise.all([pull.stop(reason), earlier])
      try {
        await pull.files.remove()
      } catch (error) {
        const again = record.files.length > 0 ? this.#list((await this.#load()).restore(record)) : undefined
        await again?.pull.restore().catch(this.#warn)
        throw error
      } finally {
        listed.unregister()
        this.#leaving.delete(pull)
      }
      await this.#stored.storeOrRetry()
    }
    return this.#change(pull, deleteFiles())
  }
}

function fileOf({ repo, files }: FoundRepo, path: string): RepoFile {
  const file = files.find((each) => each.path === path)
  if (file === undefined) throw new TensorSwapError('NOT_FOUND', `${repo} has no file ${path}`)
  return file
}
