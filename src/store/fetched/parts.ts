import { constants } from 'node:fs'
import { type FileHandle, lstat, open, rm } from 'node:fs/promises'
import { join } from 'node:path'
import pMap from 'p-map'
import { BLOCK_BYTES } from '../../dag/cut.js'
import type { Manifest } from '../../dag/manifest.js'
import { BATCH_BLOCKS, BlockIo } from '../blocks/block-io.js'
import { EarlySync } from '../blocks/early-sync.js'
import type { HashOptions } from '../blocks/hasher.js'
import { createHolding, fileWith, type Holding, type ModelTable } from '../blocks/holding.js'
import { changedMeanwhile, ifPresent } from '../disk-error.js'
import { syncFolder } from '../durable.js'
import { FILES_AT_ONCE, pMapDrained } from '../file-batches.js'
import { makeOwnFolder } from '../paths.js'
import { stampOf } from '../stamp.js'
import { checkSpace } from './destination.js'
import { partPath, partsFolder } from './folder-state.js'
import { PartWatch } from './part-watch.js'
import { type Inspection, inspect, type PlannedFile } from './planned-file.js'

/** After a fetch that was slower than this, reading all of it back adds a few percent at most. */
const READ_BACK_UNDER_BYTES_PER_MS = 20_000

/** Such a part costs less to read back on this thread, while it is open to be synced, than to watch or hand over. */
function isSmall({ size, blocks }: PlannedFile): boolean {
  return size <= BLOCK_BYTES && blocks.length <= BATCH_BLOCKS
}

/** The parts of one fetch. A part is an unfinished file, kept under the folder's `.tensorswap` until it takes its name. */
export class PartFiles {
  readonly #dir: string
  readonly #manifest: Manifest
  readonly #options: HashOptions & { model: ModelTable }
  readonly #earlySync = new EarlySync()
  readonly #watch: PartWatch
  #openedAt = 0

  constructor(dir: string, manifest: Manifest, options: HashOptions & { model: ModelTable }) {
    this.#dir = dir
    this.#manifest = manifest
    this.#options = options
    this.#watch = new PartWatch(partsFolder(dir))
  }

  /** Makes a part for each file, or hashes the one that an earlier run has left. */
  async open(files: PlannedFile[]): Promise<Holding> {
    const dir = this.#dir
    await makeOwnFolder(partsFolder(dir))
    const isResumed = await pMapDrained(files, (file) => this.#make(file))
    const large = files.filter((file) => !isSmall(file)).sort((a, b) => b.size - a.size)
    await this.#watch.start(large.map(({ path }) => partPath(dir, path)))
    const found = await pMapDrained(files, async (file, index) => (isResumed[index] ? this.#inspect(file) : undefined))
    const layouts = files.map(({ path: name, blocks, offsets }) => {
      const path = partPath(dir, name)
      return {
        file: { name, path, finalPath: join(dir, name), descriptor: this.#watch.descriptorOf(path) },
        blocks,
        offsets,
      }
    })
    const holding = createHolding(this.#options.model, 'unfinished', layouts)
    let neededBytes = 0
    for (const [index, file] of files.entries()) {
      const [{ blocks }, good] = [file, found[index]?.good]
      for (let leaf = 0; leaf < blocks.length; leaf++) if (!good?.[leaf]) holding.has[blocks[leaf]] = 0
      neededBytes += Math.max(0, file.size - (found[index]?.size ?? 0))
    }
    await checkSpace(dir, neededBytes)
    this.#openedAt = performance.now()
    return holding
  }

  /** A worker has written this block of the holding. */
  wrote(holding: Holding, block: number): void {
    const { path } = holding.files[fileWith(holding, block)]
    this.#earlySync.wrote(path, this.#options.model.lengths[block])
  }

  /** Syncs the parts of these files, and hashes again each one that another program may have changed. */
  async finish(files: PlannedFile[]): Promise<void> {
    const bytes = files.reduce((sum, { size }) => sum + size, 0)
    const isSlow = bytes < READ_BACK_UNDER_BYTES_PER_MS * (performance.now() - this.#openedAt)
    const io = new BlockIo()
    await pMapDrained(files, (file) => this.#sync(file, io))
    await this.#earlySync.finish()
    await syncFolder(partsFolder(this.#dir))
    const large = files.filter((file) => !isSmall(file))
    const stampNow = async ({ path }: PlannedFile): Promise<string | undefined> => {
      const stats = await ifPresent(lstat(partPath(this.#dir, path), { bigint: true }))
      return stats && stampOf(stats)
    }
    const stamps = await pMap(large, stampNow, { concurrency: FILES_AT_ONCE })
    // No watch sees a write through a memory mapping, so after a slow fetch every part is read back.
    const untouched = isSlow ? new Set() : await this.#watch.untouched()
    await pMapDrained(large, async (file) => {
      const isWhole = untouched.has(partPath(this.#dir, file.path)) || (await this.#inspect(file))?.isWhole
      if (!isWhole) throw changedMeanwhile(file.path)
    })
    // Reading one part back can take long enough for another to be changed.
    await pMapDrained(large, async (file, index) => {
      if ((await stampNow(file)) !== stamps[index]) throw changedMeanwhile(file.path)
    })
  }

  /** No thread may use the holding any more. */
  close(): Promise<void> {
    return this.#watch.close()
  }

  #inspect(file: PlannedFile): Promise<Inspection | undefined> {
    return inspect(this.#manifest, file, partPath(this.#dir, file.path), this.#options)
  }

  /** Returns whether an earlier run has left the part. */
  async #make(file: PlannedFile): Promise<boolean> {
    const path = partPath(this.#dir, file.path)
    const stats = await ifPresent(lstat(path))
    // A part with a second name, as a hard-linked snapshot gives it, is not ours alone to write into.
    const isResumed = stats?.isFile() === true && stats.nlink === 1
    if (stats !== undefined && !isResumed) await rm(path, { recursive: true })
    const handle = await open(path, constants.O_WRONLY | constants.O_CREAT | constants.O_NOFOLLOW)
    try {
      if (isResumed && stats.size > file.size) await handle.truncate(file.size)
      if (file.prefix !== undefined) await handle.writeFile(file.prefix)
    } finally {
      await handle.close()
    }
    return isResumed
  }

  async #sync(file: PlannedFile, io: BlockIo): Promise<void> {
    const handle = await ifPresent(open(partPath(this.#dir, file.path), 'r+'))
    if (handle === undefined) throw changedMeanwhile(file.path)
    try {
      await handle.sync()
      const isRight = isSmall(file) ? await this.#readsBack(handle, file, io) : (await handle.stat()).size === file.size
      if (!isRight) throw changedMeanwhile(file.path)
    } finally {
      await handle.close()
    }
  }

  async #readsBack(handle: FileHandle, { size, prefix, blocks }: PlannedFile, io: BlockIo): Promise<boolean> {
    // The spare byte shows a part that has grown.
    const bytes = Buffer.allocUnsafe(size + 1)
    let length = 0
    do {
      const { bytesRead } = await handle.read(bytes, length, bytes.length - length, length)
      if (bytesRead === 0) break
      length += bytesRead
    } while (length < size)
    const start = prefix?.length ?? 0
    if (length !== size || (prefix !== undefined && !bytes.subarray(0, start).equals(prefix))) return false
    return io.mismatches(this.#manifest, [...blocks], bytes.subarray(start, size)).length === 0
  }
}
