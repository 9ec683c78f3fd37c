import { execFileSync } from 'node:child_process'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { KUBO } from './tools.js'

/**
 * Makes a Kubo repo in `dir` that listens on loopback alone and contacts nobody. `run` returns a command's trimmed
 * output, or its bytes with `encoding: 'buffer'`; its options are those of `execFileSync`.
 */
export function initKubo(dir) {
  const env = { ...process.env, IPFS_PATH: dir, IPFS_TELEMETRY: 'off' }
  const run = (args, options) => {
    const output = execFileSync(KUBO, args, { env, encoding: 'utf8', stdio: 'pipe', maxBuffer: 2 ** 30, ...options })
    return typeof output === 'string' ? output.trim() : output
  }
  run(['init', '--profile', 'test'])

  const path = join(dir, 'config')
  const config = JSON.parse(readFileSync(path, 'utf8'))
  config.AutoConf = { ...config.AutoConf, Enabled: false }
  config.AutoTLS = { ...config.AutoTLS, Enabled: false }
  config.Bootstrap = []
  config.DNS = { ...config.DNS, Resolvers: {} }
  config.Routing = { ...config.Routing, Type: 'none', DelegatedRouters: [] }
  config.Ipns = { ...config.Ipns, DelegatedPublishers: [] }
  writeFileSync(path, JSON.stringify(config, null, 2))
  return { env, run }
}
