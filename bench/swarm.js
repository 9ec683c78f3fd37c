import { join } from 'node:path'
import { TENSORSWAP } from '../test/support/child.js'
import { MIB, median, run, seconds } from './support/bench.js'
import { libtorrent, nginx } from './support/peers.js'

export async function swarm(bench, modelBytes = 512 * MIB) {
  const network = bench.network()
  const [origin, ...receivers] = Array.from({ length: 9 }, () => network.addHost({ mbit: 200 }))
  const model = bench.model(modelBytes)
  const { ticket, bytes } = await bench.share(model, { host: origin })
  const auto = ['--compress', 'auto']
  const coding = await bench.share(model, { host: origin, flags: auto })
  const curl = await nginx(bench, model, origin)
  const torrent = await libtorrent(bench, join(model, 'model.safetensors'), origin, receivers)
  const copies = { coded: [], ours: [], torrent: [] }
  const counting = (figures, contestant) => async (out) => {
    const before = origin.sentBytes()
    const taken = await contestant(out)
    figures.push((origin.sentBytes() - before) / bytes)
    return taken
  }
  const onEach = (hosts, command) => (out) =>
    seconds(() => Promise.all(hosts.map((host, index) => run(command(host, join(out, `${index}`))))))
  const get = (host, to) => bench.peerCommand(['get', ticket, '-o', to], host)
  const getCoded = (host, to) => bench.peerCommand(['get', coding.ticket, '-o', to, ...auto], host)
  const download = (host, to) => [...host.prefix, ...curl('model.safetensors', to)]
  const contestants = {
    '8 gets at once, until the last exits': counting(copies.coded, onEach(receivers, getCoded)),
    '8 gets with --compress off': counting(copies.ours, onEach(receivers, get)),
    '8 libtorrents, until the last has synced': counting(copies.torrent, torrent),
    'one curl alone': onEach([receivers[0]], download),
  }
  const chart = { name: 'swarm', title: '512 MiB to 8 receivers, all at 200 Mbit/s', ours: /gets/ }
  const [coded, ours, theirs, alone] = await bench.takeTurns(contestants, { chart })
  bench.note('libtorrent, time over one curl', theirs / alone, 'times')
  bench.note('libtorrent, sent by the origin', median(copies.torrent), 'copies')
  bench.note('default options, sent by the origin', median(copies.coded), 'copies')
  bench.target('8 receivers at 200 Mbit/s, default options, time over one curl', coded / alone, { atMost: 0.8 })
  bench.target('the same uncoded, time over one curl', ours / alone, { atMost: 1.35 })
  bench.target('copies that the origin sends uncoded, packet headers included', median(copies.ours), { atMost: 1.25 })
}

/** The same eight receivers, each with curl. It is a benchmark of its own because one round takes three minutes. */
export async function crowd(bench) {
  const network = bench.network()
  const [origin, ...receivers] = Array.from({ length: 9 }, () => network.addHost({ mbit: 200 }))
  const curl = await nginx(bench, bench.model(512 * MIB), origin)
  const on = (hosts) => (out) =>
    seconds(() =>
      Promise.all(
        hosts.map(({ prefix }, index) => run([...prefix, ...curl('model.safetensors', join(out, `${index}`))])),
      ),
    )
  const [all] = await bench.takeTurns({ '8 curls at once': on(receivers) }, { rounds: 1 })
  bench.note('8 curls, sent by the origin', origin.sentBytes() / (512 * MIB), 'copies')
  const [alone] = await bench.takeTurns({ 'one curl alone': on([receivers[0]]) }, { rounds: 1 })
  bench.note('8 curls, time over one curl', all / alone, 'times')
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
