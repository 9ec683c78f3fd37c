import { elementBytesOf } from '../codec/block-map.js'
import { BLOCK_BYTES } from '../dag/cut.js'
import { TensorSwapError } from '../errors.js'
import { addon } from '../kernels/addon.js'
import { type CodedBlock, METHOD } from '../lane/frames.js'
import type { BlockIo } from '../store/blocks/block-io.js'
import type { ModelTable } from '../store/blocks/holding.js'
import type { CodedCache } from './coded-cache.js'
import type { CodingPlan } from './messages.js'

/** For a smaller block, the table of codes would be larger than what float coding saves. */
const MIN_FLOATS_BYTES = 4096
/** A larger delta would not beat float coding, and the encoder gives up there. */
const MAX_DELTA_SHARE = 0.6
/** A coded frame's heading is this much longer for each block than a plain frame's. */
const EXTRA_HEADING_BYTES = 8

export interface CodedBatch {
  entries: CodedBlock[]
  payloadBytes: number
  /** Whether some block's floats were coded now, and not taken from the cache. */
  hasNewFloats: boolean
}

/** One worker's coding and decoding of blocks. A coded block is still verified by the hash of its plain bytes. */
export class BlockCoder {
  readonly #io: BlockIo
  #base: Uint8Array | undefined

  constructor(io: BlockIo) {
    this.#io = io
  }

  /** Writes a coded frame's payload to `into`, with floats from `cache` if it has them. Undefined if coding saves nothing. */
  encode(
    model: ModelTable,
    blocks: number[],
    plain: Uint8Array,
    plan: CodingPlan,
    into: Uint8Array,
    cache: CodedCache | undefined,
  ): CodedBatch | undefined {
    let [read, written, hasNewFloats] = [0, 0, false]
    const spans = blocks.map((block): [CodedBlock, number, number] => {
      const bytes = plain.subarray(read, read + model.lengths[block])
      const room = into.subarray(written, written + bytes.length)
      let coded = this.#encodeDelta(block, bytes, plan, room)
      if (coded === undefined && plan.floats && plan.formats[block] > 0 && bytes.length >= MIN_FLOATS_BYTES) {
        const keptLength = cache?.get(model.id, block, room)
        const length = keptLength || addon?.encodeFloats(bytes, plan.formats[block], room)
        if (length && length < bytes.length) coded = { block, length, method: METHOD.floats }
        hasNewFloats ||= coded !== undefined && !keptLength
      }
      coded ??= { block, length: bytes.length, method: METHOD.plain }
      const span: [CodedBlock, number, number] = [coded, read, written]
      read += bytes.length
      written += coded.length
      return span
    })
    if (written + EXTRA_HEADING_BYTES * blocks.length >= read) return undefined
    for (const [{ method, length }, from, to] of spans) {
      if (method === METHOD.plain) into.set(plain.subarray(from, from + length), to)
    }
    return { entries: spans.map(([entry]) => entry), payloadBytes: written, hasNewFloats }
  }

  /**
   * Puts each block's plain bytes in `into`, unverified. A delta that cannot be applied leaves bytes that fail the
   * hash.
   */
  decode(model: ModelTable, entries: CodedBlock[], payload: Uint8Array, into: Uint8Array): void {
    let [read, written] = [0, 0]
    for (const { block, length, method } of entries) {
      const [coded, plain] = [
        payload.subarray(read, read + length),
        into.subarray(written, written + model.lengths[block]),
      ]
      read += length
      written += plain.length
      if (method === METHOD.plain) plain.set(coded)
      else if (method >= METHOD.delta) {
        if (this.#readBase(model.base[0], method - METHOD.delta, plain)) addon?.applyDelta(coded, plain)
      } else if (!addon?.decodeFloats(coded, plain))
        throw new TensorSwapError('PROTOCOL_ERROR', 'a coded block is malformed')
    }
  }

  #encodeDelta(
    block: number,
    plain: Uint8Array,
    { formats, base }: CodingPlan,
    room: Uint8Array,
  ): CodedBlock | undefined {
    const baseBlock = base?.blocks[block] ?? -1
    if (base === undefined || baseBlock < 0) return undefined
    this.#base ??= new Uint8Array(BLOCK_BYTES)
    const old = this.#base.subarray(0, plain.length)
    if (!this.#readBase(base.holdingId, baseBlock, old)) return undefined
    const most = room.subarray(0, plain.length * MAX_DELTA_SHARE)
    const length = addon?.encodeDelta(plain, old, elementBytesOf(formats[block]), most)
    return length ? { block, length, method: METHOD.delta + baseBlock } : undefined
  }

  /**
   * The base block is not hashed. If it is wrong at either end, the decoded block is wrong too, and fails its own hash.
   */
  #readBase(holdingId: number, block: number, into: Uint8Array): boolean {
    const holding = this.#io.holdings.get(holdingId)
    const model = this.#io.models.get(holding?.modelId ?? -1)
    if (!holding?.has[block] || model?.lengths[block] !== into.length) return false
    return !('reason' in this.#io.read(model, holding, [block], into))
  }
}
