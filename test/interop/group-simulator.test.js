import { expect, onTestFinished, test, vi } from 'vitest'
import { Steps } from '../../dist/collective/steps.js'
import { PAIRS, simulate } from '../support/group-simulator-run.js'
import { IS_LONG } from '../support/long.js'

// The unit tests have the seeds below these.
test.each(IS_LONG ? [3, 9, 15] : [3])(
  'a group keeps its promises through every fault at every phase, from sweep %i',
  (sweep) => {
    for (let seed = sweep * PAIRS.length; seed < (sweep + 6) * PAIRS.length; seed++) simulate(seed)
  },
)

test('it is caught if chunks of an earlier attempt are counted', () => {
  onTestFinished(() => vi.restoreAllMocks())
  const { receive } = Steps.prototype
  vi.spyOn(Steps.prototype, 'receive').mockImplementation(function (record, seat, parsed, now) {
    receive.call(this, record, seat, { ...parsed, epoch: Math.max(parsed.epoch, record.epoch) }, now)
  })
  expect(() => {
    for (let seed = 0; seed < 20 * PAIRS.length; seed++) simulate(seed)
  }).toThrow(/a result is|\): round /)
})
