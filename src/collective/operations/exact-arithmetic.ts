// What a rank computes for a slice that the float kernels do not take. It is done at once, on the group's thread.
import {
  type ExactTerm,
  isInteger,
  keepExtremes,
  type ReducibleDtype,
  sumF64,
  sumIntegers,
} from '../../kernels/exact.js'
import type { Failure } from '../record/record.js'
import type { ReduceOp } from './operation.js'
import type { ExactSlice, Operand } from './plan.js'
import type { Values } from './slice-frame.js'

const viewOf = (bytes: Uint8Array, at: number, length: number) =>
  new DataView(bytes.buffer, bytes.byteOffset + at, length)
const arrayOf = (view: DataView) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength)

/** Writes this rank's contribution to another's slice. The owner applies the weight. */
export function contributeExactly(inputs: Operand[], slice: ExactSlice, weight: number, to: Values): void {
  const { segments, width, framing } = slice
  if (weight === 0) to.bytes.fill(0, to.at, to.at + framing.valueBytes)
  else
    for (const { tensor, first, count, at } of segments)
      to.bytes.set(inputs[tensor].data.subarray(width * first, width * (first + count)), to.at + at)
}

/** Writes the result of a slice that this rank owns, or says which sum does not fit its dtype. */
export function reduceExactly(
  inputs: Operand[],
  { segments, width }: ExactSlice,
  op: ReduceOp,
  shares: (Values | undefined)[],
  weights: Float64Array,
  to: Values,
): Failure | undefined {
  const divisor = op === 'mean' ? weights.reduce((total, weight) => total + weight) : 1
  for (const { tensor, first, count, at } of segments) {
    const { name, dtype, data } = inputs[tensor]
    const length = width * count
    const target = viewOf(to.bytes, to.at + at, length)
    const terms = [...weights].flatMap((weight, rank): ExactTerm[] => {
      const share = shares[rank]
      const values = share ? viewOf(share.bytes, share.at + at, length) : viewOf(data, width * first, length)
      return weight === 0 ? [] : [{ values, weight }]
    })
    if (terms.length === 0) arrayOf(target).fill(0)
    else if (op === 'max' || op === 'min') {
      arrayOf(target).set(arrayOf(terms[0].values))
      // A lone term is compared with itself, which makes its NaNs the same as any other result's.
      for (const { values } of terms.slice(terms.length > 1 ? 1 : 0))
        keepExtremes(dtype as ReducibleDtype, op === 'max', values, target)
    } else if (!isInteger(dtype)) sumF64(terms, divisor, target)
    else if (terms.some(({ weight }) => !Number.isInteger(weight)))
      return { code: 'BAD_ARGUMENT', message: `the tensor '${name}' is ${dtype}, and a worker's weight is not whole` }
    else {
      const overflow = sumIntegers(terms, width, target)
      if (overflow === undefined) continue
      const sum = `element ${first + overflow.index} sums to ${overflow.sum}`
      return { code: 'BAD_ARGUMENT', message: `the tensor '${name}' overflows ${dtype}: ${sum}` }
    }
  }
  return undefined
}

/** Copies a result into the outputs. */
export function adoptExactly(outputs: Uint8Array[], { segments, width }: ExactSlice, from: Values): void {
  for (const { tensor, first, count, at } of segments)
    outputs[tensor].set(from.bytes.subarray(from.at + at, from.at + at + width * count), width * first)
}
