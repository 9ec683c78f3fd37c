import { rmSync } from 'node:fs'
import { cpus } from 'node:os'
import { join } from 'node:path'
import { NODE_24 } from '../test/support/tools.js'
import { GIB, MIB, peakMib, run, seconds } from './support/bench.js'
import { delay } from './support/delay.js'
import { iperf3, kuboToKubo, libtorrent, nginx } from './support/peers.js'

const FILE = 'model.safetensors'
const OURS = /^tensorswap/
/** SHA-256 is slower there, and curl computes none. */
const IS_INTEL = /Intel/.test(cpus()[0].model)

const under = (node, command) => command.map((word) => (word === process.execPath ? (node ?? word) : word))

function getter(bench, ticket, { host, flags = [], env, node } = {}) {
  return (out) =>
    seconds(() => run(under(node, bench.peerCommand(['get', ticket, '-o', out, ...flags], host)), { env }))
}

function curler(curl, { hash, sync }) {
  return (out) =>
    seconds(async () => {
      await run(curl(FILE, join(out, FILE)))
      if (hash) await run(['openssl', 'dgst', '-sha256', join(out, FILE)])
      if (sync) await run(['sync', join(out, FILE)])
    })
}

export async function disk(bench) {
  const model = bench.model(2 * GIB)
  const { ticket } = await bench.share(model)
  const curl = await nginx(bench, model)
  const [seed, leech] = ['127.0.0.1', '127.0.0.2'].map((address) => ({ address, prefix: [] }))
  const contestants = {
    'tensorswap get': getter(bench, ticket),
    'curl, openssl dgst, sync': curler(curl, { hash: true, sync: true }),
    'curl, sync': curler(curl, { sync: true }),
    'libtorrent, 4 MiB pieces, sync': await libtorrent(bench, join(model, FILE), seed, [leech], 4 * MIB),
    'libtorrent, 16 MiB pieces, sync': await libtorrent(bench, join(model, FILE), seed, [leech], 16 * MIB),
    'Kubo to Kubo, sync': await kuboToKubo(bench, join(model, FILE)),
    'dd with fsync': (out) =>
      seconds(() => run(['dd', `if=${join(model, FILE)}`, `of=${join(out, FILE)}`, 'bs=1M', 'conv=fsync'])),
  }
  const chart = { name: 'disk', title: '2 GiB on loopback, to a synced file', ours: OURS }
  const [ours, hashed, bare, torrent4, torrent16, kubo] = await bench.takeTurns(contestants, { chart })
  bench.target('2 GiB to a synced file, time over curl with sync and no hash', ours / bare, { atMost: 0.85 })
  bench.target('2 GiB to a synced file, time over libtorrent', ours / Math.min(torrent4, torrent16), { atMost: 1 })
  bench.target('2 GiB to a synced file, time over curl with hash and sync', ours / hashed, { atMost: 0.9 })
  bench.target('2 GiB to a synced file, speed over Kubo', kubo / ours, { atLeast: 3 })
}

export async function tmpfs(bench) {
  const model = bench.model(2 * GIB)
  bench.needSpace('/dev/shm', 2 * GIB)
  const { ticket } = await bench.share(model)
  const curl = await nginx(bench, model)
  const contestants = {
    'tensorswap get': getter(bench, ticket),
    'curl, openssl dgst': curler(curl, { hash: true }),
    curl: curler(curl, {}),
    'tensorswap get, on Node 24': getter(bench, ticket, { node: NODE_24 }),
    'tensorswap get, without the addon': getter(bench, ticket, { env: { TENSORSWAP_NATIVE: '0' } }),
    'tensorswap get --no-lanes': getter(bench, ticket, { flags: ['--no-lanes'] }),
  }
  const chart = { name: 'tmpfs', title: '2 GiB on loopback, to tmpfs', ours: OURS }
  const [ours, hashed, bare] = await bench.takeTurns(contestants, { under: '/dev/shm', chart })
  bench.target('2 GiB to tmpfs, time over curl with no hash', ours / bare, { atMost: IS_INTEL ? 1 : 0.85 })
  bench.target('2 GiB to tmpfs, time over curl with hash', ours / hashed, { atMost: 0.8 })
}

async function shareOfLine(bench, from, to, modelBytes, iperf3Length) {
  const { ticket, bytes } = await bench.share(bench.model(modelBytes), { host: from })
  const get = getter(bench, ticket, { host: to })
  const wire = await iperf3(bench, from, to, iperf3Length)
  const contestants = {
    'tensorswap get': async (out) => (8 * bytes) / (await get(out)) / 1e6,
    iperf3: async () => (8 * (await wire())) / 1e6,
  }
  const [ours, line] = await bench.takeTurns(contestants, { unit: 'Mbit/s' })
  return ours / line
}

export async function link(bench) {
  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 1000 }), network.addHost({ mbit: 1000 })]
  bench.target("1 GiB at 1 Gbit/s, share of iperf3's rate", await shareOfLine(bench, from, to, GIB), { atLeast: 0.88 })
}

/** iperf3 sends as many bytes, since over a few seconds its slow start would flatter us. */
export async function far(bench) {
  const network = bench.network()
  const [from, to] = [network.addHost({ mbit: 200 }), network.addHost({ mbit: 200 })]
  bench.note('round trip', await delay(bench, network, to, from, 25), 'ms')
  const share = await shareOfLine(bench, from, to, 512 * MIB, ['-n', '512M'])
  bench.target("512 MiB at 200 Mbit/s and 50 ms, share of iperf3's rate", share, { atLeast: 0.85 })
}

export async function share(bench) {
  const model = bench.model(2 * GIB)
  const untilTicket = async (home) => {
    let sharing
    const taken = await seconds(async () => {
      sharing = await bench.share(model, { home })
    })
    await sharing.child.kill('SIGTERM')
    return taken
  }
  const warmHome = bench.folder()
  await untilTicket(warmHome)
  const [first, openssl, second] = await bench.takeTurns({
    'first share': untilTicket,
    'openssl dgst': () => seconds(() => run(['openssl', 'dgst', '-sha256', join(model, FILE)])),
    'second share': () => untilTicket(warmHome),
  })
  bench.target('first share of 2 GiB, time over openssl dgst', first / openssl, { atMost: 1 })
  bench.target('second share, seconds', second, { atMost: 1.5 })
}

export async function memory(bench) {
  for (const gib of [2, 20]) {
    const dir = bench.folder()
    bench.needSpace(dir, (2 * gib + 1) * GIB)
    const { ticket, child } = await bench.share(bench.model(gib * GIB, { under: dir }))
    const get = bench.peerCommand(['get', ticket, '-o', join(dir, 'out')])
    const { stderr, events } = await run(['/usr/bin/time', '-f', '%M', ...get])
    bench.note(`get of ${gib} GiB`, events.at(-1).seconds, 's')
    bench.target(`${gib} GiB, the sharer's peak resident MiB`, peakMib(child), { atMost: 200 })
    bench.target(`${gib} GiB, the fetcher's peak resident MiB`, Number(stderr.trim().split('\n').at(-1)) / 1024, {
      atMost: 200,
    })
    await child.kill('SIGTERM')
    rmSync(dir, { recursive: true })
  }
}
