import { accumulate, convert, quantise } from '../kernels/floats.js'
import { bytesOf, FORMATS } from '../kernels/formats.js'
import type { Operand, Slice } from './plan.js'
import type { Draft } from './residuals.js'
import type { Values } from './slice-frame.js'

/** One rank's tensors in one attempt. Only int8 has drafts. */
export interface Tensors {
  inputs: Operand[]
  outputs: Uint8Array[]
  drafts: Draft[] | undefined
}

/** The f32 sum of one segment. All reductions of a thread share it, so it stays in the CPU's cache. */
let sum = new Uint8Array(0)

/** Writes this rank's contribution to another's slice. The owner applies `weight`, except in int8. */
export function contribute({ inputs, drafts }: Tensors, slice: Slice, weight: number, to: Values): void {
  const { tensorFormat, wireFormat, segments, framing } = slice
  if (weight === 0) to.bytes.fill(0, to.at, to.at + framing.valueBytes)
  for (const { tensor, first, count, at } of segments) {
    const { data } = inputs[tensor]
    const dataAt = bytesOf(tensorFormat, first)
    if (drafts === undefined) {
      if (weight > 0) convert(data, dataAt, tensorFormat, count, 1, to.bytes, to.at + at, wireFormat)
      continue
    }
    const { current, next } = drafts[tensor]
    if (weight > 0)
      quantise(data, dataAt, tensorFormat, count, weight, 1, to.bytes, to.at + at, current, next, 4 * first)
    else if (current) next.set(current.subarray(4 * first, 4 * (first + count)), 4 * first)
    else next.fill(0, 4 * first, 4 * (first + count))
  }
}

/** Writes the result of a slice that this rank owns. `shares` has the others' contributions, and a gap for its own. */
export function reduce(
  { inputs, drafts }: Tensors,
  { tensorFormat, wireFormat, segments }: Slice,
  shares: (Values | undefined)[],
  weights: Float32Array,
  divisor: number,
  to: Values,
): void {
  for (const { tensor, first, count, at } of segments) {
    if (sum.length < 4 * count) sum = new Uint8Array(4 * count)
    let isFirst = true
    for (let rank = 0; rank < weights.length; rank++) {
      const share = shares[rank]
      const weight = weights[rank]
      if (weight === 0) continue
      if (share) accumulate(share.bytes, share.at + at, wireFormat, count, drafts ? 1 : weight, sum, isFirst)
      else accumulate(inputs[tensor].data, bytesOf(tensorFormat, first), tensorFormat, count, weight, sum, isFirst)
      isFirst = false
    }
    if (isFirst) sum.fill(0, 0, 4 * count)
    if (drafts === undefined) {
      convert(sum, 0, FORMATS.F32, count, divisor, to.bytes, to.at + at, wireFormat)
      continue
    }
    // The residual is in the units of the sum, like a contributor's, so it stays good when the slice changes owner.
    const { current, next } = drafts[tensor]
    quantise(
      sum,
      0,
      FORMATS.F32,
      count,
      1,
      divisor,
      to.bytes,
      to.at + at,
      isFirst ? undefined : current,
      next,
      4 * first,
    )
  }
}

/** Copies a result into the outputs. Its owner does so too, from the bytes that it sends. */
export function adopt({ outputs, drafts }: Tensors, { tensorFormat, wireFormat, segments }: Slice, from: Values): void {
  for (const { tensor, first, count, at } of segments) {
    const outputAt = bytesOf(tensorFormat, first)
    const isAllFinite = convert(from.bytes, from.at + at, wireFormat, count, 1, outputs[tensor], outputAt, tensorFormat)
    if (drafts && !isAllFinite) drafts[tensor].isSpoiled = true
  }
}
