import { once } from 'node:events'
import { createServer } from 'node:net'
import { onTestFinished } from 'vitest'
import { Child } from './child.js'
import { scratch } from './scratch.js'
import { ETCD } from './tools.js'

async function freeUrls(count) {
  const servers = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'))
  await Promise.all(servers.map((server) => once(server, 'listening')))
  const urls = servers.map((server) => `http://127.0.0.1:${server.address().port}`)
  await Promise.all(servers.map((server) => once(server.close(), 'close')))
  return urls
}

/** Real etcd servers on loopback, which stop with the test. `restart` brings one back on its data and ports. */
export async function startEtcdCluster(size, moreFlags = {}, host = undefined) {
  const urls = await freeUrls(2 * size)
  if (host) urls[0] = `http://${host.address}:2379`
  const peerUrls = urls.splice(size)
  if (moreFlags['cert-file']) for (const at of urls.keys()) urls[at] = urls[at].replace('http:', 'https:')
  const start = async (url, index) => {
    const flags = {
      name: `etcd${index}`,
      'data-dir': scratch(),
      'listen-client-urls': url,
      'advertise-client-urls': url,
      'listen-peer-urls': peerUrls[index],
      'initial-advertise-peer-urls': peerUrls[index],
      'initial-cluster': peerUrls.map((peerUrl, other) => `etcd${other}=${peerUrl}`).join(),
      'heartbeat-interval': 50,
      'election-timeout': 500,
      'bcrypt-cost': 4,
      ...moreFlags,
    }
    const server = {
      url,
      async restart() {
        await server.child?.kill()
        server.child = new Child([
          ...(host?.prefix ?? []),
          ETCD,
          ...Object.entries(flags).map(([name, value]) => `--${name}=${value}`),
        ])
        await server.child.until(({ stderr }) =>
          /serving (insecure client requests|client requests on|client traffic (in)?securely)/.test(stderr),
        )
      },
    }
    onTestFinished(() => server.child.kill())
    await server.restart()
    return server
  }
  return Promise.all(urls.map(start))
}

/** One server: `{ url, child, restart }`. It may run on a host of a `TestNetwork`. */
export async function startEtcd(flags, host) {
  return (await startEtcdCluster(1, flags, host))[0]
}
