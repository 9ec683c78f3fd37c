// The short form of `npm run chaos`. These seeds plan each fault at least twice, so that each lands on a busy machine too.
import { expect, test } from 'vitest'
import { campaign } from '../chaos/campaign.js'
import { FAULTS, ORIGIN_FAULTS, SCENARIOS } from '../chaos/plan.js'
import { IS_LONG } from '../support/long.js'

const SEEDS = [6, 8, 10, 12, 13, 14, 15, 16, 18, 20, 24, 27, 51, 87, 257, 286]
/** Only with these is each fault of an origin planned twice. */
const LONG_SEEDS = [229, 231, 234, 245, 246, 247, 272, 276, 284, 289]
const MUST_LAND = FAULTS.filter((kind) => IS_LONG || !ORIGIN_FAULTS.includes(kind))

test('faults leave no wrong byte, no hang and nothing behind', { timeout: 600_000 }, async ({ signal }) => {
  const outcomes = await campaign(IS_LONG ? [...SEEDS, ...LONG_SEEDS] : SEEDS, { jobs: 3, signal })
  const failed = outcomes.filter(({ problem }) => problem)
  for (const { problem, state } of failed) console.error(`${problem}\n${state}`)
  expect(failed.map(({ plan }) => `npm run chaos -- --seed ${plan.seed} --runs 1`)).toEqual([])
  const tried = outcomes.filter(({ landed }) => landed.length > 0)
  expect(tried.flatMap(({ landed }) => landed)).toEqual(expect.arrayContaining(MUST_LAND))
  expect(new Set(tried.map(({ plan }) => plan.scenario))).toEqual(new Set(Object.keys(SCENARIOS)))
})
