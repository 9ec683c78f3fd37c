// Cold daemons that are asked at once for a model that only its origin has.
import { join } from 'node:path'
import { TENSORSWAP } from '../test/support/child.js'
import { MIB, median, run, seconds } from './support/bench.js'
import { hubOrigin, limitEach, llama, s3Origin } from './support/origins.js'

const LAN_MBIT = 1000

/** A contestant that starts a new team, in which each daemon names the first, and times an `add` on all of them. */
function coldTeam(bench, model, source, hosts) {
  return async (out) => {
    const key = join(out, 'team.key')
    await run([...TENSORSWAP, 'keygen', '-o', key])
    const daemons = []
    for (const [index, host] of hosts.entries()) {
      const env = source.envOf(join(out, `${index}`))
      const peers = daemons.slice(0, 1).flatMap(({ addrs }) => ['--peer', addrs[0]])
      const child = bench.start(bench.peerCommand(['daemon', '--secret-file', key, ...peers], host), { env })
      daemons.push({ child, env, ...(await child.event('ready')) })
    }
    let adds
    const taken = await seconds(async () => {
      adds = await Promise.all(daemons.map(({ env }) => run([...TENSORSWAP, 'add', source.name, '--json'], { env })))
    })
    await Promise.all(daemons.map(({ child }) => child.kill('SIGTERM')))
    for (const { events } of adds) model.check(events.at(-1).path)
    return taken
  }
}

/** Adds to `copies` what the origin's host sends during each turn, packet headers included. */
function counting(origin, model, copies, contestant) {
  return async (out) => {
    const before = origin.sentBytes()
    const taken = await contestant(out)
    copies.push((origin.sentBytes() - before) / model.bytes)
    return taken
  }
}

export async function uplink(bench, modelBytes = 512 * MIB) {
  const network = bench.network()
  const origin = network.addHost({ mbit: 200 })
  const hosts = Array.from({ length: 6 }, () => network.addHost({ mbit: LAN_MBIT }))
  const model = llama(bench, modelBytes)
  const hub = await hubOrigin(bench, model, origin)
  const copies = { fleet: [], curl: [] }
  const download = (out) =>
    seconds(() => Promise.all(model.paths.map((path) => run([...hosts[0].prefix, ...hub.curl(path, join(out, path))]))))
  const [fleet, alone] = await bench.takeTurns({
    '6 cold daemons, until the last add ends': counting(
      origin,
      model,
      copies.fleet,
      coldTeam(bench, model, hub, hosts),
    ),
    'one machine, with a curl for each file': counting(origin, model, copies.curl, download),
  })
  bench.note('curl, sent by the origin', median(copies.curl), 'copies')
  bench.target('6 daemons behind 200 Mbit/s, copies that the origin sends', median(copies.fleet), { atMost: 1.1 })
  bench.target('6 daemons behind 200 Mbit/s, time over one download', fleet / alone, { atMost: 1.35 })
}

export async function stripes(bench, modelBytes = 192 * MIB) {
  const mbit = 50
  const network = bench.network()
  const origin = network.addHost()
  const hosts = Array.from({ length: 4 }, () => network.addHost({ mbit: LAN_MBIT }))
  limitEach(origin, hosts, mbit)
  const model = llama(bench, modelBytes)
  for (const [label, start] of Object.entries({ Hub: hubOrigin, S3: s3Origin })) {
    const source = await start(bench, model, origin)
    const copies = []
    const [four, one] = await bench.takeTurns({
      [`${label}, 4 cold daemons`]: counting(origin, model, copies, coldTeam(bench, model, source, hosts)),
      [`${label}, one daemon`]: coldTeam(bench, model, source, hosts.slice(0, 1)),
    })
    // A slow single daemon would flatter the ratio.
    bench.note(`${label}, the one daemon's rate`, (8 * model.bytes) / one / 1e6, 'Mbit/s')
    bench.note(`${label}, sent by the origin to the 4`, median(copies), 'copies')
    bench.target(`${label} at ${mbit} Mbit/s for each machine, time of 4 over one`, four / one, { atMost: 0.4 })
  }
}
