import { execFileSync } from 'node:child_process'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { onTestFinished } from 'vitest'
import { Child } from './child.js'
import { scratch } from './scratch.js'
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
  // Otherwise each block is synced to the disk on its own.
  for (const mount of config.Datastore.Spec.mounts) if (mount.type === 'flatfs') mount.sync = false
  writeFileSync(path, JSON.stringify(config, null, 2))
  return { env, run }
}

/** A daemon on such a repo, which is killed with the test. Its `run` does not block, so peers in this process go on. */
export async function startKubo() {
  const { env } = initKubo(scratch())
  const daemon = new Child([KUBO, 'daemon'], { env })
  onTestFinished(() => daemon.kill())
  await daemon.until(({ stdout }) => stdout.includes('Daemon is ready'))
  const run = async (args) => (await new Child([KUBO, ...args], { env }).succeeded()).stdout.trim()
  const { ID, Addresses } = JSON.parse(await run(['id']))
  return {
    daemon,
    run,
    id: ID,
    address: Addresses.find((address) => /^\/ip4\/127\.0\.0\.1\/tcp\/\d+\/p2p\//.test(address)),
  }
}
