import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { Allowance } from '../exchange/allowance.js'
import type { Demand, DemandSpec } from '../exchange/demand.js'
import type { Credit, Request } from '../exchange/ledger.js'
import { type Action, Scheduler } from '../exchange/scheduler.js'
import { LOCAL_TIER, type Source } from '../exchange/source.js'
import { BATCH_BYTES, batches } from '../store/blocks/block-io.js'
import type { Holding, ModelTable } from '../store/blocks/holding.js'
import type { Copied, Delivery } from '../worker/messages.js'
import type { WorkerPool } from '../worker/pool.js'
import type { Base } from './bases.js'
import { byHolding, type LocalBlocks } from './local-blocks.js'

const COPY_BYTES = 4 * BATCH_BYTES

/** Where a demand's blocks go. */
export interface Sink {
  /** The holding that workers write them to. Without one they are wanted in memory. */
  holding?: Holding
  /** Set if no caller sees the blocks until their file has been checked against the origin's hash. */
  isHeldBack?: boolean
  /** False for a block that workers copy to where it is wanted. Without this method, every block's bytes are needed. */
  needsBytes?(block: number): boolean
  /** `bytes` are valid only during the call. Returns whether the block has reached the sink. */
  take(block: number, bytes: Uint8Array | undefined, isLocal: boolean): boolean
  done(): void
  fail(error: TensorSwapError): void
}

/** A peer that blocks can be asked of. */
export interface Supplier {
  readonly name: string
  request(request: Request<Sink>): void
  /** It has had wants and sent nothing for half the timeout. */
  silent(): void
}

/** What a fetcher needs of the local peer. */
export interface FetchingPeer {
  readonly settings: { readonly timeoutMs: number }
  readonly pool: WorkerPool
  readonly credit: Credit
  readonly allowance: Allowance | undefined
  readonly events: { emit(name: 'block', latencyMs: number): unknown }
}

export interface FetcherOptions {
  peer: FetchingPeer
  model: ModelTable
  localBlocks: LocalBlocks
  /** A demand has been made, so the scheduler needs ticks. */
  demanded(): void
  /** A block has reached a sink that is not held back. */
  handedOver(block: number): void
  /** These blocks have been written, except to the holdings that have failed. */
  written(blocks: number[], failures: Delivery['failures']): void
  explainStuck(block: number, supplier: Supplier | undefined): TensorSwapError
}

/** Runs one model's scheduler: it carries out the actions, and hands what arrives to the sinks. */
export class Fetcher {
  readonly scheduler: Scheduler<Sink>
  /** The older version that deltas can be applied to. */
  base: Base | undefined
  /** While this is above 0, the scheduler is not polled. */
  pauses = 0
  readonly #options: FetcherOptions
  readonly #suppliers = new Map<Source<Sink>, Supplier>()
  /** This machine's own disks, which the scheduler sees as the best of the sources. */
  readonly #local: Source<Sink>
  #isPollDue = false

  constructor(options: FetcherOptions) {
    const { peer, model } = options
    this.#options = options
    const { credit, allowance, settings } = peer
    this.scheduler = new Scheduler({
      lengths: model.lengths,
      credit,
      allowance,
      timeoutMs: settings.timeoutMs,
      random: Math.random,
    })
    this.#local = this.scheduler.addSource(LOCAL_TIER)
  }

  /** The number of blocks that have been asked of other peers and have not arrived. */
  get wants(): number {
    return [...this.#suppliers.keys()].reduce((sum, source) => sum + source.flights.size, 0)
  }

  /** Whether every block is on this machine. */
  get holdsAll(): boolean {
    return this.#local.hasAll
  }

  get holdsAny(): boolean {
    return this.#local.count > 0
  }

  /** `bytesPerMs` is its rate in earlier sessions, if it has had any. */
  addSupplier(supplier: Supplier, bytesPerMs?: number): Source<Sink> {
    const source = this.scheduler.addSource(0, bytesPerMs)
    this.#suppliers.set(source, supplier)
    return source
  }

  removeSupplier(source: Source<Sink>): void {
    this.#suppliers.delete(source)
    this.scheduler.removeSource(source)
    this.pollSoon()
  }

  demand(spec: DemandSpec<Sink>): Demand<Sink> {
    const { blocks, tag } = spec
    for (const block of tag.holding === undefined ? blocks : [])
      if (tag.needsBytes?.(block) ?? true) this.#options.model.toMemory[block] = 1
    this.#options.demanded()
    this.pollSoon()
    return this.scheduler.demand(spec, performance.now())
  }

  cancel(demand: Demand<Sink>): void {
    this.scheduler.cancel(demand)
    this.pollSoon()
  }

  failAll(error: TensorSwapError): void {
    for (const demand of this.scheduler.demands) this.#fail(demand, error)
  }

  /** Brings the scheduler's view of the local disks up to date for these blocks. */
  localBlocksChanged(blocks: number[]): void {
    const isHere = (block: number): boolean => this.#options.localBlocks.copiedFrom(block) !== undefined
    this.scheduler.gained(this.#local, blocks.filter(isHere))
    this.scheduler.lost(
      this.#local,
      blocks.filter((block) => !isHere(block)),
    )
    this.pollSoon()
  }

  /** Has a worker hash a block that another peer says was wrong when this peer sent it. */
  recheck(block: number): void {
    this.#copy([block])
  }

  /** Coding has saved this many bytes of the blocks that came from the source. */
  saved(source: Source<Sink>, bytes: number): void {
    this.scheduler.heard(source, bytes, performance.now())
    this.#options.peer.allowance?.charge(this, -bytes)
  }

  deliver(source: Source<Sink>, { blocks, data, failures }: Delivery): void {
    const { peer, model, written, handedOver } = this.#options
    const errors = new Map<Sink, TensorSwapError>()
    const now = performance.now()
    let offset = 0
    for (const block of blocks) {
      const flight = source.isRemote ? source.flights.get(block) : undefined
      if (flight !== undefined) peer.events.emit('block', now - flight.askedAt)
      const bytes = data?.subarray(offset, offset + model.lengths[block])
      offset += model.lengths[block]
      if (bytes !== undefined) model.toMemory[block] = 0
      this.scheduler.received(source, block, (sink) => {
        try {
          const isTaken = !errors.has(sink) && sink.take(block, bytes, source === this.#local)
          if (isTaken && !sink.isHeldBack) handedOver(block)
          return isTaken
        } catch (error) {
          errors.set(sink, asTensorSwapError(error))
          return false
        }
      })
    }
    for (const demand of errors.size + failures.length > 0 ? this.scheduler.demands : []) {
      const failure = failures.find(({ holdingId }) => holdingId === demand.tag.holding?.id)
      const error = failure ? new TensorSwapError(failure.code, failure.message) : errors.get(demand.tag)
      if (error !== undefined) this.#fail(demand, error)
    }
    written(blocks, failures)
    this.pollSoon()
  }

  /** Polls the scheduler in a microtask, so that wants are on their way before a consumer that has just been woken starts to compute. */
  pollSoon(): void {
    if (this.#isPollDue) return
    this.#isPollDue = true
    queueMicrotask(() => {
      this.#isPollDue = false
      if (this.pauses > 0) return
      for (const action of this.scheduler.poll(performance.now())) this.#act(action)
    })
  }

  #act(action: Action<Sink>): void {
    if (action.type === 'done') action.demand.tag.done()
    else if (action.type === 'stuck') {
      action.demand.tag.fail(
        this.#options.explainStuck(action.block, action.source && this.#suppliers.get(action.source)),
      )
    } else if (action.type === 'silent') this.#suppliers.get(action.source)?.silent()
    else if (action.source !== this.#local) this.#suppliers.get(action.source)?.request(action)
    else if (action.type === 'want' && !action.want.rerank) this.#copy(action.want.blocks)
  }

  #fail(demand: Demand<Sink>, error: TensorSwapError): void {
    this.cancel(demand)
    demand.tag.fail(error)
  }

  #copy(all: number[]): void {
    const { peer, model, localBlocks } = this.#options
    for (const [holding, stretch] of byHolding(all, (block) => localBlocks.copiedFrom(block))) {
      for (const [first, end] of batches(
        stretch.map((block) => model.lengths[block]),
        COPY_BYTES,
      )) {
        const blocks = stretch.slice(first, end)
        if (holding === undefined) this.scheduler.lost(this.#local, blocks)
        else {
          peer.pool
            .copy(holding, blocks, (copied) => this.#copied(holding, blocks, copied))
            .catch((error) => this.failAll(asTensorSwapError(error)))
        }
      }
    }
    this.pollSoon()
  }

  #copied(holding: Holding, blocks: number[], { deliveries, faults }: Copied): void {
    const { model, localBlocks } = this.#options
    const failed = new Set(blocks)
    for (const delivery of deliveries) {
      const bytes = delivery.blocks.reduce((sum, block) => sum + model.lengths[block], 0)
      this.scheduler.heard(this.#local, bytes, performance.now())
      for (const block of delivery.blocks) failed.delete(block)
      this.deliver(this.#local, delivery)
    }
    for (const fault of faults) localBlocks.report(fault)
    if (holding.kind === 'old') for (const block of failed) holding.has[block] = 0
    this.scheduler.lost(this.#local, failed)
    this.localBlocksChanged([...failed])
  }
}
