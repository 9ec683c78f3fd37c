import { FramePool } from '../../dist/collective/frame.js'
import { Reduction } from '../../dist/collective/operations/reduction.js'
import { Residuals } from '../../dist/collective/residuals.js'
import { portable } from '../../dist/kernels/floats.js'
import { bytesOf, FORMATS } from '../../dist/kernels/formats.js'
import { seededRandom } from '../support/random.js'

/** A tensor in a view that is not aligned. */
export function operand(name, dtype, values, shape = [values.length]) {
  const data = new Uint8Array(1 + bytesOf(FORMATS[dtype], values.length)).subarray(1)
  const bytes = new Uint8Array(Float32Array.from(values).buffer)
  portable.sum([{ bytes, at: 0, format: FORMATS.F32, weight: 1 }], values.length, 1, data, 0, FORMATS[dtype])
  return { name, dtype, shape, data }
}

export function valuesOf(dtype, data) {
  const values = new Float32Array(data.length / bytesOf(FORMATS[dtype], 1))
  const term = { bytes: data, at: 0, format: FORMATS[dtype], weight: 1 }
  portable.sum([term], values.length, 1, new Uint8Array(values.buffer), 0, FORMATS.F32)
  return values
}

/** One reduction on every rank, joined by a list of the messages under way. */
export class Ranks {
  messages = []

  constructor(inputs, { weights = inputs.map(() => 1), window = 2, residuals, ...options } = {}) {
    this.weights = weights
    this.pools = inputs.map(() => new FramePool())
    this.outputs = inputs.map((operands) => operands.map(({ data }) => Buffer.alloc(data.length + 1, 0xee).subarray(1)))
    this.reductions = inputs.map(
      (operands, rank) =>
        new Reduction({
          op: 'sum',
          wire: 'exact',
          inputs: operands,
          outputs: this.outputs[rank],
          rank,
          weight: weights[rank],
          windows: inputs.map(() => window),
          residuals: residuals?.[rank] ?? new Residuals(),
          frames: this.pools[rank],
          send: (ranks, phase, slice, frame) => {
            for (const to of ranks) this.messages.push({ from: rank, to, phase, slice, frame: frame.retain() })
            frame.release()
          },
          ...options,
        }),
    )
  }

  start() {
    for (const reduction of this.reductions) {
      reduction.start()
      for (const [rank, weight] of this.weights.entries()) reduction.setWeight(rank, weight)
    }
    return this
  }

  /** Hands over a copy, and leaves the message where it is. */
  deliver({ from, to, phase, slice, frame, bytes = frame.bytes }) {
    const copy = this.pools[to].take(bytes.length)
    copy.bytes.set(bytes)
    this.reductions[to].receive(from, phase, slice, copy)
  }

  /** Delivers everything in a random order, and some of it twice. Returns the outputs of rank 0. */
  finish(seed = 0) {
    const random = seededRandom(seed)
    while (this.messages.length > 0) {
      const index = Math.floor(random() * this.messages.length)
      this.deliver(this.messages[index])
      if (random() > 0.1) this.messages.splice(index, 1)[0].frame.release()
    }
    return this.outputs[0]
  }

  commit() {
    for (const reduction of this.reductions) reduction.commit()
  }
}
