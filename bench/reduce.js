import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { PYTHON } from '../test/support/tools.js'
import { GIB, MIB, median } from './support/bench.js'
import { etcd, freePort } from './support/peers.js'

export const LOOPBACK = { address: '127.0.0.1', prefix: [], device: 'lo' }
export const ELEMENTS = (32 * MIB) / 4
const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))

/** The slowest worker's time in each round, as a median over all but the first third, which warm up. */
export async function timeOf(workers) {
  const all = await Promise.all(workers.map((worker) => worker.event('times')))
  await Promise.all(workers.map((worker) => worker.succeeded()))
  const slowest = all[0].times.map((_, round) => Math.max(...all.map(({ times }) => times[round])))
  return median(slowest.slice(Math.floor(slowest.length / 3)))
}

async function startOurs(bench, [first, ...others], job) {
  const start = ({ prefix, address }, ticket) => {
    const script = JSON.stringify({ ...job, ticket, address, workers: others.length + 1 })
    return bench.start([...prefix, process.execPath, pathOf('support/reducer.js'), script])
  }
  const creator = start(first)
  const { ticket } = await creator.event('group')
  return [creator, ...others.map((host) => start(host, ticket))]
}

export function ours(bench, hosts, job) {
  return async () => timeOf(await startOurs(bench, hosts, job))
}

export function gloo(bench, hosts, { elements, rounds }) {
  return async () => {
    const store = `${hosts[0].address}:${await freePort()}`
    const start = ({ prefix, device = 'eth0' }, rank) =>
      bench.start([...prefix, PYTHON, pathOf('support/gloo.py'), rank, hosts.length, store, elements, rounds], {
        env: { GLOO_SOCKET_IFNAME: device },
      })
    return timeOf(hosts.map(start))
  }
}

function bareTls(bench, { elements, rounds }) {
  return async () => {
    const start = (...port) =>
      bench.start([process.execPath, pathOf('support/bare-tls.js'), 4 * elements, rounds, ...port])
    const first = start()
    return timeOf([first, start((await first.event('listening')).port)])
  }
}

export async function reduce(bench) {
  const network = bench.network()
  const all = Array.from({ length: 4 }, () => network.addHost({ mbit: 1000 }))
  const job = { elements: ELEMENTS, rounds: 12 }
  for (const count of [2, 4]) {
    const hosts = all.slice(0, count)
    const contestants = { [`${count} workers, Gloo`]: gloo(bench, hosts, job) }
    for (const reuses of [false, true]) {
      for (const wire of ['exact', 'bf16', 'int8'])
        contestants[`${count} workers, ${wire}${reuses ? ', with into' : ''}`] = ours(bench, hosts, {
          ...job,
          wire,
          reuses,
        })
    }
    const chart = { name: 'reduce', title: 'All-reduce of 32 MiB at 1 Gbit/s', ours: /exact|bf16|int8/ }
    const [theirs, exact, bf16, int8] = await bench.takeTurns(contestants, {
      unit: 'ms',
      chart: count === 4 ? chart : undefined,
    })
    bench.target(`${count} workers at 1 Gbit/s, exact, speed over Gloo`, theirs / exact, { atLeast: 0.95 })
    bench.target(`${count} workers at 1 Gbit/s, bf16, speed over Gloo`, theirs / bf16, { atLeast: 1.8 })
    bench.target(`${count} workers at 1 Gbit/s, int8, speed over Gloo`, theirs / int8, { atLeast: 2.8 })
  }
}

export async function nearby(bench) {
  const hosts = [LOOPBACK, LOOPBACK]
  const jobs = { '32 MiB': { elements: ELEMENTS, rounds: 30 }, '4 KiB': { elements: 1024, rounds: 3000 } }
  for (const [size, job] of Object.entries(jobs)) {
    const contestants = {
      [`${size}, Gloo`]: gloo(bench, hosts, job),
      [`${size}, exact`]: ours(bench, hosts, job),
    }
    if (job.elements === ELEMENTS) {
      contestants[`${size}, exact, with into`] = ours(bench, hosts, { ...job, reuses: true })
      contestants[`${size} each way over a bare lane`] = bareTls(bench, job)
    }
    const chart = { name: 'nearby', title: 'All-reduce between 2 workers on loopback', ours: /exact/ }
    const [theirs, exact] = await bench.takeTurns(contestants, {
      unit: 'ms',
      chart: job.elements === ELEMENTS ? chart : undefined,
    })
    bench.target(`2 workers on loopback, ${size}, time over Gloo`, exact / theirs, { atMost: 3 })
  }
  const job = { elements: GIB / 4, rounds: 1, maxMemoryBytes: 64 * MIB }
  const ends = await Promise.all(
    (await startOurs(bench, [...hosts, LOOPBACK], job)).map((worker) => worker.event('times')),
  )
  const beyondMib = Math.max(...ends.map(({ addedMib }) => addedMib)) - GIB / MIB
  bench.target('MiB resident beyond a 1 GiB input and its result, with a budget of 64', beyondMib, { atMost: 64 })
}

/** The longest round that the survivors see when one of three workers gets the signal. */
async function costOf(bench, flags, signal, timeoutMs) {
  const coordinator = bench.start([
    ...TENSORSWAP,
    'group',
    '--json',
    '--listen',
    '127.0.0.1:0',
    '--lane-port',
    '0',
    ...flags,
  ])
  const script = JSON.stringify({ ...(await coordinator.event('group')), startsOnSignal: true, join: { timeoutMs } })
  const workers = [0, 1, 2].map(() =>
    bench.start([process.execPath, pathOf('../test/support/group-worker.js'), script]),
  )
  await Promise.all(workers.map((worker) => worker.event('joined')))
  for (const worker of workers) worker.process.kill('SIGUSR2')
  await workers[0].event('round', ({ round }) => round === 20)
  workers[0].process.kill(signal)
  await Promise.all(
    workers.slice(1).map((worker) => worker.event('round', ({ contributors }) => contributors.length === 2)),
  )
  await Promise.all([coordinator, ...workers].map((child) => child.kill()))
  return Math.max(...workers.flatMap(({ events }) => events.map(({ ms = 0 }) => ms))) / 1000
}

export async function loss(bench) {
  const coordinators = { embedded: [], etcd: ['--etcd', await etcd(bench)] }
  for (const [name, flags] of Object.entries(coordinators)) {
    const [killed, frozen] = await bench.takeTurns({
      [`${name}, a worker is killed`]: () => costOf(bench, flags, 'SIGKILL', 30_000),
      [`${name}, a worker freezes, timeout 5 s`]: () => costOf(bench, flags, 'SIGSTOP', 5000),
    })
    bench.target(`${name}, seconds that a killed worker costs`, killed, { atMost: 2 })
    bench.target(`${name}, seconds past the timeout that a frozen worker costs`, frozen - 5, { atMost: 2 })
  }
}
