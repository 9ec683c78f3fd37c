import type { Connection } from '@libp2p/interface'
import { BLOCK_BYTES } from '../dag/cut.js'
import { Heap } from '../exchange/heap.js'
import type { Host } from '../host/host.js'
import type { WorkerPool } from '../worker/pool.js'
import { type BitswapMessage, prefixOf, type WantEntry } from './message.js'
import { type PublicBlock, PublicBlocks } from './public-blocks.js'
import { MessageSender } from './streams.js'

/** A peer's wants past this many are dropped. Kubo does the same at half this number. */
export const MAX_QUEUED_WANTS = 2048
/** How many replies are read or sent at once. Each is about a block long, and a peer has at most one. */
const MAX_REPLIES = 64
const MAX_ANSWERS_PER_REPLY = 256

export interface BitswapServerOptions {
  host: Host
  pool: WorkerPool
  /** The peer's running totals. */
  bytes: { sent: number }
  settings: { timeoutMs: number }
}

type QueuedWant = WantEntry & { arrival: number }

/** One peer's wants, most pressing first. */
class PeerWants {
  readonly sender: MessageSender
  isBeingAnswered = false
  readonly #wants = new Map<string, QueuedWant>()
  readonly #queue = new Heap<QueuedWant>((a, b) => b.priority - a.priority || a.arrival - b.arrival)
  #arrivals = 0

  constructor(sender: MessageSender) {
    this.sender = sender
  }

  get next(): WantEntry | undefined {
    return this.#queue.first
  }

  /** Returns false if the queue is full. */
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

/** Answers Bitswap wants. Peers take turns of one reply each, so a priority only orders one peer's own wants. */
export class BitswapServer {
  readonly publicBlocks: PublicBlocks
  readonly #options: BitswapServerOptions
  readonly #peers = new Map<string, PeerWants>()
  /** The peers that wait for a turn, in order. */
  readonly #waiting = new Set<PeerWants>()
  #replies = 0

  constructor(options: BitswapServerOptions) {
    this.#options = options
    this.publicBlocks = new PublicBlocks(options.pool)
  }

  receive(connection: Connection, { wants, isFull }: BitswapMessage): void {
    if ((wants.length === 0 && !isFull) || connection.status !== 'open') return
    const peer = this.#wantsOf(connection)
    if (isFull) peer.clear()
    for (const want of wants) {
      if (!peer.add(want))
        this.#options.host.tellOfLimit(MAX_QUEUED_WANTS, 'Bitswap wants from one peer', 'further ones are dropped')
    }
    this.#offerTurn(peer)
  }

  /** Drops the wants of a peer that has no connection left. */
  forget(id: string): void {
    const peer = this.#peers.get(id)
    this.#peers.delete(id)
    peer?.clear()
    peer?.sender.close()
  }

  stop(): void {
    for (const id of this.#peers.keys()) this.forget(id)
  }

  #wantsOf({ remotePeer }: Connection): PeerWants {
    const { host, pool, settings } = this.#options
    const connection = (): Connection | undefined =>
      host.node.getConnections(remotePeer).find(({ status }) => status === 'open')
    const id = remotePeer.toString()
    const peer =
      this.#peers.get(id) ??
      new PeerWants(new MessageSender({ connection, timeoutMs: settings.timeoutMs, pacer: pool.uploadPacer }))
    this.#peers.set(id, peer)
    return peer
  }

  #offerTurn(peer: PeerWants): void {
    if (!peer.isBeingAnswered && peer.next !== undefined) this.#waiting.add(peer)
    for (const first of this.#waiting) {
      if (this.#replies >= MAX_REPLIES) return
      this.#waiting.delete(first)
      void this.#takeTurn(first)
    }
  }

  async #takeTurn(peer: PeerWants): Promise<void> {
    this.#replies++
    peer.isBeingAnswered = true
    // If a reply fails, the peer's wants are dropped. A peer that is still there will send them again.
    await this.#reply(peer).catch(() => peer.clear())
    this.#replies--
    peer.isBeingAnswered = false
    this.#offerTurn(peer)
  }

  async #reply(peer: PeerWants): Promise<void> {
    const presences: BitswapMessage['presences'] = []
    const blocks: BitswapMessage['blocks'] = []
    const toSend: { want: WantEntry; item: PublicBlock }[] = []
    let bytes = 0
    for (let want = peer.next; want !== undefined; want = peer.next) {
      if (bytes >= BLOCK_BYTES || toSend.length + presences.length >= MAX_ANSWERS_PER_REPLY) break
      const item = this.publicBlocks.find(want.cid)
      peer.delete(want.cid)
      if (item !== undefined && want.kind === 'block') {
        toSend.push({ want, item })
        bytes += item.length
      } else if (item !== undefined || want.sendDontHave) presences.push({ cid: want.cid, isHeld: item !== undefined })
    }
    for (const [index, data] of (await this.publicBlocks.read(toSend.map(({ item }) => item))).entries()) {
      const { cid, sendDontHave } = toSend[index].want
      if (data !== undefined) blocks.push({ prefix: prefixOf(cid), data })
      else if (sendDontHave) presences.push({ cid, isHeld: false })
    }
    if (blocks.length + presences.length === 0) return
    this.#options.bytes.sent += blocks.reduce((sum, { data }) => sum + data.length, 0)
    await peer.sender.send({ blocks, presences })
  }
}
