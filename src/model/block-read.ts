import type { TensorSwapError } from '../errors.js'
import type { Demand } from '../exchange/demand.js'
import type { Fetcher, Sink } from '../swarm/fetcher.js'
import type { Assembly } from './assembly.js'

/** The part of an assembly that lies in one block. `leaf` is the block's position in its file. */
export interface Piece {
  assembly: Assembly
  leaf: number
}

export interface Urgency {
  priority: number
  /** On the clock of `performance.now()`; infinite if there is none. */
  deadline: number
  order: number
}

export interface BlockReadEvents<Own extends Piece> {
  arrived(piece: Own, bytes: number): void
  done(): void
  fail(error: TensorSwapError): void
}

/** One demand on the fetcher for the blocks of some pieces. It copies each block into its assemblies as it arrives. */
export class BlockRead<Own extends Piece = Piece> {
  readonly #fetcher: Fetcher
  readonly #sink: Sink
  readonly #missing = new Map<number, Own[]>()
  #demand: Demand<Sink>

  constructor(fetcher: Fetcher, pieces: Own[], urgency: Urgency, events: BlockReadEvents<Own>) {
    this.#fetcher = fetcher
    for (const piece of pieces) {
      const block = piece.assembly.file.blocks[piece.leaf]
      const sharing = this.#missing.get(block)
      if (sharing === undefined) this.#missing.set(block, [piece])
      else sharing.push(piece)
    }
    const take = (block: number, bytes: Uint8Array | undefined): boolean => {
      if (bytes === undefined) return false
      for (const piece of this.#missing.get(block) ?? []) events.arrived(piece, piece.assembly.put(piece.leaf, bytes))
      return this.#missing.delete(block)
    }
    this.#sink = { take, done: events.done, fail: events.fail }
    this.#demand = this.#ask(urgency)
  }

  /** The new demand is made before the old is cancelled, so that blocks in flight stay in flight. */
  rerank(urgency: Urgency): void {
    if (!this.#fetcher.scheduler.demands.has(this.#demand)) return
    const old = this.#demand
    this.#demand = this.#ask(urgency)
    this.#fetcher.cancel(old)
  }

  cancel(): void {
    this.#fetcher.cancel(this.#demand)
  }

  #ask(urgency: Urgency): Demand<Sink> {
    return this.#fetcher.demand({ ...urgency, blocks: [...this.#missing.keys()], bulk: false, tag: this.#sink })
  }
}

export function piecesOf(assembly: Assembly): Piece[] {
  return assembly.leaves.map((leaf) => ({ assembly, leaf }))
}
