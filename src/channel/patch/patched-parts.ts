import { constants } from 'node:fs'
import { lstat, open, rename, rm } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { BLOCK_BYTES } from '../../dag/cut.js'
import type { Manifest } from '../../dag/manifest.js'
import { TensorSwapError, throwIfAborted } from '../../errors.js'
import type { CallOptions } from '../../model/api.js'
import { progressCounter } from '../../model/progress.js'
import type { BlockPatch } from '../../store/blocks/block-patch.js'
import { EarlySync } from '../../store/blocks/early-sync.js'
import { noteFreshBlocks } from '../../store/blocks/fresh-hashes.js'
import { digestOf } from '../../store/blocks/hasher.js'
import { createHolding, fileWith, type Holding, tableOf } from '../../store/blocks/holding.js'
import { versionIn } from '../../store/fetched/base-version.js'
import { checkSpace, makeFolder } from '../../store/fetched/destination.js'
import { partPath, partsFolder, readState } from '../../store/fetched/folder-state.js'
import { PartWatch } from '../../store/fetched/part-watch.js'
import type { Home } from '../../store/home/home.js'
import { makeOwnFolder } from '../../store/paths.js'
import { stampOf } from '../../store/stamp.js'
import type { WorkerPool } from '../../worker/pool.js'
import type { PatchedBlock, PatchedFile } from '../wire.js'
import type { Patch, StoredPiece } from './patch.js'
import type { RetiredFiles } from './retired-files.js'

/** What applying a patch needs of the local peer. */
export interface PatchingPeer {
  readonly settings: { readonly home: Pick<Home, 'reserve'> }
  readonly pool: Pick<WorkerPool, 'maxThreads' | 'patchBlocks' | 'listChanges'>
}

/** For each file of a patch, the digests of the blocks that it made, by their offsets. */
export type PatchedDigests = Map<number, Uint8Array>[]

function malformed(): TensorSwapError {
  return new TensorSwapError('PROTOCOL_ERROR', 'a patch does not fit its base')
}

/**
 * The files that one patch makes of its base, before the version has a root or a number. They become the parts of that
 * version's fetch, which takes only the blocks whose digests its manifest has, and fetches the others.
 */
export class PatchedParts {
  readonly patch: Patch
  readonly digests: PatchedDigests = []
  /** Undefined until `fill` has read it. */
  base: Manifest | undefined
  readonly #peer: PatchingPeer
  readonly #folder: string
  readonly #retired: RetiredFiles
  readonly #watch: PartWatch
  readonly #earlySync = new EarlySync()
  #files: (PatchedFile & { part: string })[] = []
  #releaseRoom: (() => void) | undefined

  /** It holds the patch until `close`. */
  constructor(peer: PatchingPeer, patch: Patch, folder: string, retired: RetiredFiles) {
    this.patch = patch.hold()
    this.#peer = peer
    this.#folder = folder
    this.#retired = retired
    this.#watch = new PartWatch(folder)
  }

  get isEmpty(): boolean {
    return this.#files.length === 0
  }

  /** Applies the pieces as they come, until the patch is over. No thread writes once it has settled. */
  async fill(basePath: string, signal: AbortSignal, onProgress: CallOptions['onProgress']): Promise<void> {
    const { patch } = this
    const state = await readState(basePath, patch.heading.base.root.toString())
    if (!state?.manifest.root.equals(patch.heading.base.root)) throw malformed()
    this.base = state.manifest
    const base = createHolding(tableOf(state.manifest, 0), 'old', versionIn(basePath, state).layouts)
    const running = new Set<Promise<unknown>>()
    const failures: unknown[] = []
    let count: ((bytes: number) => void) | undefined
    try {
      for (let index = 0; failures.length === 0; index++) {
        await patch.changes.until(() => patch.pieces.length > index || patch.isOver, signal)
        const piece = patch.pieces.at(index)
        if (piece === undefined || patch.isAbandoned) break
        if (piece.body.blocks.length === 0) continue
        if (this.isEmpty) await this.#open(patch.pieces[0].body.files, signal)
        count ??= progressCounter(
          this.#files.reduce((sum, { size }) => sum + size, 0),
          onProgress,
        )
        const blocks = piece.body.blocks.map((block) => locate(block, piece, state.manifest, base))
        const job: Promise<unknown> = this.#apply(piece, blocks)
          .then(count)
          .catch((error) => failures.push(error))
          .finally(() => running.delete(job))
        running.add(job)
        if (running.size >= 2 * this.#peer.pool.maxThreads) await Promise.race(running)
      }
    } finally {
      await Promise.all(running)
    }
    if (failures.length > 0) throw failures[0]
    throwIfAborted(signal)
  }

  /** Makes them the parts of a version's folder, which must be new. */
  async moveTo(dir: string): Promise<void> {
    // A sync's failure is reported only once, so the fetch's own sync might not learn of it.
    await this.#earlySync.finish()
    const stamps = []
    for (const { part } of this.#files) stamps.push(stampOf(await lstat(part, { bigint: true })))
    // The fetch hashes any part that another program may have written to.
    const untouched = await this.#watch.untouched()
    await this.#watch.close()
    await rename(this.#folder, partsFolder(await makeFolder(dir)))
    for (const [index, { part }] of this.#files.entries())
      if (untouched.has(part)) noteFreshBlocks(stamps[index], this.digests[index])
  }

  /** Parts that have not been moved are kept for the next patch to write over. */
  async close(): Promise<void> {
    this.#releaseRoom?.()
    this.patch.release()
    await Promise.allSettled([this.#earlySync.finish(), this.#watch.close()])
    for (const { part, path, size } of this.#files) await this.#retired.keep(part, path, size)
    await rm(this.#folder, { recursive: true, force: true })
  }

  async #open(listed: PatchedFile[], signal: AbortSignal): Promise<void> {
    if (!listed.every(({ size }) => Number.isSafeInteger(size) && size >= 0)) throw malformed()
    const files = listed.map((file) => ({ ...file, part: join(this.#folder, basename(partPath('', file.path))) }))
    await rm(this.#folder, { recursive: true, force: true })
    await makeOwnFolder(this.#folder)
    let neededBytes = 0
    for (const { path, part, size } of files) neededBytes += Math.max(0, size - (await this.#retired.take(path, part)))
    await this.#retired.clear()
    const needed = files.map(({ part, size }) => ({ path: part, bytes: size }))
    this.#releaseRoom = await this.#peer.settings.home.reserve({ name: 'the next version', files: needed, signal })
    await checkSpace(this.#folder, neededBytes)
    for (const { path, part, size } of files) await this.#retired.blanks.take({ name: path, size }, part)
    await this.#retired.blanks.clear()
    for (const { part, size } of files) {
      const handle = await open(part, constants.O_WRONLY | constants.O_CREAT | constants.O_NOFOLLOW)
      // A part that is short shows the fetch how much more room it needs.
      await handle
        .stat()
        .then((stats) => (stats.size > size ? handle.truncate(size) : undefined))
        .finally(() => handle.close())
      this.digests.push(new Map())
    }
    this.#files = files
    await this.#watch.start(files.toSorted((a, b) => b.size - a.size).map(({ part }) => part))
  }

  /** Resolves to the bytes that it has written. */
  async #apply({ body: { file, offset } }: StoredPiece, blocks: BlockPatch[]): Promise<number> {
    const { part: path, size } = this.#files[file] ?? {}
    const bytes = blocks.reduce((sum, { length }) => sum + length, 0)
    if (!(Number.isSafeInteger(offset) && offset >= 0 && offset + bytes <= size)) throw malformed()
    const job = { spool: await this.patch.descriptor(), path, descriptor: this.#watch.descriptorOf(path) }
    const digests = await this.#peer.pool.patchBlocks({ ...job, offset, blocks })
    let at = offset
    for (const [index, { length }] of blocks.entries()) {
      this.digests[file].set(at, digestOf(digests, index))
      at += length
    }
    this.#earlySync.wrote(path, bytes)
    return bytes
  }
}

function locate(block: PatchedBlock, piece: StoredPiece, { lengths }: Manifest, base: Holding): BlockPatch {
  const { baseBlock, deltaAt, deltaLength } = block
  const isInSpool = Number.isSafeInteger(deltaAt) && deltaAt >= 0 && deltaAt + deltaLength <= piece.end
  if (!base.has[baseBlock] || !isInSpool || Math.max(deltaLength, block.length) > BLOCK_BYTES) throw malformed()
  if (block.length !== lengths[baseBlock]) throw malformed()
  const [basePath, baseOffset] = [
    base.files[fileWith(base, baseBlock)].path,
    base.placeOffset[base.firstPlace[baseBlock]],
  ]
  return { length: block.length, basePath, baseOffset, deltaAt, deltaLength }
}
