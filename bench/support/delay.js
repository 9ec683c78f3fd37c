import { execFileSync, spawn } from 'node:child_process'
import { once } from 'node:events'
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { run } from './bench.js'

/**
 * Delays both directions of a host's link, by passing it through wirefilter, since not every kernel has netem.
 * It also drops `lossPercent` of the packets in each direction. Resolves to the round trip that ping then measures from `other`.
 */
export async function delay(bench, network, host, other, oneWayMs, lossPercent = 0) {
  const [namespace, hub] = [network.bridge, join(bench.folder(), 'hub')]
  const steps = [
    'tuntap add near mode tap',
    'tuntap add far mode tap',
    'link add br1 up type bridge',
    `link set v${host.address.split('.').at(-1)} master br1`,
    'link set near up txqueuelen 10000 master br1',
    'link set far up txqueuelen 10000 master br0',
  ]
  execFileSync('ip', ['-n', namespace, '-batch', '-'], { input: steps.join('\n') })
  // Both programs end with their standard input, so it is held open.
  const start = (...command) => {
    const child = spawn('ip', ['netns', 'exec', namespace, ...command], { stdio: ['pipe', 'ignore', 'ignore'] })
    const ended = once(child, 'close')
    bench.defer(() => child.kill() && ended)
  }
  start('vde_switch', '--hub', '--tap', 'near', '--sock', hub)
  for (let tries = 0; tries < 100 && !existsSync(join(hub, 'ctl')); tries++) await sleep(50)
  start(
    'wirefilter',
    '-v',
    `${hub}:tap://far`,
    '-d',
    `${oneWayMs}`,
    ...(lossPercent > 0 ? ['-l', `${lossPercent}`] : []),
  )
  const ping = (...flags) => run([...other.prefix, 'ping', '-q', '-i', '0.2', ...flags, host.address])
  await ping('-c', '1', '-w', '10')
  return Number(/= [\d.]+\/([\d.]+)/.exec((await ping('-c', '5')).stdout)[1])
}
