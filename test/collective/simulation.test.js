import { afterEach, expect, test, vi } from 'vitest'
import { StepAttempt } from '../../dist/collective/attempt.js'
import { Inbox } from '../../dist/collective/inbox.js'
import { Disputes } from '../../dist/collective/record/disputes.js'
import { SiteReports } from '../../dist/collective/sites/reports.js'
import { Votes } from '../../dist/collective/sites/votes.js'
import { PAIRS, simulate } from '../support/group-simulator-run.js'

/** The first sweep of seeds has lone workers, and the second has sites of two. */
function sweep(first = 0) {
  const seeds = Array.from({ length: 2 * PAIRS.length - first }, (_, at) => first + at)
  return new Set(seeds.flatMap((seed) => [...simulate(seed)]))
}

const sweepSites = () => sweep(PAIRS.length)

afterEach(() => vi.restoreAllMocks())

test('a group keeps its promises through every fault at every phase', () => {
  const errors = ['DROPPED', 'WORKER_LOST', 'NO_QUORUM', 'COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN', 'SHAPE_MISMATCH']
  const rounds = ['broadcast of F64', 'allGather of F64', 'barrier of F64', 'max of F32', 'min of I32', 'sum of I32']
  const seen = sweep()
  expect([...errors, ...rounds, 'commit', 'state'].filter((name) => !seen.has(name))).toEqual([])
  // A run may end before its fault is due. The longer sweeps of the interop tests reach every pair.
  expect(PAIRS.filter((name) => seen.has(name)).length).toBeGreaterThan(0.9 * PAIRS.length)
})

test('it is caught if the leader commits without the votes', () => {
  vi.spyOn(StepAttempt.prototype, 'isHeldByAll', 'get').mockImplementation(function () {
    return this.hasVoted
  })
  expect(sweep).toThrow(/for a round that committed/)
})

test('it is caught if a broken link is never settled', () => {
  vi.spyOn(Disputes.prototype, 'verdict').mockReturnValue(undefined)
  expect(sweep).toThrow(/waited \d+ ms|still waiting/)
})

test('it is caught if frames leak', () => {
  vi.spyOn(Inbox.prototype, 'forget').mockReturnValue(undefined)
  expect(sweep).toThrow(/frames leaked/)
})

test('it is caught if a head votes before the rest of its site', () => {
  const { cast } = Votes.prototype
  vi.spyOn(Votes.prototype, 'cast').mockImplementation(function () {
    this.siblings = []
    cast.call(this)
  })
  expect(sweepSites).toThrow(/for a round that committed|does not hold|another rank of its site/)
})

test('it is caught if a site is let in before its head has heard from every rank', () => {
  vi.spyOn(SiteReports.prototype, 'gather').mockImplementation((site, _, value) => [value, ...site.others])
  expect(sweepSites).toThrow(/only part of the site/)
})
