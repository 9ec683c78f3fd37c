// Lets the group thread read and write the caller's arrays in place.
import { constants } from 'node:buffer'
import { addon } from '../kernels/addon.js'
import type { LentRange, LentTensor, Loan } from './thread-messages.js'

/** Under this, a copy costs less than a loan. */
const MIN_LOAN_BYTES = 16 * 1024

/** Memory that its owner can shrink is not lent. */
export function isLendable({ length, buffer }: { length: number; buffer: ArrayBufferLike }): boolean {
  return addon !== undefined && length >= MIN_LOAN_BYTES && !(buffer as { resizable?: boolean }).resizable
}

/** The views that lie in one buffer. `length` is the sum of theirs. */
interface Neighbours {
  buffer: ArrayBufferLike
  views: Uint8Array[]
  length: number
  start: number
  end: number
}

function byBuffer(views: Uint8Array[]): Iterable<Neighbours> {
  const found = new Map<ArrayBufferLike, Neighbours>()
  for (const view of views) {
    const { buffer, byteOffset, length } = view
    const those = found.get(buffer) ?? { buffer, views: [], length: 0, start: byteOffset, end: byteOffset }
    found.set(buffer, those)
    those.views.push(view)
    those.length += length
    those.start = Math.min(those.start, byteOffset)
    those.end = Math.max(those.end, byteOffset + length)
  }
  return found.values()
}

/** The main thread's side of a call's loans. It keeps the bytes alive until `takeBack`. */
export class Loans {
  /** Copies, whose buffers go to the thread. */
  readonly moved: Uint8Array[] = []
  readonly #lent = new Map<number, Uint8Array>()

  /**
   * Lends those of the views that are worth it. A loan costs several microseconds, so views of one buffer share one:
   * a model's gradients from Python are hundreds of views of one mapping.
   */
  lendRanges(views: Uint8Array[]): Map<Uint8Array, LentRange> {
    const ranges = new Map<Uint8Array, LentRange>()
    const lend = (whole: Uint8Array, parts: Uint8Array[]): void => {
      const token = addon?.lend(whole) as number
      this.#lent.set(token, whole)
      for (const part of parts) ranges.set(part, [token, part.byteOffset - whole.byteOffset, part.length])
    }
    for (const those of byBuffer(views)) {
      if (!isLendable(those)) continue
      const { buffer, start, end } = those
      if (end - start <= constants.MAX_LENGTH) lend(new Uint8Array(buffer, start, end - start), those.views)
      else for (const view of those.views) lend(view, [view])
    }
    return ranges
  }

  /** Each tensor is lent, or else copied. */
  lendTensors(tensors: (Omit<LentTensor, 'data'> & { data: Uint8Array })[]): LentTensor[] {
    const ranges = this.lendRanges(tensors.map(({ data }) => data))
    return tensors.map(({ name, dtype, shape, data }) => ({
      name,
      dtype,
      shape,
      data: ranges.get(data) ?? this.#copy(data),
    }))
  }

  takeBack(): void {
    for (const token of this.#lent.keys()) addon?.takeBack(token)
    this.#lent.clear()
  }

  #copy(data: Uint8Array): Uint8Array {
    const copy = new Uint8Array(data)
    this.moved.push(copy)
    return copy
  }
}

/** The group thread's side of a call's loans. */
export class Borrowings {
  readonly #byToken = new Map<number, Uint8Array>()

  bytesOf(loan: Loan): Uint8Array {
    if (!Array.isArray(loan)) return loan
    const [token, at, length] = loan
    const whole = this.#byToken.get(token) ?? (addon?.borrow(token) as Uint8Array)
    this.#byToken.set(token, whole)
    return whole.subarray(at, at + length)
  }

  tensorOf(tensor: LentTensor): LentTensor & { data: Uint8Array } {
    return { ...tensor, data: this.bytesOf(tensor.data) }
  }

  /** Every view that `bytesOf` has given of a loan is then empty. */
  giveBack(): void {
    for (const whole of this.#byToken.values()) addon?.giveBack(whole)
  }
}
