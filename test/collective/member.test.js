import { describe, expect, test } from 'vitest'
import { BEGIN_BYTES, compose, Kind } from '../../dist/collective/envelope.js'
import { TIMES } from '../support/group-simulator.js'
import { codes, endOf, groupOf, outcomes, reduce, round, sync } from './groups.js'

const { timeoutMs, waitMs, roundTimeoutMs } = TIMES
const timed = (world, calls) => world.until(() => calls.every(({ outcome }) => outcome))

describe('rounds', () => {
  test.each([1, 2, 3, 5, 8])('%i workers get the same sum, round and contributors', (size) => {
    const world = groupOf(size)
    const calls = [...reduce(world.workers), ...reduce(world.workers)]
    const contributors = world.workers.map(({ peerId }) => peerId)
    expect(outcomes(world, calls)).toMatchObject(
      calls.map((_, index) => ({ round: index < size ? 1 : 2, contributors })),
    )
    for (const { results } of calls) expect(new Set(results[0])).toEqual(new Set([(size * (size + 1)) / 2]))
  })

  test('a round of one chunk between two workers takes five frames', () => {
    const world = groupOf(2, { chunkElements: undefined })
    round(world)
    expect(world.workers.map(({ sent }) => sent)).toEqual([
      { begin: 1, gather: 1 },
      { begin: 1, scatter: 1, vote: 1 },
    ])
  })

  test.each([
    ['exact', 'wwwwww', 4],
    ['int8', 'abcdef', 4],
    ['int8', 'abac', 2],
  ])('with %s and the names %s, %i rounds are active at once', (wire, names, active) => {
    const world = groupOf(2)
    const call = (worker) => [...names].map((name) => worker.allReduce({ [name]: [1] }, { wire }))
    const calls = call(world.workers[0])
    world.pass(timeoutMs)
    expect(world.workers[0].sent.begin).toBe(active)
    call(world.workers[1])
    expect(outcomes(world, calls).map(({ round }) => round)).toEqual([...names].map((_, index) => index + 1))
  })

  test('a worker that has not called yet is sent no more than its budget', () => {
    const budgetBytes = 12 * 2 ** 20
    const world = groupOf(3, { budgetBytes, chunkElements: undefined })
    const w = new Float32Array(2 ** 20)
    const call = (worker) => Array.from({ length: 5 }, () => worker.allReduce({ w }))
    world.workers.slice(1).forEach(call)
    world.pass(timeoutMs)
    const held = world.frames.usedBytes
    world.workers[0].kill()
    world.clock.run(world.clock.now)
    expect(held - world.frames.usedBytes).toBeGreaterThan(budgetBytes / 4)
    expect(held - world.frames.usedBytes).toBeLessThan(budgetBytes)
  })

  test.each([
    [(worker) => worker.allReduce({ w: [1, 2] }), /"w" is F32 \[\d+\] on peer\d, but F32 \[\d+\] on peer\d/],
    [(worker) => worker.allReduce({ x: Array(200).fill(0) }), /is F32 \[200\] on peer\d, but missing on peer\d/],
    [(worker) => reduce([worker], { op: 'mean' })[0], /op is (sum|mean) on peer\d, but (sum|mean) on/],
    [(worker) => reduce([worker], { wire: 'bf16' })[0], /wire is (exact|bf16) on/],
    [(worker) => worker.syncState(), /the call is (allReduce|syncState) on/],
  ])('calls that disagree fail for all, and the group goes on (%#)', (odd, message) => {
    const world = groupOf(3)
    const [a, b, c] = world.workers
    const errors = outcomes(world, [...reduce([a]), odd(b)])
    errors.push(...round(world, [c]))
    for (const error of errors) expect(error).toMatchObject({ code: 'SHAPE_MISMATCH', message: errors[0].message })
    expect(errors[0].message).toMatch(message)
    expect(errors[0].message).toContain('peer1')
    expect(round(world)[2].round).toBe(1)
  })

  test('a difference is found in descriptions longer than a frame', () => {
    const world = groupOf(2)
    const calls = world.workers.map((worker, index) => worker.allReduce({ ['n'.repeat(2 ** 21)]: [], z: Array(index) }))
    expect(outcomes(world, calls)[0].message).toMatch(/the tensor "z" is F32 \[[01]\]/)
  })

  test('a mean with no weight fails for all', () => {
    const world = groupOf(2)
    expect(codes(round(world, world.workers, { op: 'mean', weight: 0 }))).toEqual(['BAD_ARGUMENT', 'BAD_ARGUMENT'])
  })
})

describe('losses', () => {
  test('a killed worker costs under 2 s, even while its lease lasts', () => {
    const world = groupOf(3, { minWorkers: 2, hasLeases: true, timeoutMs: 30_000 })
    const calls = reduce(world.workers.slice(1))
    world.workers[0].kill()
    expect(timed(world, calls)).toBeLessThan(1000)
    expect([calls[0].outcome.contributors, calls[0].results[0][0]]).toEqual([['peer1', 'peer2'], 5])
  })

  test('the one survivor of several deaths is not dropped for its broken links', () => {
    const world = groupOf(3, { minWorkers: 1, hasLeases: true })
    for (const victim of world.workers.slice(1)) victim.kill()
    expect(round(world, [world.workers[0]])[0].contributors).toEqual(['peer0'])
  })

  test('a frozen worker costs the timeout, and on waking is told that it was dropped', () => {
    const world = groupOf(3, { minWorkers: 2 })
    const [frozen, ...others] = world.workers
    frozen.freeze()
    expect(timed(world, reduce(others))).toBeLessThan(timeoutMs + 1000)
    frozen.wake()
    expect(endOf(world, frozen).code).toBe('DROPPED')
    expect(codes(round(world, [frozen]))).toEqual(['DROPPED'])
  })

  test('a slow worker is awaited for the round timeout, and then dropped', () => {
    const world = groupOf(2, { minWorkers: 1 })
    const [quick, slow] = world.workers
    reduce([quick])
    world.pass(roundTimeoutMs - 100)
    expect(round(world, [slow])[0].contributors).toHaveLength(2)
    expect(timed(world, reduce([quick]))).toBeGreaterThan(roundTimeoutMs - 100)
    expect(endOf(world, slow).message).toContain('kept the others waiting for its allReduce for 6000 ms')
  })

  test.each([
    ['the later of two', [1], 'peer1'],
    ['the one with most broken links', [1, 2], 'peer0'],
  ])('of workers that cannot reach each other, %s goes', (_, others, victim) => {
    const world = groupOf(4, { minWorkers: 2 })
    for (const other of others) world.cut(world.workers[0], world.workers[other])
    const errors = round(world).flatMap(({ code }, index) => (code ? [`peer${index} ${code}`] : []))
    expect(errors).toEqual([`${victim} DROPPED`])
  })

  test('one corrupt chunk is sent again, and a worker that sends only those is dropped', () => {
    const world = groupOf(2, { minWorkers: 1 })
    const [faulty] = world.workers
    for (let count = 0; count < 4; count++) {
      faulty.corruptions = 1
      expect(round(world)[1].contributors).toHaveLength(2)
    }
    faulty.corruptions = Infinity
    const [error, { contributors }] = round(world)
    expect([error.message, contributors]).toEqual([expect.stringContaining('3 chunks were corrupt'), ['peer1']])
  })

  test("with 'throw', a loss fails one step for all, however late they call it, and leaving fails none", () => {
    const world = groupOf(4, { minWorkers: 1, onFailure: 'throw' })
    const [a, b, leaver, victim] = world.workers
    victim.kill()
    for (const worker of [a, b, leaver]) {
      expect(round(world, [worker])[0]).toMatchObject({
        code: 'WORKER_LOST',
        message: expect.stringContaining('peer3'),
      })
    }
    const last = reduce([leaver])
    leaver.member.leave()
    expect(codes(round(world, [a, b]))).toEqual([undefined, undefined])
    expect([endOf(world, leaver), last[0].outcome.round]).toEqual([undefined, 1])
    expect(round(world, [a, b])[0]).toMatchObject({ round: 2, contributors: ['peer0', 'peer1'] })
    expect(codes(sync(world, [leaver]))).toEqual(['CLOSED'])
  })

  test('below the quorum, calls wait once and then fail', () => {
    const world = groupOf(2)
    world.workers[1].kill()
    const calls = [0, 1, 2].flatMap(() => reduce([world.workers[0]]))
    expect(Math.abs(timed(world, calls) - waitMs)).toBeLessThan(200)
    expect(codes(outcomes(world, calls))).toEqual(Array(3).fill('NO_QUORUM'))
  })

  test('without the coordinator, only a round that was voted on has an unknown outcome', () => {
    const world = groupOf(2)
    world.host.freeze()
    const calls = [...reduce(world.workers), ...reduce([world.workers[0]])]
    expect(timed(world, calls)).toBeLessThan(timeoutMs + 100)
    expect(codes(outcomes(world, calls))).toEqual([
      'ROUND_OUTCOME_UNKNOWN',
      'ROUND_OUTCOME_UNKNOWN',
      'COORDINATOR_LOST',
    ])
    expect(codes(world.workers.map(({ error }) => error))).toEqual(['COORDINATOR_LOST', 'COORDINATOR_LOST'])
  })
})

describe('bad input', () => {
  test('a malformed frame, or one past the window, is a protocol error and is released', () => {
    const world = groupOf(2)
    const send = (envelope, body = []) => {
      const frame = compose(world.frames, envelope, body.length)
      frame.bytes.set(body, frame.bytes.length - body.length)
      world.workers[0].member.frame('seat-peer1', frame)
    }
    expect(() => send({ kind: 99 })).toThrow('a frame of kind 99')
    expect(() => send({ kind: Kind.chunk, phase: 3 })).toThrow('a frame of phase 3')
    expect(() => send({ kind: Kind.begin })).toThrow('a begin of the wrong length')
    expect(() => send({ kind: Kind.begin }, Buffer.alloc(BEGIN_BYTES, 255))).toThrow('a weight of NaN')
    expect(() => {
      for (let slice = 0; slice < 1000; slice++) send({ kind: Kind.chunk, epoch: 50, slice })
    }).toThrow('more frames than its window allows')
    world.workers[0].member.leave()
    world.pass(100)
    expect(world.frames.usedBytes).toBe(0)
  })

  test.each(['{', 'null', '{"epoch":1}'])('the record %s ends the member', (text) => {
    const [worker] = groupOf(1).workers
    worker.member.record(100, text)
    expect(worker.error.code).toBe('PROTOCOL_ERROR')
  })
})
