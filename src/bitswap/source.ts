import { DAG_PB, RAW } from '../dag/address.js'
import { asTensorSwapError } from '../errors.js'
import type { Request } from '../exchange/ledger.js'
import type { Want } from '../exchange/send-queue.js'
import type { Source } from '../exchange/source.js'
import { batches } from '../store/blocks/block-io.js'
import { digestOf } from '../store/blocks/hasher.js'
import type { Content } from '../swarm/content.js'
import type { Sink, Supplier } from '../swarm/fetcher.js'
import type { BitswapClient, WantOwner } from './client.js'
import { binaryText } from './message.js'

/** How many of the blocks that the peer lacked are asked about in one go. */
const PROBES = 256
const ORDERS = 2 ** 20
const LEVELS = { lowest: -1023, highest: 1023 }

/** Packs a want's priority and order into Bitswap's one int32. The scheduler has already raised it for any deadline. */
function priorityOf({ priority, order }: Want): number {
  const level = Math.min(Math.max(priority, LEVELS.lowest), LEVELS.highest) - LEVELS.lowest
  return level * ORDERS + Math.max(1, ORDERS - 1 - order)
}

/** A Bitswap peer as one model's scheduler sees it. It is taken to have every block until it says otherwise. */
export class BitswapSource implements Supplier {
  readonly name: string
  readonly content: Content
  readonly source: Source<Sink>
  readonly #client: BitswapClient
  readonly #owner: WantOwner
  /**
   * The blocks that are wanted, by digest. Priority 0 marks a probe, which only asks whether the peer has the block.
   */
  readonly #asked = new Map<string, { block: number; priority: number }>()
  /** Blocks that it lacked and that are not being asked about, the longest ago first. */
  readonly #lacking = new Set<number>()

  constructor(content: Content, client: BitswapClient, owner: WantOwner) {
    this.name = owner.name
    this.content = content
    this.#client = client
    this.#owner = owner
    this.source = content.fetcher.addSupplier(this)
  }

  /** Called once the peer has shown that it has the root. */
  open(roundTripMs: number): void {
    this.source.roundTripMs = roundTripMs
    this.#gained(this.source.has.keys())
  }

  close(): void {
    for (const digest of this.#asked.keys()) this.#cancel(digest)
    this.content.fetcher.removeSupplier(this.source)
  }

  request(request: Request<Sink>): void {
    if (request.type === 'cancel') {
      for (const block of request.blocks) this.#cancel(this.#digestOf(block))
      return
    }
    const held: Uint8Array[] = []
    for (const block of request.want.blocks) {
      const leaf = this.content.manifest.heldLeaf(block)
      if (leaf === undefined) this.#ask(block, priorityOf(request.want))
      else if (!request.want.rerank) held.push(leaf)
    }
    for (const [first, end, bytes] of batches(held.map(({ length }) => length)))
      this.#replay(held.slice(first, end), bytes)
  }

  silent(): void {
    this.#owner.dropSilent()
  }

  answered(digest: string, isHeld: boolean): void {
    const asked = this.#asked.get(digest)
    if (asked === undefined) return
    const { block, priority } = asked
    this.#asked.delete(digest)
    if (!isHeld) {
      this.#lacking.add(block)
      this.content.fetcher.scheduler.lost(this.source, [block])
      this.content.fetcher.pollSoon()
    } else if (!this.source.has[block]) {
      this.#gained([block])
      // A peer that has one of them now may well have the rest.
      this.probe(2)
    } else if (this.source.flights.has(block)) {
      // The block came for another model, and a worker handled it before this model was known, so it is asked for
      // again.
      this.#ask(block, priority)
    }
  }

  /** Asks whether it now has some of the blocks that it lacked. */
  probe(count = PROBES): void {
    let left = count
    for (const block of this.#lacking) {
      if (left-- === 0) return
      this.#lacking.delete(block)
      this.#ask(block, 0)
    }
  }

  #gained(blocks: Iterable<number>): void {
    this.content.fetcher.scheduler.gained(this.source, blocks)
    this.content.fetcher.pollSoon()
  }

  /**
   * Delivers leaves that came with the manifest as if the peer had just sent them, so that they are not fetched twice.
   */
  #replay(leaves: Uint8Array[], bytes: number): void {
    const buffer = new Uint8Array(bytes)
    let end = 0
    const copies = leaves.map((leaf) => {
      buffer.set(leaf, end)
      end += leaf.length
      return buffer.subarray(end - leaf.length, end)
    })
    const { fetcher } = this.content
    fetcher.scheduler.heard(this.source, bytes, performance.now())
    this.#client.receiveLeaves(copies).catch((error) => fetcher.failAll(asTensorSwapError(error)))
  }

  #ask(block: number, priority: number): void {
    const digest = this.#digestOf(block)
    const codec = this.content.manifest.wrapped?.[block] ? DAG_PB : RAW
    const isV0 = codec === DAG_PB && this.content.manifest.root.version === 0
    this.#asked.set(digest, { block, priority })
    const cid = `${isV0 ? '' : String.fromCharCode(1, codec)}\x12\x20${digest}`
    this.#client.want(this.#owner, cid, priority ? 'block' : 'have', priority)
  }

  #cancel(digest: string): void {
    if (this.#asked.delete(digest)) this.#client.cancel(this.#owner, digest)
  }

  #digestOf(block: number): string {
    return binaryText(digestOf(this.content.manifest.digests, block))
  }
}
