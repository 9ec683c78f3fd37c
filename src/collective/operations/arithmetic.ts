// What a rank computes for a slice. Each function gives one pass for each segment, and `slice-job.ts` runs them.
// A slice that travels exactly needs no pass, since its work is done at once.
import { bytesOf, type Term } from '../../kernels/formats.js'
import type { Feedback, Pass } from '../jobs/slice-job.js'
import type { Draft } from '../residuals.js'
import { adoptExactly, contributeExactly } from './exact-arithmetic.js'
import type { FloatSlice, Operand, Slice } from './plan.js'
import type { Values } from './slice-frame.js'

/** One rank's tensors in one attempt. Only int8 has drafts, and none for a tensor that travels exactly. */
export interface Tensors {
  inputs: Operand[]
  outputs: Uint8Array[]
  drafts: (Draft | undefined)[] | undefined
  rank: number
  ranks: number
}

/**
 * A segment's residual. One that was left under larger weights shrinks with them: otherwise the rounding of a full
 * batch, divided by the weight of a short one, would swamp that one's mean.
 */
function feedbackOf({ current, next }: Draft, first: number, shrinkBy: number): Feedback {
  return { current, divisor: shrinkBy > 1 ? Math.min(shrinkBy, 2 ** 127) : 1, next, at: 4 * first }
}

/** A rank of weight 0 sends zeros, and keeps its residual for a later round. That needs no pass, so it is done here. */
function abstain({ drafts }: Tensors, { segments, framing }: FloatSlice, to: Values): Pass[] {
  to.bytes.fill(0, to.at, to.at + framing.valueBytes)
  if (drafts === undefined) return []
  for (const { tensor, first, count } of segments) {
    const { current, next } = drafts[tensor] as Draft
    if (current) next.set(current.subarray(4 * first, 4 * (first + count)), 4 * first)
    else next.fill(0, 4 * first, 4 * (first + count))
  }
  return []
}

/** The weight under which a contributor's residual was left. */
function oldWeightOf({ weighting: old }: Draft, { rank, ranks }: Tensors): number {
  if (old === undefined) return 0
  // If the membership has changed, this residual may date from when this worker owned the slice. It is then the
  // rounding error of a whole sum, and not of one contribution.
  return old.rank === rank && old.ranks === ranks ? old.own : Math.max(old.own, old.total / old.ranks)
}

/** Writes this rank's contribution to another's slice. The owner applies `weight`, except in int8. */
export function contribute(tensors: Tensors, slice: Slice, weight: number, to: Values): Pass[] {
  if ('width' in slice) {
    contributeExactly(tensors.inputs, slice, weight, to)
    return []
  }
  if (weight === 0) return abstain(tensors, slice, to)
  const { tensorFormat, wireFormat } = slice
  return slice.segments.map(({ tensor, first, count, at }) => {
    const draft = tensors.drafts?.[tensor]
    const bytes = tensors.inputs[tensor].data
    const terms = [{ bytes, at: bytesOf(tensorFormat, first), format: tensorFormat, weight: draft ? weight : 1 }]
    const feedback = draft && feedbackOf(draft, first, oldWeightOf(draft, tensors) / weight)
    return { terms, count, divisor: 1, target: to.bytes, at: to.at + at, format: wireFormat, feedback }
  })
}

/** Writes the result of a slice that this rank owns. `shares` has the others' contributions, and a gap for its own. */
export function reduce(
  { inputs, drafts }: Tensors,
  { tensorFormat, wireFormat, segments }: FloatSlice,
  shares: (Values | undefined)[],
  weights: Float32Array,
  divisor: number,
  to: Values,
): Pass[] {
  const totalWeight = weights.reduce((total, weight) => total + weight)
  return segments.map(({ tensor, first, count, at }) => {
    const draft = drafts?.[tensor]
    const terms: Term[] = []
    for (let rank = 0; rank < weights.length; rank++) {
      const share = shares[rank]
      const weight = weights[rank]
      if (weight === 0) continue
      if (share) terms.push({ bytes: share.bytes, at: share.at + at, format: wireFormat, weight: draft ? 1 : weight })
      else terms.push({ bytes: inputs[tensor].data, at: bytesOf(tensorFormat, first), format: tensorFormat, weight })
    }
    // The residual is in the units of the sum, like a contributor's, so it stays good when the slice changes owner.
    const feedback = draft && feedbackOf(draft, first, (draft.weighting?.total ?? 0) / totalWeight)
    if (feedback && terms.length === 0) feedback.current = undefined
    return { terms, count, divisor, target: to.bytes, at: to.at + at, format: wireFormat, feedback }
  })
}

/** Copies a result into the outputs. Its owner does so too, from the bytes that it sends. */
export function adopt({ outputs }: Tensors, slice: Slice, from: Values): Pass[] {
  if ('width' in slice) {
    adoptExactly(outputs, slice, from)
    return []
  }
  const { tensorFormat, wireFormat, segments } = slice
  return segments.map(({ tensor, first, count, at }) => {
    const terms = [{ bytes: from.bytes, at: from.at + at, format: wireFormat, weight: 1 }]
    const outputAt = bytesOf(tensorFormat, first)
    return {
      terms,
      count,
      divisor: 1,
      target: outputs[tensor],
      at: outputAt,
      format: tensorFormat,
      feedback: undefined,
    }
  })
}
