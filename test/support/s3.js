// SeaweedFS, a real S3 server that checks signatures. Benchmarks use this file too, so it does not import vitest.
import { randomInt } from 'node:crypto'
import { once } from 'node:events'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { Child } from './child.js'
import { S5CMD, WEED } from './tools.js'

const START_MS = 60_000
const keysOf = (name) => ({ AWS_ACCESS_KEY_ID: `${name}-key`, AWS_SECRET_ACCESS_KEY: `${name}-made-up-secret` })

/** The variables that keep AWS's libraries from this machine's own settings, and from the metadata service. */
export const WITHOUT_AWS = {
  ...Object.fromEntries(Object.keys(process.env).flatMap((name) => (/^AWS_/.test(name) ? [[name, undefined]] : []))),
  AWS_EC2_METADATA_DISABLED: 'true',
  AWS_CONFIG_FILE: '/dev/null',
  AWS_SHARED_CREDENTIALS_FILE: '/dev/null',
}

/** They lie below the range from which the system picks, since the server takes seconds to bind them all. */
async function freePorts(count) {
  const ports = new Set()
  while (ports.size < count) {
    const port = randomInt(10_000, 32_768)
    const server = createServer().listen(port, '127.0.0.1')
    try {
      await once(server, 'listening')
      await once(server.close(), 'close')
      ports.add(port)
    } catch (error) {
      if (error.code !== 'EADDRINUSE') throw error
    }
  }
  return [...ports]
}

function identities() {
  const user = (name, actions) => {
    const [accessKey, secretKey] = Object.values(keysOf(name))
    return { name, actions, credentials: [{ accessKey, secretKey }] }
  }
  const anonymous = { name: 'anonymous', actions: ['Read:public', 'List:public'] }
  return { identities: [user('admin', ['Admin', 'Read', 'List', 'Write']), user('reader', ['Read']), anonymous] }
}

/**
 * Starts a server with the bucket `models`. The caller must `stop` it. Only S3 listens on `address`, and its other ports are
 * on loopback. `prefix` is the command that enters a network namespace, as the hosts of a `TestNetwork` have it. Its
 * data goes in a new folder under `parent`.
 *
 * `env` has the AWS_* variables of a user who may do anything, and `readerEnv` those of one who may read but not list.
 * Anyone may read and list a bucket named `public`.
 */
export async function startS3({ address = '127.0.0.1', prefix = [], parent = tmpdir() } = {}) {
  const dir = mkdtempSync(join(parent, 'tensorswap-s3-'))
  writeFileSync(join(dir, 's3.json'), JSON.stringify(identities()))
  const names = ['s3', 'master', 'volume', 'filer'].flatMap((part) => [`${part}.port`, `${part}.port.grpc`])
  const ports = await freePorts(names.length)
  const flags = {
    ...Object.fromEntries(names.map((name, index) => [name, ports[index]])),
    dir,
    ip: '127.0.0.1',
    'ip.bind': '127.0.0.1',
    'master.telemetry': false,
    'master.peers': 'none',
    'master.volumeSizeLimitMB': 4096,
    'volume.max': 100,
    'volume.minFreeSpace': 0,
    'filer.localSocket': join(dir, 'filer.sock'),
    s3: true,
    's3.ip.bind': address,
    's3.port.iceberg': 0,
    's3.config': join(dir, 's3.json'),
    's3.localSocket': join(dir, 's3.sock'),
  }
  const args = Object.entries(flags).map(([name, value]) => `-${name}=${value}`)
  const child = new Child([...prefix, WEED, '-logtostderr', 'server', ...args], { cwd: dir, env: WITHOUT_AWS })
  const url = `http://${address}:${ports[0]}`
  const env = { ...WITHOUT_AWS, ...keysOf('admin'), AWS_REGION: 'us-east-1', AWS_ENDPOINT_URL: url }
  const s5cmd = (...words) => new Child([...prefix, S5CMD, '--endpoint-url', url, ...words], { env }).succeeded()
  const stop = async () => {
    await child.kill()
    rmSync(dir, { recursive: true, force: true })
    // The server makes these whatever it is told, and leaves them when it is killed.
    for (const [index, name] of names.entries())
      rmSync(`/tmp/seaweedfs-${name.split('.')[0]}-grpc-${ports[index]}.sock`, { force: true })
  }
  try {
    await child.until(({ stderr }) => /Start Seaweed S3 API Server/.test(stderr))
    for (const deadline = Date.now() + START_MS; ; await sleep(50)) {
      const failure = await s5cmd('--retry-count', '0', 'mb', 's3://models').then(() => undefined, Error)
      if (failure === undefined) break
      if (Date.now() > deadline) throw failure
    }
  } catch (error) {
    await stop()
    throw error
  }
  /**
   * Copies all under a folder to a name such as `s3://models/tiny`. Files above 50 MiB go in parts.
   * In its first 15 s, SeaweedFS may hold writes back.
   */
  const upload = (folder, name) => s5cmd('cp', `${folder}/`, `${name}/`)
  return { url, port: ports[0], env, readerEnv: { ...env, ...keysOf('reader') }, child, s5cmd, upload, stop }
}
