import type { Connection } from '@libp2p/interface'
import { BLOCK_BYTES } from '../dag/cut.js'
import { Heap } from '../exchange/heap.js'
import type { Context } from '../peer/context.js'
import { type BitswapMessage, prefixOf, type WantEntry } from './message.js'
import { Shelf, type Shelved } from './shelf.js'
import { Outbox } from './streams.js'

/** For each peer. Further wants are dropped, as Kubo drops them at half this. */
export const MAX_QUEUED_WANTS = 2048
/** Replies being read or sent at once, each of about a block, and at most one for each peer. */
const MAX_REPLIES = 64
const MAX_ANSWERS_PER_REPLY = 256

type Queued = WantEntry & { arrival: number }

/** One peer's wants, most pressing first. */
class Asker {
  readonly outbox: Outbox
  isBeingAnswered = false
  readonly #wants = new Map<string, Queued>()
  readonly #queue = new Heap<Queued>((a, b) => b.priority - a.priority || a.arrival - b.arrival)
  #arrivals = 0

  constructor(outbox: Outbox) {
    this.outbox = outbox
  }

  get next(): WantEntry | undefined {
    return this.#queue.first
  }

  /** False if there is no room for it. */
  add(entry: WantEntry): boolean {
    const known = this.#wants.get(entry.cid)
    if (known?.kind === 'block' && entry.kind === 'have') return true
    this.delete(entry.cid)
    if (entry.kind === 'cancel' || entry.cid === '') return true
    if (this.#wants.size >= MAX_QUEUED_WANTS) return false
    const want = { ...entry, arrival: known?.arrival ?? this.#arrivals++ }
    this.#wants.set(want.cid, want)
    this.#queue.add(want)
    return true
  }

  delete(cid: string): void {
    const want = this.#wants.get(cid)
    if (want !== undefined) this.#queue.delete(want)
    this.#wants.delete(cid)
  }

  clear(): void {
    for (const cid of this.#wants.keys()) this.delete(cid)
  }
}

/** Answers Bitswap wants. Peers take turns, a reply each, so a priority orders one peer's wants and no more. */
export class Server {
  readonly shelf: Shelf
  readonly #context: Context
  readonly #askers = new Map<string, Asker>()
  /** Those that wait for a turn, in order. */
  readonly #line = new Set<Asker>()
  #replies = 0

  constructor(context: Context) {
    this.#context = context
    this.shelf = new Shelf(context.pool)
  }

  receive(connection: Connection, { wants, isFull }: BitswapMessage): void {
    if ((wants.length === 0 && !isFull) || connection.status !== 'open') return
    const asker = this.#askerOn(connection)
    if (isFull) asker.clear()
    for (const want of wants) {
      if (!asker.add(want))
        this.#context.host.tellOfLimit(MAX_QUEUED_WANTS, 'Bitswap wants from one peer', 'further ones are dropped')
    }
    this.#offerTurn(asker)
  }

  /** The peer has no connection left. */
  forget(id: string): void {
    const asker = this.#askers.get(id)
    this.#askers.delete(id)
    asker?.clear()
    asker?.outbox.close()
  }

  stop(): void {
    for (const id of this.#askers.keys()) this.forget(id)
  }

  #askerOn({ remotePeer }: Connection): Asker {
    const { host, pool, settings } = this.#context
    const connection = (): Connection | undefined =>
      host.node.getConnections(remotePeer).find(({ status }) => status === 'open')
    const id = remotePeer.toString()
    const asker =
      this.#askers.get(id) ??
      new Asker(new Outbox({ connection, timeoutMs: settings.timeoutMs, pacer: pool.uploadPacer }))
    this.#askers.set(id, asker)
    return asker
  }

  #offerTurn(asker: Asker): void {
    if (!asker.isBeingAnswered && asker.next !== undefined) this.#line.add(asker)
    for (const first of this.#line) {
      if (this.#replies >= MAX_REPLIES) return
      this.#line.delete(first)
      void this.#takeTurn(first)
    }
  }

  async #takeTurn(asker: Asker): Promise<void> {
    this.#replies++
    asker.isBeingAnswered = true
    // A peer that cannot be answered is owed nothing. If it is still there, it asks again.
    await this.#reply(asker).catch(() => asker.clear())
    this.#replies--
    asker.isBeingAnswered = false
    this.#offerTurn(asker)
  }

  async #reply(asker: Asker): Promise<void> {
    const { presences, blocks }: Pick<BitswapMessage, 'presences' | 'blocks'> = { presences: [], blocks: [] }
    const toSend: { want: WantEntry; item: Shelved }[] = []
    let bytes = 0
    for (let want = asker.next; want !== undefined; want = asker.next) {
      if (bytes >= BLOCK_BYTES || toSend.length + presences.length >= MAX_ANSWERS_PER_REPLY) break
      const item = this.shelf.find(want.cid)
      asker.delete(want.cid)
      if (item !== undefined && want.kind === 'block') {
        toSend.push({ want, item })
        bytes += item.length
      } else if (item !== undefined || want.sendDontHave) presences.push({ cid: want.cid, isHeld: item !== undefined })
    }
    for (const [index, data] of (await this.shelf.read(toSend.map(({ item }) => item))).entries()) {
      const { cid, sendDontHave } = toSend[index].want
      if (data !== undefined) blocks.push({ prefix: prefixOf(cid), data })
      else if (sendDontHave) presences.push({ cid, isHeld: false })
    }
    if (blocks.length + presences.length === 0) return
    this.#context.bytes.sent += blocks.reduce((sum, { data }) => sum + data.length, 0)
    await asker.outbox.send({ blocks, presences })
  }
}
