import { News } from '../exchange/news.js'
import { encodeRuns, flagged } from '../exchange/runs.js'
import type { MessageStream } from '../session/message-stream.js'
import type { Message } from '../session/wire.js'
import type { Content } from './content.js'

/** So many blocks fit in one message however they are scattered. */
const BLOCKS_PER_MESSAGE = 262_144

/** What one neighbour is told of blocks: those that we have or have lost, and those that others have asked us for. */
export class Announcer {
  readonly #stream: MessageStream
  readonly #content: Content
  readonly #otherHas: Uint8Array
  readonly #haves = new News()

  /** The first `have`, even an empty one, says that we have the manifest. */
  constructor(stream: MessageStream, content: Content, otherHas: Uint8Array) {
    this.#stream = stream
    this.#content = content
    this.#otherHas = otherHas
    const offered = flagged(content.offered)
    if (offered.length === 0) stream.send({ have: { runs: new Uint8Array() } })
    this.#send(offered, (runs) => ({ have: { runs } }))
    for (const [reason, blocks] of content.withdrawn) {
      const stillLost = blocks.filter((block) => !content.offered[block])
      this.lost(stillLost, reason)
    }
  }

  gained(blocks: number[]): void {
    this.#haves.add(blocks)
    this.flush()
  }

  lost(blocks: number[], reason: string): void {
    this.#send(blocks, (runs) => ({ lost: { runs, reason } }))
  }

  /** These go at once, since a hint that is late has two peers ask for one block. */
  spread(blocks: number[]): void {
    this.#send(
      blocks.filter((block) => !this.#otherHas[block]),
      (runs) => ({ spread: { runs } }),
    )
  }

  /** Call it at each tick, and with `isAllNeeded` when the neighbour has lost blocks or must know what a leaver has. */
  flush(isAllNeeded = false): void {
    const { fetcher, offered } = this.#content
    const haves =
      isAllNeeded || fetcher.holdsAll ? this.#haves.takeAll() : this.#haves.takeDue(performance.now(), this.#otherHas)
    this.#send(
      [...new Set(haves)].filter((block) => offered[block]),
      (runs) => ({ have: { runs } }),
    )
  }

  #send(blocks: number[], message: (runs: Uint8Array<ArrayBuffer>) => Partial<Message>): void {
    for (let at = 0; at < blocks.length; at += BLOCKS_PER_MESSAGE) {
      this.#stream.send(message(encodeRuns(blocks.slice(at, at + BLOCKS_PER_MESSAGE))))
    }
  }
}
