// Workers are not trusted to have the same state, or to make the same calls.
import { describe, expect, test } from 'vitest'
import { parseRecord } from '../../dist/collective/record/parser.js'
import { TensorSwapError } from '../../dist/errors.js'
import { TIMES, World } from '../support/group-simulator.js'
import { codes, endOf, groupOf, joinerOf, outcomes, reduce, round, sync } from './groups.js'

/** Gives a worker a state of its own, unless `summary` has a digest. */
function describedAs(worker, summary = {}) {
  worker.summary = () => ({ digest: worker.peerId, layout: '', rounds: 0, steps: [], ...summary })
  return worker
}

function foundersOf(summaries, options) {
  const world = groupOf(summaries.length, options)
  for (const [index, summary] of summaries.entries()) describedAs(world.workers[index], summary)
  return world
}

const giversOf = (results) => results.map(({ state }) => state?.metadata)

/** A group that has been through a turn of its loop, and then let one joiner in. */
function withNewcomer(size, options) {
  const world = groupOf(size, { minWorkers: 1, ...options })
  const established = [...world.workers]
  sync(world)
  round(world)
  const newcomer = joinerOf(world)
  const call = newcomer.syncState()
  world.until(() => world.record.pending[0].wantsState)
  round(world, established)
  expect(sync(world, established)[0].hasAdmitted).toBe(true)
  outcomes(world, [call])
  return { world, established, newcomer }
}

describe('the first sync', () => {
  test.each([
    ['most rounds', [{ rounds: 4, steps: [9] }, { rounds: 5 }, {}], 1],
    ['most steps', [{ steps: [1, 9] }, { steps: [1, 9] }, { steps: [2], layout: 'other' }], 2],
    ['most steps, however many fresh ones agree', [{ weights: 'w' }, { weights: 'w' }, { steps: [1] }], 2],
    ['most rounds, even if it is not finite', [{}, { rounds: 1, isFinite: false }], 1],
    ['finite weights', [{ isFinite: false }, {}], 1],
    [
      'finite weights after the same rounds',
      [...Array(2).fill({ rounds: 1, weights: 'w', isFinite: false, steps: [2] }), { rounds: 1 }],
      2,
    ],
    [
      'the commonest weights after the same rounds',
      [{ rounds: 1, steps: [2] }, ...Array(2).fill({ rounds: 1, weights: 'w' })],
      1,
    ],
    ['the commonest layout', [{ layout: 'other' }, {}, {}], 1],
    ['the lowest id', [{}, {}, {}], 0],
  ])('gives all the state of the founder with %s', (_, summaries, giver) => {
    const expected = summaries.map((_, index) => (index === giver ? undefined : `peer${giver}`))
    expect(giversOf(sync(foundersOf(summaries)))).toEqual(expected)
  })

  test('goes by the id and not the rank, but prefers the first quorum to those who came after it', () => {
    const world = new World({ minWorkers: 2 })
    for (const peerId of ['c', 'b', 'a']) {
      describedAs(world.add({ peerId }))
      world.until(() => world.record.members.length === world.workers.length)
    }
    expect(giversOf(sync(world))).toEqual(['peer1', undefined, 'peer1'])
  })

  test('sends nothing to those who agree with the giver, and compares only once', () => {
    const world = foundersOf([{ digest: 'same' }, { digest: 'same' }, {}])
    expect(giversOf(sync(world))).toEqual([undefined, undefined, 'peer0'])
    expect(world.workers.map(({ sent }) => sent.stateAck > 0)).toEqual([false, false, true])
    expect(giversOf(sync(world))).toEqual([undefined, undefined, undefined])
  })

  test('compares even if rounds, or a sync that failed, came before it', () => {
    const world = foundersOf([{}, {}])
    const [a, b] = world.workers
    round(world)
    const { summarize } = b
    b.summarize = () => b.member.summarize(new TensorSwapError('BAD_ARGUMENT', 'no state'))
    for (const { message } of sync(world)) expect(message).toBe('the call of the worker peer1 was refused: no state')
    b.summarize = summarize
    round(world)
    expect(giversOf(sync(world))).toEqual([undefined, a.peerId])
  })

  test("counts on from the giver's rounds", () => {
    const world = foundersOf([{ rounds: 3 }, { rounds: 40 }])
    sync(world)
    expect(round(world)[0]).toMatchObject({ round: 1, totalRounds: 41 })
  })

  test('starts over when the giver dies, also for one who had all of its state', () => {
    const world = foundersOf([{ rounds: 2 }, { rounds: 1 }, {}], { minWorkers: 1 })
    const [giver, next, last] = world.workers
    giver.supply = () => {
      next.freeze()
      giver.member.supplyState({ tensors: [], metadata: giver.peerId })
    }
    const calls = world.workers.map((worker) => worker.syncState())
    world.until(() => world.record.members[2].holdsFrom === giver.seat)
    giver.kill()
    world.pass(50)
    next.wake()
    expect(giversOf(outcomes(world, calls.slice(1)))).toEqual([undefined, next.peerId])
    expect(last.hasEnded).toBe(false)
  })

  test('drops a founder that never describes its state', () => {
    const world = foundersOf([{}, {}], { minWorkers: 1 })
    world.workers[0].summarize = () => {}
    expect(codes(sync(world))).toEqual(['DROPPED', undefined])
    expect(world.clock.now).toBeGreaterThan(TIMES.roundTimeoutMs)
  })

  test('compares again in a group that every worker had lost', () => {
    const world = foundersOf([{}, {}])
    sync(world)
    for (const worker of world.workers) worker.kill()
    const back = [7, 8].map((rounds) => describedAs(world.add(), { rounds }))
    world.until(() => back.every(({ hasJoined }) => hasJoined))
    expect(giversOf(sync(world, back))).toEqual(['peer3', undefined])
  })
})

describe('a refused call', () => {
  test('fails its own round for all, among calls that are under way', () => {
    const world = groupOf(3)
    const [a, b, c] = world.workers
    reduce([b, a, a, a, c, c, c])
    b.refuse()
    reduce([b])
    for (const { calls } of world.workers) {
      expect(outcomes(world, calls).map(({ round, message }) => round ?? message)).toEqual([
        1,
        'the call of the worker peer1 was refused: its weight is NaN',
        2,
      ])
    }
  })

  test('is no failure for the others if its error ends the worker', () => {
    const world = groupOf(3, { minWorkers: 2 })
    const [careless, ...others] = world.workers
    const calls = reduce(others)
    careless.refuse()
    world.pass(100)
    careless.kill()
    for (const { contributors } of outcomes(world, calls)) expect(contributors).toEqual(['peer1', 'peer2'])
  })

  test('fails nobody else if it is a free sync, or comes from a joiner', () => {
    const world = groupOf(2)
    const members = [...world.workers]
    sync(world)
    round(world)
    const joiner = joinerOf(world)
    expect(codes(outcomes(world, [joiner.refuse(), joiner.refuse(true)]))).toEqual(['BAD_ARGUMENT', 'BAD_ARGUMENT'])
    members[0].refuse(true)
    expect(codes([...sync(world, [members[1]]), ...round(world, members)])).toEqual([undefined, undefined, undefined])
  })
})

describe('a skipped call', () => {
  test.each([
    ['a round', (worker) => [worker.syncState(), worker.syncState()], /the call is/],
    ['a sync', (worker) => reduce([worker]), /the call before it was/],
    ['a whole step', (worker) => [worker.syncState(), ...reduce([worker], { step: 3 })], /step is [23] on/],
  ])('of %s fails for all, and the next sync makes the states equal again', (_, skipping, message) => {
    const world = foundersOf([{}, {}])
    const [a, b] = world.workers
    sync(world)
    round(world)
    a.syncState()
    for (const error of outcomes(world, [...reduce([a], { step: 2 }), skipping(b).at(-1)]))
      expect(error).toMatchObject({ code: 'SHAPE_MISMATCH', message: expect.stringMatching(message) })
    expect(giversOf(sync(world))).toEqual([undefined, 'peer0'])
    expect(round(world)[0].round).toBe(2)
  })

  test('is not suspected when only the tensors differ', () => {
    const world = foundersOf([{}, {}])
    sync(world)
    outcomes(world, [world.workers[0].allReduce({ w: [1] }), world.workers[1].allReduce({ w: [1, 2] })])
    expect(world.workers.map((worker) => worker.syncState().outcome.round)).toEqual([0, 0])
  })
})

describe('a new member whose call differs', () => {
  test.each([0, 1])("fails alone in round %i of its first step, even under 'throw'", (before) => {
    const { world, established, newcomer } = withNewcomer(2, { onFailure: 'throw' })
    if (before > 0) round(world)
    const [error, ...results] = outcomes(world, [newcomer.allReduce({ w: [1] }), ...reduce(established)])
    expect(error).toMatchObject({ code: 'SHAPE_MISMATCH', message: expect.stringContaining('"w" is F32 [1] on peer2') })
    for (const { contributors } of results) expect(contributors).toEqual(['peer0', 'peer1'])
    expect(codes([endOf(world, newcomer), ...round(world, [newcomer])])).toEqual(['CLOSED', 'CLOSED'])
  })

  test('stays if it agrees with one of the others', () => {
    const { world, established, newcomer } = withNewcomer(2)
    const calls = [established[0].allReduce({ w: [1] }), ...reduce([established[1], newcomer])]
    expect(codes(outcomes(world, calls))).toEqual(Array(3).fill('SHAPE_MISMATCH'))
    expect(round(world)[0].contributors).toHaveLength(3)
  })

  test('is like any other after a turn of the loop', () => {
    const { world, established, newcomer } = withNewcomer(1)
    for (const call of [round, sync, round]) call(world)
    const calls = [newcomer.allReduce({ w: [1] }), ...reduce(established)]
    expect(codes(outcomes(world, calls))).toEqual(['SHAPE_MISMATCH', 'SHAPE_MISMATCH'])
    expect(round(world)[0].contributors).toHaveLength(2)
  })
})

test("another release's record is refused while its workers are present, and else starts the group afresh", () => {
  const text = JSON.stringify({ epoch: 9, members: [{ seat: 'old', holds: -1 }], pending: [], step: 70 })
  expect(() => parseRecord(text, new Set(['old', 'new']))).toThrow('another release of TensorSwap')
  expect(parseRecord(text, new Set(['new']))).toEqual(parseRecord(''))
})
