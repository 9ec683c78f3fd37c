import { stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { BLOCK_BYTES, blockLengths } from '../../dag/cut.js'
import type { ManifestFile } from '../../dag/manifest.js'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { WriteFailure } from '../../store/blocks/block-io.js'
import { contentStamp, noteFreshHashes } from '../../store/blocks/fresh-hashes.js'
import { createHolding, type FileLayout, type Holding, lacks } from '../../store/blocks/holding.js'
import { changedMeanwhile, ifPresent, onDisk } from '../../store/disk-error.js'
import { checkSpace } from '../../store/fetched/destination.js'
import { PartWatch } from '../../store/fetched/part-watch.js'
import { FILES_AT_ONCE, pMapDrained } from '../../store/file-batches.js'
import type { Home } from '../../store/home/home.js'
import { PartialFile } from '../../store/partial/partial-file.js'
import { readFileHeads } from '../../store/source/file-heads.js'
import { hashFiles } from '../../store/source/source.js'
import { stampOf } from '../../store/stamp.js'
import type { Content } from '../../swarm/content.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'
import { hashOf, type RepoFile, versionOf } from '../../team/catalog-entry.js'
import type { WorkerPool } from '../../worker/pool.js'
import type { OpenStore, Stored, Version } from './version.js'

export interface KeeperOptions {
  pool: WorkerPool
  home: Home
  version: Version
  store: OpenStore
  content: Content
  signal: AbortSignal
  onWarning(message: string): void
  /** So many more bytes are in the partial files. It is negative when some have been doubted. */
  onBytes?(bytes: number): void
}

interface Incoming {
  file: RepoFile
  cut: ManifestFile
  partial: PartialFile
  /** Rises whenever one of its blocks is doubted, which outdates a check that is running. */
  round: number
  /** Set once it has been checked and synced. */
  stamp?: string
}

export function mismatchOf({ tree, reader }: Version, { path }: RepoFile): TensorSwapError {
  return new TensorSwapError(
    'BAD_CHECKSUM',
    `${path} of ${tree.repo} does not have the hash that ${reader.name} gives for it`,
  )
}

/** Keeps the blocks of a provisional swarm in a store's partial files, and checks each file as it fills. */
export class Keeper {
  /** The partial files. Undefined until `open` has made them. */
  holding: Holding | undefined
  readonly #options: KeeperOptions
  readonly #provisional: Provisional
  /** By the file's index in the manifest. */
  readonly #incoming = new Map<number, Incoming>()
  /** The files whose blocks have known hashes, and can be served once they have their names. */
  readonly #served: ManifestFile[] = []
  readonly #toCheck = new Set<Incoming>()
  readonly #checks = new Set<Promise<void>>()
  readonly #outcome = Promise.withResolvers<void>()
  readonly #closed = new AbortController()
  #holdings: Holding[] = []
  #watch: PartWatch | undefined
  #leftCount = 0
  #hasWarnedOfTrust = false
  #stopKeeping: (() => void) | undefined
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

  get lackingBlocks(): number[] {
    const holding = this.holding as Holding
    return [...this.#incoming.values()].flatMap(({ cut }) => [...cut.blocks].filter((block) => lacks(holding, block)))
  }

  /** Finds what the store has already, and begins to take blocks. */
  open(): Promise<void> {
    const { store, content, pool, signal } = this.#options
    return onDisk(`write to ${store.folder}`, async () => {
      await this.#offerWhole()
      const indexes = new Map(content.manifest.files.map(({ path }, index) => [path, index]))
      for (const file of store.lacking) {
        const index = indexes.get(file.path) as number
        const cut = content.manifest.files[index]
        const spec = {
          path: store.partialPath(file),
          version: versionOf(file),
          hash: hashOf(file),
          offsets: cut.offsets,
        }
        this.#incoming.set(index, { file, cut, partial: new PartialFile(spec, pool), round: 0 })
      }
      const all = [...this.#incoming.values()]
      await pMapDrained(all, ({ partial }) => partial.make())
      const large = all.map(({ partial }) => partial).filter(({ size }) => size > BLOCK_BYTES)
      this.#watch = large.length === 0 ? undefined : new PartWatch(dirname(large[0].path))
      await this.#watch?.start(large.sort((a, b) => b.size - a.size).map(({ path }) => path))
      const resumed = await pMapDrained(all, ({ partial }) => partial.resume(signal))
      const layouts = all.map(({ file, cut: { blocks, offsets }, partial: { path } }) => ({
        file: { name: file.path, path, finalPath: store.keptPath(file), descriptor: this.#watch?.descriptorOf(path) },
        blocks,
        offsets,
      }))
      const holding = createHolding(content.model, 'unfinished', layouts)
      holding.has.fill(0)
      this.holding = holding
      this.#leftCount = all.length
      this.#provisional.events.on('written', this.#written).on('doubted', this.#doubted)
      for (const [index, incoming] of all.entries()) this.#resume(incoming, resumed[index])
      const { lengths } = content.model
      await checkSpace(
        store.folder,
        this.lackingBlocks.reduce((sum, block) => sum + lengths[block], 0),
      )
      await this.#hold(holding)
      this.#stopKeeping = this.#provisional.startKeeping()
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
    const all = [...this.#incoming.values()]
    await pool.flush(this.holding as Holding)
    await onDisk(`read ${store.folder}`, () => pMapDrained(all, (incoming) => this.#noteHashes(incoming)))
    await pMapDrained(all, ({ partial }) => partial.flush())
    const stored = await store.finish()
    const layouts = await onDisk(`read ${stored.dir}`, () =>
      pMapDrained(this.#served, async ({ path: name, blocks, offsets }) => {
        const path = join(stored.dir, name)
        return { file: { name, path, stamp: stampOf(await stat(path, { bigint: true })) }, blocks, offsets }
      }),
    )
    const earlier = this.#holdings.splice(0)
    await this.#hold(createHolding(content.model, 'whole', layouts))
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

  /** A file may have been kept hours ago, so it is read back if it has been written since. */
  async #noteHashes({ file, cut, partial, stamp: checked }: Incoming): Promise<void> {
    const path = (await ifPresent(stat(partial.path))) ? partial.path : this.#options.store.keptPath(file)
    const stats = await ifPresent(stat(path, { bigint: true }))
    const digests = this.#provisional.vouchers.digestsOf(cut.blocks)
    const isSame = stats && contentStamp(stampOf(stats)) === contentStamp(checked as string)
    if (!stats || !(isSame || (await partial.readsBack(digests, path)))) throw changedMeanwhile(file.path)
    noteFreshHashes(stampOf(stats), partial.lengths, digests)
  }

  #stopListening(): void {
    this.#provisional.events.off('written', this.#written).off('doubted', this.#doubted)
    this.#stopKeeping?.()
    this.#stopKeeping = undefined
  }

  async #hold(holding: Holding): Promise<void> {
    this.#holdings.push(holding)
    await this.#options.content.localBlocks.add(holding)
  }

  /** Files that are here already are offered to the team, and spare an early reader the origin. */
  async #offerWhole(): Promise<void> {
    const { store, content, pool, home, signal, onWarning } = this.#options
    const { manifest, model } = content
    const heads = await readFileHeads(store.whole.filter(({ name }) => manifest.file(name) !== undefined))
    const hashed = await hashFiles(heads, { hasher: pool, home, signal, onWarning })
    const layouts = hashed.flatMap(({ path: name, parts, digests }, index): FileLayout[] => {
      const cut = manifest.file(name) as ManifestFile
      const blocks = [...cut.blocks]
      const lengths = blockLengths(parts)
      const isSameCut =
        lengths.length === blocks.length && lengths.every((each, at) => each === model.lengths[blocks[at]])
      if (!isSameCut) return []
      if (this.#provisional.apply(this.#provisional.vouchers.found(blocks, digests)).length < blocks.length) return []
      this.#provisional.finishFile(name, blocks, true)
      this.#served.push(cut)
      return [{ file: { name, path: heads[index].path, stamp: heads[index].stamp }, blocks, offsets: cut.offsets }]
    })
    if (layouts.length > 0) await this.#hold(createHolding(model, 'whole', layouts))
  }

  #resume({ cut, partial }: Incoming, { leaves, digests }: { leaves: number[]; digests: Uint8Array }): void {
    const [first] = cut.blocks
    const blocks = leaves.map((leaf) => first + leaf)
    const accepted = this.#provisional.apply(this.#provisional.vouchers.resumed(blocks, digests))
    for (const block of accepted) (this.holding as Holding).has[block] = 1
    partial.add(accepted.map((block) => block - first))
    this.#options.onBytes?.(accepted.reduce((sum, block) => sum + partial.lengths[block - first], 0))
  }

  /** The blocks' places in their files, for those of the files that are still open to change. */
  #byFile(blocks: number[]): Map<Incoming, number[]> {
    const { manifest } = this.#provisional
    const byFile = new Map<Incoming, number[]>()
    for (const block of blocks) {
      const incoming = this.#incoming.get(manifest.fileIndexOf(block))
      if (incoming === undefined || incoming.stamp !== undefined) continue
      if (!byFile.has(incoming)) byFile.set(incoming, [])
      byFile.get(incoming)?.push(block - incoming.cut.blocks[0])
    }
    return byFile
  }

  readonly #written = (blocks: number[], failures: WriteFailure[]): void => {
    const { vouchers } = this.#provisional
    const { id, has } = this.holding as Holding
    const failure = failures.find(({ holdingId }) => holdingId === id)
    if (failure !== undefined) this.#outcome.reject(new TensorSwapError(failure.code, failure.message))
    for (const [incoming, all] of this.#byFile(blocks.filter((block) => has[block] && vouchers.isKnown(block)))) {
      const { cut, partial } = incoming
      const leaves = all.filter((leaf) => !partial.has(leaf))
      if (leaves.length === 0) continue
      partial.add(leaves, vouchers.digestsOf(leaves.map((leaf) => cut.blocks[leaf])))
      this.#count(partial, leaves, 1)
      this.#checkIfFull(incoming)
    }
  }

  readonly #doubted = (blocks: number[]): void => {
    // The holding may not be among the swarm's yet.
    for (const block of blocks) Atomics.store((this.holding as Holding).has, block, 0)
    for (const [incoming, all] of this.#byFile(blocks)) {
      const leaves = all.filter((leaf) => incoming.partial.has(leaf))
      if (leaves.length === 0) continue
      incoming.round++
      this.#toCheck.delete(incoming)
      incoming.partial.takeBack(leaves)
      this.#count(incoming.partial, leaves, -1)
    }
  }

  /** It is called in the middle of a delivery, which a caller's progress handler must not break. */
  #count({ lengths }: PartialFile, leaves: number[], sign: number): void {
    try {
      this.#options.onBytes?.(sign * leaves.reduce((sum, leaf) => sum + lengths[leaf], 0))
    } catch (error) {
      this.#outcome.reject(error)
    }
  }

  #checkIfFull(incoming: Incoming): void {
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

  async #check(incoming: Incoming): Promise<void> {
    const { file, cut, partial, round } = incoming
    const { store, version, onWarning } = this.#options
    const { vouchers } = this.#provisional
    const blocks = [...cut.blocks]
    const isChecked = hashOf(file) !== undefined
    const stamp = await partial.check()
    // The origin's hash is taken as the file fills, so it misses what another program writes behind it.
    const isSafe =
      stamp === undefined || (isChecked && file.size <= BLOCK_BYTES) || (await this.#watch?.isUntouched(partial.path))
    const isIntact = isSafe || (await partial.readsBack(vouchers.digestsOf(blocks)))
    await this.#provisional.settled
    if (incoming.round !== round || incoming.stamp !== undefined || this.closed.aborted) return
    if (stamp === undefined) return this.#mismatched(incoming, blocks)
    if (!isIntact) throw changedMeanwhile(file.path)
    if (!isChecked && !this.#hasWarnedOfTrust && this.#provisional.hasMetOthers && vouchers.restsOnOthers(blocks)) {
      this.#hasWarnedOfTrust = true
      const problem = `${version.reader.name} gives no checksum for ${file.path} of ${version.tree.repo}`
      onWarning(
        `${problem}, so the parts of such files that other members of the team have read are taken on their word`,
      )
    }
    incoming.stamp = stamp
    this.#provisional.finishFile(file.path, blocks, isChecked)
    await store.keep(file, vouchers.digestsOf(blocks))
    await partial.kept()
    this.#served.push(cut)
    if (--this.#leftCount === 0) this.#outcome.resolve()
  }

  async #mismatched({ file, partial }: Incoming, blocks: number[]): Promise<void> {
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
