import { join } from 'node:path'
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
