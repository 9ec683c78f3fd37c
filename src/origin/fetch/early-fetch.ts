// What goes on behind an early model: the blocks that its calls ask for are kept, until they make the whole model.
import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError, messageOf, TensorSwapError } from '../../errors.js'
import { BASIS } from '../../exchange/origin/vouchers.js'
import { LEVELS } from '../../exchange/rank.js'
import type { Holding } from '../../store/blocks/holding.js'
import { spelledPaths } from '../../store/paths.js'
import { hashOf, type RepoFile } from '../../team/catalog-entry.js'
import { type Downloaded, type DownloadOptions, download, type FetchingPeer, fillHolding } from './download.js'
import { Keeper } from './keeper.js'
import type { Membership } from './membership.js'
import { lackingIn, needOf } from './need.js'
import type { OpenStore, Stored, Version } from './version.js'

/** How often an idle fetch looks for another that waits for the store, and how often one without the store tries for it. */
const LOOK_AT_LOCK_MS = 1000

export interface EarlyFetchOptions extends Pick<DownloadOptions, 'onWarning' | 'isSupplied'> {
  peer: FetchingPeer
  version: Version
  membership: Membership
  /** All the picked files are here and have been checked. */
  onStored(stored: Stored): Promise<void>
  /** Bytes that a caller has been given may be wrong. */
  onSpoiled(error: TensorSwapError): void
}

/**
 * The store is opened at the first read. An early model may stay open for hours, so it never waits for the store's lock,
 * and gives that up when it is idle and another fetch waits. Without the store its blocks are only handed over.
 */
export class EarlyFetch {
  /** Set if bytes that were handed over may be wrong. */
  spoiled: TensorSwapError | undefined
  readonly #options: EarlyFetchOptions
  readonly #closed = new AbortController()
  #keeper: Keeper | undefined
  /** Gives back the room that was reserved for the keeper's files. */
  #release: (() => void) | undefined
  /** The changes of `#keeper`, one after another. */
  #work: Promise<unknown> = Promise.resolve()
  #timer: NodeJS.Timeout | undefined
  #triedAt = Number.NEGATIVE_INFINITY
  /** Set once there is no point in trying for the store again. */
  #isDone = false
  /** Why the store was given up, if it was. */
  #failure: TensorSwapError | undefined

  constructor(options: EarlyFetchOptions) {
    this.#options = options
    options.membership.provisional.events.on('demand', this.#demanded).on('doubted', this.#doubted)
    const { misled } = options.membership
    misled.addEventListener('abort', () => this.#spoil(misled.reason))
  }

  /** Fetches all the rest, as a model that is not early would. */
  async download(options: Pick<DownloadOptions, 'signal' | 'saveTo' | 'onProgress'>): Promise<Downloaded> {
    const { peer, version, onWarning, isSupplied } = this.#options
    await this.#inTurn(() => this.#letGo())
    return download(peer, version, { ...options, onWarning, isSupplied })
  }

  /** Fetches all the rest behind the reads, and resolves once every file has been checked. It waits for the store. */
  async keepAll(signal: AbortSignal): Promise<void> {
    while (!this.#isDone) {
      this.#demanded()
      await this.#work
      const keeper = this.#keeper
      if (this.#isDone) break
      if (keeper?.holding === undefined) await sleep(LOOK_AT_LOCK_MS, undefined, { signal })
      else {
        await this.#fetchAll(keeper, AbortSignal.any([signal, keeper.closed])).catch((error) => {
          // The store has been given up, for another fetch or for a failure that is thrown below.
          if (!keeper.closed.aborted) throw error
        })
      }
    }
    await this.#work
    if (this.spoiled ?? this.#failure) throw this.spoiled ?? this.#failure
  }

  /** It first checks the files that are full, since a caller must learn if they were wrong. */
  async close(): Promise<void> {
    const { membership, version } = this.#options
    await this.#inTurn(() => membership.provisional.checksEnded())
    // If that was the last file, it is given its name now.
    await this.#inTurn(() => this.#letGo())
    this.#closed.abort()
    this.#warnOfUnchecked()
    membership.provisional.events.off('demand', this.#demanded).off('doubted', this.#doubted)
    await membership.leave()
    version.reader.close()
  }

  #inTurn(action: () => Promise<unknown>): Promise<unknown> {
    this.#work = this.#work.then(action).catch((error) => {
      if (!this.#closed.signal.aborted) this.#failed(asTensorSwapError(error))
    })
    return this.#work
  }

  readonly #demanded = (): void => {
    const now = performance.now()
    if (this.#isDone || this.#keeper !== undefined || now - this.#triedAt < LOOK_AT_LOCK_MS) return
    this.#triedAt = now
    const { membership } = this.#options
    void membership.provisional.pausedFor(this.#inTurn(() => this.#takeStore().finally(() => membership.announce())))
  }

  readonly #doubted = (blocks: number[]): void => {
    const { membership, version } = this.#options
    const { manifest, handedOver } = membership.provisional
    const block = blocks.find((each) => handedOver[each])
    if (block === undefined) return
    const { path } = manifest.files[manifest.fileIndexOf(block)]
    const problem = `bytes of ${path} of ${version.tree.repo} that were read early may be wrong`
    const cause = `the file has failed the hash that ${version.reader.name} gives for it, or members disagree about it`
    this.#spoil(new TensorSwapError('BAD_CHECKSUM', `${problem}: ${cause}; discard what was read, and load it again`))
  }

  #spoil(error: TensorSwapError): void {
    this.spoiled ??= error
    this.#options.onSpoiled(this.spoiled)
  }

  /** A caller that has read all of a file expects it to have been checked, which takes a copy on the disk. */
  #warnOfUnchecked(): void {
    const { membership, version, onWarning } = this.#options
    const { manifest, handedOver, vouchers } = membership.provisional
    const isUnchecked = (file: RepoFile): boolean => {
      const blocks = [...(manifest.file(file.path)?.blocks ?? [])].filter((block) => !manifest.heldLeaf(block))
      const isUnseen = (block: number): boolean => handedOver[block] === 1 && vouchers.basisOf(block) !== BASIS.checked
      return hashOf(file) !== undefined && blocks.length > 0 && blocks.every(isUnseen)
    }
    const paths = this.#isDone || this.spoiled ? [] : version.picked.filter(isUnchecked).map(({ path }) => path)
    if (paths.length === 0) return
    const problem = `what was read of ${spelledPaths(paths)} has not been checked against the hashes of ${version.reader.name}`
    onWarning(
      `${problem}, since another fetch was writing the files of ${version.tree.repo}; a daemon would share one fetch`,
    )
  }

  async #takeStore(): Promise<void> {
    const { peer, version, membership, onWarning } = this.#options
    const { signal } = this.#closed
    if (this.#keeper !== undefined || this.#isDone || signal.aborted) return
    const store = await version.store.open({ signal, mayWait: false })
    if (store === undefined) return
    const { content } = membership
    const keeper = new Keeper({ pool: peer.pool, home: peer.settings.home, version, store, content, signal, onWarning })
    this.#keeper = keeper
    this.#release = await peer.settings.home.reserve(needOf(version, lackingIn(store), signal))
    await keeper.open()
    await membership.provisional.writeHeads(keeper.holding as Holding)
    // Such an origin sends a file from its start for every read, so each is better read once, and whole.
    // A failure that matters to a caller fails that caller's own demand too.
    if (version.reader.ignoresRanges) this.#fetchAll(keeper, keeper.closed).catch(() => {})
    keeper.allKept.then(
      () => this.#inTurn(async () => this.#keeper === keeper && this.#finish(keeper)),
      (error) => this.#inTurn(() => Promise.reject(error)),
    )
    this.#timer = setInterval(() => this.#inTurn(() => this.#yieldIfAwaited(store)), LOOK_AT_LOCK_MS).unref()
  }

  #fetchAll(keeper: Keeper, signal: AbortSignal): Promise<void> {
    const holding = keeper.holding as Holding
    const wanted = { holding, isHeldBack: true, priority: LEVELS.low, lacking: () => keeper.lackingBlocks }
    const events = { payload: { fetchedBytes: 0, peerBytes: 0 }, until: keeper.allKept, signal }
    return fillHolding(this.#options.membership, wanted, events)
  }

  async #finish(keeper: Keeper): Promise<void> {
    this.#isDone = true
    clearInterval(this.#timer)
    await this.#options.onStored(await keeper.finish().finally(this.#release))
  }

  async #yieldIfAwaited({ lock }: OpenStore): Promise<void> {
    if (this.#isDone || this.#keeper === undefined || !(await lock?.isAwaited())) return
    if (this.#options.membership.content.fetcher.scheduler.demands.size > 0) return
    await this.#letGo()
    this.#triedAt = performance.now()
  }

  async #letGo(): Promise<void> {
    const keeper = this.#keeper
    this.#keeper = undefined
    clearInterval(this.#timer)
    await keeper?.close().finally(this.#release)
  }

  /** A store that is full, read-only or broken does not stop the reads. */
  #failed(error: TensorSwapError): void {
    const { version, onWarning } = this.#options
    this.#isDone = true
    this.#failure ??= error
    if (this.spoiled === undefined)
      onWarning(
        `${messageOf(error)}; what is read of ${version.tree.repo} is not kept, and not checked against its hashes`,
      )
    if (this.#keeper !== undefined) void this.#inTurn(() => this.#letGo())
  }
}
