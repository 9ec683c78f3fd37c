import { execFileSync, spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { run } from './bench.js'

/**
 * Delays both directions of a host's link, by passing it through wirefilter, since not every kernel has netem.
 * It also drops `lossPercent` of the packets in each direction. Resolves to the round trip that ping then measures from `other`.
 */
export async function delay(bench, network, host, other, oneWayMs, lossPercent = 0) {
  const [namespace, home] = [network.bridge, bench.folder()]
  const steps = [
    'tuntap add near mode tap',
    'tuntap add far mode tap',
    'link add br1 up type bridge',
    `link set v${host.address.split('.').at(-1)} master br1`,
    'link set near up txqueuelen 10000 master br1',
    'link set far up txqueuelen 10000 master br0',
  ]
  execFileSync('ip', ['-n', namespace, '-batch', '-'], { input: steps.join('\n') })
  // wirefilter splits its two ends at the first colon, so the first is given as VDE's default network. A VDE switch in
  // its place would drop packets of its own whenever a burst comes.
  mkdirSync(join(home, '.vdeplug'))
  writeFileSync(join(home, '.vdeplug/default'), 'tap://near\n')
  const filter = ['wirefilter', '-v', ':tap://far', '-d', `${oneWayMs}`, '-l', `${lossPercent}`]
  // It ends with its standard input, so that is held open.
  const options = { stdio: ['pipe', 'ignore', 'ignore'], env: { ...process.env, HOME: home } }
  const child = spawn('ip', ['netns', 'exec', namespace, ...filter], options)
  const ended = once(child, 'close')
  bench.defer(() => child.kill() && ended)
  const ping = (...flags) => run([...other.prefix, 'ping', '-q', '-i', '0.2', ...flags, host.address])
  await ping('-c', '1', '-w', '10')
  return Number(/= [\d.]+\/([\d.]+)/.exec((await ping('-c', '5')).stdout)[1])
}
