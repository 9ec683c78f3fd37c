// The Hub mirror: beside nginx when it is warm, under a crowd, and on three machines at once when it is cold.
import { execFileSync } from 'node:child_process'
import { readFileSync, writeFileSync } from 'node:fs'
import { userInfo } from 'node:os'
import { dirname, join } from 'node:path'
import { TENSORSWAP } from '../test/support/child.js'
import { filesIn, REPO, startStandInHub } from '../test/support/stand-in-hub.js'
import { PYTHON } from '../test/support/tools.js'
import { GIB, MIB, median, run, seconds } from './support/bench.js'
import { hubOrigin, llama } from './support/origins.js'
import { freePort } from './support/peers.js'

const HF = join(dirname(PYTHON), 'hf')
const TICKS_A_SECOND = Number(execFileSync('getconf', ['CLK_TCK']))

/** The variables of a user of `endpoint` whose caches are in `dir`. */
export function userOf(endpoint, dir) {
  return {
    HF_ENDPOINT: endpoint,
    HF_HOME: join(dir, 'hf'),
    HF_HUB_CACHE: join(dir, 'hf/hub'),
    HF_HUB_OFFLINE: undefined,
    HF_HUB_ETAG_TIMEOUT: undefined,
    HF_HUB_DOWNLOAD_TIMEOUT: undefined,
    HF_HUB_DISABLE_PROGRESS_BARS: '1',
    HF_HUB_DISABLE_TELEMETRY: '1',
    HF_HUB_DISABLE_UPDATE_CHECK: '1',
    HF_TOKEN: undefined,
    TENSORSWAP_HOME: join(dir, 'home'),
  }
}

export async function startMirror(bench, env, flags, host) {
  const child = bench.start(bench.peerCommand(['daemon', '--hub', '127.0.0.1:0', ...flags], host), { env })
  const ready = await child.event('ready')
  return { child, env, ...ready, url: `http://${ready.hub}` }
}

/** Resolves to the snapshot's folder. */
async function hfDownload(url, dir, host) {
  const { stdout } = await run([...(host?.prefix ?? []), HF, 'download', REPO, '--quiet'], { env: userOf(url, dir) })
  return stdout.trim()
}

function cpuSeconds({ process: { pid } }) {
  const [user, system] = readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ')[1].split(' ').slice(11)
  return (Number(user) + Number(system)) / TICKS_A_SECOND
}

/** nginx with sendfile and no TLS, giving from static files the same answers as the mirror at `url`. */
async function nginxLike(bench, url, model) {
  const [dir, port] = [bench.folder(), await freePort()]
  const info = await (await fetch(`${url}/api/models/${REPO}`)).json()
  const tree = await (await fetch(`${url}/api/models/${REPO}/tree/main?recursive=true`)).json()
  writeFileSync(join(dir, 'info.json'), JSON.stringify(info))
  writeFileSync(join(dir, 'tree.json'), JSON.stringify(tree))
  const files = tree.map(
    ({ path, oid, lfs }) => `location = /${REPO}/resolve/${info.sha}/${path} {
      alias ${join(model.dir, path)}; add_header ETag '"${lfs?.oid ?? oid}"'; add_header X-Repo-Commit ${info.sha};
    }`,
  )
  writeFileSync(
    join(dir, 'nginx.conf'),
    `daemon off; user ${userInfo().username}; worker_processes auto; pid ${dir}/pid; error_log stderr notice; events {}
    http { access_log off; sendfile on; etag off; server {
      listen 127.0.0.1:${port}; root ${dir};
      location /api/models/${REPO} { try_files /info.json =404; }
      location /api/models/${REPO}/tree/ { try_files /tree.json =404; }
      ${files.join('\n')}
    } }`,
  )
  const server = bench.start(['nginx', '-e', 'stderr', '-p', dir, '-c', join(dir, 'nginx.conf')])
  await server.until(({ stderr }) => stderr.includes('start worker process '))
  return `http://127.0.0.1:${port}`
}

export async function warm(bench, modelBytes = GIB) {
  const model = llama(bench, modelBytes)
  const hub = await startStandInHub(filesIn(model.dir))
  bench.defer(hub.close)
  const pulled = await startMirror(bench, userOf(hub.url, bench.folder()), ['--hub-pull'])
  await hfDownload(pulled.url, bench.folder())
  const added = await startMirror(bench, userOf(hub.url, bench.folder()), [])
  await run([...TENSORSWAP, 'add', `hf://${REPO}`, '--include', '*'], { env: added.env })
  const coldBytes = hub.counts.payloadBytes

  const cpu = []
  const from = (url, daemon) => async (out) => {
    const before = daemon && cpuSeconds(daemon)
    let snapshot
    const taken = await seconds(async () => {
      snapshot = await hfDownload(url, out)
    })
    if (daemon) cpu.push((cpuSeconds(daemon) - before) / (model.bytes / GIB))
    model.check(snapshot)
    return taken
  }
  const [nginx, ofPulled, ofAdded] = await bench.takeTurns({
    'hf download from nginx': from(await nginxLike(bench, added.url, model)),
    'hf download from the mirror, pulled': from(pulled.url, pulled.child),
    'hf download from the mirror, added': from(added.url, added.child),
  })
  if (hub.counts.payloadBytes !== coldBytes) throw new Error('a mirror was not warm, since it went back to the Hub')
  bench.note("the mirror's CPU time", median(cpu), 's/GiB')
  bench.target("a pulled model, time over nginx's", ofPulled / nginx, { atMost: 1.2 })
  bench.target("an added model, time over nginx's", ofAdded / nginx, { atMost: 1.2 })
}

export async function fleet(bench, modelBytes = 256 * MIB) {
  const network = bench.network()
  const origin = network.addHost({ mbit: 400 })
  const hosts = Array.from({ length: 3 }, () => network.addHost({ mbit: 1000 }))
  const model = llama(bench, modelBytes)
  const hub = await hubOrigin(bench, model, origin)
  const copies = []
  const coldMirrors = async (out) => {
    const key = join(out, 'team.key')
    await run([...TENSORSWAP, 'keygen', '-o', key])
    const mirrors = []
    for (const [index, host] of hosts.entries()) {
      const peers = mirrors.slice(0, 1).flatMap(({ addrs }) => ['--peer', addrs[0]])
      const flags = ['--hub-pull', '--secret-file', key, ...peers]
      mirrors.push(await startMirror(bench, hub.envOf(join(out, `daemon-${index}`)), flags, host))
    }
    const before = origin.sentBytes()
    let snapshots
    const taken = await seconds(async () => {
      const download = ({ url }, index) => hfDownload(url, join(out, `client-${index}`), hosts[index])
      snapshots = await Promise.all(mirrors.map(download))
    })
    // This counts packet headers too.
    copies.push((origin.sentBytes() - before) / model.bytes)
    await Promise.all(mirrors.map(({ child }) => child.kill('SIGTERM')))
    for (const snapshot of snapshots) model.check(snapshot)
    return taken
  }
  await bench.takeTurns({ 'hf download on 3 machines, until the last ends': coldMirrors })
  bench.target('3 cold mirrors behind 400 Mbit/s, most copies that the Hub sends', Math.max(...copies), { atMost: 1.1 })
}
