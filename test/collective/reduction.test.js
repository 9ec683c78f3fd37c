import { crc32 } from 'node:zlib'
import { makeTable, tableToIPC } from 'apache-arrow'
import { describe, expect, it } from 'vitest'
import { ENVELOPE_BYTES } from '../../dist/collective/frame.js'
import { seededRandom } from '../support/random.js'
import { operand, Ranks, valuesOf } from './ranks.js'

const WIRES = ['exact', 'bf16', 'int8']
const TENSORS = [
  ['a', 'F32', 2503],
  ['b', 'BF16', 777],
  ['c', 'F32', 1],
  ['d', 'F16', 1301],
  ['e', 'F32', 0],
  ['f', 'F32', 258],
]
const HALF_ULP = { F32: 2 ** -24, F16: 2 ** -11, BF16: 2 ** -8 }

const list = (length, make) => Array.from({ length }, (_, index) => make(index))
const hex = (outputs) => outputs.map((output) => Buffer.from(output).toString('hex')).join()

function randomInputs(count, tensors = TENSORS) {
  const random = seededRandom(count)
  const draw = () => 2 * random() - 1
  return list(count, () => tensors.map(([name, dtype, length]) => operand(name, dtype, list(length, draw))))
}

describe.each(WIRES)('a reduction over %s', (wire) => {
  it.each([1, 2, 3, 5, 8])('gives %i ranks the same bits in any order, within rounding of float64', (count) => {
    const inputs = randomInputs(count)
    const before = hex(inputs.flat().map(({ data }) => data))
    const weights = list(count, (rank) => 0.3 + rank)
    const total = weights.reduce((sum, weight) => sum + weight)
    for (const [op, chunkElements] of [
      ['sum', 300],
      ['mean', 512],
      ['mean', undefined],
    ]) {
      const runs = [1, 3].map((window) => new Ranks(inputs, { wire, op, weights, chunkElements, window }).start())
      const [outputs] = runs.map((ranks, seed) => ranks.finish(seed))
      expect(new Set(runs.flatMap((ranks) => ranks.outputs.map(hex))).size).toBe(1)
      expect(runs.flatMap((ranks) => ranks.reductions).every(({ isDone }) => isDone)).toBe(true)
      expect(runs.flatMap((ranks) => ranks.pools).every(({ usedBytes }) => usedBytes === 0)).toBe(true)

      const divisor = op === 'mean' ? total : 1
      for (const [tensor, [, dtype]] of TENSORS.entries()) {
        const given = inputs.map((operands) => valuesOf(dtype, operands[tensor].data))
        const errors = valuesOf(dtype, outputs[tensor]).map((value, i) =>
          Math.abs(value - given.reduce((sum, values, rank) => sum + weights[rank] * values[i], 0) / divisor),
        )
        const onWire = { exact: 0, bf16: dtype === 'F32' ? 2 ** -7 : 0, int8: 1.01 / 126 }[wire]
        const bound = (total / divisor) * (onWire + HALF_ULP[dtype] + (count + 2) * HALF_ULP.F32)
        expect(Math.max(0, ...errors)).toBeLessThanOrEqual(bound)
      }
    }
    expect(hex(inputs.flat().map(({ data }) => data))).toBe(before)
  })

  it.each(['F32', 'F16', 'BF16'])('keeps NaN and infinity of %s in their places, from any rank', (dtype) => {
    const odd = [NaN, Infinity, -Infinity, Infinity, 1]
    const even = [1, 1, 1, -Infinity, 1]
    for (const oddRank of [0, 1, 2]) {
      const inputs = list(3, (rank) => [
        operand(
          'w',
          dtype,
          list(15, (i) => (rank === oddRank ? odd : even)[i % 5]),
        ),
      ])
      const ranks = new Ranks(inputs, { wire, op: 'mean', chunkElements: 5 }).start()
      const values = valuesOf(dtype, ranks.finish()[0])
      expect([...values]).toEqual(list(15, (i) => [NaN, Infinity, -Infinity, NaN, expect.closeTo(1, 5)][i % 5]))
      expect(new Set(ranks.outputs.map(hex)).size).toBe(1)
    }
  })

  it('takes nothing from a rank of weight 0, and gives zeros if all are so', () => {
    const inputs = [
      [NaN, Infinity],
      [4, -8],
      [NaN, NaN],
    ].map((values) => [operand('w', 'F32', values)])
    const mean = (weights) => [
      ...valuesOf('F32', new Ranks(inputs, { wire, op: 'mean', weights, chunkElements: 1 }).start().finish()[0]),
    ]
    expect(mean([0, 2, 0])).toEqual([expect.closeTo(4, 5), expect.closeTo(-8, 5)])
    expect(mean([0, 0, 0])).toEqual([0, 0])
  })

  it('does not drown a small tensor in a large one beside it', () => {
    const inputs = list(2, () => [operand('gradient', 'F32', [2 ** -20]), operand('loss', 'F32', [1024])])
    const [gradient] = new Ranks(inputs, { wire }).start().finish()
    expect(valuesOf('F32', gradient)[0] * 2 ** 19).toBeCloseTo(1, 5)
  })
})

describe('a reduction', () => {
  it('adds in rank order in f32, and rounds once', () => {
    const sum = (dtype, terms) => {
      const inputs = terms.map((term) => [operand('w', dtype, [term, term, term])])
      return [...valuesOf(dtype, new Ranks(inputs, { chunkElements: 1 }).start().finish()[0])]
    }
    expect(sum('F32', [2 ** 24, 1, 1])).toEqual(list(3, () => 2 ** 24))
    expect(sum('F32', [1, 1, 2 ** 24])).toEqual(list(3, () => 2 ** 24 + 2))
    expect(sum('BF16', [256, 1, 1])).toEqual([258, 258, 258])
  })

  it('of nothing is done once every weight has come', () => {
    const ranks = new Ranks(list(2, () => [operand('w', 'F32', [])]))
    const [reduction] = ranks.reductions
    reduction.start()
    expect(reduction.isDone).toBe(false)
    expect(() => reduction.commit()).toThrow(/before it was done/)
    reduction.setWeight(1, 1)
    expect(reduction.isDone).toBe(true)
    expect(ranks.messages).toEqual([])
  })

  it('keeps the chunks that come before it starts', () => {
    const ranks = new Ranks(list(2, (rank) => [operand('w', 'F32', [rank + 1])]))
    ranks.reductions[1].start()
    ranks.reductions[0].setWeight(1, 1)
    ranks.deliver(ranks.messages.pop())
    expect([...valuesOf('F32', ranks.start().finish()[0])]).toEqual([3])
  })

  it('packs small tensors into one chunk, and gives every rank a part of a mid-sized one', () => {
    const owners = (tensors) =>
      new Ranks(randomInputs(4, tensors))
        .start()
        .messages.map(({ to }) => to)
        .sort()
    expect(owners(list(200, (i) => [`t${i}`, 'F32', 5]))).toEqual([0, 0, 0])
    expect(owners([['w', 'F32', 50_000]])).toEqual(list(12, (i) => Math.floor(i / 3)))
  })

  it('holds no more frames than its windows allow, and none once abandoned', () => {
    const inputs = randomInputs(4, [['w', 'F32', 100_000]])
    const ranks = new Ranks(inputs, { chunkElements: 256, window: 2 }).start()
    const frameBytes = ranks.pools[0].usedBytes / 6
    const random = seededRandom('memory')
    while (ranks.messages.length > 0) {
      const [message] = ranks.messages.splice(Math.floor(random() * ranks.messages.length), 1)
      ranks.deliver(message)
      message.frame.release()
    }
    expect(ranks.reductions.every(({ isDone }) => isDone)).toBe(true)
    for (const { peakBytes } of ranks.pools) expect(peakBytes).toBeLessThanOrEqual((2 * 3 * 2 + 2) * frameBytes)

    const cut = new Ranks(inputs, { chunkElements: 256 }).start()
    const [early, late] = cut.messages.filter(({ to }) => to === 0)
    cut.deliver(early)
    cut.reductions[0].abandon()
    cut.deliver(late)
    for (const { frame } of cut.messages) frame.release()
    expect(cut.pools[0].usedBytes).toBe(0)
  })

  it('keeps to the useful part of its window, and ends however that changes', () => {
    const inputs = randomInputs(3, [['w', 'F32', 30_000]])
    const random = seededRandom('useful')
    let useful = 3
    const ranks = new Ranks(inputs, { chunkElements: 256, window: 8, usefulWindow: () => useful }).start()
    expect(ranks.messages).toHaveLength(3 * 2 * useful)
    while (ranks.messages.length > 0) {
      useful = 1 + Math.floor(random() * 12)
      const message = ranks.messages.shift()
      ranks.deliver(message)
      message.frame.release()
    }
    expect(ranks.reductions.every(({ isDone }) => isDone)).toBe(true)
  })

  it('refuses a weight that is negative, not finite, changed or late', () => {
    const ranks = new Ranks(randomInputs(2))
    const [reduction, other] = ranks.reductions
    other.start()
    expect(() => ranks.deliver(ranks.messages[0])).toThrow(/before its weight/)
    for (const weight of [-1, NaN, 1e39]) expect(() => reduction.setWeight(1, weight)).toThrow(/has a weight of/)
    expect(() => reduction.setWeight(2, 1)).toThrow(/no rank 2/)
    expect(() => reduction.setWeight(0, 2)).toThrow(/weight of 1, and then 2/)
  })
})

describe('a chunk', () => {
  const FILE_AT = ENVELOPE_BYTES + 16
  const options = { chunkElements: 100, window: 1 }
  const inputs = randomInputs(3, [['w', 'F32', 600]])
  const expected = hex(new Ranks(inputs, options).start().finish())

  function withColumn({ frame }, value) {
    const file = tableToIPC(makeTable({ value }), 'file')
    const bytes = Buffer.concat([frame.bytes.subarray(0, FILE_AT), file])
    bytes.writeUInt32LE(file.length, FILE_AT - 8)
    bytes.writeUInt32LE(crc32(file), FILE_AT - 4)
    return bytes
  }

  const flipped = ({ frame }, at) => frame.bytes.map((byte, i) => (i === at ? byte ^ 1 : byte))

  it.each(['scatter', 'gather'])('of the %s is never counted if it is wrong', (phase) => {
    const ranks = new Ranks(inputs, options).start()
    if (phase === 'gather') for (const share of ranks.messages.filter(({ to }) => to === 0)) ranks.deliver(share)
    const message = ranks.messages.find((sent) => sent.phase === phase && sent.slice === 0)
    const refuses = (change, code, pattern) =>
      expect(() => ranks.deliver({ ...message, ...change })).toThrow(
        expect.objectContaining({ code, message: expect.stringMatching(pattern) }),
      )
    refuses({ bytes: flipped(message, 500) }, 'BAD_CHECKSUM', /chunk 0 from rank/)
    refuses({ bytes: flipped(message, ENVELOPE_BYTES) }, 'BAD_CHUNK', /is chunk 1 of 6/)
    refuses({ bytes: message.frame.bytes.subarray(0, -8) }, 'BAD_CHUNK', /its header says/)
    refuses({ bytes: message.frame.bytes.subarray(0, 30) }, 'BAD_CHUNK', /shorter than its header/)
    refuses({ bytes: withColumn(message, new Float32Array(99)) }, 'BAD_CHUNK', /396 bytes of values, not 400/)
    refuses({ bytes: withColumn(message, new Int32Array(100)) }, 'BAD_CHUNK', /Int32.*not F32/)
    refuses({ slice: 1 }, 'PROTOCOL_ERROR', /owner is rank 1/)
    refuses({ slice: 3 }, 'PROTOCOL_ERROR', /outside the window/)
    refuses({ slice: 6 }, 'PROTOCOL_ERROR', /round of 6/)
    refuses({ from: 3 }, 'PROTOCOL_ERROR', /cannot come from rank 3/)
    ranks.finish()
    expect(ranks.outputs.map(hex)).toEqual([expected, expected, expected])
    expect(ranks.pools.map(({ usedBytes }) => usedBytes)).toEqual([0, 0, 0])
  })

  it('counts when another writer framed it', () => {
    const ranks = new Ranks(inputs, options).start()
    const [message] = ranks.messages.splice(
      ranks.messages.findIndex(({ slice }) => slice === 0),
      1,
    )
    ranks.deliver({
      ...message,
      bytes: withColumn(message, valuesOf('F32', inputs[message.from][0].data).slice(0, 100)),
    })
    expect(hex(ranks.finish())).toBe(expected)
  })
})
