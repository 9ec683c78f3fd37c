import { encodeRuns } from '../exchange/runs.js'
import { SendQueue, type Want } from '../exchange/send-queue.js'
import type { MessageStream } from '../session/message-stream.js'
import type { ModelTable } from '../store/blocks/holding.js'
import type { CodingPlan } from '../worker/messages.js'
import type { BlockLanes } from './block-lanes.js'
import { byHolding, type LocalBlocks } from './local-blocks.js'

export interface UploaderOptions {
  model: ModelTable
  localBlocks: LocalBlocks
  stream: MessageStream
  lanes: BlockLanes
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
    const { model, localBlocks, stream, lanes, plan } = this.#options
    while (this.#queue.size > 0) {
      const outlet = lanes.freeOutlet()
      if (outlet === undefined) return
      const taken = this.#queue.take(outlet.sendBytes, performance.now())
      for (const [holding, blocks] of byHolding(taken, (block) => localBlocks.servedFrom(block))) {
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
