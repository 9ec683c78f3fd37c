import { afterEach, expect, test, vi } from 'vitest'
import { Kind, PHASES } from '../../dist/collective/envelope.js'
import { FramePool } from '../../dist/collective/frame.js'
import { Votes } from '../../dist/collective/sites/votes.js'
import { Steps } from '../../dist/collective/steps.js'
import { PAIRS, planOf, simulate } from '../support/group-simulator-run.js'
import { IS_LONG } from '../support/long.js'

/** Each sweep of seeds has every fault at every phase, with sites of 1, 2 and 3 ranks in turn. */
function sweep(first, count) {
  const seeds = Array.from({ length: count * PAIRS.length }, (_, at) => first * PAIRS.length + at)
  return new Set(seeds.flatMap((seed) => [...simulate(seed)]))
}

/** Runs those seeds that are likeliest to show up a planted bug. */
const search = (isLikely) => () => {
  for (let seed = 0; seed < 120 * PAIRS.length; seed++) if (isLikely(planOf(seed))) simulate(seed)
}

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
    const { kind, phase, slice, epoch, step, frame } = parsed
    // The first result from each sender is kept, and comes again when that sender begins the step anew.
    this.kept ??= new Map()
    if (kind === Kind.chunk && PHASES[phase] === 'gather' && slice === 0)
      this.kept.set(`${seat} ${step}`, { ...parsed, bytes: Buffer.from(frame.bytes) })
    receive.call(this, record, seat, parsed, now)
    const stale = this.kept.get(`${seat} ${step}`)
    if (kind !== Kind.begin || !stale) return
    const copy = new FramePool().take(stale.bytes.length)
    copy.bytes.set(stale.bytes)
    receive.call(this, record, seat, { ...stale, epoch, frame: copy }, now)
  })
  const isLikely = ({ name, phase, shards }) => name === 'die' && ['gather', 'vote'].includes(phase) && shards === 1
  expect(search(isLikely)).toThrow(/a result is|\): round /)
})

test('it is caught if the ranks of a site do not compare their steps', () => {
  const { add } = Steps.prototype
  vi.spyOn(Steps.prototype, 'add').mockImplementation(function (call) {
    add.call(this, { ...call, reduce: call.reduce && { ...call.reduce, step: undefined } })
  })
  expect(search(({ name, shards }) => name === 'skew' && shards > 1)).toThrow(/committed with unlike steps/)
})

test('it is caught if a head misses the votes that come after its own part is done', () => {
  const { cast, receive } = Votes.prototype
  vi.spyOn(Votes.prototype, 'cast').mockImplementation(function () {
    this.receive = (seat, parsed) => parsed.kind === Kind.vote || receive.call(this, seat, parsed)
    cast.call(this)
  })
  expect(search(({ name, shards }) => name === 'dawdle' && shards > 1)).toThrow(/waited \d+ ms|still waiting/)
})
