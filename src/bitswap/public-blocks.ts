import { EMPTY_BLOCK, keyOf } from '../dag/address.js'
import { digestIndexOf } from '../dag/digest-index.js'
import type { Holding } from '../store/blocks/holding.js'
import type { Content } from '../swarm/content.js'
import type { WorkerPool } from '../worker/pool.js'
import { binaryText, digestIn } from './message.js'

/** A manifest entry, or a block on disk. */
export type PublicBlock = Uint8Array | { content: Content; holding: Holding; block: number; length: number }

/** Finds and reads the blocks of the public models by CID. Nothing else can be reached over Bitswap. */
export class PublicBlocks {
  readonly #pool: WorkerPool
  /** A model's manifest entries are indexed at the first want. */
  readonly #models = new Set<{ content: Content; entries?: Map<string, Uint8Array> }>()

  constructor(pool: WorkerPool) {
    this.#pool = pool
  }

  add(content: Content): () => void {
    const model = { content }
    this.#models.add(model)
    return () => void this.#models.delete(model)
  }

  find(cid: string): PublicBlock | undefined {
    const digest = digestIn(cid)
    if (digest === undefined) return undefined
    for (const model of this.#models) {
      const { content } = model
      model.entries ??= entriesOf(content)
      const entry = model.entries.get(digest)
      if (entry !== undefined) return entry
      const block = digestIndexOf(content.manifest).find(Buffer.from(digest, 'latin1'))
      const holding = block === undefined ? undefined : content.localBlocks.servedFrom(block)
      if (block !== undefined && holding !== undefined)
        return { content, holding, block, length: content.model.lengths[block] }
    }
    return undefined
  }

  /** Returns the bytes of each block, or undefined where its file has changed or gone. */
  async read(items: PublicBlock[]): Promise<(Uint8Array | undefined)[]> {
    const leaves = items.map((item) => (item instanceof Uint8Array ? item : undefined))
    const onDisk = items.flatMap((item, index) => (item instanceof Uint8Array ? [] : [{ ...item, index }]))
    for (const holding of new Set(onDisk.map((item) => item.holding))) {
      const some = onDisk.filter((item) => item.holding === holding)
      const results = await this.#pool.readLeaves(
        holding,
        some.map(({ block }) => block),
      )
      for (const [at, result] of results.entries()) {
        if (result instanceof Uint8Array) leaves[some[at].index] = result
        else if (result !== undefined) some[at].content.localBlocks.report(result)
      }
    }
    return leaves
  }
}

/**
 * The manifest's entries by digest. The empty block is among them, since an empty file links it and it has no number.
 */
function entriesOf({ manifest }: Content): Map<string, Uint8Array> {
  const entries = new Map<string, Uint8Array>([[keyOf(EMPTY_BLOCK), new Uint8Array(0)]])
  for (const { cid, bytes } of manifest.entries()) entries.set(binaryText(cid.multihash.digest), bytes)
  return entries
}
