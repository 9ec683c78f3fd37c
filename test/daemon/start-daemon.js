import { join } from 'node:path'
import { vi } from 'vitest'
import { cli } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

export const HTTP = ['--http', '127.0.0.1:0']

/** For state that no event announces, and that can only be asked for. */
export const eventually = (check) => vi.waitFor(check, { timeout: 45_000, interval: 50 })

export async function startDaemon(home = scratch(), flags = [], options = {}) {
  const where = ['--home', home, '--socket', join(home, 'sock')]
  const child = cli(['daemon', ...where, '--json', ...flags], options)
  const command = (...args) => cli([...args, ...where, '--json'])
  const result = async (...args) => (await command(...args).succeeded()).events.at(-1)
  const text = (...args) => cli([...args, ...where]).succeeded()
  const logged = (message) => child.until(({ stderr }) => stderr.includes(`"message":"${message}"`))
  const ready = await child.event('ready')
  const get = (path, init) => fetch(`http://${ready.http}${path}`, init)
  const scrape = async () => (await get('/metrics')).text()
  return { home, child, command, result, text, logged, get, scrape, ...ready }
}

/** `{ series: value }`, without the common prefix. */
export function seriesOf(text) {
  return Object.fromEntries(
    [...text.matchAll(/^tensorswap_(\S+) (\S+)$/gm)].map(([, series, value]) => [series, Number(value)]),
  )
}

export function total(series, pattern) {
  return Object.entries(series).reduce((sum, [name, value]) => sum + (pattern.test(name) ? value : 0), 0)
}
