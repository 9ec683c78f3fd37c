import { describe, expect, it } from 'vitest'
import { LOCAL_TIER } from '../../dist/exchange/source.js'
import { Rig } from '../support/exchange-rig.js'

const MIB = 2 ** 20
/** One block every 10 ms. */
const RATE = MIB / 10
const range = (first, count) => Array.from({ length: count }, (_, index) => first + index)
const rigOf = (blocks, options) => new Rig({ lengths: new Array(blocks).fill(MIB), ...options })
const wantsFor = (rig, block) => rig.requests.filter(({ want }) => want?.blocks.includes(block)).map(({ want }) => want)
const countFrom = (rig, peer) => rig.arrivals.filter((arrival) => arrival.peer === peer).length

describe('priorities', () => {
  it.each([true, false])('put an urgent want ahead of traffic that is already asked for (bulk: %s)', (bulk) => {
    const rig = rigOf(1000)
    rig.addPeer({ bytesPerMs: RATE })
    rig.want(range(0, 1000), { bulk })
    rig.runFor(500)
    const urgent = rig.want(range(990, 4), { priority: 200 })
    rig.finish()
    expect(urgent.doneAt - urgent.madeAt).toBeLessThan(70)
    expect(rig.arrivals).toHaveLength(1000)
  })

  it('are lifted step by step as a deadline nears, in wants that have been sent', () => {
    const rig = rigOf(1)
    rig.addPeer({ bytesPerMs: 0 })
    rig.want([0], { priority: 0, deadlineMs: 8000 })
    rig.runFor(9000)
    expect(wantsFor(rig, 0).map(({ priority, rerank }) => [priority, rerank])).toEqual([
      [0, false],
      [100, true],
      [200, true],
      [300, true],
    ])
    expect(rig.requests.at(-1).at).toBe(8100)
  })

  it('count the time to fetch against the slack', () => {
    const rig = rigOf(3000)
    rig.addPeer({ bytesPerMs: RATE })
    rig.want(range(0, 500))
    rig.finish()
    rig.want([500], { priority: 0, deadlineMs: 12_000 })
    rig.want(range(1000, 1000), { priority: 0, deadlineMs: 12_000 })
    expect([500, 1000].map((block) => wantsFor(rig, block)[0].priority)).toEqual([0, 100])
  })

  it('of two callers share one want at the higher, and cancelling one leaves the other', () => {
    const rig = rigOf(1)
    rig.addPeer({ bytesPerMs: RATE })
    const low = rig.want([0], { priority: 0 })
    const high = rig.want([0], { priority: 100 })
    rig.cancel(high)
    rig.finish()
    expect(wantsFor(rig, 0).map(({ priority, rerank }) => [priority, rerank])).toEqual([
      [0, false],
      [100, true],
      [0, true],
    ])
    expect([low.got, high.got, rig.arrivals.length]).toEqual([[0], [], 1])
  })
})

describe('credit', () => {
  it('sizes a bulk window from the rate and the delay, so that a long link stays full', () => {
    const rig = rigOf(2000)
    rig.addPeer({ bytesPerMs: RATE, delayMs: 100 })
    rig.want(range(0, 2000), { bulk: true })
    rig.finish()
    expect(rig.now).toBeLessThan(1.1 * 20_000)
    expect(rig.peakCreditBytes).toBeLessThan(60 * MIB)
  })

  it('is given back when a demand is cancelled, and the source is told', () => {
    const rig = rigOf(100)
    const peer = rig.addPeer({ bytesPerMs: RATE })
    const caller = rig.want(range(0, 100))
    rig.runFor(55)
    rig.cancel(caller)
    rig.runFor(1000)
    expect([rig.credit.usedBytes, peer.queue.size]).toEqual([0, 0])
    expect(rig.arrivals.length).toBeLessThan(8)
  })
})

describe('several sources', () => {
  it.each([true, false])('add up, and one that is ten times slower costs little (bulk: %s)', (bulk) => {
    const rig = rigOf(900)
    for (const bytesPerMs of [RATE, RATE, RATE, RATE / 10]) rig.addPeer({ bytesPerMs })
    rig.want(range(0, 900), { bulk })
    rig.finish()
    expect(rig.now).toBeLessThan(1.1 * 3000)
    expect(rig.arrivals.length).toBeLessThan(910)
  })

  it('give the rarest blocks first', () => {
    const rig = rigOf(200)
    const origin = rig.addPeer({ bytesPerMs: RATE })
    rig.addPeer({ bytesPerMs: RATE / 4, blocks: range(0, 100) })
    rig.want(range(0, 200), { bulk: true })
    rig.finish()
    const first = rig.arrivals.filter(({ peer }) => peer === origin).slice(0, 60)
    expect(first.filter(({ block }) => block < 100)).toEqual([])
  })

  it('send no bulk block twice while there is plenty else to wait for', () => {
    const rig = rigOf(600)
    const slow = rig.addPeer({ bytesPerMs: RATE / 100 })
    const fast = rig.addPeer({ bytesPerMs: RATE, blocks: [] })
    rig.want(range(0, 600), { bulk: true })
    rig.scheduler.gained(fast.source, slow.source.flights.keys())
    rig.runFor(1500)
    expect(rig.requests.filter(({ type }) => type === 'cancel')).toEqual([])
  })

  it.each([
    [0, 1],
    [5000, 0],
  ])('are asked last for a block that another peer asked for, until the hint is old (%i ms)', (ageMs, first) => {
    const rig = rigOf(2)
    const origin = rig.addPeer({ bytesPerMs: RATE })
    origin.source.spread.add(0)
    rig.runFor(ageMs)
    if (ageMs > 0) origin.source.spread.add(1)
    rig.want([0, 1], { bulk: true })
    rig.finish()
    expect(rig.arrivals[0].block).toBe(first)
  })

  it('are not asked for a small block that another peer asked for, just because it follows a rare one', () => {
    const rig = new Rig({ lengths: new Array(16).fill(MIB / 2) })
    const origin = rig.addPeer({ bytesPerMs: RATE })
    for (const block of range(0, 8)) origin.source.spread.add(2 * block + 1)
    rig.want(range(0, 16), { bulk: true })
    rig.finish()
    expect(rig.arrivals.slice(0, 8).map(({ block }) => block % 2)).toEqual(new Array(8).fill(0))
  })

  it('take over the last bulk blocks from a slow one, even if they come only then', () => {
    const rig = rigOf(2)
    rig.addPeer({ bytesPerMs: RATE / 150 })
    const caller = rig.want([0, 1], { bulk: true })
    rig.addPeer({ bytesPerMs: RATE })
    rig.finish()
    expect(caller.doneAt).toBeLessThan(500)
  })

  it('take over the wants of one that never answers', () => {
    const rig = rigOf(50)
    rig.addPeer({ bytesPerMs: 0 })
    const caller = rig.want(range(0, 50))
    rig.addPeer({ bytesPerMs: RATE })
    rig.finish()
    expect(caller.doneAt).toBeLessThan(1500)
  })

  it('are not asked for what is on the local disk, until that turns out not to be', () => {
    const rig = rigOf(40)
    const remote = rig.addPeer({ bytesPerMs: RATE })
    const local = rig.addPeer({ bytesPerMs: RATE / 100, blocks: range(0, 30), tier: LOCAL_TIER })
    const caller = rig.want(range(0, 40), { bulk: true })
    rig.runFor(5500)
    expect(countFrom(rig, remote)).toBe(10)
    rig.removePeer(local)
    rig.finish()
    expect(caller.got).toHaveLength(40)
  })
})

describe('waiting', () => {
  it('ends at the timeout, naming the source that took the want', () => {
    const rig = rigOf(1, { timeoutMs: 5000 })
    const peer = rig.addPeer({ bytesPerMs: 0 })
    const caller = rig.want([0])
    rig.finish()
    expect([peer.silentAt, caller.stuck]).toEqual([2500, { at: 5000, block: 0, peer }])
  })

  it('ends for a block that nobody has, while other demands go on', () => {
    const rig = rigOf(1001, { timeoutMs: 2000 })
    rig.addPeer({ bytesPerMs: RATE, blocks: range(0, 1000) })
    const [lost, bulk] = [rig.want([1000]), rig.want(range(0, 1000), { bulk: true })]
    rig.finish()
    expect(lost.stuck).toEqual({ at: 2000, block: 1000, peer: undefined })
    expect(bulk.got).toHaveLength(1000)
  })

  it('behind other demands is no timeout', () => {
    const rig = rigOf(1000, { timeoutMs: 500 })
    rig.addPeer({ bytesPerMs: RATE })
    const callers = [rig.want(range(0, 999), { priority: 300 }), rig.want([999], { priority: 0 })]
    rig.finish()
    expect(callers.map(({ stuck }) => stuck)).toEqual([undefined, undefined])
  })

  it('does not count the time that this process stood still', () => {
    const rig = rigOf(1, { timeoutMs: 1000 })
    rig.addPeer({ bytesPerMs: RATE })
    rig.want([0])
    rig.scheduler.tick(60_000)
    expect(rig.scheduler.poll(60_000)).toEqual([])
  })

  it('is not prolonged for ever by a link that always breaks in mid-block', () => {
    const rig = rigOf(1, { timeoutMs: 1000 })
    const caller = rig.want([0])
    const flap = () => {
      const peer = rig.addPeer({ bytesPerMs: 0 })
      rig.scheduler.heard(peer.source, 1000, rig.now)
      rig.after(150, () => rig.removePeer(peer))
      rig.after(370, flap)
    }
    flap()
    rig.runUntil(() => caller.stuck, 10_000)
    expect(caller.stuck.block).toBe(0)
  })

  it('is not prolonged for ever by bytes that are of no use', () => {
    const rig = rigOf(1, { timeoutMs: 1000 })
    const peer = rig.addPeer({ bytesPerMs: 0 })
    const caller = rig.want([0])
    for (let at = 100; at < 100_000; at += 100) rig.after(at, () => rig.scheduler.heard(peer.source, MIB, rig.now))
    rig.finish()
    expect(caller.stuck.at).toBeLessThan(10_000)
  })
})
