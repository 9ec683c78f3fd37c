// The publisher's one pass over a new version. docs/internals/updates.md describes it.
import { type BaseIndex, type BaseLeaf, baseLeavesOf, indexBase } from '../../codec/block-map.js'
import { BLOCK_BYTES, blockLengths, DIGEST_BYTES, partsOf } from '../../dag/cut.js'
import { throwIfAborted } from '../../errors.js'
import { inSlices } from '../../slices.js'
import { batches } from '../../store/blocks/block-io.js'
import { EMPTY_DELTA_BYTES, type PassJob, type PassResult } from '../../store/blocks/block-pass.js'
import { digestOf } from '../../store/blocks/hasher.js'
import type { HeldFile } from '../../store/blocks/holding.js'
import type { FileHead } from '../../store/source/file-heads.js'
import type { HashedSource, KnownHashes } from '../../store/source/source.js'
import type { PassListener, PassStart } from './pass-listener.js'

/** Enough blocks for the widest hash kernel, and few enough that a thread's lanes do not wait long behind them. */
const JOB_BYTES = 16 * BLOCK_BYTES

export interface PassPool {
  readonly maxThreads: number
  passBlocks(job: PassJob): Promise<PassResult>
}

/** The previous version, and who wants the deltas against it. */
export interface Comparison {
  base: HashedSource
  listener: PassListener
}

export interface FileOptions {
  /** The file of the version's folder that is to get the bytes, unless they are read from there. */
  copyTo?: string | undefined
  /** Resolves once the file has been written up to there. */
  whenWritten?(end: number): Promise<void>
  onPassed(bytes: number): void
}

/** Gives a version's blocks to the worker threads as they are written, a bounded number at a time. */
export class VersionPass {
  /** The hashes of the files that have been added. They are complete once `finish` has resolved. */
  readonly hashes: KnownHashes = new Map()
  readonly #pool: PassPool
  readonly #signal: AbortSignal
  /** These never reject. */
  readonly #running = new Set<Promise<void>>()
  readonly #failures: unknown[] = []
  readonly #compare: (files: PassStart['files']) => Comparison | undefined
  #comparison: (Comparison & { index: BaseIndex; files: Map<string, HeldFile> }) | undefined
  #last: Promise<void> | undefined

  constructor(pool: PassPool, compare: (files: PassStart['files']) => Comparison | undefined, signal: AbortSignal) {
    this.#pool = pool
    this.#compare = compare
    this.#signal = signal
  }

  get listener(): PassListener | undefined {
    return this.#comparison?.listener
  }

  async begin(all: PassStart['files']): Promise<void> {
    const comparison = this.#compare(all.map(({ name, size }) => ({ name, size })))
    if (comparison === undefined) return
    const { manifest, layouts } = comparison.base
    const files = new Map(layouts.map(({ file }) => [file.name, file]))
    this.#comparison = { ...comparison, files, index: await inSlices(indexBase(manifest)) }
  }

  /** Resolves once the file's last blocks are under way, so the threads do not idle between two files. */
  async add({ name, path, size, header }: FileHead, { copyTo, whenWritten, onPassed }: FileOptions): Promise<void> {
    const lengths = blockLengths(partsOf(size, header))
    const digests = new Uint8Array(lengths.length * DIGEST_BYTES)
    this.hashes.set(name, { lengths, digests })
    const index = this.#comparison?.index
    const leaves = index && header ? await inSlices(baseLeavesOf(name, header, index)) : []
    let next = 0
    for (const [first, end, bytes] of batches(lengths, JOB_BYTES)) {
      const offset = next
      next += bytes
      await whenWritten?.(next)
      await this.#whenFewerThan(2 * this.#pool.maxThreads)
      const some = Array.from({ length: end - first }, (_, at) => leaves[first + at])
      const job = { name, path, offset, lengths: lengths.slice(first, end), copyTo, bases: this.#placesOf(some) }
      this.#start(job, async (result) => {
        const baseBlocks = Int32Array.from(some, (leaf) => leaf?.block ?? -1)
        this.#fillUnchanged(result, baseBlocks)
        digests.set(result.digests, first * DIGEST_BYTES)
        await this.listener?.blocks({ ...result, file: name, size, offset, lengths: job.lengths, baseBlocks })
        onPassed(bytes)
      })
    }
  }

  finish(): Promise<void> {
    return this.#whenFewerThan(1)
  }

  /** Resolves once no thread touches the files any more, whatever has failed. */
  async settled(): Promise<void> {
    await Promise.all(this.#running)
  }

  #placesOf(leaves: (BaseLeaf | undefined)[]): PassJob['bases'] {
    if (!this.#comparison?.listener.wantsDeltas) return []
    const { files } = this.#comparison
    return leaves.map(
      (leaf) =>
        leaf && { file: files.get(leaf.path) as HeldFile, offset: leaf.offset, elementBytes: leaf.elementBytes },
    )
  }

  #fillUnchanged({ digests, deltaLengths }: PassResult, baseBlocks: Int32Array): void {
    const known = this.#comparison?.base.manifest.digests
    if (known === undefined) return
    for (const [at, length] of deltaLengths.entries())
      if (length === EMPTY_DELTA_BYTES) digests.set(digestOf(known, baseBlocks[at]), at * DIGEST_BYTES)
  }

  /** Jobs run side by side, and their results are used in order. */
  #start(job: PassJob, use: (result: PassResult) => Promise<void>): void {
    const earlier = this.#last
    const running: Promise<void> = this.#pool
      .passBlocks(job)
      .finally(() => earlier)
      .then((result) => (this.#failures.length > 0 ? undefined : use(result)))
      .catch((error) => void this.#failures.push(error))
      .finally(() => this.#running.delete(running))
    this.#running.add(running)
    this.#last = running
  }

  async #whenFewerThan(jobs: number): Promise<void> {
    while (this.#running.size >= jobs) await Promise.race(this.#running)
    if (this.#failures.length > 0) throw this.#failures[0]
    throwIfAborted(this.#signal)
  }
}
