import { type CodedBlock, type FrameBuffer, METHOD } from '../lane/frames.js'
import { BATCH_BYTES, type BlockIo, changedFile, type Fault } from '../store/blocks/block-io.js'
import type { Holding, ModelTable } from '../store/blocks/holding.js'
import { BlockCoder } from './block-coder.js'
import type { BlockWriter } from './block-writer.js'
import { CodedCache } from './coded-cache.js'
import type { CodedKeeping, CodingPlan, Delivery } from './messages.js'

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
  #cache: CodedCache | undefined
  #recipients: CodedKeeping['recipients'] | undefined

  constructor(io: BlockIo, writer: BlockWriter) {
    this.#io = io
    this.#writer = writer
    this.#coder = new BlockCoder(io)
  }

  /** Starts, changes or ends the keeping of coded blocks. Every worker clears the cache, so the last one leaves it empty. */
  keep(keeping: CodedKeeping | undefined): void {
    if (keeping === undefined) this.#cache?.clear()
    this.#cache = keeping && new CodedCache(keeping.memory)
    this.#recipients = keeping?.recipients
  }

  /**
   * Puts a batch of blocks in a frame, which is a plain one if coding saves nothing. Even a block that is in the cache is
   * read, which costs little and is how a changed file is noticed.
   */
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
    const coded = this.#coder.encode(model, blocks, this.#plain, plan, into.payload, this.#cache)
    if (coded !== undefined) {
      const { entries, payloadBytes, hasNewFloats } = coded
      if (hasNewFloats && this.#recipientsOf(model) > 1) {
        // A read under an unchanged stamp is not hashed, and a wrong block in the cache would outlive its file's repair.
        const [wrong] = this.#io.mismatches(model, blocks, this.#plain)
        if (wrong !== undefined) return changedFile(holding, blocks[wrong])
        this.#keepFloats(model, entries, into.payload)
      }
      return { bytes: into.sealCoded(entries, payloadBytes), payloadBytes }
    }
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
    if (this.#recipientsOf(model) > 0) this.#keepFloats(model, entries, payload)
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

  #recipientsOf(model: ModelTable): number {
    return this.#recipients?.get(model.id) ?? 0
  }

  /**
   * Call it only once the plain bytes have matched their hashes. Coded floats decode to the same bytes everywhere. A
   * delta does not, since it depends on the receiver's base, so none is kept.
   */
  #keepFloats(model: ModelTable, entries: CodedBlock[], payload: Uint8Array): void {
    let at = 0
    for (const { block, length, method } of entries) {
      if (method === METHOD.floats) this.#cache?.put(model.id, block, payload.subarray(at, at + length))
      at += length
    }
  }
}
