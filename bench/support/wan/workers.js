// Four Python workers, each in a network namespace of its own, 50 ms from each other on links of 100 Mbit/s.
import { execFileSync } from 'node:child_process'
import { existsSync, readFileSync } from 'node:fs'
import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../../../test/support/child.js'
import { PYTHON } from '../../../test/support/tools.js'
import { delayAll, portOf } from '../delay.js'

export const WORKERS = 4
export const MBIT = 100
const ONE_WAY_MS = 25
/** A library that hangs must not hold up the rest. */
const MOST_SILENCE_MS = 60_000
/** Rivals that are not part of torch have an environment of their own. */
const INSTALLED_APART = ['pccl', 'hivemind', 'torchft']

const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))
const ip = (host, ...args) => execFileSync('ip', ['-n', host.prefix.at(-1), ...args], { encoding: 'utf8' })

export function isInstalled(library) {
  return !INSTALLED_APART.includes(library) || existsSync(pathOf(`../../../.tools/${library}/installed`))
}

export async function farHosts(bench, lossPercent) {
  const network = bench.network()
  const hosts = Array.from({ length: WORKERS }, () => network.addHost({ mbit: MBIT }))
  // TensorSwap asks for BBR on such a path and the others do not, so it is made the default for all.
  const hasBbr = /\bbbr\b/.test(readFileSync('/proc/sys/net/ipv4/tcp_available_congestion_control', 'utf8'))
  for (const host of hosts) {
    if (hasBbr) ip(host, 'route', 'replace', '10.77.0.0/24', 'dev', 'eth0', 'congctl', 'bbr')
    // Across the Internet no failed ARP request tells that a machine has gone.
    const [{ address: mac }] = JSON.parse(ip(host, '-j', 'link', 'show', 'eth0'))
    for (const other of hosts.filter((each) => each !== host))
      ip(other, 'neigh', 'replace', host.address, 'lladdr', mac, 'dev', 'eth0')
  }
  const roundTripMs = await delayAll(bench, network, hosts, ONE_WAY_MS, lossPercent)
  bench.note(`round trip, under ${hasBbr ? 'BBR' : "the system's congestion control"}`, roundTripMs, 'ms')
  const setLink = (host, state) => execFileSync('ip', ['-n', network.bridge, 'link', 'set', portOf(host), state])
  return { hosts, setLink }
}

/** Ends whatever still runs on the hosts, such as the daemons of a worker that was killed. */
function clear(hosts) {
  for (const { prefix } of hosts) {
    const pids = execFileSync('ip', ['netns', 'pids', prefix.at(-1)], { encoding: 'utf8' }).match(/\d+/g) ?? []
    for (const pid of pids) {
      try {
        process.kill(Number(pid), 'SIGKILL')
      } catch (error) {
        if (error.code !== 'ESRCH') throw error
      }
    }
  }
}

/** Starts worker.py on each host, and ends all of it once `watch` has settled. The first host also coordinates. */
export async function withWorkers(bench, hosts, job, watch) {
  let isRunning = true
  // This is for Ctrl-C, which Hivemind's processes ignore.
  bench.defer(() => isRunning && clear(hosts))
  let timer
  const silence = new Promise((_, reject) => {
    const error = new Error(`no round began or ended for ${MOST_SILENCE_MS / 1000} s`)
    timer = setTimeout(reject, MOST_SILENCE_MS, error)
  })
  try {
    const coordinator =
      job.library === 'tensorswap'
        ? bench.start(bench.peerCommand(['group', '--min-workers', job.minWorkers], hosts[0]))
        : undefined
    const ticket = (await coordinator?.event('group'))?.ticket
    const python = INSTALLED_APART.includes(job.library) ? pathOf(`../../../.tools/${job.library}/bin/python`) : PYTHON
    const shared = { ...job, ticket, workers: WORKERS, folder: bench.folder(), firstAddress: hosts[0].address }
    const env = {
      PYTHONPATH: pathOf('../../../python/src'),
      PYTHONDONTWRITEBYTECODE: '1',
      TENSORSWAP_BIN: TENSORSWAP[1],
      GLOO_SOCKET_IFNAME: 'eth0',
      OMP_NUM_THREADS: '1',
      TORCHFT_USE_OTEL: 'false',
    }
    const start = ({ prefix, address }, rank) =>
      bench.start([...prefix, python, pathOf('worker.py'), JSON.stringify({ ...shared, rank, address })], { env })
    const workers = hosts.map(start)
    for (const [rank, worker] of workers.entries()) {
      worker.process.stdout.on('data', () => isRunning && timer.refresh())
      // A worker's daemons would keep its output open, and so hide that it has failed.
      worker.process.on(
        'exit',
        (code, signal) => isRunning && code !== 0 && signal !== 'SIGKILL' && clear([hosts[rank]]),
      )
    }
    return await Promise.race([watch(workers), silence])
  } finally {
    clearTimeout(timer)
    clear(hosts)
    isRunning = false
  }
}

/** A round lasts from the first worker's start to the last one's end, on the clock that they share. */
export async function roundOf(workers, number, count) {
  const ends = await Promise.all(workers.map((worker) => worker.event('round', (round) => round.number === number)))
  const all = (field) => ends.map((end) => end[field])
  if (all('counted').some((counted) => counted !== count))
    throw new Error(`round ${number} should have counted ${count} workers, and counted ${all('counted')}`)
  return {
    seconds: Math.max(...all('endedAt')) - Math.min(...all('startedAt')),
    error: Math.max(...all('error').map(Number)),
    isRight: all('isRight').every(Boolean),
  }
}
