import { type CodedBlock, type FrameBuffer, METHOD } from '../lane/frames.js'
import { BATCH_BYTES, type BlockIo, type Fault } from '../store/blocks/block-io.js'
import type { Holding, ModelTable } from '../store/blocks/holding.js'
import { BlockCoder } from './block-coder.js'
import type { BlockWriter } from './block-writer.js'
import type { CodingPlan, Delivery } from './messages.js'

/** A whole frame, ready for the wire. */
export interface SealedFrame {
  bytes: Uint8Array
  payloadBytes: number
}

/** A worker's sending and receiving of coded frames. A lane handles plain ones itself. */
export class CodedFrames {
  readonly #io: BlockIo
  readonly #writer: BlockWriter
  readonly #coder: BlockCoder
  #plain: Uint8Array | undefined

  constructor(io: BlockIo, writer: BlockWriter) {
    this.#io = io
    this.#writer = writer
    this.#coder = new BlockCoder(io)
  }

  /** Puts a batch of blocks in a frame, which is a plain one if coding saves nothing. */
  seal(
    model: ModelTable,
    holding: Holding,
    blocks: number[],
    plan: CodingPlan,
    into: FrameBuffer,
  ): SealedFrame | Fault {
    this.#plain ??= new Uint8Array(BATCH_BYTES)
    const fault = this.#io.readToSend(model, holding, blocks, this.#plain)
    if (fault !== undefined) return fault
    const coded = this.#coder.encode(model, blocks, this.#plain, plan, into)
    if (coded !== undefined) return { bytes: coded[0], payloadBytes: coded[1] }
    const payloadBytes = blocks.reduce((sum, block) => sum + model.lengths[block], 0)
    into.payload.set(this.#plain.subarray(0, payloadBytes))
    return { bytes: into.seal(blocks, payloadBytes), payloadBytes }
  }

  /**
   * Decodes, verifies and writes a frame's blocks. The payload is valid only during the call. A delta that fails its
   * hash is no `badBlock`, because the cause may be a damaged base at either end.
   */
  receive(model: ModelTable, entries: CodedBlock[], payload: Uint8Array): Delivery | { badBlock: number } {
    const writer = this.#writer
    const plain = writer.buffer()
    this.#coder.decode(model, entries, payload, plain)
    const all = entries.map(({ block }) => block)
    const wrong = new Set(this.#io.mismatches(model, all, plain))
    const bad = entries.find(({ method }, index) => wrong.has(index) && method < METHOD.delta)
    if (bad !== undefined) return { badBlock: bad.block }
    let [read, kept] = [0, 0]
    for (const [index, block] of all.entries()) {
      const length = model.lengths[block]
      if (!wrong.has(index) && kept < read) plain.copyWithin(kept, read, read + length)
      if (!wrong.has(index)) kept += length
      read += length
    }
    const [blocks, failedDeltas] = [false, true].map((isWrong) =>
      all.filter((_, index) => wrong.has(index) === isWrong),
    )
    const delivery = writer.deliver(model, blocks, plain.subarray(0, kept))
    if (delivery.data?.buffer !== plain.buffer) writer.recycle(plain.buffer)
    return { ...delivery, coded: { bytes: payload.length, failedDeltas } }
  }
}
