import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { PYTHON } from '../test/support/tools.js'
import { ours } from './reduce.js'
import { MIB, median } from './support/bench.js'

const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))

/** Timed as `ours` is: the slowest worker in each round, as a median over all but the first third. */
function python(bench, hosts, { elements, rounds }) {
  return async () => {
    const coordinator = bench.start(bench.peerCommand(['group', '--min-workers', hosts.length], hosts[0]))
    const { ticket } = await coordinator.event('group')
    const env = { PYTHONPATH: pathOf('../python/src'), TENSORSWAP_BIN: TENSORSWAP[1] }
    const workers = hosts.map(({ prefix, address }) =>
      bench.start([...prefix, PYTHON, pathOf('support/reducer.py'), ticket, address, elements, rounds], { env }),
    )
    const all = await Promise.all(workers.map(async (worker) => (await worker.succeeded()).event('times')))
    await coordinator.kill('SIGTERM')
    const slowest = all[0].times.map((_, round) => Math.max(...all.map(({ times }) => times[round])))
    return median(slowest.slice(Math.floor(rounds / 3)))
  }
}

export async function hook(bench) {
  const network = bench.network()
  const hosts = [0, 1].map(() => network.addHost({ mbit: 1000 }))
  const job = { elements: (32 * MIB) / 4, rounds: 9 }
  const [node, fromPython] = await bench.takeTurns(
    { 'Node, allReduce': ours(bench, hosts, job), 'Python, all_reduce': python(bench, hosts, job) },
    { unit: 'ms' },
  )
  bench.target("32 MiB between 2 workers at 1 Gbit/s, Python's time over Node's", fromPython / node, { atMost: 1.15 })
}
