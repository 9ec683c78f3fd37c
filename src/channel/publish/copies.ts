import { randomBytes } from 'node:crypto'
import { mkdir } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { asTensorSwapError, isWrongContent, messageOf, TensorSwapError, throwIfAborted } from '../../errors.js'
import { Lifetime } from '../../model/lifetime.js'
import type { HashOptions } from '../../store/blocks/hasher.js'
import { onDisk } from '../../store/disk-error.js'
import { storeAndFree } from '../../store/durable.js'
import { removeIfEmpty } from '../../store/empty-folder.js'
import type { Home } from '../../store/home/home.js'
import { RetriedTask } from '../../store/retried-task.js'
import { cacheHashes, type HashedSource, type KnownHashes, readSource } from '../../store/source/source.js'
import { SpareFiles } from '../../store/spare-files.js'
import { type Offer, offerFiles } from '../../swarm/offer.js'
import type { Swarms } from '../../swarm/swarms.js'
import { SPARE, type StateFolder, VERSIONS } from '../folder.js'
import { type Channel, modelSecret, spellVersion, type VersionRecord } from '../record.js'
import { deleteFolder, type ListedCopy, type PublisherState, sweepCopies } from './publisher-folder.js'
import { privateFilesIn, syncFiles } from './snapshot.js'

/** What a publisher's copies need of the local peer. */
export interface CopiesPeer {
  readonly settings: { readonly home: Home; onWarning(message: string): void }
  readonly pool: HashOptions['hasher']
  readonly swarms: Swarms
}

/** The publisher's own copy of one version. */
export interface PublishedCopy extends ListedCopy {
  /** Undefined until the copy has been read, and found to match its root. */
  offer?: Offer
  /** What is served. It is set with `offer`. */
  source?: HashedSource
  /** Set from its publish until its bytes have reached the disk. */
  isUnsynced?: boolean
  /** A warning, if it holds files that a publish would now leave out. */
  leak?: string
}

export type NewCopy = PublishedCopy & { source: HashedSource }

/** A publisher's own copies of its versions, and their list. They may be the only ones that are left anywhere. */
export class PublishedCopies {
  highest: number
  /** Why a version that is listed is not served, while one is not. */
  problem: string | undefined
  readonly spares: SpareFiles
  readonly #name: string
  readonly #channel: Channel
  readonly #peer: CopiesPeer
  readonly #folder: StateFolder
  readonly #onServed: () => void
  readonly #lifetime = new Lifetime()
  /** Folders that must not be deleted yet: a version that is being written, or one whose offer is still closing. */
  readonly #inUse = new Set<string>()
  readonly #serving = new RetriedTask(
    () => this.#lifetime.run(undefined, (signal) => this.#serveAll(signal)),
    (error) => this.#warn(`${error.message}; it is kept, and tried again`),
  )
  readonly #tidying = new RetriedTask(
    () => this.#tidy(),
    (error) => this.#warn(`${error.message}; it is tried again later`),
  )
  /** The folder of the copy that was pruned last, whose files become the spare ones. */
  #retired: string | undefined
  #keep: number
  #listed: PublishedCopy[]

  /** `onServed` is called whenever a stored copy has been read, and found to match its root. */
  constructor(
    { name, channel, folder }: { name: string; channel: Channel; folder: StateFolder },
    state: PublisherState,
    peer: CopiesPeer,
    onServed: () => void,
  ) {
    this.#name = name
    this.#channel = channel
    this.#folder = folder
    this.#peer = peer
    this.#onServed = onServed
    this.spares = new SpareFiles(join(folder.path, SPARE))
    this.highest = state.highest
    this.#keep = state.keep
    this.#listed = state.copies
  }

  /** Oldest first. */
  get listed(): PublishedCopy[] {
    return this.#listed.filter(({ folder }) => !this.#inUse.has(folder))
  }

  get served(): VersionRecord[] {
    return this.listed.filter(({ offer }) => offer !== undefined).map(({ record }) => record)
  }

  /** The copies that are older than the newest `keep`. One that a power cut would leave is always among those kept. */
  get older(): PublishedCopy[] {
    const { listed } = this
    return listed.slice(0, -Math.max(this.#keep, listed.at(-1)?.isUnsynced ? 2 : 1))
  }

  /** Serves what an earlier run left. What cannot be read now is served once it can. */
  async restore(signal: AbortSignal): Promise<void> {
    const stop = (): void => void this.#stopServing()
    signal.addEventListener('abort', stop)
    if (!signal.aborted) await this.#serving.run()
    signal.removeEventListener('abort', stop)
    throwIfAborted(signal)
    await this.#tidyAll()
  }

  /** `make` fills an empty folder, and signs what it finds there. If anything fails, nothing is left of the version. */
  async add(
    make: (dir: string) => Promise<[HashedSource, VersionRecord]>,
    keep = this.#keep,
    include?: readonly string[],
  ): Promise<NewCopy> {
    const folder = randomBytes(8).toString('hex')
    const dir = this.#dirOf(folder)
    let offer: Offer | undefined
    this.#inUse.add(folder)
    try {
      await onDisk(`write to ${dir}`, () => mkdir(dir, { recursive: true }))
      const [source, record] = await make(dir)
      offer = await this.#offer(source)
      const copy = { record, folder, include, offer, source, isUnsynced: true }
      this.#listed.push(copy)
      await this.#store(keep)
      this.#keep = keep
      this.#inUse.delete(folder)
      return copy
    } catch (error) {
      this.#listed = this.#listed.filter((copy) => copy.folder !== folder)
      await offer?.close()
      this.#inUse.delete(folder)
      await this.tidy()
      throw error
    }
  }

  /** Syncs a copy that `add` has made, and only then caches its hashes. One that the disk refuses is withdrawn. */
  async sync(copy: NewCopy, hashes: KnownHashes): Promise<void> {
    try {
      await syncFiles(this.#dirOf(copy.folder), copy.source)
    } catch (thrown) {
      await this.drop([copy]).then(() => this.tidy())
      const { code, message } = asTensorSwapError(thrown)
      throw new TensorSwapError(
        code,
        `version ${copy.record.number} of '${this.#name}' was announced, and is withdrawn: ${message}`,
      )
    }
    copy.isUnsynced = false
    await cacheHashes(this.#peer.settings.home, copy.source, hashes).catch((error) =>
      this.#warn(`${messageOf(error)}; the files will be hashed again next time`),
    )
  }

  /** Drops and deletes old copies, but for the files of the newest of them, which the next version may take. */
  async prune(copies: PublishedCopy[]): Promise<void> {
    this.#retired = copies.at(-1)?.folder
    await this.drop(copies)
    await this.tidy()
  }

  /** Takes them off the list at once. The next `tidy` deletes them. */
  async drop(copies: PublishedCopy[]): Promise<void> {
    for (const { folder } of copies) this.#inUse.add(folder)
    this.#listed = this.#listed.filter((copy) => !copies.includes(copy))
    await Promise.allSettled(copies.map(({ offer }) => offer?.close()))
    for (const { folder } of copies) this.#inUse.delete(folder)
  }

  /** Stores the list, and deletes what it does not name. It never rejects: what fails is tried again later. */
  tidy(): Promise<void> {
    return this.#tidying.run()
  }

  /** Deletes every copy. A user has asked for this, so unlike `tidy` it rejects on a failure. */
  async empty(): Promise<void> {
    await this.drop(this.listed)
    await this.#tidyAll()
    if (this.#tidying.isOverdue) await this.#tidy()
  }

  async close(): Promise<void> {
    await this.#stopServing()
    if (this.#tidying.isOverdue || this.#retired !== undefined) await this.#tidyAll()
    await this.#tidying.stop()
    // Blank files may be open. Whatever else is left here, the next run deletes.
    await Promise.allSettled([this.spares.clear()])
    await Promise.allSettled(this.#listed.map(({ offer }) => offer?.close()))
    if (this.highest === 0) await onDisk(`write to ${this.#folder.path}`, () => removeIfEmpty(this.#dirOf('')))
  }

  #stopServing(): Promise<unknown> {
    return Promise.all([this.#serving.stop(), this.#lifetime.end('the publisher has been closed')])
  }

  #dirOf(folder: string): string {
    return join(this.#folder.path, VERSIONS, folder)
  }

  #warn(message: string): void {
    this.#peer.settings.onWarning(message)
  }

  #offer({ manifest, layouts }: HashedSource): Promise<Offer> {
    return offerFiles(this.#peer.swarms, manifest, layouts, [modelSecret(this.#channel, manifest.root)])
  }

  async #serveAll(signal: AbortSignal): Promise<void> {
    let failure: TensorSwapError | undefined
    for (const copy of this.listed.filter(({ offer }) => offer === undefined)) {
      try {
        await this.#serve(copy, signal)
      } catch (thrown) {
        throwIfAborted(signal)
        if (!this.#listed.includes(copy)) continue
        const { code, message, retryable } = asTensorSwapError(thrown)
        const version = `version ${copy.record.number} of '${this.#name}'`
        // A file whose stamp moved while it was read, as a backup can make it, may still be right.
        if (isWrongContent(thrown) && !retryable) {
          this.#warn(`${version} can no longer be served: ${message}`)
          await this.drop([copy]).then(() => this.tidy())
        } else failure = new TensorSwapError(code, `${version} cannot be served now: ${message}`)
      }
    }
    this.problem = failure?.message
    if (failure !== undefined) throw failure
  }

  async #serve(copy: PublishedCopy, signal: AbortSignal): Promise<void> {
    const { pool: hasher, settings } = this.#peer
    const { home, onWarning } = settings
    const source = await readSource(this.#dirOf(copy.folder), { home, onWarning, signal, hasher, isVerbatim: true })
    if (!source.manifest.root.equals(copy.record.root)) throw new TensorSwapError('DAMAGED', 'its copy has changed')
    const found = await privateFilesIn(this.#dirOf(copy.folder), source, { home, include: copy.include })
    if (found !== undefined) {
      const advice = `run tensorswap rm --channel ${this.#name}, publish again, and replace those secrets`
      copy.leak = `version ${copy.record.number} of '${this.#name}' is served with what a publish would now leave out as private (${found}); ${advice}`
      this.#warn(copy.leak)
    }
    copy.offer = await this.#offer(source)
    copy.source = source
    if (this.#listed.includes(copy)) this.#onServed()
    else await copy.offer.close()
  }

  /** Deletes the spare files too. */
  #tidyAll(): Promise<void> {
    this.#retired = undefined
    return this.tidy()
  }

  #tidy(): Promise<void> {
    // A copy that is dropped meanwhile is still on the list that is being stored, so it stays until the next time.
    const wanted = this.#folders()
    const isWanted = (folder: string): boolean => wanted.includes(folder) || this.#folders().includes(folder)
    const dispose = (dir: string): Promise<void> =>
      basename(dir) === this.#retired ? this.spares.keep(dir) : deleteFolder(dir)
    const sweep = (): Promise<void> => sweepCopies(this.#peer.settings.home, this.#folder.path, isWanted, dispose)
    const sweepSpares = async (): Promise<void> => {
      if (this.#retired === undefined) await this.spares.clear()
    }
    const store = (): Promise<void> =>
      this.#store().catch((error) => {
        // The disk may be full, and then needs the room more.
        this.#retired = undefined
        throw error
      })
    return storeAndFree(store, [sweep, sweepSpares])
  }

  #folders(): string[] {
    return [...this.#inUse, ...this.#listed.map(({ folder }) => folder)]
  }

  /** Nothing is written for a channel that has never had a version. */
  async #store(keep = this.#keep): Promise<void> {
    const versions = this.#listed.map(({ record, folder, include }) => ({
      signed: spellVersion(record),
      folder,
      include,
    }))
    if (this.highest > 0) await this.#folder.store({ name: this.#name, highest: this.highest, keep, versions })
  }
}
