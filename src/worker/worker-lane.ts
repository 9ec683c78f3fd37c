import { messageOf } from '../errors.js'
import type { BlockSink } from '../kernels/lane.js'
import { type CodedBlock, codedBlocksOf, FrameReader, frameBytesOf } from '../lane/frames.js'
import { HASH_WAYS } from '../store/blocks/block-io.js'
import type { ModelTable } from '../store/blocks/holding.js'
import type { BlockWriter } from './block-writer.js'
import { LaneSender, type LaneSenderOptions, type WriteBytes } from './lane-sender.js'
import type { CodingPlan, Delivery } from './messages.js'

/** On a slow link a frame takes long, and the main thread must still hear that bytes are coming. */
const HEARD_EVERY_MS = 50
/** Waking the main thread costs as much as hashing half a block, so a busy lane reports its blocks only this often. */
const REPORT_EVERY_MS = 8

/** Where a lane's outgoing bytes go: a TLS socket, or the main thread. */
export interface LaneConnection {
  write: WriteBytes
  close(): void
}

export interface WorkerLaneOptions extends LaneSenderOptions {
  writer: BlockWriter
}

/** A worker's end of one lane. It writes the blocks that arrive, once they are verified, and reports them. */
export class WorkerLane {
  /** For the addon's frame loop. Without that, the bytes come by `push`. */
  readonly sink: BlockSink = {
    table: () => {
      const model = this.#model
      // A wrapped leaf's hash is not that of its bytes alone.
      const digests = model?.wrapped?.includes(1) ? undefined : model?.digests
      return model && { lengths: model.lengths, digests, hashWays: HASH_WAYS }
    },
    buffer: () => this.#options.writer.buffer(),
    frame: (words, buffer, payloadBytes, isCoded, isVerified) => {
      const payload = buffer.subarray(0, payloadBytes)
      this.#bytes.inFrames += frameBytesOf(words.length, payloadBytes)
      if (isCoded) this.#receiveCoded(codedBlocksOf(words), payload)
      else this.#receive(words, payload, isVerified)
    },
    heard: (bytes, isIdle) => {
      this.#bytes.heard += bytes
      const waitMs = this.#written.length === 0 ? HEARD_EVERY_MS : isIdle ? 0 : REPORT_EVERY_MS
      if (performance.now() - this.#heardAt >= waitMs) this.#report()
    },
  }
  readonly #modelId: number
  readonly #connection: LaneConnection
  readonly #options: WorkerLaneOptions
  readonly #sender: LaneSender
  #reader: FrameReader | undefined
  #turnEnd: NodeJS.Immediate | undefined
  /** Totals. The addon counts a turn's bytes only after its frames, whose reports must already include them. */
  readonly #bytes = { heard: 0, inFrames: 0, reported: 0 }
  #heardAt = Number.NEGATIVE_INFINITY
  /** Blocks that are on the disk, of which the main thread has yet to hear. */
  readonly #written: number[] = []
  #isClosed = false

  constructor(modelId: number, connection: LaneConnection, options: WorkerLaneOptions) {
    this.#modelId = modelId
    this.#connection = connection
    this.#options = options
    this.#sender = new LaneSender(modelId, connection.write, options)
  }

  get #model(): ModelTable | undefined {
    return this.#isClosed ? undefined : this.#options.io.models.get(this.#modelId)
  }

  push(bytes: Uint8Array): void {
    if (this.#isClosed) return
    this.#reader ??= new FrameReader({
      lengths: () => this.#model?.lengths,
      buffer: this.sink.buffer,
      frame: (blocks, payload, coded) =>
        coded ? this.#receiveCoded(coded, payload) : this.#receive(blocks, payload, false),
    })
    this.#bytes.heard += bytes.length
    try {
      this.#reader.push(bytes)
    } catch (error) {
      this.close(messageOf(error))
    }
    this.#turnEnd ??= setImmediate(() => {
      this.#turnEnd = undefined
      this.sink.heard(0, true)
    })
  }

  send(holdingId: number, blocks: number[], coding: CodingPlan | undefined): void {
    this.#sender.send(holdingId, blocks, coding)
  }

  close(reason: string, badBlock?: number): void {
    if (this.#isClosed) return
    this.#report()
    this.#isClosed = true
    this.#sender.close()
    this.#connection.close()
    this.#options.emit({ type: 'closed', reason, badBlock })
  }

  /** A frame that the addon has not verified is hashed here, which also finds its wrong block if it has one. */
  #receive(blocks: number[], payload: Uint8Array, isVerified: boolean): void {
    const model = this.#model
    if (model === undefined) return
    const { io, writer } = this.#options
    const [wrong] = isVerified ? [] : io.mismatches(model, blocks, payload)
    if (wrong !== undefined) {
      this.close('a block failed its hash', blocks[wrong])
      return
    }
    const delivery = writer.deliver(model, blocks, payload)
    if (delivery.data !== payload) writer.recycle(payload.buffer)
    if (delivery.data === undefined && delivery.failures.length === 0) this.#written.push(...blocks)
    else this.#emitHeard(delivery)
  }

  #receiveCoded(entries: CodedBlock[], payload: Uint8Array): void {
    const model = this.#model
    if (model === undefined) return
    const { coded, writer } = this.#options
    try {
      const received = coded.receive(model, entries, payload)
      if ('badBlock' in received) this.close('a block failed its hash', received.badBlock)
      else this.#emitHeard(received)
    } catch (error) {
      this.close(messageOf(error))
    }
    writer.recycle(payload.buffer)
  }

  #report(): void {
    if (this.#written.length > 0) this.#emitHeard({ blocks: this.#written.splice(0), failures: [] })
    else if (this.#bytes.heard > this.#bytes.reported && !this.#isClosed) this.#emitHeard()
  }

  #emitHeard(delivery?: Delivery): void {
    const { heard, inFrames, reported } = this.#bytes
    this.#bytes.reported = Math.max(heard, inFrames)
    this.#options.emit({ type: 'heard', bytes: this.#bytes.reported - reported, delivery })
    this.#heardAt = performance.now()
  }
}
