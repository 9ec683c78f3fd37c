import { once } from 'node:events'
import { connect, createServer } from 'node:net'
import { expect, it, onTestFinished } from 'vitest'
import { addon } from '../../dist/kernels/addon.js'
import { LaneGauge } from '../../dist/lane/gauge.js'
import { Flow, RateBalance } from '../../dist/lane/rate-balance.js'
import { descriptorOf } from '../../dist/lane/socket.js'

const TICK_MS = 50
const NONE = Number.POSITIVE_INFINITY
const FULL = { hasBbr: true, unsentBytes: 500_000, inFlightBytes: 200_000, roundTripMs: 80, leastRoundTripMs: 50 }

/** A worker's links, each of which sends at the rate that it is given. */
class Links {
  flows = [new Flow(), new Flow(), new Flow()]
  #balance = new RateBalance()
  limit = NONE

  run(ms, ratesAt, tcp = {}, wanted = 1) {
    for (let now = 0; now < ms; now += TICK_MS) {
      for (const [index, rate] of ratesAt(this.limit).entries()) {
        const state = { ...FULL, ...tcp, ...(rate === 0 && { unsentBytes: 0 }) }
        this.flows[index].tick(TICK_MS, [{ sentBytes: rate * TICK_MS, tcp: state }], wanted)
      }
      this.limit = this.#balance.tick(TICK_MS, this.flows)
    }
    return this
  }
}

const uneven = () => [7000, 3000, 2000]

it('holds links that share a full line to a little over an even share, and frees the last', () => {
  const links = new Links().run(500, uneven)
  expect(links.limit).toBe(NONE)
  expect(links.run(4000, uneven).limit).toBeCloseTo(4400)
  expect(links.run(100, () => [0, 3000, 2000]).limit).toBeCloseTo(6600)
  expect(links.run(100, () => [0, 0, 2000]).limit).toBe(NONE)
})

it.each([
  ['on a line with no queue', { roundTripMs: 52 }, 1],
  ['on a short path', { roundTripMs: 2, leastRoundTripMs: 0.2 }, 1],
  ['without BBR', { hasBbr: false }, 1],
  ['with several lanes', {}, 4],
  ['while the sockets keep up', { unsentBytes: 0 }, 1],
])('sets no limit %s', (_, tcp, wanted) => {
  expect(new Links().run(5000, uneven, tcp, wanted).limit).toBe(NONE)
})

it('never holds back the slowest link', () => {
  const links = new Links().run(60_000, (limit) => [7000, 3000, 500].map((rate) => Math.min(rate, limit)))
  expect(links.limit).toBeGreaterThan(500)
})

it('finds a line that has become faster, even behind a queue that is not its own', () => {
  const links = new Links().run(4000, uneven).run(4000, (limit) => Array(3).fill(Math.min(8000, limit)))
  expect(links.limit).toBeGreaterThan(8000)
})

it('remembers the line through a pause between rounds', () => {
  const links = new Links().run(4000, uneven).run(60_000, () => [0, 0, 0])
  expect(links.flows[1].aheadBytes / 3000).toBeCloseTo(600, 0)
  expect(links.run(100, uneven).limit).toBeCloseTo(4400)
})

it('has BBR start afresh once after a pause, and not after a mere gap', () => {
  const links = new Links().run(1000, uneven).run(100, () => [0, 0, 0])
  expect(links.run(100, uneven).flows[0].takeRest()).toBe(false)
  links.run(400, () => [0, 0, 0]).run(100, uneven)
  expect([links.flows[0].takeRest(), links.flows[0].takeRest()]).toEqual([true, false])
})

it('bounds what is under way only for one lane on a long path', () => {
  expect(new Links().run(1000, uneven, {}, 4).flows[0].aheadBytes).toBe(NONE)
  expect(new Links().run(1000, uneven, { leastRoundTripMs: 1 }).flows[0].aheadBytes).toBe(NONE)
})

it.runIf(addon?.limitRate)('steers a real socket, and no other that comes by its descriptor', async () => {
  const server = createServer((socket) => socket.resume()).listen(0, '127.0.0.1')
  await once(server, 'listening')
  const sockets = [0, 1].map(() => connect(server.address().port, '127.0.0.1'))
  onTestFinished(() => {
    for (const socket of sockets) socket.destroy()
    server.close()
  })
  await Promise.all(sockets.map((socket) => once(socket, 'connect')))
  const gauge = new LaneGauge()
  gauge.fd = descriptorOf(sockets[0])
  expect(gauge.tcp).toBeDefined()
  expect(addon.limitRate(gauge.fd, 1_000_000)).toBe(true)
  const { hasBbr } = gauge.tcp
  expect(addon.restartBbr(gauge.fd)).toBe(hasBbr)
  expect(gauge.tcp.hasBbr).toBe(hasBbr)
  gauge.fd = descriptorOf(sockets[1])
  expect(gauge.tcp).toBeUndefined()
})
