import { join } from 'node:path'
import { TENSORSWAP } from '../test/support/child.js'
import { MIB, median, run, seconds } from './support/bench.js'
import { nginx } from './support/peers.js'

export async function swarm(bench) {
  const network = bench.network()
  const [origin, ...receivers] = Array.from({ length: 9 }, () => network.addHost({ mbit: 200 }))
  const model = bench.model(512 * MIB)
  const { ticket, bytes } = await bench.share(model, { host: origin })
  const curl = await nginx(bench, model, origin)
  const copies = []
  const [ours, alone] = await bench.takeTurns({
    '8 gets at once, until the last exits': async (out) => {
      const before = origin.sentBytes()
      const get = (host, index) => run(bench.peerCommand(['get', ticket, '-o', join(out, `${index}`)], host))
      const taken = await seconds(() => Promise.all(receivers.map(get)))
      copies.push((origin.sentBytes() - before) / bytes)
      return taken
    },
    'one curl alone': (out) =>
      seconds(() => run([...receivers[0].prefix, ...curl('model.safetensors', join(out, 'file'))])),
  })
  bench.target('8 receivers at 200 Mbit/s, time over one curl', ours / alone, { atMost: 1.35 })
  bench.target('copies that the origin sends, packet headers included', median(copies), { atMost: 1.25 })
}

export async function sources(bench) {
  const network = bench.network()
  const receiver = network.addHost()
  const key = join(bench.folder(), 'team.key')
  await run([...TENSORSWAP, 'keygen', '-o', key])
  const flags = ['--secret-file', key]
  const shares = []
  for (const mbit of [100, 100, 100, 100, 10]) {
    shares.push(await bench.share(bench.model(256 * MIB), { host: network.addHost({ mbit }), flags }))
  }
  const from = (count) => (out) => {
    const peers = shares.slice(0, count).flatMap(({ addrs }) => ['--peer', addrs[0]])
    return seconds(() => run(bench.peerCommand(['get', shares[0].root, '-o', out, ...flags, ...peers], receiver)))
  }
  const [one, four, withSlow] = await bench.takeTurns({
    'one source': from(1),
    'four sources': from(4),
    'four, and a fifth ten times slower': from(5),
  })
  bench.target('four sources at 100 Mbit/s, rate over one', one / four, { atLeast: 3.4 })
  bench.target('with a slow source, time over without', withSlow / four, { atMost: 1.1 })
}
