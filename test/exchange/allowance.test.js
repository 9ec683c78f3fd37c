import { expect, it } from 'vitest'
import { Allowance } from '../../dist/exchange/allowance.js'
import { LOCAL_TIER } from '../../dist/exchange/source.js'
import { Rig } from '../support/exchange-rig.js'

const MIB = 2 ** 20
const FAST = 10 * MIB
const range = (first, count) => Array.from({ length: count }, (_, index) => first + index)
const rigOf = (blocks, allowance, { bytes = MIB, ...options } = {}) =>
  new Rig({ lengths: new Array(blocks).fill(bytes), allowance, ...options })

function runTogether(rigs, ms) {
  for (let at = 0; at < ms; at += 10) for (const rig of rigs) rig.runFor(10)
}

it.each([0, -1, Number.NaN])('refuses a rate of %d', (rate) => {
  expect(() => new Allowance(rate)).toThrow('positive number of bytes a second')
})

it.each([
  [100, true],
  [100, false],
  [2, true],
])('reaches %i MiB/s, and saves up little while idle (bulk: %s)', (mibPerSecond, bulk) => {
  const rig = rigOf(10 * mibPerSecond, new Allowance(mibPerSecond * MIB))
  rig.addPeer({ bytesPerMs: FAST })
  rig.want([0])
  rig.runFor(60_000)
  const caller = rig.want(range(0, 10 * mibPerSecond), { bulk })
  rig.finish()
  expect(caller.doneAt - caller.madeAt).toBeLessThan(10_100)
  for (const [index, { at }] of rig.arrivals.slice(1).entries()) {
    expect(index).toBeLessThanOrEqual(mibPerSecond * ((at - caller.madeAt) / 1000 + 0.2))
  }
})

it('does not pace the local disk', () => {
  const rig = rigOf(100, new Allowance(10_000))
  rig.addPeer({ bytesPerMs: FAST })
  rig.want([0, 1])
  rig.addPeer({ bytesPerMs: FAST, blocks: range(2, 98), tier: LOCAL_TIER })
  const caller = rig.want(range(2, 98), { bulk: true })
  rig.runFor(200)
  expect(caller.got).toHaveLength(98)
})

it('is shared evenly between models, whatever their blocks and however late they come', () => {
  const allowance = new Allowance(10 * MIB)
  const rigs = [rigOf(1000, allowance), rigOf(20_000, allowance, { bytes: MIB / 16 })]
  for (const rig of rigs) rig.addPeer({ bytesPerMs: FAST })
  rigs[0].want(range(0, 1000), { bulk: true, priority: 300 })
  runTogether(rigs, 10_000)
  const before = rigs[0].arrivals.length
  rigs[1].want(range(0, 20_000), { bulk: true })
  runTogether(rigs, 20_000)
  for (const mib of [rigs[0].arrivals.length - before, rigs[1].arrivals.length / 16]) {
    expect(Math.abs(mib - 100)).toBeLessThan(5)
  }
})

it('keeps rank order', () => {
  const rig = rigOf(20, new Allowance(MIB))
  rig.addPeer({ bytesPerMs: FAST })
  rig.want(range(0, 16), { bulk: true })
  rig.want(range(16, 4), { priority: 200 })
  rig.finish()
  expect(rig.arrivals.slice(0, 6).map(({ block }) => block)).toEqual([0, 16, 17, 18, 19, 1])
})

it.each([true, false])('is neither a timeout nor starvation to wait for (bulk: %s)', (bulk) => {
  const rig = rigOf(4, new Allowance(10_000), { timeoutMs: 5000 })
  const peer = rig.addPeer({ bytesPerMs: FAST, delayMs: 900 })
  const callers = [rig.want([0, 1], { bulk }), rig.want([2, 3], { bulk })]
  rig.runFor(50_000)
  expect(rig.scheduler.isStarved).toBe(false)
  rig.finish()
  expect([peer.silentAt, ...callers.map(({ got }) => got.length)]).toEqual([undefined, 2, 2])
  expect(rig.now).toBeGreaterThan((3 * MIB) / 10)
})

it('lets a dead source time out, and no other demand with it', () => {
  const rig = rigOf(4, new Allowance(10_000), { timeoutMs: 5000 })
  const peer = rig.addPeer({ bytesPerMs: 0, blocks: [0, 1] })
  rig.addPeer({ bytesPerMs: FAST, blocks: [2, 3] })
  const [doomed, other] = [rig.want([0, 1]), rig.want([2, 3])]
  rig.finish()
  expect(doomed.stuck).toEqual({ at: 5000, block: 0, peer })
  expect(other.got).toEqual([2, 3])
})

it('lets a demand time out when its last source goes during the wait', () => {
  const rig = rigOf(2, new Allowance(10_000), { timeoutMs: 5000 })
  const peer = rig.addPeer({ bytesPerMs: FAST })
  const caller = rig.want([0, 1])
  rig.after(1000, () => rig.removePeer(peer))
  rig.finish()
  expect(caller.stuck.at).toBeLessThanOrEqual(6000)
})
