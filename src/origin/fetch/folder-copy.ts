import { writeFile } from 'node:fs/promises'
import { EarlySync } from '../../store/blocks/early-sync.js'
import { noteFreshHashes } from '../../store/blocks/fresh-hashes.js'
import { createHolding, fileWith, type Holding, placeCount } from '../../store/blocks/holding.js'
import { onDisk } from '../../store/disk-error.js'
import { checkSpace } from '../../store/fetched/destination.js'
import type { PlannedFile } from '../../store/fetched/planned-file.js'
import { pMapDrained } from '../../store/file-batches.js'
import { makePartial, syncPartial } from '../../store/partial/partial-file.js'
import type { PartsFolder } from '../../store/partial/parts-folder.js'
import type { Content } from '../../swarm/content.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'

/**
 * Has the workers write a provisional swarm's blocks into a folder's parts too, as they pass. The save into that folder
 * then has nothing left to copy. It fetches nothing itself.
 */
export class FolderCopy {
  readonly holding: Holding
  readonly #folder: PartsFolder
  readonly #files: PlannedFile[]
  readonly #content: Content
  readonly #provisional: Provisional
  readonly #earlySync = new EarlySync()

  /** It takes over the folder's lock. */
  constructor(folder: PartsFolder, files: PlannedFile[], content: Content) {
    const layouts = files.map(({ path: name, blocks, offsets }) => {
      const path = folder.partOf(name)
      return { file: { name, path, finalPath: path }, blocks, offsets }
    })
    this.holding = createHolding(content.model, 'unfinished', layouts)
    this.holding.has.fill(0)
    this.#folder = folder
    this.#files = files
    this.#content = content
    this.#provisional = content.provisional as Provisional
  }

  open(): Promise<void> {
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
      this.#provisional.events.on('written', this.#written)
      await this.#content.localBlocks.add(this.holding)
    })
  }

  /** Syncs the parts, and notes the hashes of those that are whole. The save copies what the others lack. */
  finish(): Promise<void> {
    const { model, localBlocks } = this.#content
    return onDisk(`write to ${this.#folder.dir}`, async () => {
      await localBlocks.remove(this.holding)
      await this.#earlySync.finish()
      await pMapDrained(this.#files, async ({ path, blocks, prefix }) => {
        if (prefix !== undefined || !blocks.every((block) => this.holding.has[block])) return
        const stamp = await syncPartial(this.#folder.partOf(path))
        const lengths = blocks.map((block) => model.lengths[block])
        noteFreshHashes(stamp, lengths, this.#provisional.vouchers.digestsOf(blocks))
      })
    })
  }

  async close(): Promise<void> {
    this.#provisional.events.off('written', this.#written)
    await this.#content.localBlocks.remove(this.holding).finally(() => this.#folder.close())
  }

  readonly #written = (blocks: number[]): void => {
    const { holding } = this
    for (const block of blocks.filter((each) => placeCount(holding, each) > 0))
      this.#earlySync.wrote(holding.files[fileWith(holding, block)].path, this.#content.model.lengths[block])
  }
}
