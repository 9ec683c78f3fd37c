import { BATCH_BYTES, type BlockIo, batches, changedFile, HASH_WAYS } from '../store/blocks/block-io.js'
import type { ModelTable } from '../store/blocks/holding.js'
import { Windows } from '../store/blocks/window.js'
import type { Copied, Delivery } from './messages.js'

/** Enough for the frames that are hashed together, and for the next ones. */
const MAX_SPARE_BUFFERS = Math.max(4, HASH_WAYS / 2 + 2)

/** Writes a worker's verified blocks to disk and to windows, and makes the `Delivery` for the main thread. It reuses their buffers. */
export class BlockWriter {
  readonly windows = new Windows()
  readonly #io: BlockIo
  readonly #spare: Uint8Array[] = []

  constructor(io: BlockIo) {
    this.#io = io
  }

  buffer(): Uint8Array {
    return this.#spare.pop() ?? new Uint8Array(BATCH_BYTES)
  }

  recycle(buffer: ArrayBufferLike): void {
    if (this.#spare.length < MAX_SPARE_BUFFERS) this.#spare.push(new Uint8Array(buffer))
  }

  /**
   * Blocks wanted in memory go to the main thread in their own buffer if they fill most of it, and otherwise as a copy.
   */
  deliver(model: ModelTable, blocks: number[], payload: Uint8Array): Delivery {
    const failures = this.#io.write(model, blocks, payload)
    let isForMain = false
    let start = 0
    for (const block of blocks) {
      const bytes = payload.subarray(start, start + model.lengths[block])
      if (!this.windows.fill(model.reservations, block, bytes) || model.toMemory[block]) isForMain = true
      start += bytes.length
    }
    if (!isForMain) return { blocks, failures }
    return { blocks, failures, data: payload.length > BATCH_BYTES * 0.75 ? payload : payload.slice() }
  }

  /** Reads blocks from a local holding, verifies them, and delivers them as if a peer had sent them. */
  copy(holdingId: number, blocks: number[]): Copied {
    const copied: Copied = { deliveries: [], faults: [] }
    const holding = this.#io.holdings.get(holdingId)
    const model = this.#io.models.get(holding?.modelId ?? -1)
    if (holding === undefined || model === undefined) return copied

    const copyBatch = (batch: number[], bytes: number): void => {
      const buffer = this.buffer()
      const read = this.#io.read(model, holding, batch, buffer)
      const isGood = !('reason' in read) && this.#io.mismatches(model, batch, buffer).length === 0
      const delivery = isGood ? this.deliver(model, batch, buffer.subarray(0, bytes)) : undefined
      if (delivery?.data?.buffer !== buffer.buffer) this.recycle(buffer.buffer)
      if (delivery !== undefined) copied.deliveries.push(delivery)
      else if (batch.length === 1) copied.faults.push('reason' in read ? read : changedFile(holding, batch[0]))
      else for (const block of batch) copyBatch([block], model.lengths[block])
    }
    for (const [first, end, bytes] of batches(blocks.map((block) => model.lengths[block]))) {
      copyBatch(blocks.slice(first, end), bytes)
    }
    return copied
  }
}
