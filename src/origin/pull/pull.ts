// What the mirror has fetched of one repo at one commit.
import { TensorSwapError } from '../../errors.js'
import type { Model } from '../../model/api.js'
import { RetriedTask } from '../../store/retried-task.js'
import { cardOf, type RepoFile, repoKey } from '../../team/catalog-entry.js'
import { newestFirst } from '../../team/resolution.js'
import { Fetches } from './fetches.js'
import type { PullContext, PullRecord } from './pull-context.js'
import { PullFolder } from './pull-folder.js'
import { PullShare } from './pull-share.js'
import { PulledFiles } from './pulled-files.js'
import type { FoundRepo } from './repo-finder.js'

const MAX_NAMES = 8
/** A pull that has sent a block to a member within this time counts as being read. */
const READ_WITHIN_MS = 2000
/** A member that stays connected and lacks blocks may pause for this long. A daemon that took only a part never leaves. */
const MAX_PAUSE_MS = 60_000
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

export class Pull {
  readonly record: PullRecord
  readonly folder: PullFolder
  readonly files: PulledFiles
  readonly share: PullShare
  readonly fetches: Fetches
  readonly #context: PullContext
  readonly #stopped = new AbortController()
  readonly #updating: RetriedTask
  #listing: RepoFile[] = []
  #sent = { bytes: 0, at: Number.NEGATIVE_INFINITY }
  #lookAt = Number.POSITIVE_INFINITY

  constructor(context: PullContext, record: PullRecord) {
    const { peer, owner } = context
    const { home, onWarning } = peer.settings
    const { repo, askedAs, commit, cache = context.folder } = record
    const signal = AbortSignal.any([context.signal, this.#stopped.signal])
    const usesSymlinks = record.cache === undefined || context.usesSymlinks
    this.record = record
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
    this.files = new PulledFiles(record, this.folder, context)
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
    const { name, folder, files, share } = this
    this.fetches = new Fetches(context, {
      name,
      record,
      folder,
      files,
      share,
      signal,
      update: () => this.#update(),
    })
  }

  get name(): string {
    return `hf://${this.record.repo}@${this.record.commit}`
  }

  /** Whether it is being fetched or read, here or by a member. */
  get isBusy(): boolean {
    const swarms = this.share.editions.map(({ model }) => model.swarm)
    const isRead = swarms.some(
      (swarm) => swarm.content?.fetcher.scheduler.demands.size || swarm.hasReaders(MAX_PAUSE_MS),
    )
    return this.fetches.isRunning || this.fetches.hub.isRead || isRead || this.isSending()
  }

  get progress(): { doneBytes: number; totalBytes: number } {
    const whole = this.share.current?.files
    let [doneBytes, totalBytes] = [0, 0]
    for (const { path, size } of this.record.files) {
      const arrived = whole?.has(path) ? size : this.fetches.get(path)?.arrival.doneBytes
      doneBytes += arrived ?? 0
      if (arrived !== undefined || whole === undefined) totalBytes += size
    }
    return { doneBytes, totalBytes }
  }

  isSending(): boolean {
    const bytes = this.share.editions.reduce(
      (sum, { model }) => sum + model.swarm.tally.sent,
      this.fetches.hub.sentBytes,
    )
    this.#sent = { bytes, at: bytes > this.#sent.bytes ? performance.now() : this.#sent.at }
    return performance.now() - this.#sent.at < READ_WITHIN_MS
  }

  /** Call it about once a second. */
  tick(now: number): void {
    this.share.tick(now)
    if (now < this.#lookAt) return
    this.#lookAt = Number.POSITIVE_INFINITY
    void this.#update()
  }

  /** Shares what an earlier run has left. It asks nobody. */
  async restore(): Promise<void> {
    this.#listing = (await this.folder.readListing()) ?? []
    await this.files.restore(this.#listing)
    await this.#update()
  }

  /** Call it when a file that is served has given wrong bytes. One that has rotted keeps its stamp, so it has to go. */
  async spoil(path: string): Promise<void> {
    for (const file of this.files.own) {
      const known = this.share.current?.files.get(file.path)
      if (known?.path === path && (await this.folder.find(file, known)) === known) await this.folder.removeBlob(file)
    }
    await this.#update()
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
    void this.#update()
  }

  has(path: string): boolean {
    return this.fetches.get(path) !== undefined || this.share.current?.files.has(path) === true
  }

  async open(found: FoundRepo, file: RepoFile): Promise<OpenFile> {
    this.learn(found)
    for (let tries = 0; tries < 4; tries++) {
      const here = await this.#openWhole(file)
      if (here !== undefined) return here
      const coming = await this.fetches.begin(found, file)
      if (coming === undefined) continue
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
    await Promise.all([this.share.close(), this.fetches.close(), this.#updating.stop()])
  }

  /** Calls that overlap share one update. It never rejects: a failure is logged, and tried again later. */
  #update(): Promise<void> {
    return this.share.update().catch(() => (this.#updating.isOverdue ? undefined : this.#updating.run()))
  }

  #released(users: { remove(): void }): void {
    users.remove()
    if (this.record.cache !== undefined) this.#lookAt = performance.now() + LOOK_FOR_REPLACED_MS
  }

  async #openWhole(file: RepoFile): Promise<OpenFile | undefined> {
    const { path } = file
    if ((this.files.get(path)?.state ?? 'partial') === 'partial') return undefined
    const known = this.share.current?.files.get(path)
    if (known === undefined || (await this.folder.find(file, known)) !== known) {
      await this.share.update().catch(() => this.share.update())
      await this.fetches.get(path)?.ended
    }
    const edition = this.share.current
    if (!edition?.files.has(path)) return undefined
    const users = edition.users.add()
    const sure = { checked: Promise.resolve(), doubted: new AbortController().signal }
    return { source: 'here', model: edition.model, path, ...sure, release: () => this.#released(users) }
  }
}
