import { fileURLToPath } from 'node:url'
import { TENSORSWAP } from '../test/support/child.js'
import { PYTHON } from '../test/support/tools.js'
import { ELEMENTS, gloo, LOOPBACK, ours, timeOf } from './reduce.js'

const pathOf = (name) => fileURLToPath(new URL(name, import.meta.url))

export function python(bench, hosts, { elements, rounds }) {
  return async () => {
    const coordinator = bench.start(bench.peerCommand(['group', '--min-workers', hosts.length], hosts[0]))
    const { ticket } = await coordinator.event('group')
    const env = { PYTHONPATH: pathOf('../python/src'), TENSORSWAP_BIN: TENSORSWAP[1] }
    const workers = hosts.map(({ prefix, address }) =>
      bench.start([...prefix, PYTHON, pathOf('support/reducer.py'), ticket, address, elements, rounds], { env }),
    )
    const ms = await timeOf(workers)
    await coordinator.kill('SIGTERM')
    return ms
  }
}

async function besideGloo(bench) {
  const hosts = [LOOPBACK, LOOPBACK]
  const job = { elements: ELEMENTS, rounds: 30 }
  const [theirs, fromPython] = await bench.takeTurns(
    { 'loopback, Gloo': gloo(bench, hosts, job), 'loopback, Python, all_reduce': python(bench, hosts, job) },
    { unit: 'ms' },
  )
  bench.target('32 MiB between 2 Python workers on loopback, time over Gloo', fromPython / theirs, { atMost: 2.5 })
}

export async function hook(bench) {
  await besideGloo(bench)
  const network = bench.network()
  const hosts = [0, 1].map(() => network.addHost({ mbit: 1000 }))
  const job = { elements: ELEMENTS, rounds: 9 }
  const [node, fromPython] = await bench.takeTurns(
    { 'Node, allReduce': ours(bench, hosts, job), 'Python, all_reduce': python(bench, hosts, job) },
    { unit: 'ms' },
  )
  bench.target("32 MiB between 2 workers at 1 Gbit/s, Python's time over Node's", fromPython / node, { atMost: 1.15 })
}
