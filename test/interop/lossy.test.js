// A long link that loses packets, where one TCP stream under cubic would crawl. These tests count lanes, and time nothing.
import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import { expect, it, onTestFinished } from 'vitest'
import { Bench } from '../../bench/support/bench.js'
import { delay } from '../../bench/support/delay.js'
import { digestsOf, folderOf, MIB } from '../support/folders.js'
import { expectAgreement, laterRoundWith, roundsOf, startWorker } from '../support/groups.js'
import { cli } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const WAIT = { timeout: 60_000, interval: 250 }

async function farHosts({ oneWayMs = 25, lossPercent = 0.3, isLocked = true } = {}) {
  const bench = new Bench(scratch())
  onTestFinished(() => bench.close())
  const network = bench.network()
  const hosts = [network.addHost({ mbit: 200 }), network.addHost({ mbit: 200 })]
  if (oneWayMs > 0) await delay(bench, network, hosts[1], hosts[0], oneWayMs, lossPercent)
  for (const host of hosts) host.useCubic(isLocked)
  return { bench, hosts }
}

/** Resolves to the sender's busy connections, at the moment when it had the most. */
async function fetchBetween({ bench, hosts: [from, to] }, mib, flags) {
  const [source, out] = [folderOf({ 'weights.bin': seededBytes(mib * MIB, 1) }), join(scratch(), 'out')]
  const { ticket } = await bench.share(source, { host: from, flags })
  let most = []
  const timer = setInterval(() => {
    const busy = from.busyConnections()
    if (busy.length > most.length) most = busy
  }, 200)
  onTestFinished(() => clearInterval(timer))
  await bench.start(bench.peerCommand(['get', ticket, '-o', out], to)).succeeded()
  clearInterval(timer)
  expect(await digestsOf(out)).toEqual(await digestsOf(source))
  return most.map(({ control }) => control)
}

it('a fetch takes more lanes where it must run cubic', async () => {
  const controls = await fetchBetween(await farHosts(), 64)
  expect(controls.length).toBeGreaterThanOrEqual(4)
  expect(new Set(controls)).toEqual(new Set(['cubic']))
})

it('an upload limit adds no lane', async () => {
  expect(await fetchBetween(await farHosts({ lossPercent: 0 }), 16, ['--max-upload', '20Mbit'])).toEqual(['cubic'])
})

it('a lane asks for BBR on a long path, and not on a short one', async () => {
  expect(new Set(await fetchBetween(await farHosts({ isLocked: false }), 32))).toEqual(new Set(['bbr']))
  expect(await fetchBetween(await farHosts({ isLocked: false, oneWayMs: 0 }), 32)).toEqual(['cubic'])
})

it('rounds take more lanes behind a NAT, and go on when some or all of them are reset', async () => {
  const { hosts } = await farHosts()
  hosts[1].hide()
  const env = { TENSORSWAP_LISTEN: `${hosts[0].address}:7447` }
  const { ticket } = await cli(['group', '--json'], { prefix: hosts[0].prefix, env }).event('group')
  const workers = hosts.map(({ prefix, address }, rank) => {
    const script = { value: rank + 1, length: 2_000_003, startsOnSignal: true, peer: { listen: [`${address}:0`] } }
    return startWorker(ticket, { ...script, join: { waitMs: 120_000 } }, { prefix })
  })
  await Promise.all(workers.map((worker) => worker.event('joined')))
  for (const worker of workers) worker.process.kill('SIGUSR2')
  const [program, ...args] = hosts[1].prefix
  for (const resetCount of [2, Number.POSITIVE_INFINITY]) {
    for (const host of hosts) await expect.poll(() => host.busyConnections().length, WAIT).toBeGreaterThanOrEqual(4)
    for (const { port } of hosts[1].busyConnections().slice(0, resetCount))
      execFileSync(program, [...args, 'ss', '-K', '-t', `sport = :${port}`])
    await Promise.all(workers.map((worker) => laterRoundWith(worker, 2)))
  }
  await expect.poll(() => hosts[0].busyConnections().length, WAIT).toBeGreaterThanOrEqual(4)
  expect(new Set(workers.flatMap(roundsOf).map(({ sum }) => sum)).size).toBe(1)
  expectAgreement(workers)
})
