import { type Framing, framingOf } from '../gradient/framing.js'
import { BLOCK_ELEMENTS, bytesOf, type FloatDtype, FORMATS, type Format } from '../kernels/formats.js'

export interface Operand {
  name: string
  dtype: FloatDtype
  shape: number[]
  data: Uint8Array
}

export type WireMode = 'exact' | 'bf16' | 'int8'

/** A smaller chunk costs more as a message than it saves by sharing the work. */
const LEAST_CHUNK_ELEMENTS = 8192
/** Chunks of a narrow format hold more elements only while each rank still owns this many, so that its work overlaps. */
const LEAST_CHUNKS_OF_A_RANK = 4
const MAX_CACHED_PLANS = 64

/** A run of one tensor's elements. `at` is where it starts among its chunk's values, in bytes. */
export interface Segment {
  tensor: number
  first: number
  count: number
  at: number
}

/** What one chunk holds. Slice k belongs to rank k % N. */
export interface Slice {
  tensorFormat: Format
  wireFormat: Format
  segments: Segment[]
  framing: Framing
}

function roundUp(value: number, step: number): number {
  return Math.ceil(value / step) * step
}

/** Slices the tensors of one dtype. The others have a count of 0. */
function cut(counts: number[], dtype: FloatDtype, wire: WireMode, ranks: number, chunkElements: number): Slice[] {
  const wireDtype = wire === 'int8' ? 'INT8' : wire === 'bf16' && dtype === 'F32' ? 'BF16' : dtype
  const wireFormat = FORMATS[wireDtype]
  // No two tensors share a scale, since their magnitudes may be far apart.
  const step = wire === 'int8' ? BLOCK_ELEMENTS : 1
  const total = counts.reduce((sum, count) => sum + roundUp(count, step), 0)
  if (total === 0) return []
  // Much of a chunk's cost is the same for any size, so a narrow format fills the bytes that f32 would take.
  const fitting = Math.floor((4 * chunkElements) / bytesOf(wireFormat, BLOCK_ELEMENTS)) * BLOCK_ELEMENTS
  const most = Math.max(
    chunkElements,
    Math.min(fitting, roundUp(total / ranks / LEAST_CHUNKS_OF_A_RANK, BLOCK_ELEMENTS)),
  )
  const evenShare = roundUp(total / roundUp(total / most, ranks), BLOCK_ELEMENTS)
  const capacity = Math.min(most, Math.max(LEAST_CHUNK_ELEMENTS, evenShare))

  const slices: Slice[] = []
  let segments: Segment[] = []
  let filled = 0
  const close = () => {
    const framing = framingOf(wireDtype, bytesOf(wireFormat, filled))
    slices.push({ tensorFormat: FORMATS[dtype], wireFormat, segments, framing })
    segments = []
    filled = 0
  }
  for (const [tensor, length] of counts.entries()) {
    for (let first = 0; first < length; ) {
      const count = Math.min(length - first, capacity - filled)
      segments.push({ tensor, first, count, at: bytesOf(wireFormat, filled) })
      first += count
      filled += roundUp(count, step)
      if (filled >= capacity) close()
    }
  }
  if (filled > 0) close()
  return slices
}

export function countOf({ dtype, data }: Operand): number {
  return data.length / bytesOf(FORMATS[dtype], 1)
}

const plans = new Map<string, Slice[]>()

/** The slices of a round, which every rank works out alike. A round with no elements has none. */
export function planOf(inputs: Operand[], wire: WireMode, ranks: number, chunkElements: number): Slice[] {
  let key = `${wire} ${ranks} ${chunkElements}`
  for (const { dtype, data } of inputs) key += `${dtype}:${data.length}`
  let plan = plans.get(key)
  if (plan === undefined) {
    plan = (['F32', 'F16', 'BF16'] as const).flatMap((dtype) => {
      const counts = inputs.map((input) => (input.dtype === dtype ? countOf(input) : 0))
      return cut(counts, dtype, wire, ranks, chunkElements)
    })
    if (plans.size >= MAX_CACHED_PLANS) plans.clear()
    plans.set(key, plan)
  }
  return plan
}
