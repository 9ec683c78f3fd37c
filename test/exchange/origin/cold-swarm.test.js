import { describe, expect, it } from 'vitest'
import { IS_LONG } from '../../support/long.js'
import { simulateCold } from '../../support/swarm-simulator-cold.js'

const UPLINK = { blocks: 128, originMbit: 200 }
const LIMITED = { blocks: 128, members: 4, memberMbit: 50 }

it('gives the same result for the same seed', () => {
  const run = (seed) => simulateCold({ ...UPLINK, seed, blocks: 16, killed: 1 })
  expect(run(1)).toEqual(run(1))
  expect(run(2)).not.toEqual(run(1))
})

it('one member fills its link with few requests', () => {
  const { lastMs, oneCopyMs, requests, originCopies } = simulateCold({ members: 1, blocks: 1024 })
  expect(lastMs / oneCopyMs).toBeLessThan(1.05)
  expect(requests).toBeLessThan(100)
  expect(originCopies).toBeLessThan(1.001)
})

it('members fail if none has a route', () => {
  expect(simulateCold({ members: 2, routeless: 2, timeoutMs: 2000 })).toMatchObject({ finished: 0, failed: 2 })
})

describe.each(IS_LONG ? [1, 2, 3, 4, 5] : [1])('with seed %i', (seed) => {
  // Each row has the most copies that the origin may send, and the most one-copy times that the last member may take.
  it.each([
    ['six members behind one uplink', UPLINK, 1.02, 1.2],
    ['members that know only one contact', { ...UPLINK, discovery: 'contact' }, 1.03, 1.2],
    ['members that start before they hear of each other', { ...UPLINK, delayMs: 50 }, 1.1, 1.25],
    ['late joiners', { ...UPLINK, startWithinMs: 3000 }, 1.03, 1.4],
    ['four members with a limit each', LIMITED, 1.02, 0.32],
    ['killed claimers', { ...UPLINK, killed: 2 }, 1.1, 1.35],
    ['frozen claimers', { ...UPLINK, frozen: 2 }, 1.1, 2],
    ['slow claimers', { ...UPLINK, slow: 2 }, 1.05, 1.5],
    ['members of which one has a route', { ...UPLINK, routeless: 5 }, 1.01, 1.2],
    [
      'members with different picks',
      { ...UPLINK, pick: (member, block) => (block >> 5) % 3 !== member % 3 },
      1.02,
      1.2,
    ],
    ['streaming consumers', { ...LIMITED, streaming: 4 }, 1.02, 0.33],
    ['members of an origin that ignores ranges', { ...UPLINK, ignoresRanges: true }, 1.05, 1.2],
    ['more members than can be neighbours', { ...UPLINK, members: 30, blocks: 64 }, 1.05, 1.7],
  ])('%s finish, and share the reading', (_, options, copies, times) => {
    const { failed, originCopies, lastMs, oneCopyMs } = simulateCold({ ...options, seed })
    expect(failed).toBe(0)
    expect(originCopies).toBeLessThan(copies)
    expect(lastMs / oneCopyMs).toBeLessThan(times)
  })

  it('members go back to sharing after the origin has been silent for minutes', () => {
    const { failed, originCopies } = simulateCold({ ...UPLINK, seed, members: 3, outageMs: 130_000 })
    expect(failed).toBe(0)
    expect(originCopies).toBeLessThan(1.1)
  })

  it('tiny files are read side by side, and each once', () => {
    const { lastMs, requests } = simulateCold({ seed, members: 3, blocks: 1, files: 1, tinyFiles: 300 })
    expect(requests).toBeLessThan(330)
    expect(lastMs).toBeLessThan(1500)
  })
})
