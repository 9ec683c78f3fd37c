import { BLOCK_BYTES } from '../dag/cut.js'
import { messageOf } from '../errors.js'
import { waysOf } from '../kernels/sha256.js'
import { type CodedBlock, FrameBuffer, FrameReader } from '../lane/frames.js'
import type { Pacer } from '../lane/pacer.js'
import { BATCH_BYTES, type BlockIo, batches } from '../store/blocks/block-io.js'
import type { ModelTable } from '../store/blocks/holding.js'
import type { BlockWriter } from './block-writer.js'
import type { CodedFrames } from './coded-frames.js'
import type { CodingPlan, Delivery, LaneEvent } from './messages.js'

/** On a slow link a frame takes long, and the main thread must still hear that bytes are coming. */
const HEARD_EVERY_MS = 50

/** Where a lane's outgoing bytes go: a TLS socket, or the main thread. */
export interface LaneConnection {
  /** The bytes may be overwritten once `done` has been called. */
  write(bytes: Uint8Array, done: () => void): void
  close(): void
}

export interface WorkerLaneOptions {
  io: BlockIo
  writer: BlockWriter
  coded: CodedFrames
  pacer: Pacer | undefined
  /** How many blocks are hashed side by side. */
  hashWays: number
  emit(event: LaneEvent): void
}

interface PlainFrame {
  blocks: number[]
  payload: Uint8Array
}

/**
 * A worker's end of one lane. It reads and frames the blocks to send, and verifies and writes the blocks that arrive.
 */
export class WorkerLane {
  readonly #modelId: number
  readonly #connection: LaneConnection
  readonly #options: WorkerLaneOptions
  readonly #reader: FrameReader
  #frame: FrameBuffer | undefined
  #sending: Promise<void> = Promise.resolve()
  #heardBytes = 0
  #heardAt = 0
  /** Blocks that are on the disk, of which the main thread has yet to hear. */
  #written: number[] = []
  readonly #unverified: PlainFrame[] = []
  #isClosed = false

  constructor(modelId: number, connection: LaneConnection, options: WorkerLaneOptions) {
    this.#modelId = modelId
    this.#connection = connection
    this.#options = options
    this.#reader = new FrameReader({
      lengths: () => this.#model?.lengths,
      buffer: () => options.writer.buffer(),
      frame: (blocks, payload, coded) => (coded ? this.#receiveCoded(coded, payload) : this.#receive(blocks, payload)),
    })
  }

  get #model(): ModelTable | undefined {
    return this.#options.io.models.get(this.#modelId)
  }

  /** The buffer that the socket should read into next, which saves `push` a copy. */
  space(): Uint8Array | undefined {
    return this.#isClosed ? undefined : this.#reader.space()
  }

  push(bytes: Uint8Array): void {
    if (this.#isClosed) return
    this.#heardBytes += bytes.length
    try {
      this.#reader.push(bytes)
    } catch (error) {
      this.close(messageOf(error))
    }
    if (this.#heardBytes > 0 && Date.now() - this.#heardAt > HEARD_EVERY_MS) this.#emitHeard()
  }

  send(holdingId: number, blocks: number[], coding: CodingPlan | undefined): void {
    this.#sending = this.#sending.then(() => this.#send(holdingId, blocks, coding))
  }

  close(reason: string, badBlock?: number): void {
    this.#flush()
    if (this.#isClosed) return
    this.#isClosed = true
    this.#connection.close()
    this.#options.emit({ type: 'closed', reason, badBlock })
  }

  /**
   * Frames that arrive together are reported in one message, since waking the main thread costs as much as hashing half
   * a block. They are also hashed together if the kernel hashes more blocks at once than one frame has. No frame waits
   * for bytes that have not arrived. Returns whether the payload's buffer is kept.
   */
  #receive(blocks: number[], payload: Uint8Array): boolean {
    const model = this.#model
    if (model === undefined || this.#isClosed) return false
    const { hashWays } = this.#options
    if (this.#unverified.length === 0 && this.#written.length === 0) setImmediate(() => this.#flush())
    const count = this.#unverified.push({ blocks, payload })
    const ways = waysOf(this.#unverified.flatMap((frame) => frame.blocks.map((block) => model.lengths[block])))
    // One block too many would take a whole pass of its own.
    if (count >= hashWays || ways + BATCH_BYTES / BLOCK_BYTES > hashWays) this.#verify()
    return true
  }

  /**
   * Hashes the waiting frames, and delivers those before the first one with a wrong block. That one closes the lane.
   */
  #verify(): void {
    const [model, frames] = [this.#model, this.#unverified.splice(0)]
    if (model === undefined || frames.length === 0) return
    const all = frames.flatMap(({ blocks }) => blocks)
    const [wrong] = this.#options.io.mismatches(model, all, ...frames.map(({ payload }) => payload))
    let end = 0
    for (const frame of frames) {
      end += frame.blocks.length
      if (wrong < end) break
      this.#deliver(model, frame)
    }
    if (wrong !== undefined) this.close('a block failed its hash', all[wrong])
  }

  #deliver(model: ModelTable, { blocks, payload }: PlainFrame): void {
    const { writer } = this.#options
    const delivery = writer.deliver(model, blocks, payload)
    if (delivery.data !== payload) writer.recycle(payload.buffer)
    if (delivery.data === undefined && delivery.failures.length === 0) this.#written.push(...blocks)
    else this.#emitHeard(delivery)
  }

  #flush(): void {
    this.#verify()
    if (this.#written.length > 0) this.#emitHeard({ blocks: this.#written.splice(0), failures: [] })
  }

  #receiveCoded(entries: CodedBlock[], payload: Uint8Array): boolean {
    const model = this.#model
    if (model === undefined || this.#isClosed) return false
    const received = this.#options.coded.receive(model, entries, payload)
    if ('badBlock' in received) this.close('a block failed its hash', received.badBlock)
    else this.#emitHeard(received)
    return false
  }

  #emitHeard(delivery?: Delivery): void {
    this.#options.emit({ type: 'heard', bytes: this.#heardBytes, delivery })
    this.#heardBytes = 0
    this.#heardAt = Date.now()
  }

  async #send(holdingId: number, blocks: number[], coding: CodingPlan | undefined): Promise<void> {
    const { io, coded, emit } = this.#options
    const model = this.#model
    if (model === undefined) return
    this.#frame ??= new FrameBuffer()
    let sendingBytes = 0
    for (const [first, end, bytes] of batches(blocks.map((block) => model.lengths[block]))) {
      if (this.#isClosed) return
      const batch = blocks.slice(first, end)
      const holding = io.holdings.get(holdingId)
      const into = this.#frame
      const frame =
        holding &&
        (coding
          ? coded.seal(model, holding, batch, coding, into)
          : (io.readToSend(model, holding, batch, into.payload) ?? {
              bytes: into.seal(batch, bytes),
              payloadBytes: bytes,
            }))
      if (frame === undefined || 'reason' in frame) {
        emit({ type: 'sending', bytes: sendingBytes })
        return emit({ type: 'sent', unsent: blocks.slice(first), fault: frame })
      }
      sendingBytes += frame.payloadBytes
      if (end === blocks.length) emit({ type: 'sending', bytes: sendingBytes })
      await this.#write(frame.bytes)
    }
    emit({ type: 'sent', unsent: [] })
  }

  async #write(frame: Uint8Array): Promise<void> {
    const { pacer } = this.#options
    const pieceBytes = pacer?.pieceBytes ?? frame.length
    for (let at = 0; at < frame.length && !this.#isClosed; at += pieceBytes) {
      const piece = frame.subarray(at, at + pieceBytes)
      if (pacer !== undefined) await pacer.wait(piece.length)
      await new Promise<void>((done) => this.#connection.write(piece, done))
    }
  }
}
