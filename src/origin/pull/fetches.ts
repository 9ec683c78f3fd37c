// The files that a pull is fetching: those that clients have asked for, and those that follow them.
import { setTimeout as sleep } from 'node:timers/promises'
import pMap from 'p-map'
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { LEVELS } from '../../exchange/rank.js'
import type { DiskNeed } from '../../store/home/disk-need.js'
import { type CatalogEntry, type RepoFile, type RepoTree, repoKey } from '../../team/catalog-entry.js'
import { Arrival, bestOffer, offers, type Sources } from './arrival.js'
import { HubSwarms } from './from-hub.js'
import type { PullContext, PullRecord } from './pull-context.js'
import type { PullFolder } from './pull-folder.js'
import type { PullShare } from './pull-share.js'
import type { PulledFiles } from './pulled-files.js'
import type { FoundRepo } from './repo-finder.js'
import { isQuantised, partsBeside, setKeyOf } from './weight-sets.js'

const FOLLOWERS_AT_ONCE = 4
const LOOK_AGAIN_MS = 100

export interface FetchingPull {
  name: string
  record: PullRecord
  folder: PullFolder
  files: PulledFiles
  share: PullShare
  signal: AbortSignal
  /** Shares the files that are whole now. It never rejects. */
  update(): Promise<void>
}

/** A file that is not yet under the pull's root. */
export interface Coming {
  arrival: Arrival
  isTeamOnly: boolean
  hasFailed?: boolean
  /** Resolves once it is in the snapshot. */
  placed: Promise<void>
  /** Resolves once it is under the root, or has failed. */
  ended: Promise<unknown>
}

export class Fetches {
  readonly hub: HubSwarms
  /** Why the last file has not come. */
  problem: string | undefined
  readonly #context: PullContext
  readonly #pull: FetchingPull
  readonly #coming = new Map<string, Coming>()
  /** The sets and entries whose files are being fetched. Each resolves once it has its room. */
  readonly #following = new Map<string, Promise<void>>()

  constructor(context: PullContext, pull: FetchingPull) {
    this.hub = new HubSwarms(context.peer, context.hub, pull.signal)
    this.#context = context
    this.#pull = pull
  }

  get isRunning(): boolean {
    return this.#coming.size + this.#following.size > 0
  }

  get(path: string): Coming | undefined {
    return this.#coming.get(path)
  }

  /**
   * The room for a quantisation, if it may take the place of others that the pull has. In the user's cache it may not,
   * since a client that is fetching several would lose the first.
   */
  async needInPlaceOfOthers(found: FoundRepo, file: RepoFile): Promise<DiskNeed | undefined> {
    const { files } = this.#pull
    const isOther = ({ path }: RepoFile): boolean => isQuantised(path) && setKeyOf(path) !== setKeyOf(file.path)
    if (!isQuantised(file.path) || files.isInUsersCache || !files.own.some(isOther)) return undefined
    if (this.#isShared(file) || this.#coming.has(file.path)) return undefined
    return this.#needOf(await this.#lacking([...this.#setOf(found, file), ...this.#partsOf(found, file)]))
  }

  /** Starts the file, unless it is on its way. Undefined if it has come meanwhile. */
  async begin(found: FoundRepo, file: RepoFile): Promise<Coming | undefined> {
    // One that has just failed is still tidying up, and its error is not this client's.
    if (this.#coming.get(file.path)?.hasFailed) await this.#coming.get(file.path)?.ended
    if (!this.#coming.has(file.path)) {
      const [set, parts] = [this.#setOf(found, file), this.#partsOf(found, file)]
      const lacking = parts.length > 0 ? await this.#lacking(set) : []
      if (lacking.length > 0) await this.#context.checkFit(this.#needOf([...lacking, ...(await this.#lacking(parts))]))
      if (set.length > 1) await this.#follow(setKeyOf(file.path), found, set, { first: file })
      if (this.#isShared(file)) return undefined
    }
    return this.#start(found, file, LEVELS.normal)
  }

  /** An add is about to fetch these files. It waits for those that are arriving, and what is left of the others goes. */
  async makeWayFor(picked: RepoFile[], signal: AbortSignal): Promise<void> {
    const { files } = this.#pull
    while (picked.some(({ path }) => this.#coming.has(path))) {
      await sleep(LOOK_AGAIN_MS)
      throwIfAborted(signal)
    }
    for (const file of picked.filter(({ path }) => files.get(path)?.state === 'partial')) {
      await this.#clear(file)
      if (!this.#coming.has(file.path)) await files.forgetIfGone(file)
      void this.#context.storeSoon()
    }
  }

  /** Call it once the signal has aborted. */
  async close(): Promise<void> {
    await Promise.all([...this.#coming.values()].map(({ ended }) => ended))
    await this.hub.close()
  }

  #isShared({ path }: RepoFile): boolean {
    return this.#pull.share.current?.files.has(path) === true
  }

  /** The shards that go with the file, and that have a source. A set is of no use in part, so it fits whole or is refused. */
  #setOf(found: FoundRepo, file: RepoFile): RepoFile[] {
    const key = setKeyOf(file.path)
    if (key === file.path) return [file]
    const isShard = ({ path }: RepoFile): boolean => path !== file.path && setKeyOf(path) === key
    return [file, ...this.#toPull(found, found.files.filter(isShard))]
  }

  /** The model's other weights. They must fit too, but each is fetched only when it is asked for. */
  #partsOf(found: FoundRepo, file: RepoFile): RepoFile[] {
    return this.#toPull(found, partsBeside(file, found.files))
  }

  #toPull(found: FoundRepo, files: RepoFile[]): RepoFile[] {
    const canCome = (path: string): boolean => !found.whyNoHub || found.entries.some((entry) => offers(entry, path))
    return files.filter(({ path }) => canCome(path) && !this.#context.isHeld(found, path))
  }

  async #lacking(files: RepoFile[]): Promise<RepoFile[]> {
    const isHere = await pMap(files, (file) => this.#pull.folder.seemsHere(file), { concurrency: 8 })
    return files.filter((_, index) => !isHere[index])
  }

  #needOf(files: RepoFile[], mayEvict = true): DiskNeed {
    const { folder } = this.#pull
    const needed = files.map((file) => ({ path: folder.partial(file), keptPath: folder.blob(file), bytes: file.size }))
    const signal = AbortSignal.any([this.#pull.signal])
    return { name: this.#pull.record.repo, id: this.#pull.name, files: needed, signal, mayEvict }
  }

  /** Resolves once the files have their room. They are then fetched at low priority, but for the `first`. */
  #follow(key: string, found: FoundRepo, files: RepoFile[], options: { first?: RepoFile }): Promise<void> {
    const running = this.#following.get(key)
    if (running !== undefined) return running
    const { first } = options
    const fetch = async (file: RepoFile): Promise<void> => {
      if (this.#isShared(file)) return
      await this.#start(found, file, file === first ? LEVELS.normal : LEVELS.low).placed
    }
    const reserving = this.#lacking(files).then((lacking) => this.#context.reserve(this.#needOf(lacking, !!first)))
    const reserved = reserving.then(() => {})
    this.#following.set(key, reserved)
    reserving
      .then((release) => pMap(files, fetch, { concurrency: FOLLOWERS_AT_ONCE }).finally(release))
      // A client that waits for one of them is told, and any other file is fetched when it is asked for.
      .catch(() => {})
      .finally(() => this.#following.delete(key))
    return reserved
  }

  /** The rest of a member's add follows, if there is room for it without an eviction. */
  #followEntry(found: FoundRepo, entry: CatalogEntry): void {
    if (entry.isPulled || this.#following.has(entry.root)) return
    const rest = found.files.filter(({ path }) => offers(entry, path) && !this.#context.isHeld(found, path))
    const fromEntry = { ...found, entries: [entry], whyNoHub: 'off' as const }
    this.#follow(entry.root, fromEntry, rest, {}).catch(() => {})
  }

  #start(found: FoundRepo, file: RepoFile, priority: number): Coming {
    throwIfAborted(this.#pull.signal)
    const running = this.#coming.get(file.path)
    if (running !== undefined) return running
    const { arrivals, peer } = this.#context
    const { folder, files, update } = this.#pull
    const blob = folder.blob(file)
    const keep = async (): Promise<void> => {
      const isOwn = (await folder.keep(file)) || !files.isInUsersCache
      files.note(file, isOwn ? 'fetched' : 'found')
    }
    // Another path or commit may have the same blob. Its bytes are then read from there as they arrive.
    const twin = arrivals.get(blob)
    const arrival =
      twin?.arrival ?? new Arrival(peer, { file, folder, priority, signal: AbortSignal.any([this.#pull.signal]), keep })
    const placed = (twin?.placed ?? Promise.resolve()).then(() => this.#bring(found, file, twin ? undefined : arrival))
    const settle = async (problem?: string): Promise<void> => {
      this.problem = problem
      coming.hasFailed = problem !== undefined
      await (problem === undefined ? update() : files.forgetIfGone(file).catch(() => {}))
      this.#coming.delete(file.path)
      if (twin === undefined) arrivals.delete(blob)
      if (twin === undefined) arrival.end()
      void this.#context.storeSoon().then((isStored) => (isStored && !coming.hasFailed ? this.#clear(file) : undefined))
    }
    const ended = placed.then(
      () => settle(),
      (error) => settle(messageOf(error)),
    )
    const coming: Coming = { arrival, isTeamOnly: found.whyNoHub !== undefined, placed, ended }
    this.#coming.set(file.path, coming)
    if (twin === undefined) arrivals.set(blob, coming)
    return coming
  }

  /** Removes the file's partial file and its mark, unless the blob is on its way again. A restart mends a failure. */
  async #clear(file: RepoFile): Promise<void> {
    const { arrivals, clearings } = this.#context
    const { folder, signal } = this.#pull
    const blob = folder.blob(file)
    if (!signal.aborted && !arrivals.has(blob) && !clearings.has(blob)) {
      const ended = (): void => void clearings.delete(blob)
      clearings.set(blob, folder.removePartial(file).then(ended, ended))
    }
    await clearings.get(blob)
  }

  async #bring(found: FoundRepo, file: RepoFile, arrival: Arrival | undefined): Promise<void> {
    const { folder, files } = this.#pull
    const earlier = files.get(file.path)?.state
    await this.#context.clearings.get(folder.blob(file))
    if ((await folder.find(file)) !== undefined) {
      const isFetched = files.isFetched(file)
      if (!isFetched) await this.#checkMayServe(found, file)
      if (earlier === 'partial') await folder.removePartial(file)
      files.note(file, isFetched ? 'fetched' : 'found')
      await files.listed()
      await folder.writeListing(found.files)
      if (isFetched) await folder.mark(file)
      await folder.place(file, false)
      const entry = bestOffer(found.entries, file.path)
      return entry && this.#followEntry(found, entry)
    }
    if (arrival === undefined) throw new TensorSwapError('SOURCE_CHANGED', `${folder.blob(file)} has gone missing`)
    // In the daemon's own folder, a wrong blob is nobody's edit that would be worth its room.
    if (!files.isInUsersCache) await folder.removeBlob(file)
    const release = await this.#context.reserve(this.#needOf([file]))
    try {
      // Only what is known to be the daemon's is ever evicted, so a file is listed or marked before its first byte.
      files.note(file, 'partial')
      await files.listed()
      await folder.writeListing(found.files)
      await folder.prepare(file)
      // If the file has been lost, the look-up may have an entry of this pull's that still offers it.
      await arrival.run(this.#sourcesOf(earlier === undefined ? found : { ...found, entries: [] }, file))
      if (files.get(file.path)?.state === 'found') await folder.removePartial(file)
    } finally {
      release()
    }
  }

  /** The user may have downloaded it with a token, so it is served only if it could have been fetched. */
  async #checkMayServe(found: FoundRepo, file: RepoFile): Promise<void> {
    const { hub, refusalOf } = this.#context
    if (found.entries.some((entry) => offers(entry, file.path))) return
    if (found.whyNoHub !== undefined) throw refusalOf(found, file.path)
    if (hub.mayUseToken(found.repo)) return
    const reader = hub.reader(found.repo, found.commit)
    await reader
      .read(file, 0, Math.min(1, file.size), this.#pull.signal)
      .next()
      .finally(() => reader.close())
  }

  #sourcesOf(found: FoundRepo, file: RepoFile): Sources {
    const { finder, refusalOf } = this.#context
    const { repo, commit, files } = found
    const tree = (): RepoTree => {
      const named = this.#pull.record.names.find((name) => name.ref && repoKey(name.repo) === repoKey(repo))
      const { resolvedAt, order } = named ?? found
      return {
        repo,
        commit,
        files,
        card: this.#pull.record.card,
        resolvedAt,
        order,
        refs: named?.ref ? [named.ref] : [],
      }
    }
    return {
      repo,
      entries: found.entries,
      askTeam: async () => (await finder.askTeam(repo, commit)).entries,
      fromHub: found.whyNoHub ? undefined : (request) => this.hub.fetch(tree(), request),
      refusal: () => refusalOf(found, file.path),
      onEntry: (entry) => this.#followEntry(found, entry),
    }
  }
}
