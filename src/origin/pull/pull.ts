// What the mirror has fetched of one repo at one commit.
import { dirname } from 'node:path'
import pMap from 'p-map'
import { messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { LEVELS } from '../../exchange/rank.js'
import type { Model } from '../../model/api.js'
import type { DiskNeed } from '../../store/home/disk-need.js'
import { RetriedTask } from '../../store/retried-task.js'
import { type CatalogEntry, cardOf, type RepoFile, type RepoTree, repoKey } from '../../team/catalog-entry.js'
import { newestFirst } from '../../team/resolution.js'
import { Arrival, offers, type Sources } from './arrival.js'
import { HubSwarms } from './from-hub.js'
import type { PullContext, PulledFile, PullRecord } from './pull-context.js'
import { PullFolder } from './pull-folder.js'
import { PullShare } from './pull-share.js'
import type { FoundRepo } from './repo-finder.js'
import { setKeyOf } from './weight-sets.js'

const MAX_NAMES = 8
const FOLLOWERS_AT_ONCE = 4
/** A pull that has sent a block to a member within this time counts as being read. */
const READ_WITHIN_MS = 2000
/** A client that shares the cache puts its own copy in the blob's place soon after its download. */
const LOOK_FOR_REPLACED_MS = 1000

/** One file, open for a client. */
export interface OpenFile {
  source: 'here' | 'team' | 'hub'
  model: Model
  /** The file's path in `model`. */
  path: string
  /** Resolves once the file has matched the Hub's hash. It rejects if that fails, and as soon as `doubted` aborts. */
  checked: Promise<void>
  /** Aborts if bytes that the model has given may be wrong. */
  doubted: AbortSignal
  release(): void
}

/** A file that is not yet under the pull's root. */
interface Coming {
  arrival: Arrival
  isTeamOnly: boolean
  /** Resolves once it is in the snapshot. */
  placed: Promise<void>
  /** Resolves once it is under the root, or has failed. */
  ended: Promise<unknown>
}

export class Pull {
  readonly record: PullRecord
  readonly folder: PullFolder
  readonly share: PullShare
  /** Why the last file has not come. */
  problem: string | undefined
  /** Whether it may have left anything on the disk. */
  hasWritten: boolean
  readonly #context: PullContext
  readonly #stopped = new AbortController()
  readonly #signal: AbortSignal
  readonly #hub: HubSwarms
  readonly #updating: RetriedTask
  readonly #files: Map<string, PulledFile>
  readonly #coming = new Map<string, Coming>()
  /** The sets and entries whose files are being fetched. Each resolves once it has its room. */
  readonly #following = new Map<string, Promise<void>>()
  #listing: RepoFile[] = []
  #sent = { bytes: 0, at: Number.NEGATIVE_INFINITY }
  #lookAt = Number.POSITIVE_INFINITY

  constructor(context: PullContext, record: PullRecord) {
    const { peer, hub, owner } = context
    const { home, onWarning } = peer.settings
    const { repo, askedAs, commit, cache = context.folder } = record
    const signal = AbortSignal.any([context.signal, this.#stopped.signal])
    const usesSymlinks = record.cache === undefined || context.usesSymlinks
    this.record = record
    this.hasWritten = record.files.length > 0
    this.folder = new PullFolder({
      cache,
      repo: askedAs,
      commit,
      owner,
      usesSymlinks,
      home,
      signal: context.signal,
      onWarning,
    })
    this.#context = context
    this.#signal = signal
    this.#files = new Map(record.files.map((file) => [file.path, file]))
    this.#hub = new HubSwarms(peer, hub, signal)
    this.share = new PullShare(peer, this.folder, signal, () => {
      const whole = record.files.filter(({ state }) => state !== 'partial')
      return { repo, commit, listing: this.#listing, card: record.card, names: record.names, whole }
    })
    this.#updating = new RetriedTask(
      () => this.share.update(),
      // A file that a client has just replaced is simply looked at again.
      ({ code, message }) =>
        code === 'SOURCE_CHANGED' || signal.aborted || onWarning(`cannot share ${this.name}: ${message}`),
    )
  }

  get name(): string {
    return `hf://${this.record.repo}@${this.record.commit}`
  }

  get isFetching(): boolean {
    return this.#coming.size + this.#following.size > 0
  }

  /** Whether it is being fetched or read, here or by a member. */
  get isBusy(): boolean {
    const isRead = this.share.editions.some(({ model }) => model.swarm.content?.fetcher.scheduler.demands.size)
    return this.isFetching || this.#hub.isRead || isRead || this.isSending()
  }

  get progress(): { doneBytes: number; totalBytes: number } {
    const whole = this.share.current?.files
    let [doneBytes, totalBytes] = [0, 0]
    for (const { path, size } of this.record.files) {
      const arrived = whole?.has(path) ? size : this.#coming.get(path)?.arrival.doneBytes
      doneBytes += arrived ?? 0
      if (arrived !== undefined || whole === undefined) totalBytes += size
    }
    return { doneBytes, totalBytes }
  }

  /** The files that the daemon has written itself. */
  get own(): PulledFile[] {
    return this.record.files.filter(({ state }) => state !== 'found')
  }

  hasFetched(blob: string): boolean {
    return dirname(blob) === this.folder.blobs && this.own.some((file) => this.folder.blob(file) === blob)
  }

  isSending(): boolean {
    const bytes = this.share.editions.reduce((sum, { model }) => sum + model.swarm.tally.sent, this.#hub.sentBytes)
    this.#sent = { bytes, at: bytes > this.#sent.bytes ? performance.now() : this.#sent.at }
    return performance.now() - this.#sent.at < READ_WITHIN_MS
  }

  /** Call it about once a second. */
  tick(now: number): void {
    this.share.tick(now)
    if (now < this.#lookAt) return
    this.#lookAt = Number.POSITIVE_INFINITY
    void this.#updating.run()
  }

  /** Shares what an earlier run has left. It asks nobody. */
  async restore(): Promise<void> {
    this.#listing = (await this.folder.readListing()) ?? []
    const hasCache = await this.folder.hasCache()
    for (const file of [...this.record.files]) {
      if (hasCache) await this.#forgetIfGone(file)
      if (file.state !== 'partial' || (await this.folder.find(file)) === undefined) continue
      // Our partial file becomes the blob by a rename, so if both are here, the blob is another program's.
      const isOthers = this.record.cache !== undefined && (await this.folder.hasPartial(file))
      file.state = isOthers ? 'found' : 'fetched'
      await this.folder.place(file, false)
      await this.folder.removePartial(file)
    }
    await this.#updating.run()
  }

  /** Call it when a file that is served has given wrong bytes. One that has rotted keeps its stamp, so it has to go. */
  async spoil(path: string): Promise<void> {
    for (const file of this.own) {
      const known = this.share.current?.files.get(file.path)
      if (known?.path === path && (await this.folder.find(file, known)) === known) await this.folder.removeBlob(file)
    }
    await this.#updating.run()
  }

  /** Takes note of the names that lead to the commit, so that they still do with the Hub down. */
  learn(found: FoundRepo): void {
    const { record } = this
    const { commit } = record
    const all = [...record.names, ...this.#context.finder.namesOf(found)]
    all.sort((a, b) => newestFirst({ ...a, commit }, { ...b, commit }))
    const keys = all.map(({ repo, ref = '' }) => `${repoKey(repo)}@${ref}`)
    const isNew = (key: string, index: number): boolean => keys.indexOf(key) === index
    const names = all.filter((_, index) => isNew(keys[index], index)).slice(0, MAX_NAMES)
    const learned = { names, card: cardOf({ ...(found.card ?? record.card), id: undefined }) }
    const isListed = this.#listing.length > 0
    if (isListed && JSON.stringify(learned) === JSON.stringify({ names: record.names, card: record.card })) return
    Object.assign(record, learned)
    if (!isListed) this.#listing = found.files
    if (record.files.length === 0) return
    void this.#context.storeOrRetry()
    void this.#updating.run()
  }

  has(path: string): boolean {
    return this.#coming.has(path) || this.share.current?.files.has(path) === true
  }

  /** The room for the file's set, but for what is here. A set is of no use in part, so it fits whole or is refused. */
  async needOf(found: FoundRepo, file: RepoFile): Promise<DiskNeed> {
    return this.#needOf(await this.#lacking(this.#setOf(found, file)))
  }

  async open(found: FoundRepo, file: RepoFile): Promise<OpenFile> {
    this.learn(found)
    for (let tries = 0; tries < 4; tries++) {
      const here = await this.#openWhole(file)
      if (here !== undefined) return here
      if (!this.#coming.has(file.path)) {
        const set = this.#setOf(found, file)
        if (set.length > 1) await this.#follow(setKeyOf(file.path), found, set, { first: file })
        if (this.share.current?.files.has(file.path)) continue
      }
      const coming = this.#start(found, file, LEVELS.normal)
      const { doubted } = coming.arrival
      // A file that only followed another was not to come from the Hub, and now it may.
      const placed = coming.isTeamOnly && !found.whyNoHub ? coming.placed.catch(() => {}) : coming.placed
      const transfer = await Promise.race([placed, coming.arrival.transfer])
      if (transfer === undefined || transfer.users.count === 0) {
        await placed
        await coming.ended
        continue
      }
      const { source, model, path, users } = transfer
      const checked = new Promise<void>((resolve, reject) => {
        if (doubted.aborted) reject(doubted.reason)
        doubted.addEventListener('abort', () => reject(doubted.reason))
        // A member's blocks have matched its root. The Hub's are proven only by the transfer that brought them.
        Promise.all([source === 'hub' && transfer.done, coming.placed]).then(() => resolve(), reject)
      })
      // The client may be gone by then.
      checked.catch(() => {})
      users.add()
      return { source, model, path, checked, doubted, release: () => this.#released(users) }
    }
    throw new TensorSwapError('SOURCE_CHANGED', `${file.path} keeps changing in ${this.folder.snapshot}`)
  }

  async stop(reason: TensorSwapError): Promise<void> {
    this.#stopped.abort(reason)
    const closing = this.share.close()
    await Promise.all([...this.#coming.values()].map(({ ended }) => ended))
    await Promise.all([closing, this.#updating.stop(), this.#hub.close()])
  }

  /** Call it after `stop`. `isNeeded` tells of the blobs that another pull has too. */
  async deleteFiles(keepsWhole: boolean, isNeeded: (file: RepoFile) => boolean): Promise<void> {
    const { folder, own } = this
    const fetched = own.filter(({ state }) => state === 'fetched' || this.record.cache === undefined)
    for (const file of own) if (!isNeeded(file)) await folder.removePartial(file)
    await folder.remove(keepsWhole ? [] : fetched, isNeeded)
  }

  #released(users: { remove(): void }): void {
    users.remove()
    if (this.record.cache !== undefined) this.#lookAt = performance.now() + LOOK_FOR_REPLACED_MS
  }

  async #openWhole(file: RepoFile): Promise<OpenFile | undefined> {
    const { path } = file
    if ((this.#files.get(path)?.state ?? 'partial') === 'partial') return undefined
    const known = this.share.current?.files.get(path)
    if (known === undefined || (await this.folder.find(file, known)) !== known) {
      await this.share.update().catch(() => this.share.update())
      await this.#coming.get(path)?.ended
    }
    const edition = this.share.current
    if (!edition?.files.has(path)) return undefined
    const users = edition.users.add()
    const sure = { checked: Promise.resolve(), doubted: new AbortController().signal }
    return { source: 'here', model: edition.model, path, ...sure, release: () => this.#released(users) }
  }

  /** The shards that go with the file, and that have a source. */
  #setOf(found: FoundRepo, file: RepoFile): RepoFile[] {
    const key = setKeyOf(file.path)
    if (key === file.path) return [file]
    const canCome = (path: string): boolean => !found.whyNoHub || found.entries.some((entry) => offers(entry, path))
    const isShard = ({ path }: RepoFile): boolean => setKeyOf(path) === key && !this.#context.isHeld(found, path)
    return [file, ...found.files.filter((each) => each.path !== file.path && isShard(each) && canCome(each.path))]
  }

  async #lacking(files: RepoFile[]): Promise<RepoFile[]> {
    const isHere = await pMap(files, (file) => this.folder.seemsHere(file), { concurrency: 8 })
    return files.filter((_, index) => !isHere[index])
  }

  #needOf(files: RepoFile[], mayEvict = true): DiskNeed {
    const { folder } = this
    const needed = files.map((file) => ({ path: folder.partial(file), keptPath: folder.blob(file), bytes: file.size }))
    const signal = AbortSignal.any([this.#signal])
    return { name: this.record.repo, id: this.name, files: needed, signal, mayEvict }
  }

  /** Resolves once the files have their room. They are then fetched at low priority, but for the `first`. */
  #follow(key: string, found: FoundRepo, files: RepoFile[], options: { first?: RepoFile }): Promise<void> {
    const running = this.#following.get(key)
    if (running !== undefined) return running
    const { first } = options
    const fetch = async (file: RepoFile): Promise<void> => {
      if (this.share.current?.files.has(file.path)) return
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
    throwIfAborted(this.#signal)
    const running = this.#coming.get(file.path)
    if (running !== undefined) return running
    const { arrivals, peer } = this.#context
    const [blob, { folder }] = [this.folder.blob(file), this]
    const pulled = this.#files.get(file.path) ?? { ...file, state: 'partial' }
    const keep = async (): Promise<void> => {
      const isOwn = (await folder.keep(file)) || this.record.cache === undefined
      this.#note(pulled, isOwn ? 'fetched' : 'found')
    }
    // Another path or commit may have the same blob. Its bytes are then read from there as they arrive.
    const twin = arrivals.get(blob)
    const arrival =
      twin?.arrival ?? new Arrival(peer, { file, folder, priority, signal: AbortSignal.any([this.#signal]), keep })
    const placed = (twin?.placed ?? Promise.resolve()).then(() =>
      this.#bring(found, pulled, twin ? undefined : arrival),
    )
    const settle = async (problem?: string): Promise<void> => {
      this.problem = problem
      await (problem === undefined ? this.#updating.run() : this.#forgetIfGone(pulled).catch(() => {}))
      this.#coming.delete(file.path)
      if (twin === undefined) arrivals.delete(blob)
      if (twin === undefined) arrival.end()
      void this.#context.storeOrRetry()
    }
    const ended = placed.then(
      () => settle(),
      (error) => settle(messageOf(error)),
    )
    const coming = { arrival, isTeamOnly: found.whyNoHub !== undefined, placed, ended }
    this.#coming.set(file.path, coming)
    if (twin === undefined) arrivals.set(blob, coming)
    return coming
  }

  #note(file: PulledFile, state: PulledFile['state']): void {
    file.state = state
    this.hasWritten = true
    if (this.#files.has(file.path)) return
    this.#files.set(file.path, file)
    this.record.files.push(file)
  }

  async #forgetIfGone(file: PulledFile): Promise<void> {
    if ((await this.folder.seemsHere(file)) || (await this.folder.hasPartial(file))) return
    if (!this.#files.delete(file.path)) return
    this.record.files = [...this.#files.values()]
    if (!this.#context.owns(this.folder.blob(file), this)) await this.folder.removePartial(file)
  }

  async #bring(found: FoundRepo, pulled: PulledFile, arrival: Arrival | undefined): Promise<void> {
    const { state, ...file } = pulled
    const { folder } = this
    const sources = this.#sourcesOf(found, file)
    if ((await folder.find(file)) !== undefined) {
      const isOwn =
        this.record.cache === undefined || state === 'fetched' || this.#context.owns(folder.blob(file), this)
      if (!isOwn) await this.#checkMayServe(found, file)
      this.#note(pulled, isOwn ? 'fetched' : 'found')
      await folder.writeListing(found.files)
      await this.#context.store()
      return folder.place(file, false)
    }
    if (arrival === undefined) throw new TensorSwapError('SOURCE_CHANGED', `${folder.blob(file)} has gone missing`)
    // In the daemon's own folder, a wrong blob is nobody's edit that would be worth its room.
    if (this.record.cache === undefined) await folder.removeBlob(file)
    const release = await this.#context.reserve(this.#needOf([file]))
    try {
      // Only what the stored list names is ever evicted, so a file is on it before its first byte.
      this.#note(pulled, 'partial')
      await this.#context.store()
      await folder.writeListing(found.files)
      await folder.prepare(file)
      await arrival.run(sources)
      await folder.removePartial(file)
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
      .read(file, 0, Math.min(1, file.size), this.#signal)
      .next()
      .finally(() => reader.close())
  }

  #sourcesOf(found: FoundRepo, file: RepoFile): Sources {
    const { finder, refusalOf } = this.#context
    const { repo, commit, files } = found
    // An entry of this pull's own may still offer a file that has gone missing.
    const isOthers = ({ root }: CatalogEntry): boolean => root !== this.share.current?.model.root
    const tree = (): RepoTree => {
      const named = this.record.names.find((name) => name.ref && repoKey(name.repo) === repoKey(repo))
      const { resolvedAt, order } = named ?? found
      return { repo, commit, files, card: this.record.card, resolvedAt, order, refs: named?.ref ? [named.ref] : [] }
    }
    return {
      repo,
      entries: found.entries.filter(isOthers),
      askTeam: async () => (await finder.askTeam(repo, commit)).entries.filter(isOthers),
      fromHub: found.whyNoHub ? undefined : (request) => this.#hub.fetch(tree(), request),
      refusal: () => refusalOf(found, file.path),
      onEntry: (entry) => this.#followEntry(found, entry),
    }
  }
}
