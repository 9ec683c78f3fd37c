import { constants } from 'node:fs'
import { lstat, open, rm, stat } from 'node:fs/promises'
import { BLOCK_BYTES, DIGEST_BYTES } from '../../dag/cut.js'
import type { FileHash } from '../../kernels/file-hash.js'
import { EarlySync } from '../blocks/early-sync.js'
import { digestOf, type Hasher, hashRange } from '../blocks/hasher.js'
import { ifPresent } from '../disk-error.js'
import { stampOf } from '../stamp.js'
import { BlockJournal } from './block-journal.js'
import { type HashingThread, HashPass } from './hash-pass.js'

export interface PartialSpec {
  path: string
  /** What the origin calls the file's contents. Nothing that was written for another version is resumed. */
  version: string
  /** The origin's hash of the whole file, if it has one. */
  hash: FileHash | undefined
  /** Where each of the file's blocks starts, and then its size. */
  offsets: Float64Array
}

export interface PartialThreads extends Hasher {
  hashingThread(): HashingThread
}

/** Makes an empty file, or keeps the one that an earlier run has left. Returns its size. */
export async function makePartial(path: string, maxBytes: number): Promise<number> {
  const stats = await ifPresent(lstat(path))
  // A file with a second name, as a hard-linked snapshot gives it, is not ours alone to write into.
  const isResumed = stats?.isFile() === true && stats.nlink === 1 && stats.size <= maxBytes
  if (isResumed) return stats.size
  if (stats !== undefined) await rm(path, { recursive: true })
  await (await open(path, constants.O_WRONLY | constants.O_CREAT | constants.O_NOFOLLOW)).close()
  return 0
}

/** Syncs a file, and returns its stamp. */
export async function syncPartial(path: string): Promise<string> {
  const handle = await open(path, 'r+')
  try {
    await handle.sync()
    return stampOf(await handle.stat({ bigint: true }))
  } finally {
    await handle.close()
  }
}

/** A file on its way from an origin, which worker threads fill in any order. A leaf is a block's place in the file. */
export class PartialFile {
  readonly path: string
  readonly size: number
  readonly lengths: Uint32Array
  readonly #spec: PartialSpec
  readonly #threads: PartialThreads
  /** A small file is fetched again, which costs less than a journal. */
  readonly #journal: BlockJournal | undefined
  readonly #has: Uint8Array
  readonly #earlySync = new EarlySync()
  /** Undefined until it has been made. */
  #sizeAtOpen: number | undefined
  #firstGap = 0
  #lackingBytes: number
  #pass: HashPass | undefined

  constructor(spec: PartialSpec, threads: PartialThreads) {
    const { path, offsets, version } = spec
    this.path = path
    this.size = offsets[offsets.length - 1]
    this.lengths = new Uint32Array(offsets.length - 1).map((_, leaf) => offsets[leaf + 1] - offsets[leaf])
    this.#spec = spec
    this.#lackingBytes = this.size
    this.#threads = threads
    this.#journal = this.size > BLOCK_BYTES ? new BlockJournal(path, version) : undefined
    this.#has = new Uint8Array(this.lengths.length)
    this.#restartPass()
  }

  get isFull(): boolean {
    return this.#firstGap === this.#has.length
  }

  has(leaf: number): boolean {
    return this.#has[leaf] === 1
  }

  async make(): Promise<void> {
    this.#sizeAtOpen = await makePartial(this.path, this.size)
  }

  /** Call it after `make`. It returns the blocks that an earlier run has left, which count once they are `add`ed. */
  async resume(signal: AbortSignal): Promise<{ leaves: number[]; digests: Uint8Array }> {
    const { offsets } = this.#spec
    const sizeAtOpen = this.#sizeAtOpen ?? 0
    const noted = sizeAtOpen === 0 ? undefined : await this.#journal?.read()
    const leaves: number[] = []
    const found: Uint8Array[] = []
    for (let first = 0, end = 0; first < this.lengths.length; first = ++end) {
      while (end < this.lengths.length && noted?.has(end)) end++
      if (end === first) continue
      const options = { hasher: this.#threads, signal }
      const digests = await hashRange(this.path, offsets[first], this.lengths.subarray(first, end), options)
      for (let leaf = first; leaf < end; leaf++) {
        const digest = digestOf(digests, leaf - first)
        // A block past the file's end, and one that was taken back, both have a hash of zeros.
        if (offsets[leaf + 1] > sizeAtOpen || !noted?.get(leaf)?.equals(digest)) continue
        leaves.push(leaf)
        found.push(digest)
      }
    }
    const digests = Buffer.concat(found)
    await this.#journal?.start(leaves, digests)
    return { leaves, digests }
  }

  /** These blocks have been written, and have these hashes. Resumed ones are in the journal already, and need none. */
  add(leaves: number[], digests?: Uint8Array): void {
    for (const leaf of leaves) {
      if (!this.has(leaf)) this.#lackingBytes -= this.lengths[leaf]
      this.#has[leaf] = 1
      if (digests !== undefined) this.#earlySync.wrote(this.path, this.lengths[leaf], this.#lackingBytes)
    }
    if (digests !== undefined) this.#journal?.add(leaves, digests)
    while (this.#has[this.#firstGap] === 1) this.#firstGap++
    this.#pass?.filledTo(this.#spec.offsets[this.#firstGap])
  }

  /** These blocks may be wrong, and will be written again. */
  takeBack(leaves: number[]): void {
    for (const leaf of leaves) {
      if (this.has(leaf)) this.#lackingBytes += this.lengths[leaf]
      this.#has[leaf] = 0
    }
    this.#journal?.add(leaves, new Uint8Array(leaves.length * DIGEST_BYTES))
    const firstGap = leaves.reduce((least, leaf) => Math.min(least, leaf), this.#firstGap)
    if (firstGap < this.#firstGap) this.#restartPass()
    this.#firstGap = firstGap
  }

  /** Call it when the file is full. It syncs the file, and gives its stamp unless it fails the origin's hash. */
  async check(): Promise<string | undefined> {
    const [isRight = true, stamp] = await Promise.all([
      this.#pass?.finish(),
      this.#earlySync.finish().then(() => syncPartial(this.path)),
    ])
    return isRight ? stamp : undefined
  }

  /** Reads the file back, at `path` if it has been moved, and resolves to whether its blocks have these hashes. */
  async readsBack(digests: Uint8Array, path = this.path): Promise<boolean> {
    const found = await hashRange(path, 0, this.lengths, { hasher: this.#threads })
    return Buffer.compare(found, digests) === 0 && (await stat(path)).size === this.size
  }

  /** The file has been checked. Its journal goes once it has left its path, and serves a resumed run until then. */
  async kept(): Promise<void> {
    if ((await ifPresent(lstat(this.path))) === undefined) await this.#journal?.remove()
  }

  /** Ends a `check` that is running. */
  stopHashing(): void {
    this.#pass?.drop()
  }

  async flush(): Promise<void> {
    await this.#journal?.flush()
  }

  /** The file stays, for a later run to resume, unless nothing was ever written to it. */
  async close(): Promise<void> {
    this.#pass?.drop()
    await this.flush()
    if (this.#sizeAtOpen === 0 && !this.#has.includes(1)) await this.remove()
  }

  /** Removes the file and its journal. */
  async remove(): Promise<void> {
    this.#pass?.drop()
    await rm(this.path, { force: true })
    await this.#journal?.remove()
  }

  #restartPass(): void {
    const { path, hash } = this.#spec
    this.#pass?.drop()
    this.#pass = hash && new HashPass({ path, hash, size: this.size }, () => this.#threads.hashingThread())
  }
}
