import { afterEach, expect, test, vi } from 'vitest'
import { StepAttempt } from '../../dist/collective/attempt.js'
import { Inbox } from '../../dist/collective/inbox.js'
import { Disputes } from '../../dist/collective/record/disputes.js'
import { PAIRS, simulate } from '../support/group-simulator-run.js'

function sweep() {
  return new Set(Array.from({ length: 3 * PAIRS.length }, (_, seed) => [...simulate(seed)]).flat())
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
