// Workers on hosts of their own, whose connections are reset, dropped and cut off in the middle of rounds.
import { execFileSync } from 'node:child_process'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, it, onTestFinished } from 'vitest'
import { startEtcd } from '../support/etcd.js'
import { expectAgreement, laterRoundWith, roundsOf, roundWith, startWorker } from '../support/groups.js'
import { IS_LONG } from '../support/long.js'
import { TestNetwork } from '../support/network.js'
import { cli } from '../support/peers.js'

const run = ({ prefix: [program, ...args] }, command, input) =>
  execFileSync(program, [...args, ...command.split(' ')], { input, encoding: 'utf8' })

/** Aborts the host's connections, which sends a reset to their other ends. */
const reset = (host) => run(host, 'ss -K -t state established')

/** Drops every packet of the connections that the host has now, as a NAT that has forgotten them does. */
function forget(host) {
  const lines = run(host, 'ss -H -t -n state established').trim().split('\n')
  const ports = lines.map((line) => line.match(/(?<=:)\d+(?=\s|$)/g))
  const drop = (local, remote) =>
    ports.map((pair) => `tcp ${local} ${pair[0]} tcp ${remote} ${pair[1]} drop;`).join(' ')
  const chain = (hook, rules) => `chain ${hook} { type filter hook ${hook} priority 0; ${rules} };`
  const chains = `${chain('input', drop('dport', 'sport'))} ${chain('output', drop('sport', 'dport'))}`
  run(host, 'nft -f -', `table inet forgotten { ${chains} }\n`)
}

/** A coordinator and three workers, on links so slow that a round is nearly always under way. */
async function startRounds({ lanes = true, timeoutMs, hasEtcd = false, prepare = () => {} }) {
  const network = new TestNetwork()
  onTestFinished(() => network.close())
  const [origin, ...hosts] = Array.from({ length: 4 }, () => network.addHost({ mbit: 50 }))
  prepare(hosts)
  const etcd = hasEtcd ? ['--etcd', (await startEtcd({}, origin)).url] : []
  const env = { TENSORSWAP_LISTEN: `${origin.address}:7447` }
  const { ticket } = await cli(['group', '--json', ...etcd], { prefix: origin.prefix, env }).event('group')
  const workers = hosts.map(({ prefix, address }, rank) => {
    const peer = { listen: [`${address}:7447`], lanes }
    const script = { value: 0.1 * (rank + 1), length: 400_003, startsOnSignal: true, peer }
    return startWorker(ticket, { ...script, join: { timeoutMs, waitMs: 120_000 } }, { prefix })
  })
  await Promise.all(workers.map((worker) => worker.event('joined')))
  for (const worker of workers) worker.process.kill('SIGUSR2')
  await Promise.all(workers.map((worker) => roundWith(worker, 3)))
  const expectToGoOn = async () => {
    await Promise.all(workers.map((worker) => laterRoundWith(worker, 3)))
    const rounds = workers.flatMap(roundsOf)
    expect(new Set(rounds.map(({ contributors, digest }) => `${contributors.length} ${digest}`)).size).toBe(1)
  }
  return { origin, hosts, workers, expectToGoOn }
}

it.each([
  ['lanes', true],
  ['the libp2p stream', false],
])('makes every link again on %s, and still notices a killed worker at once', async (_, lanes) => {
  // The timeout outlasts the test, so nothing here can be the work of a timeout.
  const options = { lanes, timeoutMs: 3_600_000, prepare: (hosts) => hosts[2].hide() }
  const { origin, hosts, workers, expectToGoOn } = await startRounds(options)
  for (const [fault, host] of [
    [reset, hosts[0]],
    [reset, origin],
    [reset, hosts[2]],
    [forget, hosts[2]],
    [forget, origin],
  ]) {
    fault(host)
    await expectToGoOn()
  }
  // Nobody can dial this one, so its exit shows only in that it does not dial again.
  await workers[2].kill()
  await Promise.all(workers.slice(0, 2).map((worker) => roundWith(worker, 2)))
  expectAgreement(workers)
})

it('makes links again under etcd, those to etcd too', async () => {
  const { hosts, expectToGoOn } = await startRounds({ timeoutMs: 16_000, hasEtcd: true })
  for (const fault of [reset, forget]) {
    fault(hosts[1])
    await expectToGoOn()
  }
})

it.runIf(IS_LONG).each([
  ['lanes', {}],
  ['the libp2p stream', { lanes: false }],
  ['lanes, under etcd', { hasEtcd: true }],
])('keeps a worker on %s that is cut off for 24 s of its 30, and drops it after that', async (_, options) => {
  const { hosts, workers, expectToGoOn } = await startRounds({ ...options, timeoutMs: 30_000 })
  run(hosts[2], 'ip link set eth0 down')
  await sleep(24_000)
  run(hosts[2], 'ip link set eth0 up')
  await expectToGoOn()
  run(hosts[2], 'ip link set eth0 down')
  await Promise.all([roundWith(workers[0], 2), workers[2].event('error')])
  expectAgreement(workers)
})
