import { expect, it } from 'vitest'
import { Striping } from '../../dist/group/link-stripes.js'

const FRAME_BYTES = 250_000

/** Lanes of these rates, in bytes a millisecond, whose sockets send nothing meanwhile. */
const lanesOf = (rates) =>
  rates.map((rate) => ({
    connection: { queuedBytes: 0 },
    gauge: { tcp: { unsentBytes: 0, windowBytes: 50 * rate, roundTripMs: 50 } },
  }))

/** Offers frames until one is held back, and returns how many each lane took. */
function fill(lanes, count, roundTripMs) {
  const striping = new Striping()
  for (let left = count; left > 0; left--) {
    const lane = striping.choose(lanes, FRAME_BYTES, (left - 1) * FRAME_BYTES, roundTripMs)
    if (lane === undefined) break
    lane.connection.queuedBytes += FRAME_BYTES
  }
  return lanes.map(({ connection }) => connection.queuedBytes / FRAME_BYTES)
}

it('shares frames by the rates of the lanes, and gives none to one that would hold up the rest', () => {
  expect(fill(lanesOf([30_000, 10_000, 100]), 40, 1)).toEqual([30, 10, 0])
})

it('on a long path, holds back what the lanes cannot send in 100 ms and two round trips', () => {
  expect(fill(lanesOf([3000]), 40, 50)).toEqual([3])
  expect(fill(lanesOf([3000, 1000]), 40, 50)).toEqual([3, 1])
})

it('uses a slow lane only while enough frames wait, and a new lane at once', () => {
  expect(fill(lanesOf([3000, 200]), 40, 50)).toEqual([3, 1])
  expect(fill(lanesOf([3000, 200]), 5, 50)).toEqual([3, 0])
  const lanes = lanesOf([3000, 200])
  lanes[1].gauge.tcp.isInSlowStart = true
  expect(fill(lanes, 5, 50)[1]).toBe(1)
})

it('sends a small frame after the frame before it', () => {
  const [striping, lanes] = [new Striping(), lanesOf([1000, 2000])]
  striping.choose(lanes, FRAME_BYTES, 0, 50).connection.queuedBytes += 10 * FRAME_BYTES
  expect(striping.choose(lanes, 24, 0, 50)).toBe(lanes[1])
})
