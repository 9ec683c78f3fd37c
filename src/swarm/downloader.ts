import type { Request } from '../exchange/ledger.js'
import { encodeRuns } from '../exchange/runs.js'
import type { MessageStream } from '../session/message-stream.js'
import type { Sink } from './fetcher.js'

/** The most that a frame adds to each of its blocks. */
const FRAMING_BYTES = 12
const MAX_MS_LEFT = 2 ** 31 - 1

/** Sends one session's wants, and holds the other side to what they ask for. */
export class Downloader {
  readonly #stream: MessageStream
  readonly #lengths: Uint32Array
  /** How much the other side may still send. */
  #creditBytes = 0

  constructor(stream: MessageStream, lengths: Uint32Array) {
    this.#stream = stream
    this.#lengths = lengths
  }

  request(request: Request<Sink>): void {
    if (request.type === 'cancel') {
      this.#stream.send({ cancel: { runs: encodeRuns(request.blocks) } })
      return
    }
    const { blocks, priority, msLeft, order, rerank } = request.want
    if (!rerank) for (const block of blocks) this.#creditBytes += this.#lengths[block] + FRAMING_BYTES
    const left = Number.isFinite(msLeft) ? Math.max(-1, Math.min(Math.floor(msLeft), MAX_MS_LEFT)) : undefined
    this.#stream.send({ want: { runs: encodeRuns(blocks), priority, msLeft: left, order, rerank } })
  }

  /** Counts bytes that have come, and returns whether all so far were asked for. */
  take(bytes: number): boolean {
    this.#creditBytes -= bytes
    return this.#creditBytes >= 0
  }
}
