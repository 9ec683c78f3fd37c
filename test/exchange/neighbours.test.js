import { describe, expect, it } from 'vitest'
import { dialsWanted, MAX_NEIGHBOURS, makeRoom, retryMs, WANTED_NEIGHBOURS } from '../../dist/exchange/neighbours.js'

const NEW = { ageMs: 500, idleMs: 0, isSpent: false }
const fullWith = (...standings) => [...new Array(MAX_NEIGHBOURS - standings.length).fill(NEW), ...standings]
const roomAmong = (standings, isStarved) => makeRoom(standings, (standing) => standing, isStarved)

it('dials up to the wanted number, further when starved, and never up to the bound', () => {
  expect([0, WANTED_NEIGHBOURS, 99].map((count) => dialsWanted(count, false))).toEqual([WANTED_NEIGHBOURS, 0, 0])
  expect(dialsWanted(WANTED_NEIGHBOURS, true)).toBeGreaterThan(0)
  expect(dialsWanted(0, true)).toBeLessThan(MAX_NEIGHBOURS)
})

describe('a newcomer', () => {
  const spent = { ageMs: 100, idleMs: 100, isSpent: true }
  const idle = { ageMs: 60_000, idleMs: 20_000, isSpent: false }
  const busy = { ageMs: 60_000, idleMs: 10, isSpent: false }

  it('evicts nobody while there is room', () => {
    expect(roomAmong(fullWith(spent).slice(1), true)).toEqual({ admit: true })
  })

  it('takes the place of a spent neighbour, or else of the idlest', () => {
    expect(roomAmong(fullWith(busy, idle, spent), false)).toEqual({ admit: true, evict: spent })
    expect(roomAmong(fullWith(busy, { ...idle, idleMs: 15_000 }, idle), false)).toEqual({ admit: true, evict: idle })
  })

  it('takes the place of a busy one only if it is starved', () => {
    expect(roomAmong(fullWith(busy), false)).toEqual({ admit: false })
    expect(roomAmong(fullWith(busy), true)).toEqual({ admit: true, evict: busy })
  })

  it('waits for those that have just come, or have yet to get their first block', () => {
    expect(roomAmong(fullWith({ ageMs: 5000, idleMs: 5000, isSpent: false }), true)).toEqual({ admit: false })
  })
})

it('has a needy peer try more often as it waits, and a fed one less, within bounds', () => {
  const waits = (isNeedy) => [1, 2, 5000].map((failures) => retryMs(failures, isNeedy, () => 0.5))
  expect(waits(true)).toEqual([6000, 3000, 1000])
  expect(waits(false)).toEqual([15_000, 30_000, 120_000])
})
