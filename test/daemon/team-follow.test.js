import { expect, it } from 'vitest'
import { teamStatusLines } from '../../dist/cli/team-output.js'
import { Judge } from '../../dist/daemon/team/follow.js'

/** The state that is made of the last report. Each is `[seconds, state, doneBytes, failures]`. */
function judged(...reports) {
  const [judge, start] = [new Judge(), performance.now()]
  const outcomes = reports.map(([seconds, state, doneBytes, failures]) =>
    judge.outcomeOf({ state, doneBytes, failures, kept: [] }, start + 1000 * seconds),
  )
  return outcomes.at(-1).state
}

it.each([
  ['fails at once three times', 'failed', [0, 'retrying', 0, 1], [2, 'retrying', 0, 3]],
  ['has failed twice', 'retrying', [0, 'retrying', 0, 1], [1, 'retrying', 0, 2]],
  ['fails slowly, and is only seen fetching', 'failed', [0, 'fetching', 0, 0], [31, 'fetching', 0, 1]],
  ['fails often, but gains each time', 'fetching', [0, 'fetching', 5, 3], [60, 'fetching', 9, 7]],
  [
    'fetches the same bytes again and again',
    'failed',
    [0, 'fetching', 9, 0],
    [1, 'fetching', 2, 1],
    [9, 'fetching', 9, 3],
  ],
  ['hashes for long after an early failure', 'hashing', [0, 'fetching', 9, 1], [600, 'hashing', 9, 1]],
  ['never gets the order', 'failed', [0, 'waiting'], [21, 'waiting']],
  ['has earlier orders to finish', 'queued', [0, 'queued'], [600, 'queued']],
  ['stays queued', 'failed', [0, 'queued'], [901, 'queued']],
  ['stands still in a fetch', 'failed', [0, 'fetching', 9], [901, 'fetching', 9]],
  ['hashes slowly what it has fetched', 'hashing', [0, 'fetching', 9], [800, 'hashing', 1], [1600, 'hashing', 2]],
  ['reports an unknown state', 'failed', [0, 'declined']],
])('a member that %s counts as %s', (_, state, ...reports) => {
  expect(judged(...reports)).toBe(state)
})

it('lists a model once however many hold it, and tells apart members of one name', () => {
  const models = [{ root: 'bafy', state: 'held', isPulled: false }]
  const member = (_, index) => ({
    name: index < 2 ? 'pod' : `n${index}`,
    address: `h:${index}`,
    state: 'present',
    models,
  })
  const lines = teamStatusLines(Array.from({ length: 300 }, member))
  expect(lines.slice(301)).toEqual([
    '',
    'bafy',
    expect.stringMatching(/^ {2}held: pod \(h:0\), pod \(h:1\), n2, .* n299$/),
  ])
})
