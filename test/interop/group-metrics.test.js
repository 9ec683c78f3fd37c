// Each worker is a process, whose clock starts when it does, so no two clocks agree.
import { describe, expect, onTestFinished, test } from 'vitest'
import { roundsOf, startWorker } from '../support/groups.js'
import { IS_LONG } from '../support/long.js'
import { TestNetwork } from '../support/network.js'
import { cli } from '../support/peers.js'

const LATE_MS = 500

/** Starts a worker for each script, in rank order. Resolves to their ids, and for each round the metrics of each. */
async function run(scripts, hosts = []) {
  const peerOn = (host) => (host ? { listen: [`${host.address}:0`] } : {})
  const flags = hosts.length > 0 ? ['--listen', `${hosts[0].address}:0`] : []
  const group = cli(['group', '--json', '--min-workers', '1', ...flags], { prefix: hosts[0]?.prefix })
  const { ticket } = await group.event('group')
  const workers = []
  for (const [rank, { env, peer, ...script }] of scripts.entries()) {
    const own = { startsOnSignal: true, peer: { ...peerOn(hosts[rank]), ...peer }, ...script }
    workers.push(startWorker(ticket, own, { prefix: hosts[rank]?.prefix, env }))
    if (script.site === undefined || script.site.shard === script.site.shards - 1) await workers[rank].event('joined')
  }
  const ids = await Promise.all(workers.map(async (worker) => (await worker.event('joined')).id))
  for (const worker of workers) worker.kill('SIGUSR2')
  await Promise.all(workers.map((worker) => worker.succeeded()))
  const rounds = roundsOf(workers[0]).map((_, index) => workers.map((worker) => roundsOf(worker)[index].metrics))
  for (const metrics of rounds) for (const { slowest } of metrics) expect(slowest).toEqual(metrics[0].slowest)
  return { ids, rounds, workers }
}

/** Under load a worker may be woken late, so the bounds are wide. */
function expectSlowest({ slowest }, ids, rank, cause, aboutMs) {
  expect(slowest).toMatchObject({ peerId: ids[rank], rank, siteRank: 0, cause })
  expect(slowest.delayMs).toBeGreaterThan(0.6 * aboutMs)
  expect(slowest.delayMs).toBeLessThan(1.6 * aboutMs)
}

test('names whoever calls late, to itself too, and logs it', async () => {
  const scripts = [0, 1, 2].map((rank) => ({ rounds: 4, length: 30_000, busyMs: { [rank + 1]: LATE_MS } }))
  scripts[0].env = { NODE_DEBUG: 'tensorswap' }
  // Without lanes, frames wait for the main thread, as if the link were slow.
  scripts[2].peer = { lanes: false }
  const { ids, rounds, workers } = await run(scripts)
  for (const rank of ids.keys()) expectSlowest(rounds[rank + 1][0], ids, rank, 'late', LATE_MS)
  const [early, late] = rounds[2]
  expect(early.durationMs - late.durationMs).toBeGreaterThan(0.6 * LATE_MS)
  const total = (field) => rounds[2].reduce((sum, metrics) => sum + metrics[field], 0)
  expect(total('bytesSent')).toBe(total('bytesReceived'))
  expect(total('bytesSent') / (4 * 4 * 30_000)).toBeCloseTo(1, 1)
  expect(early.members).toBe(3)
  expect(workers[0].stderr).toMatch(new RegExp(`round 3: 3 members, sent .* rank 1 \\(${ids[1]}.* called late, by`))
  expect(workers[1].stderr).toBe('')
})

describe.runIf(process.getuid() === 0)('on shaped links', () => {
  function hostsAt(...rates) {
    const network = new TestNetwork()
    onTestFinished(() => network.close())
    return rates.map((mbit) => network.addHost({ mbit }))
  }

  test.each(IS_LONG ? [2, 0] : [2])('names rank %i for its slow link', async (rank) => {
    const hosts = hostsAt(...[0, 1, 2].map((each) => (each === rank ? 20 : undefined)))
    const { ids, rounds } = await run(Array(3).fill({ rounds: 2, length: 750_000 }), hosts)
    const { bytesSent } = rounds[1][rank]
    expectSlowest(rounds[1][rank], ids, rank, 'link', (8 * bytesSent) / 20_000)
    expect(hosts[rank].sentBytes() / (2 * bytesSent)).toBeGreaterThan(1)
    expect(hosts[rank].sentBytes() / (2 * bytesSent)).toBeLessThan(1.5)
  })

  test.runIf(IS_LONG)('names a site, and the rank of it whose link is slow', async () => {
    const scripts = ['a', 'b', 'c'].flatMap((id) =>
      [0, 1].map((shard) => ({ rounds: 2, length: 750_000, site: { id, shard, shards: 2 } })),
    )
    const { ids, rounds } = await run(scripts, hostsAt(...scripts.map((_, index) => (index === 3 ? 10 : undefined))))
    expect(rounds[1][0]).toMatchObject({ members: 3, slowest: { peerId: ids[2], rank: 1, siteRank: 1, cause: 'link' } })
  })

  test.runIf(IS_LONG)('does not take lateness for a slow link, where all links are slow', async () => {
    const script = { rounds: 2, length: 2_000_000 }
    const { ids, rounds } = await run([script, { ...script, busyMs: { 1: LATE_MS } }], hostsAt(40, 40))
    expectSlowest(rounds[1][0], ids, 1, 'late', LATE_MS)
  })
})
