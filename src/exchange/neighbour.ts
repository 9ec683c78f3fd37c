import { grouped, TensorSwapError } from '../errors.js'
import { Announcer } from './announcer.js'
import type { Inventory } from './inventory.js'
import type { Request } from './ledger.js'
import type { Message, MessageBodies, Runs } from './messages.js'
import type { Standing } from './neighbours.js'
import { decodeRuns, encodeRuns } from './runs.js'
import type { Scheduler } from './scheduler.js'
import { MAX_WANTED_BLOCKS, SendQueue } from './send-queue.js'
import type { Source } from './source.js'

/** The most that a frame adds to each of its blocks. */
const FRAMING_BYTES = 12
const MAX_MS_LEFT = 2 ** 31 - 1
const MAX_EARLY_BYTES = 16 * 2 ** 20
/** What keeping an early message costs, beyond its runs. */
const EARLY_OVERHEAD_BYTES = 256

/** What the exchange of blocks needs once the manifest is known. */
export interface ModelBlocks {
  /** The length of each block. */
  lengths: Uint32Array
  inventory: Inventory
  scheduler: Pick<Scheduler<unknown>, 'gained' | 'lost' | 'heard' | 'giveUpOnLost' | 'mayWant'>
}

/** What a neighbour says of its own blocks. */
export type BlockNews = 'have' | 'lost' | 'spread'

type Started = ModelBlocks & { source: Source<unknown>; announcer: Announcer; uploads: SendQueue }

/** One end of one session: what the other peer has, what it has been told, and what each side wants of the other. */
export class Neighbour {
  readonly peerId: string
  readonly send: (message: Message) => void
  /** The blocks whose file, it says, has changed. */
  readonly withdrawn = new Set<number>()
  hasManifest = false
  wasSentManifest = false
  /** When a block was last asked for, sent or received. */
  activeAt: number
  readonly #joinedAt: number
  #movedAt: number
  #started: Started | undefined
  /** News that came before this peer had the manifest, without which block numbers cannot be checked. */
  #early: [BlockNews, MessageBodies['lost']][] = []
  #earlyBytes = 0
  /** How many more bytes the other peer may send. */
  #creditBytes = 0

  constructor(peerId: string, now: number, send: (message: Message) => void) {
    this.peerId = peerId
    this.send = send
    this.#joinedAt = now
    this.#movedAt = now
    this.activeAt = now
  }

  /** What it has and how it has performed. Undefined until `start`. */
  get source(): Source<unknown> | undefined {
    return this.#started?.source
  }

  get announcer(): Announcer | undefined {
    return this.#started?.announcer
  }

  /** Whether it has asked for blocks that have not been handed to a lane yet. */
  get hasUploads(): boolean {
    return !!this.#started?.uploads.size
  }

  /** Whether both ends have every block. */
  get isSpent(): boolean {
    return !!this.#started?.source.hasAll && this.#started.inventory.isComplete
  }

  standing(now: number): Standing {
    return { ageMs: now - this.#joinedAt, idleMs: now - this.#movedAt, isSpent: this.isSpent }
  }

  /** How long neither end has wanted anything of the other. */
  quietMs(now: number): number {
    return this.hasUploads || this.source?.flights.size ? 0 : now - this.activeAt
  }

  /** Begins the exchange of blocks, and returns the early news, which can be read now. */
  start(blocks: ModelBlocks, source: Source<unknown>): [BlockNews, MessageBodies['lost']][] {
    const announcer = new Announcer(blocks.inventory, source.has, this.send)
    this.#started = { ...blocks, source, announcer, uploads: new SendQueue(blocks.lengths) }
    return this.#early.splice(0)
  }

  /** Tells the scheduler what the neighbour has gained or lost, or has been asked for by others. */
  readNews(kind: BlockNews, { runs, reason = '' }: Runs & { reason?: string }): void {
    if (this.#started === undefined) {
      this.#keepEarly(kind, runs, reason)
      return
    }
    const { lengths, scheduler, source, announcer } = this.#started
    const blocks = decodeRuns(runs, lengths.length)
    if (kind === 'spread') for (const block of blocks) source.spread.add(block)
    else if (kind === 'have') {
      if (this.withdrawn.size > 0) for (const block of blocks) this.withdrawn.delete(block)
      scheduler.gained(source, blocks)
    } else {
      if (reason !== '') for (const block of blocks) this.withdrawn.add(block)
      scheduler.lost(source, blocks)
      // It may now need blocks whose haves were held back because it had them.
      announcer.flush()
    }
  }

  /** Sends one of the scheduler's wants or cancels. */
  request(request: Request<unknown>, now: number): void {
    if (this.#started === undefined) return
    this.activeAt = now
    if (request.type === 'cancel') {
      this.send({ cancel: { runs: encodeRuns(request.blocks) } })
      return
    }
    const { blocks, priority, msLeft, order, rerank } = request.want
    if (!rerank) for (const block of blocks) this.#creditBytes += this.#started.lengths[block] + FRAMING_BYTES
    const left = Number.isFinite(msLeft) ? Math.max(-1, Math.min(Math.floor(msLeft), MAX_MS_LEFT)) : undefined
    this.send({ want: { runs: encodeRuns(blocks), priority, msLeft: left, order, rerank } })
  }

  /** Counts bytes of frames that have come, and returns whether all so far were asked for. */
  heard(bytes: number, now: number): boolean {
    if (bytes > 0) this.#started?.scheduler.heard(this.#started.source, bytes, now)
    this.#creditBytes -= bytes
    return this.#creditBytes >= 0
  }

  /** A block has been sent or received. */
  moved(now: number): void {
    this.#movedAt = now
    this.activeAt = now
  }

  /**
   * Queues the blocks of a want, and returns them. Each neighbour has its own queue, so a priority orders one peer's
   * wants and gains nothing against another's.
   */
  readWant({ runs, msLeft = Number.POSITIVE_INFINITY, ...rank }: MessageBodies['want'], now: number): number[] {
    if (this.#started === undefined) return []
    const blocks = decodeRuns(runs, this.#started.lengths.length, MAX_WANTED_BLOCKS)
    this.#started.uploads.add({ ...rank, blocks, msLeft }, now)
    this.activeAt = now
    return blocks
  }

  readCancel({ runs }: Runs): void {
    this.#started?.uploads.cancel(decodeRuns(runs, this.#started.lengths.length))
  }

  /** Removes and returns the next blocks to send: as many as fit in `maxBytes`, and at least one if any is queued. */
  takeUploads(maxBytes: number, now: number): number[] {
    return this.#started?.uploads.take(maxBytes, now) ?? []
  }

  /** Puts blocks that could not be read back at the head of the queue, since another file may hold them by now. */
  retryUploads(blocks: number[], now: number): void {
    const rank = { priority: Number.MAX_SAFE_INTEGER, msLeft: Number.POSITIVE_INFINITY, order: 0 }
    this.#started?.uploads.add({ ...rank, blocks, rerank: false }, now)
  }

  /** Drops the neighbour's wants for blocks that this peer no longer has, and tells it so. */
  retract(blocks: number[], reason: string): void {
    this.#started?.uploads.cancel(blocks)
    this.#started?.announcer.lost(blocks, reason)
  }

  #keepEarly(kind: BlockNews, runs: Uint8Array, reason: string): void {
    // The runs are copied, because they may be a view that would keep a whole network buffer alive.
    this.#early.push([kind, { runs: new Uint8Array(runs), reason }])
    this.#earlyBytes += EARLY_OVERHEAD_BYTES + runs.length + 2 * reason.length
    if (this.#earlyBytes <= MAX_EARLY_BYTES) return
    throw new TensorSwapError('LIMIT_EXCEEDED', `early haves are over the limit of ${grouped(MAX_EARLY_BYTES)} bytes`)
  }
}
