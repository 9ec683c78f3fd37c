import { expect, it } from 'vitest'
import { Health } from '../../dist/exchange/health.js'
import { crossesZones, tierOf } from '../../dist/exchange/zones.js'

it('forgives one failure, leaves a peer out after two, and tries it again later', () => {
  const health = new Health()
  health.failed(0)
  expect(health.isHealthy(0)).toBe(true)
  health.failed(1000)
  expect([1000, 10_999, 11_000].map((now) => health.isHealthy(now))).toEqual([false, false, true])
})

it('rests a peer for longer at each relapse, until it has done well for a while', () => {
  const health = new Health()
  health.failed(0, true)
  health.failed(10_000)
  expect([29_999, 30_000].map((now) => health.isHealthy(now))).toEqual([false, true])
  for (let ping = 0; ping < 40; ping++) health.answered(2)
  health.failed(100_000, true)
  expect([109_999, 110_000].map((now) => health.isHealthy(now))).toEqual([false, true])
})

it('smooths rate and delay', () => {
  const health = new Health()
  for (const value of [100, 200]) {
    health.delivered(value)
    health.answered(value)
  }
  expect([health.bytesPerMs, health.delayMs]).toEqual([120, 120])
})

it('ranks the same zone first, then the cheapest', () => {
  const at = (zone, egressCostPerGb = 0) => ({ zone, egressCostPerGb })
  const sources = [at('a', 9), at('b'), at(undefined), at('b', 0.02), at(undefined, 0.09)]
  expect(sources.map((source) => tierOf(source, at('a')))).toEqual([0, 1, 1, 1.02, 1.09])
  expect(sources.map((source) => tierOf(source, at(undefined)))).toEqual([10, 0, 0, 1.02, 1.09])
  expect([crossesZones(at('a', 9), at('a')), crossesZones(at(undefined), at(undefined))]).toEqual([false, false])
})
