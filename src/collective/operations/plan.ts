import { type ChunkDtype, COLUMNS, type Framing, framingOf } from '../../gradient/framing.js'
import { isNarrow, type ReducibleDtype, WIDTHS } from '../../kernels/exact.js'
import { BLOCK_ELEMENTS, bytesOf, FORMATS, type Format } from '../../kernels/formats.js'

export interface Operand {
  name: string
  /** A reduction takes only those of `WIDTHS`. */
  dtype: string
  shape: number[]
  data: Uint8Array
  /** If it is a shard, how it was cut from the whole tensor, in words. All members must say the same. */
  sharding?: string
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

/** What one chunk holds, of values that the float kernels sum. */
export interface FloatSlice {
  tensorFormat: Format
  wireFormat: Format
  segments: Segment[]
  framing: Framing
}

/** What one chunk holds, of elements of `width` bytes that travel as they are. */
export interface ExactSlice {
  width: number
  segments: Segment[]
  framing: Framing
}

/** In a reduction, slice k belongs to rank k % N. */
export type Slice = FloatSlice | ExactSlice

function roundUp(value: number, step: number): number {
  return Math.ceil(value / step) * step
}

/** Slices the tensors that travel as `dtype`. The others have a count of 0. */
function cut(counts: number[], dtype: ChunkDtype, ranks: number, chunkElements: number) {
  const bytesFor = (count: number) => (dtype === 'INT8' ? bytesOf(FORMATS.INT8, count) : count * COLUMNS[dtype].width)
  // No two tensors share a scale, since their magnitudes may be far apart.
  const step = dtype === 'INT8' ? BLOCK_ELEMENTS : 1
  const total = counts.reduce((sum, count) => sum + roundUp(count, step), 0)
  if (total === 0) return []
  // Much of a chunk's cost is the same for any size, so a narrow format fills the bytes that f32 would take.
  const fitting = Math.floor((4 * chunkElements) / bytesFor(BLOCK_ELEMENTS)) * BLOCK_ELEMENTS
  const most = Math.max(
    // Windows count chunks, so a wide format must not take more bytes than that.
    COLUMNS[dtype].width > 4 ? Math.ceil(chunkElements / 2) : chunkElements,
    Math.min(fitting, roundUp(total / ranks / LEAST_CHUNKS_OF_A_RANK, BLOCK_ELEMENTS)),
  )
  const evenShare = roundUp(total / roundUp(total / most, ranks), BLOCK_ELEMENTS)
  const capacity = Math.min(most, Math.max(LEAST_CHUNK_ELEMENTS, evenShare))

  const slices: Pick<Slice, 'segments' | 'framing'>[] = []
  let segments: Segment[] = []
  let filled = 0
  const close = () => {
    slices.push({ segments, framing: framingOf(dtype, bytesFor(filled)) })
    segments = []
    filled = 0
  }
  for (const [tensor, length] of counts.entries()) {
    for (let first = 0; first < length; ) {
      const count = Math.min(length - first, capacity - filled)
      segments.push({ tensor, first, count, at: bytesFor(filled) })
      first += count
      filled += roundUp(count, step)
      if (filled >= capacity) close()
    }
  }
  if (filled > 0) close()
  return slices
}

export function countOf({ dtype, data }: Operand): number {
  return data.length / WIDTHS[dtype as ReducibleDtype]
}

const plans = new Map<string, Slice[]>()

function cached(terms: string, inputs: Operand[], make: () => Slice[]): Slice[] {
  let key = terms
  for (const { dtype, data } of inputs) key += ` ${dtype}:${data.length}`
  let plan = plans.get(key)
  if (plan === undefined) {
    plan = make()
    if (plans.size >= MAX_CACHED_PLANS) plans.clear()
    plans.set(key, plan)
  }
  return plan
}

/** The slices of a reduction, which every rank works out alike. A round with no elements has none. */
export function planOf(inputs: Operand[], wire: WireMode, ranks: number, chunkElements: number, isSum = true): Slice[] {
  const slicesOf = (dtype: ReducibleDtype): Slice[] => {
    const counts = inputs.map((input) => (input.dtype === dtype ? countOf(input) : 0))
    if (!isSum || !isNarrow(dtype))
      return cut(counts, dtype, ranks, chunkElements).map((slice) => ({ ...slice, width: WIDTHS[dtype] }))
    const wireDtype = wire === 'int8' ? 'INT8' : wire === 'bf16' && dtype === 'F32' ? 'BF16' : dtype
    const formats = { tensorFormat: FORMATS[dtype], wireFormat: FORMATS[wireDtype] }
    return cut(counts, wireDtype, ranks, chunkElements).map((slice) => ({ ...slice, ...formats }))
  }
  const dtypes = Object.keys(WIDTHS) as ReducibleDtype[]
  return cached(`${wire} ${ranks} ${chunkElements} ${isSum}`, inputs, () => dtypes.flatMap(slicesOf))
}

/** The slices of tensors that travel as plain bytes, in equal parts for `owners` ranks. */
export function bytePlanOf(inputs: Operand[], owners: number, chunkElements: number): ExactSlice[] {
  const counts = inputs.map(({ data }) => data.length)
  const make = () => cut(counts, 'U8', owners, chunkElements).map((slice) => ({ ...slice, width: 1 }))
  return cached(`bytes ${owners} ${chunkElements}`, inputs, make) as ExactSlice[]
}
