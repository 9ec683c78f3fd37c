import { describe, expect, it } from 'vitest'
import { BLOCK_BYTES } from '../../../dist/dag/cut.js'
import { tagOf } from '../../../dist/exchange/origin/claim.js'
import { OriginPlanner } from '../../../dist/exchange/origin/planner.js'
import { Scheduler } from '../../../dist/exchange/scheduler.js'
import { LOCAL_TIER } from '../../../dist/exchange/source.js'
import { seededRandom } from '../../support/random.js'

const TIMEOUT_MS = 10_000
const range = (first, end) => Array.from({ length: end - first }, (_, index) => first + index)
const claim = (first, count, rest) => ({
  owner: 1,
  serial: 1,
  version: 1,
  first,
  count,
  msLeft: 4000,
  isDone: false,
  ...rest,
})

/** A planner with its scheduler and a clock. `log` has each read and abort as text, such as "read 0-2". */
function rig({ blocks = 4, blockBytes = BLOCK_BYTES, fileStarts = [0, blocks], hasTeam = true, ids = [] } = {}) {
  const [lengths, random] = [new Uint32Array(blocks).fill(blockBytes), seededRandom(1)]
  const credit = { limitBytes: 2 ** 28, usedBytes: 0 }
  const scheduler = new Scheduler({ lengths, credit, timeoutMs: TIMEOUT_MS, random })
  const options = { localId: 'me', lengths, fileStarts: Uint32Array.from(fileStarts), scheduler, random, hasTeam }
  const planner = new OriginPlanner(options, 0)
  const self = { planner, scheduler, now: 0, log: [], reads: [], sent: [], outcomes: [], pendingPeers: 0 }
  self.poll = () => {
    self.outcomes.push(...scheduler.poll(self.now).map(({ type }) => type))
    for (const action of planner.poll(self.now, { pendingPeers: self.pendingPeers, knownPeers: 0 })) {
      if (action.type === 'send') self.sent.push({ to: action.neighbour.peerId, ...action.body })
      else self.log.push(`${action.type} ${action.read.first}-${action.read.end}`)
      if (action.type === 'read') self.reads.push(action.read)
    }
    return self.log.splice(0)
  }
  /** Polls at each tick for so long, and returns the log. */
  self.wait = (ms, atTick) =>
    range(0, ms / 100).flatMap(() => {
      self.now += 100
      atTick?.()
      scheduler.tick(self.now)
      return self.poll()
    })
  self.want = (wanted = range(0, blocks), rank = {}) => {
    const spec = { blocks: wanted, priority: 50, deadline: Number.POSITIVE_INFINITY, order: 0, bulk: true, ...rank }
    return scheduler.demand(spec, self.now)
  }
  self.add = (peerId) => {
    const neighbour = { peerId, source: scheduler.addSource() }
    planner.addNeighbour(neighbour, self.now)
    return neighbour
  }
  self.hear = (neighbour, claims, told = []) => planner.receive(neighbour, { claims, told }, self.now)
  self.finish = (read) => {
    planner.progressed(read, (read.end - read.first) * blockBytes, self.now)
    for (const block of range(read.first, read.end)) scheduler.received(planner.source, block, () => true)
    planner.delivered(read, read.end - read.first, self.now)
    planner.ended(read, self.now)
  }
  self.neighbours = ids.map(self.add)
  for (const neighbour of self.neighbours) self.hear(neighbour, [])
  self.poll()
  self.sent.length = 0
  return self
}

describe('alone', () => {
  it('makes a request again, a few times, if the others pass it by', () => {
    const { want, poll, wait, reads, finish } = rig({ blocks: 16_384, hasTeam: false })
    want()
    poll()
    expect(wait(1000)).toEqual([])
    const finishOthers = () => {
      for (const read of reads.splice(0)) if (read.first > 0) finish(read)
    }
    const log = wait(4000, finishOthers).filter((line) => / 0-/.test(line))
    expect(log).toEqual(Array(3).fill(['abort 0-1', 'read 0-1']).flat())
  })

  it('starts eight reads at once, in the order of the demands', () => {
    const { want, poll } = rig({ blocks: 32, hasTeam: false })
    want(range(0, 16), { order: 1 })
    want([20, 18], { order: 0 })
    expect(poll()).toEqual([20, 18, 0, 1, 2, 3, 4, 5].map((block) => `read ${block}-${block + 1}`))
  })

  it('joins small demands into one read, but not across a file, an unwanted block or a local one', () => {
    const { scheduler, want, poll } = rig({ blocks: 12, blockBytes: 1000, fileStarts: [0, 4, 4, 12], hasTeam: false })
    scheduler.gained(scheduler.addSource(LOCAL_TIER), [9])
    for (const [order, block] of [2, 0, 3, 1, 4, 5, 7, 8, 9, 10].entries()) want([block], { order, bulk: false })
    expect(poll()).toEqual(['read 0-4', 'read 4-6', 'read 7-9', 'read 10-11'])
  })

  it('aborts a read that nobody wants, and repeats one that failed', () => {
    const { planner, scheduler, want, poll, wait, reads } = rig({ hasTeam: false })
    const demand = want([0])
    want([1])
    poll()
    scheduler.cancel(demand)
    planner.ended(reads[1], 0)
    expect([poll(), wait(300)]).toEqual([[], ['abort 0-1', 'read 1-2']])
  })

  it('waits for a stalled read without restarting it, until the route is lost', () => {
    const { planner, scheduler, want, poll, wait, outcomes } = rig({ hasTeam: false })
    want([0])
    poll()
    scheduler.giveUpOnLost()
    expect([wait(15 * TIMEOUT_MS), outcomes, scheduler.isStarved]).toEqual([[], [], false])
    planner.hasRoute = false
    expect([wait(TIMEOUT_MS + 200), outcomes]).toEqual([['abort 0-1'], ['stuck']])
  })

  it('has one read a file once the origin turns out to ignore ranges', () => {
    const { planner, want, poll } = rig({ blocks: 8, fileStarts: [0, 6, 8], hasTeam: false })
    want([1, 4, 7])
    poll()
    planner.ignoresRanges = true
    expect(poll()).toEqual(['abort 1-2', 'abort 4-5', 'abort 7-8', 'read 1-5', 'read 7-8'])
    want([5])
    expect(poll()).toEqual([])
  })
})

describe('with company', () => {
  it('waits for a peer that it is dialling from when it first wants a block, but not for ever', () => {
    const self = rig()
    self.pendingPeers = 1
    self.wait(5000)
    self.want([0])
    expect([self.wait(2000), self.wait(1000)]).toEqual([[], ['read 0-1']])
  })

  it('announces a claim, reads once it has settled, and tells a late joiner what is in force', () => {
    const self = rig({ ids: ['a'] })
    self.want([0, 1])
    expect(self.wait(200)).toEqual([])
    expect(self.sent.flatMap(({ claims }) => claims.map(({ first }) => first)).sort()).toEqual([0, 1])
    self.now = self.planner.wakeAt
    expect(self.poll().sort()).toEqual(['read 0-1', 'read 1-2'])
    self.finish(self.reads.find(({ first }) => first === 0))
    self.hear(self.neighbours[0], [claim(3, 1)])
    self.add('late')
    self.poll()
    expect(self.sent.find(({ to }) => to === 'late').claims).toMatchObject([
      { owner: tagOf('me'), first: 1, isDone: false },
      { owner: 1, first: 3, isDone: false },
      { first: 0, count: 1, isDone: true },
    ])
  })

  it.each([
    ['yields to an earlier', 0, []],
    ['ignores a later', 9, ['read 0-1']],
  ])('%s claim on the same block', (_, serial, expected) => {
    const { want, wait, hear, neighbours } = rig({ ids: ['a'] })
    want([0])
    wait(200)
    hear(neighbours[0], [claim(0, 1, { serial })])
    expect(wait(1000)).toEqual(expected)
  })

  it('shortens a read when a neighbour turns out to have its end, and reads that too if the neighbour stalls', () => {
    const { scheduler, want, wait, reads, neighbours } = rig({ blockBytes: 1000, ids: ['a'] })
    want()
    expect(wait(300)).toEqual(['read 0-4'])
    scheduler.gained(neighbours[0].source, [2, 3])
    expect([wait(1000), reads[0].end, wait(2000)]).toEqual([[], 2, ['read 2-4']])
  })

  it.each([
    ['a claim that is not renewed', claim(0, 1), 3900],
    ['a done claim whose blocks never come', claim(0, 1, { isDone: true }), 1400],
  ])('takes over %s', (_, heard, holdsMs) => {
    const { want, wait, hear, neighbours } = rig({ ids: ['a'] })
    hear(neighbours[0], [heard])
    want([0])
    expect([wait(holdsMs), wait(2000)]).toEqual([[], ['read 0-1']])
  })

  it('takes over the claims of a neighbour that has gone within a second', () => {
    const { planner, want, wait, hear, neighbours } = rig({ ids: ['a'] })
    const owner = tagOf('a')
    hear(neighbours[0], [claim(0, 1, { owner }), claim(1, 1, { owner, serial: 2, isDone: true })])
    want([0, 1])
    wait(200)
    planner.removeNeighbour(neighbours[0])
    expect(wait(1000).sort()).toEqual(['read 0-1', 'read 1-2'])
  })

  it('renews a claim only when bytes come', () => {
    const self = rig({ ids: ['a'] })
    self.want([0])
    self.wait(9000)
    expect(self.sent).toHaveLength(1)
    self.planner.progressed(self.reads[0], 1, self.now)
    self.poll()
    expect(self.sent[1].claims).toMatchObject([{ first: 0, version: 2, msLeft: 4000 }])
  })

  it.each([
    [true, ['read 0-1'], []],
    [false, [], ['stuck']],
  ])('with a route (%s), stops trusting a claim that is renewed for two minutes in vain', (hasRoute, log, outcomes) => {
    const self = rig({ ids: ['a'] })
    const renew = () => self.hear(self.neighbours[0], [claim(0, 1, { version: self.now })])
    self.planner.hasRoute = hasRoute
    self.want([0])
    expect([self.wait(119_000, renew), self.outcomes]).toEqual([[], []])
    expect([self.wait(2 * TIMEOUT_MS, renew), self.outcomes]).toEqual([log, outcomes])
  })

  it('reads distrusted blocks, whoever has read them', () => {
    const { planner, want, wait, hear, neighbours } = rig({ ids: ['a'] })
    hear(neighbours[0], [claim(0, 2, { isDone: true }), claim(0, 2, { serial: 2 })])
    want([0, 1])
    planner.distrust([1])
    expect(wait(1000)).toEqual(['read 1-2'])
  })

  it('claims nothing while it keeps nothing', () => {
    const self = rig({ ids: ['a'] })
    self.planner.isKeeping = false
    self.want([0])
    expect(self.wait(200)).toEqual(['read 0-1'])
    self.finish(self.reads[0])
    self.add('late')
    self.wait(3000)
    expect(self.sent).toMatchObject([{ to: 'late', claims: [] }])
  })

  it('passes a claim on once, to those that have not been told, and never after it has ended', () => {
    const { wait, hear, neighbours, sent } = rig({ ids: ['a', 'b', 'c'] })
    for (const heard of [claim(0, 1), claim(0, 1), claim(0, 0, { version: 2 }), claim(0, 1)]) {
      hear(neighbours[0], [heard], [tagOf('b')])
      wait(200)
    }
    expect(sent.map(({ to, claims }) => [to, ...claims.map(({ version }) => version)])).toEqual([
      ['c', 1],
      ['c', 2],
    ])
  })

  it('keeps a bounded number of claims', () => {
    const { poll, hear, add, neighbours, sent } = rig({ blocks: 100, ids: ['a'] })
    for (const serial of range(0, 5000)) hear(neighbours[0], [claim(serial % 100, 1, { serial: 5000 - serial })])
    add('late')
    poll()
    expect(sent.flatMap(({ claims }) => claims)).toHaveLength(4096)
  })

  it.each([
    [[claim(3, 2)], "goes past the model's 4 blocks"],
    [[claim(-1, 1)], 'malformed'],
    [[claim(0, 1, { version: 0 })], 'malformed'],
    [Array(4097).fill(claim(0, 1)), 'over the limit'],
  ])('refuses bad message %#', (claims, message) => {
    const { hear, neighbours } = rig({ ids: ['a'] })
    expect(() => hear(neighbours[0], claims)).toThrow(message)
  })
})
