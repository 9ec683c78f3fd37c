import { describe, expect, it } from 'vitest'
import { LOCAL_TIER, UNHEALTHY_TIER } from '../../dist/exchange/source.js'
import { Rig } from '../support/exchange-rig.js'

const MIB = 2 ** 20
/** One block every 10 ms. */
const RATE = MIB / 10
const range = (first, count) => Array.from({ length: count }, (_, index) => first + index)
const rigOf = (blocks) => new Rig({ lengths: new Array(blocks).fill(MIB) })
const countFrom = (rig, peer) => rig.arrivals.filter((arrival) => arrival.peer === peer).length

describe.each([true, false])('a higher tier (bulk: %s)', (bulk) => {
  it('gives only what no lower one has, however slow that is', () => {
    const rig = rigOf(30)
    const near = rig.addPeer({ bytesPerMs: RATE / 100, blocks: range(0, 10) })
    const cheap = rig.addPeer({ bytesPerMs: RATE, blocks: range(0, 20), tier: 1.02 })
    const dear = rig.addPeer({ bytesPerMs: RATE, tier: 1.09 })
    rig.want(range(0, 30), { bulk })
    rig.finish()
    expect([near, cheap, dear].map((peer) => countFrom(rig, peer))).toEqual([10, 10, 10])
  })

  it.each([
    [30_000, false],
    [4000, true],
  ])('helps with a deadline of %i ms: %s', (deadlineMs, helps) => {
    const rig = rigOf(100)
    rig.addPeer({ bytesPerMs: RATE / 10 })
    const far = rig.addPeer({ bytesPerMs: RATE, tier: 1 })
    const caller = rig.want(range(0, 100), { bulk, deadlineMs })
    rig.finish()
    expect(countFrom(rig, far) > 0).toBe(helps)
    expect(caller.doneAt).toBeLessThan(deadlineMs + 200)
  })

  it('takes over from a lower one that has gone silent', () => {
    const rig = rigOf(100)
    rig.addPeer({ bytesPerMs: 0 })
    rig.addPeer({ bytesPerMs: RATE, tier: 1 })
    const caller = rig.want(range(0, 100), { bulk })
    rig.finish()
    expect(rig.arrivals[0].at).toBeGreaterThan(2000)
    expect(caller.doneAt).toBeLessThan(3500)
  })

  it('is asked as soon as it is no longer higher', () => {
    const rig = rigOf(100)
    rig.addPeer({ bytesPerMs: RATE / 10 })
    const other = rig.addPeer({ bytesPerMs: RATE, tier: 1 })
    rig.want(range(0, 100), { bulk })
    rig.runFor(1000)
    expect(countFrom(rig, other)).toBe(0)
    rig.scheduler.setTier(other.source, 0)
    rig.finish()
    expect(countFrom(rig, other)).toBeGreaterThan(70)
  })

  it('takes the wants of an unhealthy source, which keeps only what nobody else has, deadline or not', () => {
    const rig = rigOf(100)
    const sick = rig.addPeer({ bytesPerMs: RATE })
    rig.addPeer({ bytesPerMs: RATE / 10, blocks: range(0, 95), tier: 5 })
    const caller = rig.want(range(0, 100), { bulk, deadlineMs: 1500 })
    rig.runFor(99)
    rig.scheduler.setTier(sick.source, UNHEALTHY_TIER)
    rig.finish()
    expect(caller.got).toHaveLength(100)
    expect(rig.arrivals.filter(({ peer, block, sentAt }) => peer === sick && sentAt > 101 && block < 95)).toEqual([])
  })
})

it('takes a known rate in place of the first guess, and notes when each block was asked for', () => {
  const rig = rigOf(1)
  expect(rig.scheduler.addSource(0, 123).bytesPerMs).toBe(123)
  const { source } = rig.addPeer({ bytesPerMs: 0 })
  rig.runFor(250)
  rig.want([0])
  expect(source.flights.get(0).askedAt).toBe(250)
})

it('counts each wanted block once, at the level of its best demand', () => {
  const rig = rigOf(20)
  const none = { waiting: 0, bound: 0, lost: 0 }
  rig.addPeer({ bytesPerMs: 0, blocks: range(0, 10) })
  rig.want([0, 19], { priority: 299 })
  rig.want(range(0, 12), { priority: -7, bulk: true })
  expect(rig.scheduler.census()).toEqual({
    low: { waiting: 6, bound: 3, lost: 2 },
    normal: none,
    high: none,
    urgent: { waiting: 0, bound: 1, lost: 1 },
    critical: none,
  })
})

it('is starved after a second in which no healthy peer has had a wanted block', () => {
  const rig = rigOf(100)
  const starvedAfter = (ms) => {
    rig.runFor(ms)
    return rig.scheduler.isStarved
  }
  const { source } = rig.addPeer({ bytesPerMs: RATE / 10, blocks: [0] })
  expect(starvedAfter(2000)).toBe(false)
  rig.want(range(0, 100), { bulk: true })
  expect([starvedAfter(900), starvedAfter(400)]).toEqual([false, true])
  rig.scheduler.gained(source, range(0, 100))
  expect(starvedAfter(100)).toBe(false)
  rig.scheduler.setTier(source, UNHEALTHY_TIER)
  expect(starvedAfter(1200)).toBe(true)
  rig.addPeer({ bytesPerMs: RATE / 10, tier: LOCAL_TIER })
  expect(starvedAfter(100)).toBe(false)
})
