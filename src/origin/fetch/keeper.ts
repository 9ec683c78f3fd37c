import { dirname } from 'node:path'
import { BLOCK_BYTES } from '../../dag/cut.js'
import type { ManifestFile } from '../../dag/manifest.js'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { WriteFailure } from '../../store/blocks/block-io.js'
import { createHolding, type Holding } from '../../store/blocks/holding.js'
import { onDisk } from '../../store/disk-error.js'
import { checkSpace } from '../../store/fetched/destination.js'
import { PartWatch } from '../../store/fetched/part-watch.js'
import { FILES_AT_ONCE, pMapDrained } from '../../store/file-batches.js'
import type { Home } from '../../store/home/home.js'
import type { Content } from '../../swarm/content.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'
import type { WorkerPool } from '../../worker/pool.js'
import { IncomingFile, mismatchOf } from './incoming-file.js'
import type { OpenStore, ReadableTree, Stored } from './version.js'
import { layoutsIn, vouchForWhole } from './whole-files.js'

export interface KeeperOptions {
  pool: WorkerPool
  home: Home
  version: ReadableTree
  store: OpenStore
  content: Content
  signal: AbortSignal
  onWarning(message: string): void
  /** So many more bytes are in the partial files. It is negative when some have been doubted. */
  onBytes?(bytes: number): void
}

/** Keeps the blocks of a provisional swarm in a store's partial files, and has each file checked when it is full. */
export class Keeper {
  /** The partial files. Undefined until `open` has made them. */
  holding: Holding | undefined
  readonly #options: KeeperOptions
  readonly #provisional: Provisional
  /** By path. */
  readonly #incoming = new Map<string, IncomingFile>()
  /** The paths of the files that are right, and whose blocks have known hashes. */
  readonly #right: string[] = []
  readonly #toCheck = new Set<IncomingFile>()
  readonly #checks = new Set<Promise<void>>()
  readonly #outcome = Promise.withResolvers<void>()
  readonly #closed = new AbortController()
  readonly #holdings: Holding[] = []
  #watch: PartWatch | undefined
  #leftCount = 0
  #hasWarnedOfTrust = false
  #closing: Promise<void> | undefined

  constructor(options: KeeperOptions) {
    this.#options = options
    this.#provisional = options.content.provisional as Provisional
    this.#outcome.promise.catch(() => {})
  }

  /** Resolves once every lacking file has been kept, and rejects if one cannot be. */
  get allKept(): Promise<void> {
    return this.#outcome.promise
  }

  get closed(): AbortSignal {
    return this.#closed.signal
  }

  /** A block that a worker has written counts as lacking until this thread has heard of it, which it may never do. */
  get lackingBlocks(): number[] {
    return [...this.#incoming.values()].flatMap(({ blocks, partial }) => blocks.filter((_, leaf) => !partial.has(leaf)))
  }

  /** Finds what the store has already, and begins to take blocks. */
  open(): Promise<void> {
    const { store, content, pool, home, signal, onWarning } = this.#options
    const provisional = this.#provisional
    return onDisk(`write to ${store.folder}`, async () => {
      const whole = await vouchForWhole(provisional, store.whole, { hasher: pool, home, signal, onWarning })
      for (const { file } of whole) this.#right.push(file.name)
      if (whole.length > 0) await this.#hold(createHolding(content.model, 'whole', whole))

      const all = store.lacking.map((file) => new IncomingFile(file, provisional, store, pool))
      for (const incoming of all) this.#incoming.set(incoming.file.path, incoming)
      this.#leftCount = all.length
      const holding = await this.#makePartials(all)
      const resumed = await pMapDrained(all, (incoming) => incoming.resume(signal))
      this.holding = holding
      provisional.events.on('written', this.#written).on('doubted', this.#doubted)
      const found = resumed.flatMap((accept) => accept())
      for (const block of found) holding.has[block] = 1
      this.#count(found, 1)
      await checkSpace(store.folder, this.#bytesOf(this.lackingBlocks))
      await this.#hold(holding)
      provisional.addKeeper(this)
      if (all.length === 0) this.#outcome.resolve()
      for (const incoming of all) this.#checkIfFull(incoming)
    })
  }

  /** Resolves once every file that is full has been checked. */
  async settle(): Promise<void> {
    while (this.#checks.size > 0) await Promise.all(this.#checks)
  }

  /** Call it once `allKept` has resolved. It gives the files their names, and serves them from there until `close`. */
  async finish(): Promise<Stored> {
    const { store, content, pool } = this.#options
    await pool.flush(this.holding as Holding)
    await onDisk(`read ${store.folder}`, () => pMapDrained(this.#incoming.values(), (each) => each.noteHashes()))
    const stored = await store.finish()
    const files = this.#right.map((path) => content.manifest.file(path) as ManifestFile)
    const named = createHolding(content.model, 'whole', await layoutsIn(stored.dir, files))
    const earlier = this.#holdings.splice(0)
    await this.#hold(named)
    await Promise.all(earlier.map((holding) => content.localBlocks.remove(holding)))
    await this.#watch?.close()
    this.#incoming.clear()
    this.#stopListening()
    return stored
  }

  /** The partial files stay, for a later fetch to resume. It closes the store too. */
  close(): Promise<void> {
    const { store, content } = this.#options
    this.#closing ??= (async () => {
      this.#closed.abort()
      this.#toCheck.clear()
      this.#stopListening()
      await Promise.allSettled(this.#holdings.splice(0).map((holding) => content.localBlocks.remove(holding)))
      const partials = [...this.#incoming.values()].map(({ partial }) => partial)
      for (const partial of partials) partial.stopHashing()
      await this.settle()
      await this.#watch?.close()
      await onDisk(`write to ${store.folder}`, () =>
        pMapDrained(partials, (partial) => partial.close()).finally(() => store.close()),
      )
    })()
    return this.#closing
  }

  #stopListening(): void {
    this.#provisional.events.off('written', this.#written).off('doubted', this.#doubted)
    this.#provisional.removeKeeper(this)
  }

  async #hold(holding: Holding): Promise<void> {
    this.#holdings.push(holding)
    await this.#options.content.localBlocks.add(holding)
  }

  /** Returns a holding that has none of their blocks yet. */
  async #makePartials(all: IncomingFile[]): Promise<Holding> {
    const { store, content } = this.#options
    await pMapDrained(all, ({ partial }) => partial.make())
    const large = all.map(({ partial }) => partial).filter(({ size }) => size > BLOCK_BYTES)
    this.#watch = large.length === 0 ? undefined : new PartWatch(dirname(large[0].path))
    await this.#watch?.start(large.sort((a, b) => b.size - a.size).map(({ path }) => path))
    const layouts = all.map(({ file, cut: { blocks, offsets }, partial: { path } }) => ({
      file: { name: file.path, path, finalPath: store.keptPath(file), descriptor: this.#watch?.descriptorOf(path) },
      blocks,
      offsets,
    }))
    const holding = createHolding(content.model, 'unfinished', layouts)
    holding.has.fill(0)
    return holding
  }

  /** Sorts blocks by their files, of those that are still open to change. */
  #byFile(blocks: number[]): Map<IncomingFile, number[]> {
    const { manifest } = this.#provisional
    const byFile = new Map<IncomingFile, number[]>()
    for (const block of blocks) {
      const incoming = this.#incoming.get(manifest.files[manifest.fileIndexOf(block)].path)
      if (incoming === undefined || incoming.isKept) continue
      if (!byFile.has(incoming)) byFile.set(incoming, [])
      byFile.get(incoming)?.push(block)
    }
    return byFile
  }

  readonly #written = (blocks: number[], failures: WriteFailure[]): void => {
    const { vouchers } = this.#provisional
    const { id, has } = this.holding as Holding
    const failure = failures.find(({ holdingId }) => holdingId === id)
    if (failure !== undefined) this.#outcome.reject(new TensorSwapError(failure.code, failure.message))
    for (const [incoming, ofFile] of this.#byFile(blocks.filter((block) => has[block] && vouchers.isKnown(block)))) {
      const added = incoming.add(ofFile)
      if (added.length === 0) continue
      this.#count(added, 1)
      this.#checkIfFull(incoming)
    }
  }

  readonly #doubted = (blocks: number[]): void => {
    // The holding may not be among the swarm's yet.
    for (const block of blocks) Atomics.store((this.holding as Holding).has, block, 0)
    for (const [incoming, ofFile] of this.#byFile(blocks)) {
      this.#count(incoming.takeBack(ofFile), -1)
      if (!incoming.partial.isFull) this.#toCheck.delete(incoming)
    }
  }

  #bytesOf(blocks: number[]): number {
    return blocks.reduce((sum, block) => sum + this.#provisional.manifest.lengths[block], 0)
  }

  /** It is called in the middle of a delivery, which a caller's progress handler must not break. */
  #count(blocks: number[], sign: number): void {
    try {
      if (blocks.length > 0) this.#options.onBytes?.(sign * this.#bytesOf(blocks))
    } catch (error) {
      this.#outcome.reject(error)
    }
  }

  #checkIfFull(incoming: IncomingFile): void {
    if (incoming.partial.isFull) this.#toCheck.add(incoming)
    this.#startChecks()
  }

  #startChecks(): void {
    for (const incoming of this.#toCheck) {
      if (this.#checks.size >= FILES_AT_ONCE) return
      this.#toCheck.delete(incoming)
      const check = onDisk(`write to ${this.#options.store.folder}`, () => this.#check(incoming))
        .catch((error) => this.#outcome.reject(asTensorSwapError(error)))
        .finally(() => {
          this.#checks.delete(check)
          this.#startChecks()
        })
      this.#checks.add(check)
    }
  }

  async #check(incoming: IncomingFile): Promise<void> {
    const { version, onWarning } = this.#options
    const outcome = await incoming.check(this.#watch, this.closed)
    if (outcome === 'mismatched') await this.#mismatched(incoming)
    if (outcome !== 'kept') return
    if (!this.#hasWarnedOfTrust && incoming.isTakenOnTrust) {
      this.#hasWarnedOfTrust = true
      const problem = `${version.reader.name} gives no checksum for files of ${version.tree.repo}`
      onWarning(`${problem}, so the parts that other members of the team have read are taken on their word`)
    }
    this.#right.push(incoming.file.path)
    if (--this.#leftCount === 0) this.#outcome.resolve()
  }

  async #mismatched({ file, partial, blocks }: IncomingFile): Promise<void> {
    const { version, onWarning } = this.#options
    const { vouchers } = this.#provisional
    const error = mismatchOf(version, file)
    const doubted = vouchers.mismatched(blocks)
    if (doubted.length > 0) {
      onWarning(`${error.message}, so the parts that this fetch has not read from there itself are fetched again`)
      return this.#provisional.doubt(doubted)
    }
    this.#outcome.reject(error)
    this.#provisional.doubt(vouchers.forget(blocks))
    await partial.remove()
  }
}
