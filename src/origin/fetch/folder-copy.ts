import { createHash } from 'node:crypto'
import { lstat, rm, writeFile } from 'node:fs/promises'
import { BLOCK_BYTES, blocksIn } from '../../dag/cut.js'
import { EarlySync } from '../../store/blocks/early-sync.js'
import { noteFreshHashes } from '../../store/blocks/fresh-hashes.js'
import { createHolding, fileWith, type Holding, placeCount } from '../../store/blocks/holding.js'
import { ifPresent, onDisk } from '../../store/disk-error.js'
import { checkSpace } from '../../store/fetched/destination.js'
import { partsFolder } from '../../store/fetched/folder-state.js'
import { PartWatch } from '../../store/fetched/part-watch.js'
import type { PlannedFile } from '../../store/fetched/planned-file.js'
import { pMapDrained } from '../../store/file-batches.js'
import { makePartial, syncPartial } from '../../store/partial/partial-file.js'
import type { PartsFolder } from '../../store/partial/parts-folder.js'
import type { Content } from '../../swarm/content.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'

async function removeIfBlank(path: string): Promise<void> {
  if ((await ifPresent(lstat(path)))?.size === 0) await rm(path)
}

/**
 * Has the workers write a provisional swarm's blocks into a folder's parts too, as they pass. The save into that folder
 * then has nothing left to copy. It fetches nothing itself.
 */
export class FolderCopy {
  /** Undefined until `open` has made the parts. */
  holding: Holding | undefined
  readonly #folder: PartsFolder
  readonly #files: PlannedFile[]
  readonly #content: Content
  readonly #provisional: Provisional
  readonly #watch: PartWatch
  readonly #earlySync = new EarlySync()
  #isFinished = false

  /** It takes over the folder's lock. */
  constructor(folder: PartsFolder, files: PlannedFile[], content: Content) {
    this.#folder = folder
    this.#files = files
    this.#content = content
    this.#provisional = content.provisional as Provisional
    this.#watch = new PartWatch(partsFolder(folder.dir))
  }

  open(): Promise<Holding> {
    const folder = this.#folder
    return onDisk(`write to ${folder.dir}`, async () => {
      const neededBytes = await pMapDrained(this.#files, async ({ path, size, prefix }) => {
        const present = await makePartial(folder.partOf(path), size)
        if (prefix !== undefined) await writeFile(folder.partOf(path), prefix, { flag: 'r+' })
        return size - present
      })
      await checkSpace(
        folder.dir,
        neededBytes.reduce((sum, bytes) => sum + bytes, 0),
      )
      const large = this.#files.filter(({ size }) => size > BLOCK_BYTES).sort((a, b) => b.size - a.size)
      await this.#watch.start(large.map(({ path }) => folder.partOf(path)))
      const layouts = this.#files.map(({ path: name, blocks, offsets }) => {
        const path = folder.partOf(name)
        return { file: { name, path, finalPath: path, descriptor: this.#watch.descriptorOf(path) }, blocks, offsets }
      })
      const holding = createHolding(this.#content.model, 'unfinished', layouts)
      holding.has.fill(0)
      this.holding = holding
      this.#provisional.events.on('written', this.#written)
      await this.#content.localBlocks.add(holding)
      return holding
    })
  }

  /** The lengths and hashes of the blocks that one of the files should have, if it is cut as a model's file. */
  expectedOf({ prefix = new Uint8Array(), blocks }: PlannedFile): { lengths: Uint32Array; digests: Uint8Array } {
    const starts = Array.from({ length: blocksIn(prefix.length) }, (_, index) => index * BLOCK_BYTES)
    const own = starts.map((start) => prefix.subarray(start, start + BLOCK_BYTES))
    const lengths = [...own.map(({ length }) => length), ...blocks.map((block) => this.#content.model.lengths[block])]
    const digests = own.map((bytes) => createHash('sha256').update(bytes).digest())
    return {
      lengths: Uint32Array.from(lengths),
      digests: Buffer.concat([...digests, this.#provisional.vouchers.digestsOf(blocks)]),
    }
  }

  /** Syncs the parts that are whole and that no other program has touched, and notes their hashes. The save reads the others back. */
  finish(): Promise<void> {
    const holding = this.holding as Holding
    this.#isFinished = true
    return onDisk(`write to ${this.#folder.dir}`, async () => {
      await this.#content.localBlocks.remove(holding)
      await this.#earlySync.finish()
      await pMapDrained(this.#files, async (file) => {
        const path = this.#folder.partOf(file.path)
        if (this.#watch.descriptorOf(path) === undefined || !file.blocks.every((block) => holding.has[block])) return
        const stamp = await syncPartial(path)
        const { lengths, digests } = this.expectedOf(file)
        if (await this.#watch.isUntouched(path)) noteFreshHashes(stamp, lengths, digests)
      })
    })
  }

  async close(): Promise<void> {
    this.#provisional.events.off('written', this.#written)
    try {
      if (this.holding !== undefined) await this.#content.localBlocks.remove(this.holding)
      if (!this.#isFinished) await pMapDrained(this.#files, ({ path }) => removeIfBlank(this.#folder.partOf(path)))
    } finally {
      await this.#watch.close().finally(() => this.#folder.close())
    }
  }

  readonly #written = (blocks: number[]): void => {
    const holding = this.holding as Holding
    for (const block of blocks.filter((each) => placeCount(holding, each) > 0))
      this.#earlySync.wrote(holding.files[fileWith(holding, block)].path, this.#content.model.lengths[block])
  }
}
