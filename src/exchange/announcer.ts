import type { Inventory } from './inventory.js'
import type { Message } from './messages.js'
import { encodeRuns, flagged } from './runs.js'

/** This many blocks fit in one message, however they are scattered. */
const BLOCKS_PER_MESSAGE = 262_144
/** Haves are gathered for this long. A message costs each end up to 0.4 ms, too much to send one for every block. */
const HAVES_EVERY_MS = 300

/** Tells one neighbour which blocks this peer has gained or lost, and which ones others have asked it for. */
export class Announcer {
  readonly #inventory: Inventory
  readonly #otherHas: Uint8Array
  readonly #send: (message: Message) => void
  #gained: number[] = []
  /** Gained blocks that the neighbour has too. It hears of them only when it must know all that this peer has. */
  #deferred: number[] = []
  #toldAt = Number.NEGATIVE_INFINITY

  /** Sends the first `have`. Even an empty one tells the neighbour that this peer has the manifest. */
  constructor(inventory: Inventory, otherHas: Uint8Array, send: (message: Message) => void) {
    this.#inventory = inventory
    this.#otherHas = otherHas
    this.#send = send
    const offered = flagged(inventory.has)
    if (offered.length === 0) send({ have: { runs: new Uint8Array() } })
    this.#sendHaves(offered)
    for (const [reason, blocks] of inventory.withdrawn) {
      const stillLost = blocks.filter((block) => !inventory.has[block])
      this.lost(stillLost, reason)
    }
  }

  gained(blocks: number[], now: number): void {
    for (const block of blocks) this.#gained.push(block)
    this.tick(now)
  }

  lost(blocks: number[], reason: string): void {
    this.#sendRuns(blocks, (runs) => ({ lost: { runs, reason } }))
  }

  /** These hints are not gathered, because a late one lets two peers ask for the same block. */
  spread(blocks: number[]): void {
    const lacked = blocks.filter((block) => !this.#otherHas[block])
    this.#sendRuns(lacked, (runs) => ({ spread: { runs } }))
  }

  /** Sends the haves that are due. The first go at once, and those that follow closely go together. */
  tick(now: number): void {
    if (this.#inventory.isComplete) this.flush()
    if (this.#gained.length === 0 || now - this.#toldAt < HAVES_EVERY_MS) return
    const due: number[] = []
    for (const block of this.#gained.splice(0)) (this.#otherHas[block] ? this.#deferred : due).push(block)
    if (due.length > 0) this.#toldAt = now
    this.#sendHaves(due)
  }

  /** Sends every have that has been held back. */
  flush(): void {
    if (this.#deferred.length + this.#gained.length === 0) return
    this.#sendHaves([...this.#deferred.splice(0), ...this.#gained.splice(0)])
  }

  #sendHaves(blocks: number[]): void {
    const offered: number[] = []
    for (const block of new Uint32Array(blocks).sort())
      if (this.#inventory.has[block] && block !== offered.at(-1)) offered.push(block)
    this.#sendRuns(offered, (runs) => ({ have: { runs } }))
  }

  #sendRuns(blocks: number[], message: (runs: Uint8Array<ArrayBuffer>) => Message): void {
    for (let at = 0; at < blocks.length; at += BLOCKS_PER_MESSAGE) {
      this.#send(message(encodeRuns(blocks.slice(at, at + BLOCKS_PER_MESSAGE))))
    }
  }
}
