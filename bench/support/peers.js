// The programs that TensorSwap is measured beside.
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { rmSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { userInfo } from 'node:os'
import { basename, dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { initKubo } from '../../test/support/kubo.js'
import { ETCD, KUBO } from '../../test/support/tools.js'
import { run, seconds } from './bench.js'

/** Debian's python3-libtorrent is seen only by Debian's own Python. */
const TORRENT = ['/usr/bin/python3', fileURLToPath(new URL('torrent.py', import.meta.url))]

export async function freePort() {
  const server = createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  const { port } = server.address()
  await once(server.close(), 'close')
  return port
}

/**
 * Serves a folder over TLS 1.3 with the cipher that lanes use. Returns a function that gives curl's command, and has the
 * server's `url` and the path of its `certificate`.
 */
export async function nginx(bench, root, host) {
  const dir = bench.folder()
  const [address, port] = [host?.address ?? '127.0.0.1', await freePort()]
  const certificate = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -addext subjectAltName=IP:${address}`
  execFileSync('openssl', [...certificate.split(' '), '-keyout', 'key.pem', '-out', 'cert.pem'], {
    cwd: dir,
    stdio: 'ignore',
  })
  writeFileSync(
    join(dir, 'nginx.conf'),
    `daemon off; user ${userInfo().username}; worker_processes auto; pid ${dir}/pid; error_log stderr notice; events {}
    http { access_log off; sendfile on; server {
      listen ${address}:${port} ssl; root ${root};
      ssl_certificate ${dir}/cert.pem; ssl_certificate_key ${dir}/key.pem;
      ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
    } }`,
  )
  const server = bench.start([
    ...(host?.prefix ?? []),
    'nginx',
    '-e',
    'stderr',
    '-p',
    dir,
    '-c',
    join(dir, 'nginx.conf'),
  ])
  await server.until(({ stderr }) => stderr.includes('start worker process '))
  const [url, trusted] = [`https://${address}:${port}`, join(dir, 'cert.pem')]
  const curl = (name, to) => ['curl', '-sSf', '--noproxy', '*', '--cacert', trusted, '-o', to, `${url}/${name}`]
  return Object.assign(curl, { url, certificate: trusted })
}

/** Resolves to its URL. */
export async function etcd(bench) {
  const [client, peer] = [`http://127.0.0.1:${await freePort()}`, `http://127.0.0.1:${await freePort()}`]
  const urls = ['--listen-client-urls', client, '--advertise-client-urls', client, '--listen-peer-urls', peer]
  bench.start([ETCD, '--data-dir', join(bench.folder(), 'etcd'), ...urls])
  return client
}

async function startKubo(bench, dir) {
  const kubo = initKubo(dir)
  const daemon = bench.start([KUBO, 'daemon'], { env: kubo.env })
  await daemon.until(({ stdout }) => stdout.includes('Daemon is ready'))
  return { ...kubo, daemon }
}

/** Adds a file to a Kubo in 1 MiB raw blocks. Returns a contestant that gets it into a new Kubo, already connected. */
export async function kuboToKubo(bench, file) {
  const origin = await startKubo(bench, join(bench.folder(), 'repo'))
  const cid = origin.run(['add', '-Q', '--cid-version', '1', '--raw-leaves', '--chunker', 'size-1048576', file])
  const [address] = JSON.parse(origin.run(['id'])).Addresses
  return async (out) => {
    const repo = join(bench.folder(), 'repo')
    const receiver = await startKubo(bench, repo)
    receiver.run(['swarm', 'connect', address])
    const taken = await seconds(async () => {
      await run([KUBO, 'get', '--progress=false', '-o', join(out, 'file'), cid], { env: receiver.env })
      await run(['sync', join(out, 'file')])
    })
    await receiver.daemon.kill('SIGTERM')
    rmSync(repo, { recursive: true })
    return taken
  }
}

/** Seeds a file with libtorrent. Returns a contestant in which every receiver gets it, each knowing all the others. */
export async function libtorrent(bench, file, origin, receivers, pieceBytes = 2 ** 20) {
  const torrent = join(bench.folder(), 'model.torrent')
  await run([...TORRENT, 'make', file, torrent, pieceBytes])
  const start = (role, host, dir, peers) =>
    bench.start([...host.prefix, ...TORRENT, role, torrent, dir, host.address, ...peers.map(({ address }) => address)])
  return async (out) => {
    // A new seed each time, since the last would remember these addresses as peers that have everything.
    const seed = start('seed', origin, dirname(file), [])
    await seed.event('done')
    const dirs = receivers.map((_, index) => join(out, `${index}`))
    const gets = receivers.map((host, index) =>
      start('get', host, dirs[index], [origin, ...receivers.filter((other) => other !== host)]),
    )
    const taken = await seconds(() => Promise.all(gets.map((get) => get.event('done'))))
    await Promise.all([seed, ...gets].map((peer) => peer.kill('SIGTERM')))
    for (const dir of dirs) await run(['cmp', file, join(dir, basename(file))])
    return taken
  }
}

/** Returns a function that measures the bytes a second that iperf3 moves from one host to another. */
export async function iperf3(bench, from, to, length = ['-t', '5']) {
  const server = bench.start([...from.prefix, 'iperf3', '-s', '-B', from.address, '--forceflush'])
  await server.until(({ stdout }) => stdout.includes('listening'))
  return async () => {
    const { stdout } = await run([...to.prefix, 'iperf3', '-c', from.address, '-R', ...length, '-J'])
    return JSON.parse(stdout.replaceAll('\n', ' ')).end.sum_received.bits_per_second / 8
  }
}
