import { describe, expect, it } from 'vitest'
import { MAX_IDLE_ROUNDS, Residuals } from '../../dist/collective/residuals.js'
import { seededRandom } from '../support/random.js'
import { operand, Ranks, valuesOf } from './ranks.js'

const LENGTH = 600
const random = seededRandom('residuals')
// Every block has a 1, beside which the other values are less than half a step.
const gradients = [0, 1, 2].map(() => Float32Array.from({ length: LENGTH }, (_, i) => (i % 256 ? random() / 300 : 1)))
const fresh = () => gradients.map(() => new Residuals())

/** One round of the tensors `v` and `w`, of which `edit` may change the latter. Returns both results. */
function round(residuals, { edit = (values) => values, shape, end = 'commit', ...options } = {}) {
  const inputs = residuals.map((_, rank) => [
    operand('v', 'F32', gradients[rank]),
    operand('w', 'F32', edit(gradients[rank], rank), shape),
  ])
  const ranks = new Ranks(inputs, { wire: 'int8', chunkElements: 512, residuals, ...options }).start()
  const outputs = ranks.finish()
  for (const reduction of ranks.reductions) reduction[end]()
  return outputs.map((output) => valuesOf('F32', output))
}

/** Each call makes residuals that one committed round has filled. */
function used() {
  const residuals = fresh()
  round(residuals)
  return residuals
}

describe('error feedback', () => {
  const first = round(fresh())
  const second = round(used())

  it.each(['sum', 'mean'])('keeps the total error of a %s within one round of rounding', (op) => {
    const weights = [1, 2, 5]
    const divisor = op === 'mean' ? 8 : 1
    const exact = gradients[0].map((_, i) =>
      weights.reduce((sum, weight, rank) => sum + weight * gradients[rank][i], 0),
    )
    const totalError = (residualsFor) => {
      const errors = new Float64Array(LENGTH)
      for (let step = 0; step < 100; step++) {
        for (const [i, value] of round(residualsFor(), { op, weights })[0].entries())
          errors[i] += value * divisor - exact[i]
      }
      return Math.max(...errors.map(Math.abs))
    }
    const kept = fresh()
    expect(totalError(() => kept)).toBeLessThan(8 / 126)
    expect(totalError(fresh)).toBeGreaterThan((20 * 8) / 126)
  })

  it('changes only on commit', () => {
    expect(second).not.toEqual(first)
    const residuals = used()
    round(residuals, { edit: (values) => values.map((value) => 7 * value), end: 'abandon' })
    round(residuals, { edit: (values) => values.with(0, NaN), end: 'abandon' })
    round(residuals, { shape: [2, LENGTH / 2], end: 'abandon' })
    expect(round(residuals)).toEqual(second)
  })

  it.each([NaN, Infinity])('starts afresh on every rank for a tensor in which one had %d', (odd) => {
    const residuals = used()
    round(residuals, { edit: (values, rank) => (rank === 1 ? values.with(599, odd) : values) })
    const [v, w] = round(residuals)
    expect(w).toEqual(first[1])
    expect(v).not.toEqual(first[0])
  })

  it('is dropped for a name that has been in none of the latest rounds', () => {
    const [residuals] = used()
    const [v, w] = ['v', 'w'].map((name) => operand(name, 'F32', gradients[0]))
    const roundOfW = () => residuals.commit([residuals.draft(w)], { rank: 0, ranks: 3, own: 1, total: 3 })
    const kept = () => [v, w].map((each) => residuals.draft(each).current !== undefined)
    for (let count = 0; count < MAX_IDLE_ROUNDS; count++) roundOfW()
    expect(kept()).toEqual([true, true])
    roundOfW()
    expect(kept()).toEqual([false, true])
  })

  it('is kept apart by scope, and not at all with none', () => {
    const residuals = used()
    for (const scope of ['other', false, false]) expect(round(residuals, { scope })).toEqual(first)
    expect(round(residuals)).toEqual(second)
    expect(round(residuals, { scope: 'other' })).toEqual(second)
  })

  it('has a budget for names that have come once, and none for those that come again', () => {
    const residuals = new Residuals(3 * 4 * LENGTH)
    const tensors = Array.from({ length: 8 }, (_, index) => operand(`step ${index}`, 'F32', gradients[0]))
    const keptAfterRounds = () => {
      for (const each of tensors) residuals.commit([residuals.draft(each)], { rank: 0, ranks: 3, own: 1, total: 3 })
      return tensors.filter((each) => residuals.draft(each).current).length
    }
    expect([keptAfterRounds(), keptAfterRounds()]).toEqual([3, 8])
  })

  it('starts afresh for a new shape', () => {
    expect(round(used(), { shape: [2, LENGTH / 2] })).toEqual([second[0], first[1]])
  })

  it('keeps what a rank owes while its weight is 0', () => {
    const residuals = used()
    // Rank 2 owns no part of the first chunk.
    const owed = () => Buffer.from(residuals[2].draft(operand('v', 'F32', gradients[2])).current.subarray(0, 2048))
    const before = owed()
    round(residuals, { weights: [1, 1, 0] })
    expect(owed()).toEqual(before)
    expect(before.some(Boolean)).toBe(true)
  })
})
