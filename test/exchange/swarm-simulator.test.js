import { describe, expect, it } from 'vitest'
import { MAX_NEIGHBOURS } from '../../dist/exchange/neighbours.js'
import { simulate } from '../support/swarm-simulator.js'

it('gives the same result for the same seed, and another for another', () => {
  const run = (seed) => simulate({ seed, receivers: 10, blocks: 32, leaving: 1, vanishing: 1, liars: 1 })
  expect(run(1)).toEqual(run(1))
  expect(run(2)).not.toEqual(run(1))
})

it('carries no more than a link can, and little less', () => {
  const { lastMs, oneCopyMs, originCopies } = simulate({ receivers: 4, blocks: 64, reachesOnlySeeds: true })
  expect(originCopies).toBe(4)
  expect(lastMs / oneCopyMs).toBeGreaterThan(4)
  expect(lastMs / oneCopyMs).toBeLessThan(4.2)
})

it('reports receivers that time out', () => {
  expect(simulate({ receivers: 3, blocks: 4, seedMbits: [0], timeoutMs: 2000 })).toMatchObject({
    finished: 0,
    failed: 3,
  })
})

it('refuses an option that it does not know', () => {
  expect(() => simulate({ peers: 3 })).toThrow("no option 'peers'")
})

describe.each([1, 2, 3])('with seed %i', (seed) => {
  it('eight receivers take little longer than one', () => {
    const { finished, lastMs, oneCopyMs, originCopies, controlShare } = simulate({ seed, blocks: 256 })
    expect(finished).toBe(8)
    expect(lastMs / oneCopyMs).toBeLessThan(1.2)
    expect(originCopies).toBeLessThan(1.15)
    expect(controlShare).toBeLessThan(0.01)
  })

  it('four sources add up, and a slow fifth costs nothing', () => {
    const from = (...seedMbits) => simulate({ seed, receivers: 1, blocks: 256, mbit: 10_000, seedMbits }).lastMs
    const four = from(100, 100, 100, 100)
    expect(from(100) / four).toBeGreaterThan(3.8)
    expect(from(100, 100, 100, 100, 10) / four).toBeLessThan(1.02)
  })

  it('the honest finish beside peers that lie, stay mute, crawl and vanish', () => {
    const result = simulate({ seed, receivers: 14, blocks: 64, liars: 2, mutes: 2, slow: 2, vanishing: 2 })
    expect(result).toMatchObject({ finished: 8, failed: 0 })
    expect(result.bans).toBeGreaterThan(0)
    // They do not wait for the mute to be dropped, which takes half the timeout.
    expect(result.lastMs).toBeLessThan(12_000)
  })

  it('all finish when the origin is killed as soon as they hold one copy between them', () => {
    expect(simulate({ seed, blocks: 64, killsOrigin: true })).toMatchObject({ isOriginGone: true, finished: 8 })
  })

  it('preferring the same zone cuts the bytes between zones', () => {
    const crossed = (prefersZones) => {
      const result = simulate({ seed, receivers: 12, blocks: 96, zones: 2, prefersZones })
      expect(result.finished).toBe(12)
      return result.crossZoneCopies
    }
    expect(crossed(true)).toBeLessThan(0.75 * crossed(false))
  })

  it('nobody has more neighbours than the bound', () => {
    const result = simulate({ seed, receivers: 50, blocks: 16, leaving: 5 })
    expect(result).toMatchObject({ finished: 45, mostNeighbours: MAX_NEIGHBOURS })
  })

  it('a hundred receivers that reach only the origin take turns, for longer than the timeout', () => {
    const result = simulate({ seed, receivers: 100, blocks: 16, reachesOnlySeeds: true })
    expect(result).toMatchObject({ finished: 100, mostNeighbours: MAX_NEIGHBOURS })
    expect(result.lastMs).toBeGreaterThan(60_000)
    expect(result.lastMs / result.oneCopyMs).toBeLessThan(120)
  })
})
