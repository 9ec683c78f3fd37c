// The ranks of a site count as one member.
import { describe, expect, test } from 'vitest'
import { compose, Kind } from '../../dist/collective/envelope.js'
import { TIMES, World } from '../support/group-simulator.js'
import { codes, endOf, outcomes, reduce, round, sync } from './groups.js'

const { waitMs, roundTimeoutMs } = TIMES

/** Sites that joined in order, and by default make the quorum together. Peers are numbered site by site. */
function sitesOf(count, shards, options = {}) {
  const world = new World({ minWorkers: count, ...options })
  const sites = []
  while (sites.length < count) {
    sites.push(world.addSite(shards))
    world.until(() => world.record.members.length === sites.length)
  }
  world.until(() => world.workers.every(({ hasJoined }) => hasJoined))
  return { world, sites }
}

/** A group that has had a sync and a round, and a site that waits for the next sync. */
function withJoiner(count, shards) {
  const { world, sites } = sitesOf(count, shards, { minWorkers: 1 })
  sync(world)
  round(world)
  const joiner = world.addSite(shards)
  world.until(() => joiner.every(({ hasJoined }) => hasJoined))
  const calls = joiner.map((worker) => worker.syncState())
  world.until(() => world.record.pending[0].wantsState)
  round(world, sites.flat())
  return { world, sites, joiner, calls }
}

const messages = (errors) => errors.map((error) => error?.message)
const endsOf = (world, workers) => workers.map((worker) => endOf(world, worker))
const giversOf = (results) => results.map(({ state }) => state?.metadata)

function describedAs(workers, summaries) {
  for (const [at, worker] of workers.entries())
    worker.summary = () => ({ digest: '', layout: '', rounds: 0, steps: [], ...summaries[at] })
}

/** Holds each frame of that kind from the worker for `ms` longer than the one before it. */
function throttle(world, worker, kind, ms) {
  for (const link of worker.links.values()) {
    const send = link.send.bind(link)
    let freeAt = 0
    link.send = (bytes) => {
      freeAt = Math.max(freeAt, world.clock.now) + (bytes[4] === kind ? ms : 0)
      world.clock.at(freeAt, () => send(bytes))
    }
  }
}

describe('joining', () => {
  test('a site with missing ranks holds nobody up, and each of its ranks is told which', () => {
    const { world, sites } = sitesOf(1, 4)
    round(world)
    const early = world.addRank('partial', 2, 4)
    world.pass(100)
    const late = world.addRank('partial', 1, 4)
    world.pass(50)
    const calls = reduce(sites[0])
    expect(world.until(() => calls.every(({ outcome }) => outcome))).toBeLessThan(100)
    expect(messages(endsOf(world, [early, late]))).toEqual([
      `this site has 4 ranks, and after ${waitMs} ms its ranks 0, 3 had not come`,
      'this site cannot join: its rank 2 gave up or exited while ranks 0, 3 had not come',
    ])
    expect(world.record.pending).toEqual([])
  })

  test.each([
    [3, 'it has 3 ranks, but the site peer0 has 2 ranks'],
    [1, 'it has 1 rank, but the site peer0 has 2 ranks'],
  ])('a site of %i is refused alone', (shards, difference) => {
    const { world, sites } = sitesOf(2, 2, { onFailure: 'throw' })
    for (const error of endsOf(world, world.addSite(shards)))
      expect(error).toMatchObject({
        code: 'SHAPE_MISMATCH',
        message: `this site does not fit the group: ${difference}`,
      })
    expect(round(world, sites.flat())[3].contributors).toEqual(['peer0', 'peer2'])
  })

  test('a worker that takes the place of a running one fails alone', () => {
    const { world, sites } = sitesOf(1, 2)
    expect(endOf(world, world.addRank('site0', 1, 2)).message).toContain('two workers have the same rank')
    expect(codes(round(world, sites[0]))).toEqual([undefined, undefined])
  })

  test('ranks that give their site different sizes are told so', () => {
    const world = new World()
    const errors = endsOf(world, [world.addRank('odd', 0, 2), world.addRank('odd', 1, 3)])
    expect(errors[0].message).toBe('this rank gives its site 2 ranks, but rank 1 gives it 3')
    expect(codes(errors)).toEqual(['BAD_ARGUMENT', 'BAD_ARGUMENT'])
  })

  test.each([
    ['another site', 1, 'rank 1 of the site peer0'],
    ['its head', 2, /rank [01] of this site$/],
  ])('a rank that cannot reach %s fails its own site, which is told why', (_, other, name) => {
    const { world, sites } = sitesOf(1, 2, { onFailure: 'throw' })
    const newcomer = world.addSite(2)
    world.cut(newcomer[1], world.workers[other])
    for (const error of endsOf(world, newcomer))
      expect(error).toMatchObject({ code: 'UNREACHABLE', message: expect.stringMatching(name) })
    expect(codes(round(world, sites[0]))).toEqual([undefined, undefined])
  })

  test('a site is not let in until all its ranks have called', () => {
    const { world, sites } = sitesOf(1, 2)
    sync(world)
    const joiner = world.addSite(2)
    world.until(() => joiner.every(({ hasJoined }) => hasJoined))
    joiner[0].syncState()
    world.pass(100)
    expect(sync(world, sites[0])[0].contributors).toEqual(['peer0'])
    expect(codes(endsOf(world, joiner))).toEqual(['TIMEOUT', 'TIMEOUT'])
  })

  test('a site gets into a group that commits faster than it can propose', () => {
    const { world, sites } = sitesOf(1, 2)
    for (const busy of [...sites[0], ...sites[0]]) {
      const again = () => busy.allReduce({ w: [1] }, {}, again)
      again()
    }
    world.pass(20)
    const joiner = world.addSite(2)
    const { propose } = joiner[0].coordinator
    joiner[0].coordinator.propose = (...change) => world.clock.after(50, () => propose(...change))
    world.until(() => joiner.every(({ hasJoined }) => hasJoined), waitMs / 2)
    expect(world.record.pending[0].others[0].peerId).toBe('peer3')
  })
})

describe('rounds', () => {
  test('each shard sums its own tensors, or none, with one list of contributors', () => {
    const { world, sites } = sitesOf(3, 3)
    const inputs = (rank) => [{ a: [rank, 1] }, { b: [10 * rank] }, {}]
    const calls = sites.flatMap((site, rank) => site.map((worker, shard) => worker.allReduce(inputs(rank)[shard])))
    for (const { contributors } of outcomes(world, calls)) expect(contributors).toEqual(['peer0', 'peer3', 'peer6'])
    expect(calls.slice(6).map(({ results }) => results.map((values) => [...values]))).toEqual([[[3, 3]], [[30]], []])
  })

  test('unlike shapes in one shard fail all, naming the site, the rank and the tensor', () => {
    const { world } = sitesOf(2, 2)
    const calls = [...reduce(world.workers.slice(0, 3)), world.workers[3].allReduce({ w: [1] })]
    for (const { message } of outcomes(world, calls))
      expect(message).toMatch(/the tensor "w" is .*F32 \[1\] on rank 1 of the site peer2/)
    expect(round(world)[0].round).toBe(1)
  })

  test.each([
    ['kinds of call', (worker) => worker.syncState(), /the call is allReduce on rank 0 .* syncState on rank 1 of/],
    ['steps', (worker) => reduce([worker], { step: 8 })[0], /step is 7 on rank 0 of the site peer\d, but 8 on rank 1/],
  ])('unlike %s are an error, even if each shard agrees with itself', (_, odd, message) => {
    const { world, sites } = sitesOf(2, 2)
    const calls = sites.flatMap(([head, other]) => [...reduce([head], { step: 7 }), odd(other)])
    for (const error of outcomes(world, calls))
      expect(error).toMatchObject({ code: 'SHAPE_MISMATCH', message: expect.stringMatching(message) })
    expect(round(world)[0].round).toBe(1)
  })

  test('a sync does not commit while one shard makes a round', () => {
    const { world, sites } = sitesOf(2, 2)
    sync(world)
    const calls = sites.flatMap(([head, other]) => [head.syncState(), ...reduce([other])])
    expect(codes(outcomes(world, calls))).toEqual(Array(4).fill('SHAPE_MISMATCH'))
  })

  test('a shard that is done waits for as long as another is moving', () => {
    const { world, sites } = sitesOf(2, 2)
    throttle(world, sites[1][1], Kind.chunk, roundTimeoutMs / 2)
    const calls = sites.flatMap(([head, other]) => [head.allReduce({}), ...reduce([other])])
    expect(codes(outcomes(world, calls))).toEqual(Array(4).fill(undefined))
    expect(world.clock.now).toBeGreaterThan(1.5 * roundTimeoutMs)
  })

  test.each([0, 1])('a lone site whose rank %i never calls is dropped', (shard) => {
    const { world, sites } = sitesOf(1, 2)
    expect(round(world, [sites[0][1 - shard]])[0].message).toContain(`its rank ${shard} kept the others waiting`)
  })

  test('without the coordinator, the outcome is unknown only to ranks whose vote has gone out', () => {
    const { world, sites } = sitesOf(1, 3)
    world.host.freeze()
    expect(codes(round(world, sites[0].slice(0, 2)))).toEqual(['COORDINATOR_LOST', 'ROUND_OUTCOME_UNKNOWN'])
  })
})

describe('losses', () => {
  test.each([0, 1, 2])("the death of rank %i takes the leader's site out, and its others are told", (shard) => {
    const { world, sites } = sitesOf(3, 3, { minWorkers: 1, hasLeases: true, timeoutMs: 30_000 })
    const [victim] = sites[0].splice(shard, 1)
    victim.kill()
    const start = world.clock.now
    const [one, two, ...results] = round(world, sites.flat())
    for (const error of [one, two])
      expect(error).toMatchObject({ code: 'DROPPED', message: expect.stringContaining(`with its rank ${shard}`) })
    for (const { contributors } of results) expect(contributors).toEqual(['peer3', 'peer6'])
    expect(world.clock.now - start).toBeLessThan(1000)
  })

  test('broken links in several shards remove one site', () => {
    const { world, sites } = sitesOf(2, 3, { minWorkers: 1 })
    for (const shard of [1, 2]) world.cut(sites[0][shard], sites[1][shard])
    expect(codes(round(world))).toEqual([...Array(3).fill(undefined), ...Array(3).fill('DROPPED')])
  })

  test('ranks that leave at different moments are no loss, and the last still gets its free sync', () => {
    const { world, sites } = sitesOf(2, 3, { minWorkers: 1, onFailure: 'throw' })
    const [early, late, careless] = sites[0]
    sync(world)
    round(world)
    sync(world, [early, ...sites[1]])
    early.member.leave()
    expect(round(world, sites[1])[1].contributors).toEqual(['peer3'])
    world.host.kill()
    world.pass(100)
    expect(sync(world, [late])[0].contributors).toEqual(['peer0', 'peer3'])
    expect(round(world, [careless])[0].message).toMatch(/site was dropped.*: its rank 0 left$/)
    expect(endOf(world, early)).toBeUndefined()
  })
})

describe('syncs', () => {
  test('all ranks take the state if one differs, each from its own shard of one donor', () => {
    const { world, sites } = sitesOf(3, 2)
    describedAs(sites[0], [{ steps: [9] }, { digest: 'old', steps: [1] }])
    for (const site of sites.slice(1)) describedAs(site, [{ steps: [8] }, { steps: [8] }])
    expect(giversOf(sync(world))).toEqual(['peer2', 'peer3', ...Array(4).fill(undefined)])
  })

  test.each([
    [[2, 0, 1], 'bca'],
    [[undefined, 0, 2], 'bac'],
    [[5, undefined, 5], 'bac'],
    [[1, 1, 0], 'cab'],
  ])('members whose earlier ranks are %j are put in the order %s', (ranks, order) => {
    const { world, sites } = sitesOf(3, 2)
    for (const [at, site] of sites.entries()) describedAs(site, Array(2).fill({ rank: ranks[at] }))
    const expected = [...order].map((letter) => sites['abc'.indexOf(letter)][0].peerId)
    for (const { contributors } of [...sync(world), ...round(world)]) expect(contributors).toEqual(expected)
  })

  test('a sync that must compare does so even where it could be free, and all must ask for it', () => {
    const { world, sites } = sitesOf(2, 2)
    const compare = (workers) => workers.map((worker) => worker.syncState(undefined, true))
    sync(world)
    round(world)
    describedAs(sites[1], [{}, { digest: 'ahead', steps: [1] }])
    expect(giversOf(outcomes(world, compare(world.workers)))).toEqual(['peer2', 'peer3', undefined, undefined])
    const calls = [...compare(sites[0]), ...sites[1].map((worker) => worker.syncState())]
    for (const { message } of outcomes(world, calls)) expect(message).toMatch(/one that compares states on rank . of/)
  })

  test('a free sync sends nothing', () => {
    const { world } = sitesOf(2, 2)
    sync(world)
    round(world)
    const sent = JSON.stringify(world.workers.map((worker) => worker.sent))
    expect(world.workers.map((worker) => worker.syncState().outcome.round)).toEqual([1, 1, 1, 1])
    expect(JSON.stringify(world.workers.map((worker) => worker.sent))).toBe(sent)
  })

  test("a joiner's rank that has its state waits for as long as another's is coming", () => {
    const { world, sites, calls } = withJoiner(1, 2)
    throttle(world, sites[0][1], Kind.state, 0.8 * roundTimeoutMs)
    sync(world, sites[0])
    expect(giversOf(outcomes(world, calls))).toEqual(['peer0', 'peer1'])
    expect(world.clock.now).toBeGreaterThan(1.5 * roundTimeoutMs)
  })

  test.each([
    ['one shard is unlike the others', (worker) => worker.allReduce({ w: [1] })],
    ['its ranks disagree', (worker) => worker.syncState()],
  ])('a new site fails alone if %s', (_, odd) => {
    const { world, sites, joiner, calls } = withJoiner(2, 2)
    sync(world, sites.flat())
    outcomes(world, calls)
    const [one, two, ...results] = outcomes(world, [odd(joiner[1]), ...reduce([joiner[0], ...sites.flat()])])
    for (const error of [one, two])
      expect(error).toMatchObject({
        code: 'SHAPE_MISMATCH',
        message: expect.stringContaining('rank 1 of the site peer4'),
      })
    for (const { contributors } of results) expect(contributors).toEqual(['peer0', 'peer2'])
  })
})

test('many ranks cost the record no more writes than a few, and need links only within shards and to their heads', () => {
  const world = new World({ minWorkers: 4 })
  const counts = { writes: 0, proposals: 0, bytes: 0 }
  world.onRecord = () => counts.writes++
  for (const { coordinator } of [0, 1, 2, 3].flatMap(() => world.addSite(16))) {
    const { propose, frame } = coordinator
    coordinator.propose = (...change) => ++counts.proposals && propose(...change)
    coordinator.frame = (one) => {
      counts.bytes += one.bytes.length
      frame(one)
    }
  }
  world.until(() => world.workers.every(({ hasJoined }) => hasJoined))
  sync(world)
  expect([counts.writes <= 18, counts.proposals < 64]).toEqual([true, true])
  expect(world.workers.reduce((sum, { links }) => sum + links.size, 0) / 2).toBe(16 * 6 + 4 * 15)
  counts.bytes = 0
  round(world)
  expect(counts.bytes / 64).toBeLessThan(300)
})

test.each(['{', '["toString",1]', '["summary",{}]', '["entry",null]', ' '.repeat(70_000)])(
  'a malformed report is a protocol error (%#)',
  (text) => {
    const { world, sites } = sitesOf(1, 2)
    const frame = compose(world.frames, { kind: Kind.report }, text.length)
    frame.bytes.write(text, frame.bytes.length - text.length)
    expect(() => sites[0][0].member.frame(sites[0][1].seat, frame)).toThrow(/sent a .*report/)
  },
)
