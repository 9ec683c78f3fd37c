import { expect, it } from 'vitest'
import { LaneCount } from '../../dist/lane/lane-count.js'
import { seededRandom } from '../support/random.js'

const SEGMENT = 1448
const TICK_MS = 100
const BUFFER_BYTES = 3 * 2 ** 20
const LOSSY = { mbit: 200, roundTripMs: 50, loss: 0.001 }

/** One step is a round trip. The window doubles until the first loss, and then follows cubic's curve or Reno's line. */
class Flow {
  window = 10
  hasLost = false
  #peak = 0
  #reno = 0
  #sinceLossMs = 0

  step(roundTripMs, isLost, isLimited) {
    if (isLost) {
      this.#peak = this.window
      this.window = this.#reno = Math.max(2, 0.7 * this.window)
      this.#sinceLossMs = 0
      this.hasLost = true
    } else if (isLimited && !this.hasLost) this.window *= 2
    else if (isLimited) {
      this.#sinceLossMs += roundTripMs
      this.#reno += 0.53
      const cubic = 0.4 * (this.#sinceLossMs / 1000 - Math.cbrt(0.75 * this.#peak)) ** 3 + this.#peak
      this.window = Math.max(this.#reno, cubic)
    }
  }
}

/** Sends through a link with a tail-drop queue. `fixedLanes` takes the policy's place, and `mostLanes` can be opened. */
function simulate(path, { seconds = 20, seed = 1, fixedLanes, mostLanes = 64, threads = 1 } = {}) {
  const { mbit, roundTripMs, loss = 0, queueMs = roundTripMs, uploadMbit = Number.POSITIVE_INFINITY } = path
  const [random, policy, flows, counts] = [seededRandom(seed), new LaneCount(threads), [new Flow()], []]
  const rate = (mbit * 125) / SEGMENT
  let [total, tickedAt, opensAt, sent] = [0, 0, undefined, []]
  for (let now = 0; now < 1000 * seconds; ) {
    const wanted = fixedLanes ?? policy.wanted
    if (flows.length < wanted) opensAt ??= now + (fixedLanes ? 0 : 4 * roundTripMs)
    if (now >= opensAt) {
      while (flows.length < Math.min(wanted, mostLanes)) flows.push(new Flow())
      opensAt = undefined
    }
    const used = flows.slice(0, wanted)
    const offered = (uploadMbit * 125 * roundTripMs) / SEGMENT / used.length
    const flights = used.map(({ window }) => Math.min(window, offered, BUFFER_BYTES / SEGMENT))
    const inFlight = flights.reduce((sum, flight) => sum + flight)
    const passing = Math.min(1, (rate * (roundTripMs + queueMs)) / inFlight)
    const stepMs = Math.max(roundTripMs, (passing * inFlight) / rate)
    const states = used.map((flow, lane) => ({
      unsentBytes: flights[lane] < offered ? 500_000 : 0,
      inFlightBytes: flights[lane] * SEGMENT,
      windowBytes: flow.window * SEGMENT,
      isInSlowStart: !flow.hasLost,
      roundTripMs: stepMs,
      leastRoundTripMs: roundTripMs,
    }))
    for (const [lane, flow] of used.entries()) {
      sent[lane] = (sent[lane] ?? 0) + passing * flights[lane] * SEGMENT
      total += passing * flights[lane] * SEGMENT
      flow.step(stepMs, random() > (passing * (1 - loss)) ** flights[lane], flights[lane] === flow.window)
    }
    now += stepMs
    if (now - tickedAt < TICK_MS) continue
    const readings = states.map((tcp, lane) => ({ sentBytes: sent[lane], tcp }))
    policy.tick(now - tickedAt, readings, roundTripMs)
    counts.push({ now, lanes: policy.wanted })
    ;[tickedAt, sent] = [now, []]
  }
  const meanLanes = counts.reduce((sum, { lanes }) => sum + lanes, 0) / counts.length
  return {
    mbit: total / seconds / 125_000,
    counts,
    meanLanes,
    peakLanes: Math.max(...counts.map(({ lanes }) => lanes)),
  }
}

const SEEDS = [1, 2, 3, 4, 5, 6, 7, 8]

it.each(SEEDS)('beats 8 streams on a lossy link, with 16 lanes within 5 s (seed %i)', (seed) => {
  const [one, eight] = [1, 8].map((fixedLanes) => simulate(LOSSY, { seed, fixedLanes }).mbit)
  const { mbit, counts, peakLanes } = simulate(LOSSY, { seed })
  expect(one).toBeLessThan(eight / 3)
  expect(mbit).toBeGreaterThan(eight)
  expect(counts.find(({ lanes }) => lanes === 16).now).toBeLessThan(5000)
  expect(peakLanes).toBe(16)
})

it("fills a fast, long link that one connection's buffers cannot", () => {
  const { mbit, peakLanes } = simulate({ mbit: 10_000, roundTripMs: 100 })
  expect(peakLanes).toBe(32)
  expect(mbit).toBeGreaterThan(6000)
})

it.each([
  ['is full and has a queue', { mbit: 200, roundTripMs: 50 }],
  ['is full and has a short queue', { mbit: 200, roundTripMs: 50, queueMs: 20 }],
  ['is slow, and full in spite of its loss', { ...LOSSY, mbit: 5 }],
])('keeps to few lanes on a link that %s', (_, path) => {
  for (const seed of SEEDS) {
    const { mbit, meanLanes } = simulate(path, { seconds: 120, seed })
    expect(meanLanes).toBeLessThan(4.1)
    expect(mbit).toBeGreaterThan(0.9 * path.mbit)
  }
})

it.each([
  ['in a LAN', { mbit: 1000, roundTripMs: 0.3, queueMs: 0.05 }],
  ['under an upload limit', { mbit: 200, roundTripMs: 50, uploadMbit: 20 }],
])('makes no trial %s', (_, path) => {
  expect(simulate(path, { seconds: 5, threads: 8 }).peakLanes).toBe(1)
})

it.each([
  ['BBR', true, 1],
  ['cubic', false, 4],
])('under %s, takes a small full window on an empty path for what it is', (_, hasBbr, lanes) => {
  const policy = new LaneCount(1)
  const window = { inFlightBytes: 4 * SEGMENT, windowBytes: 4 * SEGMENT }
  const tcp = { ...window, hasBbr, unsentBytes: 500_000, roundTripMs: 50, leastRoundTripMs: 50 }
  for (let tick = 0; tick < 4; tick++) policy.tick(TICK_MS, [{ sentBytes: 8 * SEGMENT, tcp }], 50)
  expect(policy.wanted).toBe(lanes)
})

it('gives each thread a lane where a core is the limit', () => {
  expect(simulate({ mbit: 25_000, roundTripMs: 0.5 }, { seconds: 2, threads: 6 }).peakLanes).toBe(6)
})

it('settles for the lanes that can be opened', () => {
  expect(simulate(LOSSY, { seconds: 12, mostLanes: 3 }).counts.at(-1).lanes).toBe(3)
})

it('goes by the bytes in flight where the system tells nothing of TCP', () => {
  const policy = new LaneCount(2)
  policy.tick(100, [{ sentBytes: 2_000_000 }], 50)
  expect(policy.wanted).toBe(1)
  policy.tick(100, [{ sentBytes: 4_000_000 }], 50)
  expect(policy.wanted).toBe(2)
})
