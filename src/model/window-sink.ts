import type { TensorSwapError } from '../errors.js'
import type { ModelTable } from '../store/blocks/holding.js'
import { abandon, reserve, takeAwaited, takeFilled } from '../store/blocks/window.js'
import type { Sink } from '../swarm/fetcher.js'
import type { Cover } from './assembly.js'
import type { OpenWindow } from './open-window.js'

/** The bytes of a cover that lie in one block. `leaf` is the block's position in its file. */
export interface WindowPiece {
  cover: Cover
  leaf: number
  /** Where it starts in the flow. */
  position: number
  length: number
  hasArrived: boolean
}

export interface WindowSinkEvents<Piece> {
  arrived(piece: Piece): void
  done(): void
  fail(error: TensorSwapError): void
}

/**
 * Puts pieces into a window as their blocks arrive. A worker copies a block that is needed whole and in one place. The
 * main thread copies the others: slices, repeated blocks, and those that were not cut at tensor boundaries.
 */
export class WindowSink<Piece extends WindowPiece> implements Sink {
  readonly done: () => void
  readonly fail: (error: TensorSwapError) => void
  readonly #model: ModelTable
  readonly #window: OpenWindow
  readonly #arrived: (piece: Piece) => void
  readonly #missing = new Map<number, Piece[]>()
  /** The number of each block's reservation. */
  readonly #reserved = new Map<number, number>()

  constructor(model: ModelTable, window: OpenWindow, pieces: Piece[], events: WindowSinkEvents<Piece>) {
    this.done = events.done
    this.fail = events.fail
    this.#model = model
    this.#window = window
    this.#arrived = events.arrived
    for (const piece of pieces) {
      const block = piece.cover.file.blocks[piece.leaf]
      const sharing = this.#missing.get(block)
      if (sharing === undefined) this.#missing.set(block, [piece])
      else sharing.push(piece)
    }
    for (const [block, sharing] of this.#missing) {
      if (sharing.length > 1 || sharing[0].length < model.lengths[block]) continue
      const number = reserve(model.reservations, block, window.shared, sharing[0].position % window.byteLength)
      if (number !== undefined) this.#reserved.set(block, number)
    }
  }

  get blocks(): number[] {
    return [...this.#missing.keys()]
  }

  needsBytes(block: number): boolean {
    return !this.#reserved.has(block)
  }

  take(block: number, bytes: Uint8Array | undefined): boolean {
    const { reservations } = this.#model
    const [pieces = [], number] = [this.#missing.get(block), this.#reserved.get(block)]
    const isFilled = number !== undefined && takeFilled(reservations, block, number)
    // A worker that is still copying the block will deliver it again.
    if (!isFilled && (bytes === undefined || (number !== undefined && !takeAwaited(reservations, block, number))))
      return false
    this.#reserved.delete(block)
    for (const piece of pieces) {
      if (!isFilled) this.#window.write(piece.cover.partOf(piece.leaf, bytes as Uint8Array), piece.position)
      piece.hasArrived = true
      this.#arrived(piece)
    }
    return this.#missing.delete(block)
  }

  /** Call it once the demand has been cancelled. */
  abandon(): void {
    for (const block of this.#reserved.keys()) abandon(this.#model.reservations, block)
    this.#reserved.clear()
  }
}
