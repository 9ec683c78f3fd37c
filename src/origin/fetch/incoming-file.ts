import { stat } from 'node:fs/promises'
import { BLOCK_BYTES } from '../../dag/cut.js'
import type { ManifestFile } from '../../dag/manifest.js'
import { TensorSwapError } from '../../errors.js'
import { contentStamp, noteFreshHashes } from '../../store/blocks/fresh-hashes.js'
import { changedMeanwhile, ifPresent } from '../../store/disk-error.js'
import type { PartWatch } from '../../store/fetched/part-watch.js'
import { PartialFile, type PartialThreads } from '../../store/partial/partial-file.js'
import { stampOf } from '../../store/stamp.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'
import { hashOf, type RepoFile, versionOf } from '../../team/catalog-entry.js'
import type { OpenStore, ReadableTree } from './version.js'

export function mismatchOf({ tree, reader }: ReadableTree, { path }: RepoFile): TensorSwapError {
  const message = `${path} of ${tree.repo} does not have the hash that ${reader.name} gives for it`
  return new TensorSwapError('BAD_CHECKSUM', message)
}

/** One file of a provisional swarm, on its way from an empty partial file to its place in the store. */
export class IncomingFile {
  readonly file: RepoFile
  readonly cut: ManifestFile
  readonly partial: PartialFile
  readonly #provisional: Provisional
  readonly #store: OpenStore
  /** Rises whenever one of its blocks is doubted, which outdates a check that is running. */
  #round = 0
  /** Set once it has been checked and synced. */
  #stamp: string | undefined

  constructor(file: RepoFile, provisional: Provisional, store: OpenStore, threads: PartialThreads) {
    const cut = provisional.manifest.file(file.path) as ManifestFile
    const spec = { path: store.partialPath(file), version: versionOf(file), hash: hashOf(file), offsets: cut.offsets }
    this.file = file
    this.cut = cut
    this.partial = new PartialFile(spec, threads)
    this.#provisional = provisional
    this.#store = store
  }

  get isKept(): boolean {
    return this.#stamp !== undefined
  }

  get blocks(): number[] {
    return [...this.cut.blocks]
  }

  /** Whether the origin has no hash for it, and some of it has only another member's word. */
  get isTakenOnTrust(): boolean {
    const { hasMetOthers, vouchers } = this.#provisional
    return hashOf(this.file) === undefined && hasMetOthers && vouchers.restsOnOthers(this.blocks)
  }

  /** Hashes what an earlier run has left. The call that it gives takes those blocks whose hashes nothing here contradicts. */
  async resume(signal: AbortSignal): Promise<() => number[]> {
    const { leaves, digests } = await this.partial.resume(signal)
    return () => {
      const blocks = leaves.map((leaf) => this.cut.blocks[leaf])
      const accepted = this.#provisional.apply(this.#provisional.vouchers.resumed(blocks, digests))
      this.partial.add(this.#leavesOf(accepted))
      return accepted
    }
  }

  /** These blocks of it have been written. Returns those that it lacked. */
  add(written: number[]): number[] {
    const blocks = written.filter((block) => !this.partial.has(block - this.cut.blocks[0]))
    if (blocks.length > 0) this.partial.add(this.#leavesOf(blocks), this.#provisional.vouchers.digestsOf(blocks))
    return blocks
  }

  /** These blocks of it may be wrong. Returns those that it had. */
  takeBack(doubted: number[]): number[] {
    const blocks = doubted.filter((block) => this.partial.has(block - this.cut.blocks[0]))
    if (blocks.length === 0) return blocks
    this.#round++
    this.partial.takeBack(this.#leavesOf(blocks))
    return blocks
  }

  /** Call it when the partial file is full. If the file is right, this hands it to the store. */
  async check(watch: PartWatch | undefined, closed: AbortSignal): Promise<'kept' | 'mismatched' | 'outdated'> {
    const { file, partial, blocks } = this
    const [round, isChecked] = [this.#round, hashOf(file) !== undefined]
    const digests = this.#provisional.vouchers.digestsOf(blocks)
    const stamp = await partial.check()
    // The origin's hash is taken as a large file fills, so it misses what another program writes behind it.
    const isSafe = !stamp || (isChecked && file.size <= BLOCK_BYTES) || (await watch?.isUntouched(partial.path))
    const isIntact = isSafe || (await partial.readsBack(digests))
    await this.#provisional.settled
    if (this.#round !== round || this.isKept || closed.aborted) return 'outdated'
    if (stamp === undefined) return 'mismatched'
    if (!isIntact) throw changedMeanwhile(file.path)
    this.#stamp = stamp
    this.#provisional.finishFile(file.path, blocks, isChecked)
    await this.#store.keep(file, digests)
    await partial.kept()
    return 'kept'
  }

  /** Spares the share or save that follows a pass. The file may have been kept hours ago, and written to since. */
  async noteHashes(): Promise<void> {
    const { file, partial, cut } = this
    await partial.flush()
    const path = (await ifPresent(stat(partial.path))) ? partial.path : this.#store.keptPath(file)
    const stats = await ifPresent(stat(path, { bigint: true }))
    const digests = this.#provisional.vouchers.digestsOf(cut.blocks)
    const isSame = stats && contentStamp(stampOf(stats)) === contentStamp(this.#stamp as string)
    if (!stats || !(isSame || (await partial.readsBack(digests, path)))) throw changedMeanwhile(file.path)
    noteFreshHashes(stampOf(stats), partial.lengths, digests)
  }

  #leavesOf(blocks: number[]): number[] {
    return blocks.map((block) => block - this.cut.blocks[0])
  }
}
