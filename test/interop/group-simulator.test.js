import { afterEach, expect, test, vi } from 'vitest'
import { LinkStates } from '../../dist/collective/link-states.js'
import { Steps } from '../../dist/collective/steps.js'
import { PAIRS, simulate } from '../support/group-simulator-run.js'
import { IS_LONG } from '../support/long.js'

/** Each sweep of seeds has every fault at every phase, with sites of 1, 2 and 3 ranks in turn. */
function sweep(first, count) {
  const seeds = Array.from({ length: count * PAIRS.length }, (_, at) => first * PAIRS.length + at)
  return new Set(seeds.flatMap((seed) => [...simulate(seed)]))
}

const sweepSites = () => sweep(1, 2)

afterEach(() => vi.restoreAllMocks())

// The unit tests have the first two sweeps.
test.each(IS_LONG ? [2, 6, 10] : [2])(
  'a group keeps its promises through every fault at every phase, from sweep %i',
  (first) => {
    const seen = sweep(first, 4)
    expect(PAIRS.filter((name) => !seen.has(name))).toEqual([])
  },
)

test('it is caught if chunks of an earlier attempt are counted', () => {
  const { receive } = Steps.prototype
  vi.spyOn(Steps.prototype, 'receive').mockImplementation(function (record, seat, parsed, now) {
    receive.call(this, record, seat, { ...parsed, epoch: Math.max(parsed.epoch, record.epoch) }, now)
  })
  expect(() => {
    for (let seed = 0; seed < 20 * PAIRS.length; seed++) simulate(seed)
  }).toThrow(/a result is|\): round |PROTOCOL_ERROR for a round that committed/)
})

test('it is caught if the ranks of a site do not compare their steps', () => {
  const { add } = Steps.prototype
  vi.spyOn(Steps.prototype, 'add').mockImplementation(function (call) {
    add.call(this, { ...call, reduce: call.reduce && { ...call.reduce, step: undefined } })
  })
  expect(sweepSites).toThrow(/committed with unlike steps/)
})

test('it is caught if a broken link inside a site is ignored', () => {
  vi.spyOn(LinkStates.prototype, 'dropOf').mockReturnValue(undefined)
  expect(sweepSites).toThrow(/waited \d+ ms|still waiting/)
})
