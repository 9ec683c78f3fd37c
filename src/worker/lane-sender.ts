import { FrameBuffer, PAUSE_FRAME, promiseAnother } from '../lane/frames.js'
import type { Pacer } from '../lane/pacer.js'
import { BATCH_BYTES, type BlockIo, batches, type Fault } from '../store/blocks/block-io.js'
import type { Holding, ModelTable } from '../store/blocks/holding.js'
import type { CodedFrames, SealedFrame } from './coded-frames.js'
import type { CodingPlan, LaneEvent } from './messages.js'

/** After a send of this size the lane is so fast that the receiver may also wait for the next send's blocks. */
const FAST_SEND_BYTES = 4 * BATCH_BYTES
const MAX_SPARE_FRAMES = 4
/** The lanes of a thread share these, so that an idle lane holds none. */
const spareFrames: FrameBuffer[] = []

export interface LaneSenderOptions {
  io: BlockIo
  coded: CodedFrames
  pacer: Pacer | undefined
  emit(event: LaneEvent): void
}

/** The bytes may be overwritten once `done` has been called. */
export type WriteBytes = (bytes: Uint8Array, done: () => void) => void

/** Reads blocks and sends them on one lane, a frame at a time. */
export class LaneSender {
  readonly #modelId: number
  readonly #writeBytes: WriteBytes
  readonly #options: LaneSenderOptions
  #sending: Promise<void> = Promise.resolve()
  /** The send that is under way, and those that wait for it. */
  #sends = 0
  #hasPromised = false
  #isClosed = false

  constructor(modelId: number, write: WriteBytes, options: LaneSenderOptions) {
    this.#modelId = modelId
    this.#writeBytes = write
    this.#options = options
  }

  send(holdingId: number, blocks: number[], coding: CodingPlan | undefined): void {
    this.#sends++
    this.#sending = this.#sending.then(async () => {
      const buffer = spareFrames.pop() ?? new FrameBuffer()
      await this.#send(holdingId, blocks, coding, buffer)
      if (--this.#sends === 0 && this.#hasPromised) {
        this.#hasPromised = false
        await this.#write(PAUSE_FRAME)
      }
      if (spareFrames.length < MAX_SPARE_FRAMES) spareFrames.push(buffer)
    })
  }

  close(): void {
    this.#isClosed = true
  }

  async #send(holdingId: number, blocks: number[], coding: CodingPlan | undefined, buffer: FrameBuffer): Promise<void> {
    const { io, emit } = this.#options
    const model = io.models.get(this.#modelId)
    if (model === undefined) return
    let sendingBytes = 0
    for (const [first, end] of batches(blocks.map((block) => model.lengths[block]))) {
      if (this.#isClosed) return
      const holding = io.holdings.get(holdingId)
      const frame = holding && this.#seal(model, holding, blocks.slice(first, end), coding, buffer)
      if (frame === undefined || 'reason' in frame) {
        emit({ type: 'sending', bytes: sendingBytes })
        return emit({ type: 'sent', unsent: blocks.slice(first), fault: frame })
      }
      sendingBytes += frame.payloadBytes
      if (end === blocks.length) emit({ type: 'sending', bytes: sendingBytes })
      this.#hasPromised = end < blocks.length || (this.#sends > 1 && sendingBytes >= FAST_SEND_BYTES)
      if (this.#hasPromised) promiseAnother(frame.bytes)
      await this.#write(frame.bytes)
    }
    emit({ type: 'sent', unsent: [] })
  }

  /** A frame is read whole before any of it goes, because only then does its file's stamp show that it is right. */
  #seal(
    model: ModelTable,
    holding: Holding,
    blocks: number[],
    coding: CodingPlan | undefined,
    into: FrameBuffer,
  ): SealedFrame | Fault {
    const { io, coded } = this.#options
    if (coding !== undefined) return coded.seal(model, holding, blocks, coding, into)
    const payloadBytes = blocks.reduce((sum, block) => sum + model.lengths[block], 0)
    const fault = io.readToSend(model, holding, blocks, into.payload)
    return fault ?? { bytes: into.seal(blocks, payloadBytes), payloadBytes }
  }

  async #write(frame: Uint8Array): Promise<void> {
    const { pacer } = this.#options
    const pieceBytes = pacer?.pieceBytes ?? frame.length
    for (let at = 0; at < frame.length && !this.#isClosed; at += pieceBytes) {
      const piece = frame.subarray(at, at + pieceBytes)
      if (pacer !== undefined) await pacer.wait(piece.length)
      await new Promise<void>((done) => this.#writeBytes(piece, done))
    }
  }
}
