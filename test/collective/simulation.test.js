import { afterEach, expect, test, vi } from 'vitest'
import { StepAttempt } from '../../dist/collective/attempt.js'
import { Inbox } from '../../dist/collective/inbox.js'
import { LinkStates } from '../../dist/collective/link-states.js'
import { Disputes } from '../../dist/collective/record/disputes.js'
import { SiteReports } from '../../dist/collective/sites/reports.js'
import { Votes } from '../../dist/collective/sites/votes.js'
import { Steps } from '../../dist/collective/steps.js'
import { PAIRS, simulate } from '../support/group-simulator-run.js'

function sweep() {
  return new Set(Array.from({ length: 3 * PAIRS.length }, (_, seed) => [...simulate(seed)]).flat())
}

/** The same seeds, from the first that has sites of two. */
function sweepSites() {
  for (let seed = PAIRS.length; seed < 3 * PAIRS.length; seed++) simulate(seed)
}

afterEach(() => vi.restoreAllMocks())

test('a group keeps its promises through every fault at every phase', () => {
  const errors = ['DROPPED', 'WORKER_LOST', 'NO_QUORUM', 'COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN', 'SHAPE_MISMATCH']
  const seen = sweep()
  expect([...PAIRS, ...errors, 'commit', 'state'].filter((name) => !seen.has(name))).toEqual([])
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
