import { encodeRuns } from '../exchange/runs.js'
import { SendQueue, type Want } from '../exchange/send-queue.js'
import type { Lanes } from '../net/lanes.js'
import type { MessageStream } from '../net/message-stream.js'
import type { CodingPlan } from '../net/worker-messages.js'
import type { ModelTable } from '../store/holding.js'
import { byHolding, type Stock } from './stock.js'

export interface UploaderOptions {
  model: ModelTable
  stock: Stock
  stream: MessageStream
  lanes: Lanes
  plan(): CodingPlan | undefined
}

/**
 * Serves one session's wants. Each session has its own queue and its own lanes, so a priority orders one peer's
 * wants and buys nothing against another's.
 */
export class Uploader {
  readonly #options: UploaderOptions
  readonly #queue: SendQueue

  constructor(options: UploaderOptions) {
    this.#options = options
    this.#queue = new SendQueue(options.model.lengths)
  }

  want(want: Want): void {
    this.#queue.add(want, performance.now())
    this.pump()
  }

  cancel(blocks: number[]): void {
    this.#queue.cancel(blocks)
  }

  /** Takes back blocks that a worker could not read, since they may be in another holding by now. */
  retry(blocks: number[]): void {
    this.want({ blocks, priority: Number.MAX_SAFE_INTEGER, msLeft: Number.POSITIVE_INFINITY, order: 0, rerank: false })
  }

  pump(): void {
    const { model, stock, stream, lanes, plan } = this.#options
    while (this.#queue.size > 0) {
      const outlet = lanes.freeOutlet()
      if (outlet === undefined) return
      const taken = this.#queue.take(outlet.sendBytes, performance.now())
      for (const [holding, blocks] of byHolding(taken, (block) => stock.servedFrom(block))) {
        if (holding === undefined) {
          stream.send({ lost: { runs: encodeRuns(blocks), reason: '' } })
          continue
        }
        const bytes = blocks.reduce((sum, block) => sum + model.lengths[block], 0)
        outlet.send(holding.id, blocks, bytes, plan())
      }
    }
  }
}
