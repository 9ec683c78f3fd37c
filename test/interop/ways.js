import { execFileSync } from 'node:child_process'
import { expect, onTestFinished } from 'vitest'
import { TestNetwork } from '../support/network.js'
import { cliGet, cliShare } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

/** Two hosts whose peers listen as they would by default: on all interfaces, at ports 7447 and 7448. */
export function twoHosts(link) {
  const network = new TestNetwork()
  onTestFinished(() => network.close())
  return [network.addHost(link), network.addHost(link)].map((host) => {
    return { ...host, env: { TENSORSWAP_LISTEN: '', TENSORSWAP_LANE_PORT: '' } }
  })
}

export const on = ({ prefix, env }, more) => ({ prefix, env: { ...env, ...more } })

/** Each gives the flags, the options of each side, and the transport that should carry the bytes. */
export const WAYS = {
  'over lanes': () => [[], {}, {}, 'lane'],
  'with --no-lanes': () => [['--no-lanes'], {}, {}, 'stream'],
  'with TENSORSWAP_NATIVE=0': () => [
    [],
    { env: { TENSORSWAP_NATIVE: '0' } },
    { env: { TENSORSWAP_NATIVE: '0' } },
    'lane',
  ],
  'with the lane port blocked at both ends': () => {
    const hosts = twoHosts()
    for (const host of hosts) host.block(7448)
    return [[], ...hosts.map((host) => on(host)), 'stream']
  },
}

export async function expectExactCopy(source, way) {
  const [flags, sharerOptions, getterOptions, transport] = WAYS[way]()
  const [{ ticket, root }, out] = [await cliShare(source, flags, sharerOptions), scratch()]
  const done = await cliGet(ticket, out, flags, getterOptions)
  expect(done).toMatchObject({ root, transport })
  expect(done.stderr.match(/no lane to/g)?.length).toBe(way.includes('blocked') ? 1 : undefined)
  execFileSync('diff', ['-r', '-x', '.tensorswap', source, out])
  expect((await cliShare(out, flags, getterOptions)).root).toBe(root)
}
