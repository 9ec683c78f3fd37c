import { expect, test } from 'vitest'
import { PathMeter } from '../../dist/collective/metrics/path-meter.js'
import { slowestOf } from '../../dist/collective/metrics/slowest.js'
import { merged, readTiming, timingBytes, writeTiming } from '../../dist/collective/metrics/timing.js'
import { ClockOffset } from '../../dist/group/metrics/clock-offset.js'

/** A timing for each member that calls at these times. `busyMs(from, to)` is the time of each path. */
function timings(calls, busyMs = () => 1, shard = 0) {
  const reading = (ms) => ({ ms, shard })
  return calls.map((at, to) => ({
    called: reading(at),
    started: reading(at),
    busy: calls.map((_, from) => reading(from === to ? 0 : busyMs(from, to))),
    projected: calls.map(() => reading(0)),
  }))
}

const verdict = (rank, cause, delayMs, shard = 0) => ({ rank, shard, cause, delayMs })

test.each([
  ['nobody, alone', [0], undefined, undefined],
  ['nobody, when all are alike', [0, 2, 1], (from) => 1000 + 20 * from, undefined],
  ['the one that calls late', [0, 300, 10], undefined, verdict(1, 'late', 300)],
  ['the later of two that call late', [300, 310, 0], undefined, verdict(1, 'late', 310)],
  ['a slow sender', [0, 0, 0], (from) => (from === 2 ? 900 : 100), verdict(2, 'link', 800)],
  ['a slow receiver', [0, 0, 0, 0], (_, to) => (to === 1 ? 900 : 100), verdict(1, 'link', 800)],
  ['the sender, of two', [0, 0], (from) => (from === 1 ? 900 : 100), verdict(1, 'link', 800)],
  ['a slow link over a small lateness', [0, 50, 0], (from) => (from === 2 ? 900 : 100), verdict(2, 'link', 800)],
  ['no link, beside one that was idle', [0, 0], (from) => (from ? Number.NaN : 900), undefined],
  ['nobody, from times that are not numbers', [Number.NaN, 0], () => Number.POSITIVE_INFINITY, undefined],
])('names %s', (_, calls, busyMs, expected) => {
  expect(slowestOf(timings(calls, busyMs))).toEqual(expected)
})

test.each([
  [50, verdict(1, 'late', 300)],
  [5, verdict(1, 'link', 1800)],
])(
  'tells from its first chunks, at %i ms each, whether a path is fast or only waits on a late member',
  (ms, expected) => {
    const path = new PathMeter(300)
    for (let chunk = 1; chunk <= 4; chunk++) path.add(1000, chunk * ms, chunk * ms)
    for (let chunk = 0; chunk < 36; chunk++) path.add(1000, 1, 350 + 50 * chunk)
    const both = timings([0, 300], (from) => (from === 1 ? 2000 : path.busyMs))
    both[1].projected[0].ms = path.projectedMs
    expect(slowestOf(both)).toEqual(expected)
  },
)

test('a call is not late while earlier rounds still hold the others back', () => {
  const queued = timings([0, 300]).map((timing) => ({ ...timing, started: { ms: 1000, shard: 0 } }))
  expect(slowestOf(queued)).toBeUndefined()
})

test("names the slow rank of a site, through a vote from another's clock", () => {
  const heads = timings([0, 0])
  const sitesWith = (shards) =>
    shards.map((timing, rank) => {
      const body = Buffer.alloc(timingBytes(2))
      writeTiming(timing, body)
      return merged(heads[rank], readTiming(body, 2, 5000))
    })
  expect(slowestOf(sitesWith(timings([5000, 5200], undefined, 3)))).toEqual(verdict(1, 'late', 200, 3))
  expect(slowestOf(sitesWith(timings([5000, 5000], (from) => (from ? 1 : 91), 3)))).toEqual(verdict(0, 'link', 90, 3))
  expect(readTiming(Buffer.alloc(7), 2, 0)).toBeUndefined()
})

test('the estimate of a clock passes over pings that were queued, and follows a clock that has stood still', () => {
  const offset = new ClockOffset()
  const ping = (at, aheadMs, transitMs) => offset.note(at + aheadMs, at + transitMs)
  for (let second = 0; second < 100; second++) ping(1000 * second, 7000, second % 20 === 0 ? 25 : 800)
  expect(offset.aheadMs(50)).toBe(7000)
  for (let second = 100; second < 165; second++) ping(1000 * second, 4000, 25)
  expect(offset.aheadMs(50)).toBe(4000)
})
