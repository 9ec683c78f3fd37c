import { expect, test } from 'vitest'
import { compose, Kind } from '../../dist/collective/envelope.js'
import { TensorSwapError } from '../../dist/errors.js'
import { TIMES, World } from '../support/group-simulator.js'
import { seededBytes } from '../support/random.js'
import { codes, endOf, groupOf, joinerOf, outcomes, reduce, round, sync } from './groups.js'

const { timeoutMs, waitMs, roundTimeoutMs } = TIMES

const STATE = {
  tensors: [0, 1, 255, 256, 257, 30_000, 0].map((length, index) => {
    return { name: `t${index}`, dtype: 'U8', shape: [length], data: new Uint8Array(seededBytes(length, index)) }
  }),
  metadata: `\ud800 ✓ ${'m'.repeat(5000)}`,
}

/** A group that has had a round, and a joiner that has called `syncState`. The members' next sync will be real. */
function withJoiner(size, options, joinerOptions) {
  const world = groupOf(size, { minWorkers: 1, ...options })
  const members = [...world.workers]
  for (const worker of members) worker.supply = () => worker.member.supplyState(STATE)
  sync(world)
  round(world)
  const joiner = joinerOf(world, joinerOptions)
  const call = joiner.syncState()
  world.until(() => world.record.pending[0].wantsState)
  round(world, members)
  return { world, members, joiner, call }
}

test('a founder that waits in vain gets NO_QUORUM', () => {
  const world = new World({ minWorkers: 2 })
  const founder = world.add()
  expect([endOf(world, founder).code, founder.hasJoined]).toEqual(['NO_QUORUM', false])
  expect(Math.abs(world.clock.now - waitMs)).toBeLessThan(100)
})

test('a newcomer that cannot reach a worker fails alone, and names it', () => {
  const world = groupOf(2, { onFailure: 'throw' })
  const newcomer = world.add()
  world.cut(newcomer, world.workers[1])
  expect(endOf(world, newcomer)).toMatchObject({ code: 'UNREACHABLE', message: expect.stringMatching(/worker peer1$/) })
  expect(codes(round(world, world.workers.slice(0, 2)))).toEqual([undefined, undefined])
})

test('a sync is free after a round while nobody waits, and a second one in a row is not', () => {
  const world = groupOf(2)
  sync(world)
  round(world)
  const joiner = joinerOf(world)
  const [a, b] = world.workers
  const sent = { ...a.sent }
  expect([a.syncState().outcome, a.sent]).toEqual([
    { round: 1, totalRounds: 1, contributors: ['peer0', 'peer1'] },
    sent,
  ])
  expect(round(world, [joiner])[0].message).toContain('must call syncState before allReduce')
  const call = joiner.syncState()
  world.pass(100)
  // The answer comes from the record that decided the round, so it is the same for a member that calls later.
  expect(b.syncState().outcome.round).toBe(1)
  expect(sync(world, [a, b])[0].contributors).toHaveLength(3)
  expect(outcomes(world, [call])[0].state.metadata).toBe('peer0')
})

test('a joiner gets the state and the round, and counts from the next one', () => {
  const { world, members, call } = withJoiner(2)
  expect(sync(world, members).map(({ state }) => state)).toEqual([undefined, undefined])
  const [{ state, round: count }] = outcomes(world, [call])
  expect([state, count]).toEqual([STATE, 2])
  for (const { data } of state.tensors) expect(data.buffer.byteLength).toBe(data.length)
  expect(round(world)[2]).toMatchObject({ round: 3, contributors: ['peer0', 'peer1', 'peer2'] })
})

test('a donor sends only a window ahead, and a joiner that freezes harms nobody', () => {
  const { world, members, joiner } = withJoiner(2, { onFailure: 'throw' })
  joiner.freeze()
  expect(sync(world, members).map(({ contributors }) => contributors.length)).toEqual([2, 2])
  expect(members[0].sent.state).toBe(32)
})

test.each([
  ['dies', (world, donor) => Object.assign(world, { onPhase: () => donor.sent.state > 50 && donor.kill() })],
  ['never supplies its state', (_, donor) => Object.assign(donor, { supply() {} })],
])('a donor that %s is replaced', (_, afflict) => {
  const { world, members, call } = withJoiner(2, {}, { roundTimeoutMs: 2 * roundTimeoutMs })
  afflict(world, members[0])
  for (const member of members) member.syncState()
  expect(outcomes(world, [call])[0]).toMatchObject({ round: 2, contributors: ['peer1', 'peer2'], state: STATE })
})

test('a state that cannot be supplied fails the sync for all, once', () => {
  const { world, members, call } = withJoiner(2)
  members[0].supply = () => members[0].member.supplyState(new TensorSwapError('INTERNAL', 'out of memory'))
  const errors = [...sync(world, members), ...outcomes(world, [call])]
  for (const { message } of errors) expect(message).toContain('peer0 could not supply its state: out of memory')
  expect(codes(sync(world, members))).toEqual([undefined, undefined])
})

test('below the quorum, a sync waits for a replacement', () => {
  const world = groupOf(2)
  const [survivor, victim] = world.workers
  round(world)
  victim.kill()
  expect(codes(round(world, [survivor]))).toEqual(['NO_QUORUM'])
  expect(codes(sync(world, [survivor]))).toEqual(['NO_QUORUM'])
  const call = survivor.syncState()
  world.pass(waitMs / 2)
  expect(sync(world, [joinerOf(world)])[0].state.metadata).toBe('peer0')
  expect(outcomes(world, [call])[0].contributors).toEqual(['peer0', 'peer2'])
})

test('below the quorum, a round fails as soon as a replacement waits for the next sync', () => {
  const world = groupOf(2)
  round(world)
  world.workers[1].kill()
  const [call] = reduce([world.workers[0]])
  joinerOf(world).syncState()
  world.until(() => call.outcome, waitMs / 2)
  expect(call.outcome).toMatchObject({ code: 'NO_QUORUM', message: expect.stringContaining('lets a joiner in') })
})

test('a joiner that is never let in gets an error', () => {
  const { world, call } = withJoiner(1)
  expect(Math.abs(world.until(() => call.outcome) - roundTimeoutMs)).toBeLessThan(200)
  expect(call.outcome).toMatchObject({ code: 'TIMEOUT', message: expect.stringContaining('must call syncState') })
})

test('a joiner whose group loses every member gets an error, and a newcomer starts afresh', () => {
  const { world, members, call } = withJoiner(1, { hasLeases: true })
  members[0].kill()
  const newcomer = joinerOf(world)
  world.until(() => call.outcome)
  expect(call.outcome).toMatchObject({ code: 'WORKER_LOST', message: expect.stringContaining('lost every member') })
  expect(round(world, [newcomer])).toMatchObject([{ round: 1, totalRounds: 1, contributors: ['peer2'] }])
})

test('a joiner gets into a group that commits faster than it can propose', () => {
  const world = groupOf(1)
  const [busy] = world.workers
  for (let count = 0; count < 4; count++) {
    const again = () => busy.allReduce({ w: [1] }, {}, again)
    again()
  }
  world.pass(50)
  const joiner = world.add()
  const { propose } = joiner.coordinator
  joiner.coordinator.propose = (...change) => world.clock.after(50, () => propose(...change))
  world.until(() => joiner.hasJoined, timeoutMs)
  joiner.syncState()
  world.until(() => world.record.pending[0].wantsState, timeoutMs)
  expect(outcomes(world, reduce([busy]))[0].round).toBeGreaterThan(4)
})

test.each([
  [[Buffer.alloc(5)], 'does not fit'],
  [[Buffer.alloc(4, 255)], 'manifest is too long'],
  [[Buffer.of(1, 0, 0, 0), Buffer.from('{')], 'cannot be read'],
  [[Buffer.of(2, 0, 0, 0), Buffer.from('{}')], 'malformed'],
])('a malformed state is a protocol error (%#)', (pieces, message) => {
  const { world, joiner } = withJoiner(1)
  expect(() => {
    for (const [slice, piece] of pieces.entries()) {
      const frame = compose(world.frames, { kind: Kind.state, step: world.record.step, slice }, piece.length)
      frame.bytes.set(piece, frame.bytes.length - piece.length)
      joiner.member.frame('seat-peer0', frame)
    }
  }).toThrow(message)
})
