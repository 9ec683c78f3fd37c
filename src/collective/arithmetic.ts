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
  rank: number
  ranks: number
}

/** The f32 sum of one segment. All reductions of a thread share it, so it stays in the CPU's cache. */
let sum = new Uint8Array(0)
let shrunk = new Uint8Array(0)

/**
 * A segment's residual. One that was left under larger weights shrinks with them: otherwise the rounding of a full
 * batch, divided by the weight of a short one, would swamp that one's mean.
 */
function owed({ current }: Draft, first: number, count: number, shrinkBy: number): Uint8Array | undefined {
  if (current === undefined || !(shrinkBy > 1)) return current?.subarray(4 * first)
  if (shrunk.length < 4 * count) shrunk = new Uint8Array(4 * count)
  convert(current, 4 * first, FORMATS.F32, count, Math.min(shrinkBy, 2 ** 127), shrunk, 0, FORMATS.F32)
  return shrunk
}

/** Writes this rank's contribution to another's slice. The owner applies `weight`, except in int8. */
export function contribute({ inputs, drafts, rank, ranks }: Tensors, slice: Slice, weight: number, to: Values): void {
  const { tensorFormat, wireFormat, segments, framing } = slice
  if (weight === 0) to.bytes.fill(0, to.at, to.at + framing.valueBytes)
  for (const { tensor, first, count, at } of segments) {
    const { data } = inputs[tensor]
    const dataAt = bytesOf(tensorFormat, first)
    if (drafts === undefined) {
      if (weight > 0) convert(data, dataAt, tensorFormat, count, 1, to.bytes, to.at + at, wireFormat)
      continue
    }
    const { current, next, weighting: old } = drafts[tensor]
    if (weight > 0) {
      // If the membership has changed, this residual may date from when this worker owned the slice. It is then the
      // rounding error of a whole sum, and not of one contribution.
      const oldWeight =
        old && (old.rank === rank && old.ranks === ranks ? old.own : Math.max(old.own, old.total / old.ranks))
      const residual = owed(drafts[tensor], first, count, (oldWeight ?? 0) / weight)
      quantise(
        data,
        dataAt,
        tensorFormat,
        count,
        weight,
        1,
        to.bytes,
        to.at + at,
        residual,
        next.subarray(4 * first),
        0,
      )
    } else if (current) next.set(current.subarray(4 * first, 4 * (first + count)), 4 * first)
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
    const { next, weighting: old } = drafts[tensor]
    const shrinkBy = (old?.total ?? 0) / weights.reduce((total, weight) => total + weight)
    const residual = isFirst ? undefined : owed(drafts[tensor], first, count, shrinkBy)
    quantise(sum, 0, FORMATS.F32, count, 1, divisor, to.bytes, to.at + at, residual, next.subarray(4 * first), 0)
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
