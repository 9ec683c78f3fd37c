import { execFileSync, spawn, spawnSync } from 'node:child_process'
import { once } from 'node:events'
import { mkdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { run } from './bench.js'

const TAPS = ['near', 'far'].flatMap((tap) => [`tuntap add ${tap} mode tap`, `link set ${tap} up txqueuelen 10000`])

/** The bridge's end of a host's link. */
export const portOf = (host) => `v${host.address.split('.').at(-1)}`

function configure(program, network, steps) {
  execFileSync(program, ['-n', network.bridge, '-batch', '-'], { input: steps.join('\n') })
}

/** Joins the two taps by wirefilter, since not every kernel has netem. */
function startFilter(bench, network, oneWayMs, lossPercent) {
  const home = bench.folder()
  // wirefilter splits its two ends at the first colon, so the first is given as VDE's default network. A VDE switch in
  // its place would drop packets of its own whenever a burst comes.
  mkdirSync(join(home, '.vdeplug'))
  writeFileSync(join(home, '.vdeplug/default'), 'tap://near\n')
  const filter = ['wirefilter', '-v', ':tap://far', '-d', `${oneWayMs}`, '-l', `${lossPercent}`]
  // It ends with its standard input, so that is held open.
  const options = { stdio: ['pipe', 'ignore', 'ignore'], env: { ...process.env, HOME: home } }
  const child = spawn('ip', ['netns', 'exec', network.bridge, ...filter], options)
  const ended = once(child, 'close')
  bench.defer(() => child.kill() && ended)
  return child
}

async function roundTripMs(from, to) {
  const ping = (...flags) => run([...from.prefix, 'ping', '-q', '-i', '0.2', ...flags, to.address])
  await ping('-c', '1', '-w', '10')
  return Number(/= [\d.]+\/([\d.]+)/.exec((await ping('-c', '5')).stdout)[1])
}

/**
 * Delays both directions of a host's link, and drops `lossPercent` of the packets in each. Resolves to the round trip
 * that ping then measures from `other`.
 */
export function delay(bench, network, host, other, oneWayMs, lossPercent = 0) {
  configure('ip', network, [
    ...TAPS,
    'link add br1 up type bridge',
    `link set ${portOf(host)} master br1`,
    'link set near master br1',
    'link set far master br0',
  ])
  startFilter(bench, network, oneWayMs, lossPercent)
  return roundTripMs(other, host)
}

/**
 * The same between every two of the hosts. Their packets are steered past the bridge, so that each goes through the
 * filter once, and not once for each end, which would take twice the processor time.
 */
export function delayAll(bench, network, hosts, oneWayMs, lossPercent = 0) {
  const steer = (from, address, to) =>
    `filter add dev ${from} parent ffff: protocol ip u32 match ip dst ${address} action mirred egress redirect dev ${to}`
  configure('ip', network, TAPS)
  configure('tc', network, [
    ...['far', ...hosts.map(portOf)].map((device) => `qdisc add dev ${device} ingress`),
    ...hosts.flatMap((host) => [steer(portOf(host), '0.0.0.0/0', 'near'), steer('far', host.address, portOf(host))]),
  ])
  const { pid } = startFilter(bench, network, oneWayMs, lossPercent)
  // A real link does not slow down when its hosts are busy.
  if (spawnSync('chrt', ['--fifo', '--pid', '1', `${pid}`]).status !== 0)
    console.log('  The link has no real-time priority, so busy hosts may slow it down.')
  return roundTripMs(hosts[0], hosts[1])
}
