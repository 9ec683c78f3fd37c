// Runs what deploy/ would start: the unit's command, the image's, and the chart's pods.
import { chownSync, mkdirSync, readdirSync, readFileSync, symlinkSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, it, onTestFinished } from 'vitest'
import { DEFAULT_LANE_PORT, DEFAULT_PORT } from '../../dist/host/names.js'
import { writeKeyFile } from '../../dist/store/home/key-file.js'
import { eventually } from '../daemon/start-daemon.js'
import { render } from '../deploy/chart.js'
import { buildImage, checkoutImage, mount, ROOT } from '../deploy/image.js'
import { ClusterNode, startContainer } from '../deploy/node.js'
import { Child, TENSORSWAP } from '../support/child.js'
import { IS_LONG } from '../support/long.js'
import { TestNetwork } from '../support/network.js'
import { scratch } from '../support/scratch.js'

const TOKEN = 'hf_madeUp'
const CONFIG = '{"model_type":"gated"}'

function newNetwork() {
  const network = new TestNetwork()
  onTestFinished(() => network.close())
  return network
}

it('has a unit that systemd accepts, whose command starts, answers and stops', async () => {
  const path = join(ROOT, 'deploy/tensorswap.service')
  const verified = await new Child(['systemd-analyze', 'verify', '--man=no', path]).ended
  expect([verified.status, verified.stderr]).toEqual([0, expect.not.stringContaining('tensorswap.service')])

  // Only the folders and the addresses are changed.
  const root = scratch()
  mkdirSync(join(root, 'bin'))
  symlinkSync(TENSORSWAP[1], join(root, 'bin/tensorswap'))
  await writeKeyFile(join(root, 'team.key'))
  const local = (word) => word.replace(/^\/(run|var)\//, `${root}$&`).replace(/^[\d.]+:7449$/, '127.0.0.1:0')
  const settings = (name) => readFileSync(path, 'utf8').match(new RegExp(`(?<=^${name}=).*`, 'gm'))
  const env = {
    PATH: `${root}/bin:${dirname(process.execPath)}:${process.env.PATH}`,
    TENSORSWAP_LISTEN: '127.0.0.1:0',
    TENSORSWAP_LANE_PORT: '0',
    ...Object.fromEntries(settings('Environment').map((variable) => variable.split('=').map(local))),
  }
  const command = settings('ExecStart')[0].replace(/\$\{CREDENTIALS_DIRECTORY\}/, root)
  const daemon = new Child([...command.split(' '), '--json'], { env })
  onTestFinished(() => daemon.kill())
  const { http } = await daemon.event('ready')
  expect((await fetch(`http://${http}/readyz`)).status).toBe(200)
  expect((await new Child(['tensorswap', 'peers', '--json'], { env }).event('peers')).team).toBe(true)
  expect((await daemon.kill('SIGTERM')).status).toBe(0)
})

/** Starts the image as `docker run` would with no arguments. */
async function expectHealthyByDefault(image, mounts) {
  const host = newNetwork().addHost()
  expect((await startContainer(host, image, { command: image.healthCheck, mounts }).child.ended).status).toBe(1)
  const container = startContainer(host, image, { command: [...image.entrypoint, ...image.command], mounts })
  await container.ready()
  await container.exec(...image.healthCheck).succeeded()
  expect(image.ports).toEqual([DEFAULT_PORT, DEFAULT_LANE_PORT])
  return container
}

/** A Hub whose one repo is gated. It answers 503 until it has had a request for /open. */
async function startGatedHub(host) {
  const program = `
    import { startStandInHub } from ${JSON.stringify(join(ROOT, 'test/support/stand-in-hub.js'))}
    let isOpen = false
    function intercept({ url, headers }, response) {
      if (url === '/open') isOpen = true
      if (!isOpen) return response.writeHead(503).end()
      if (headers.authorization !== 'Bearer ${TOKEN}') return response.writeHead(401, { 'x-error-code': 'GatedRepo' }).end()
    }
    const files = { 'config.json': '${CONFIG}', 'pytorch_model.bin': 'weights' }
    console.log((await startStandInHub(files, { host: '${host.address}', redirects: false, intercept })).url)`
  const hub = new Child([...host.prefix, process.execPath, '--input-type=module', '-e', program])
  onTestFinished(() => hub.kill())
  return hub.until(({ stdout }) => stdout.trim())
}

/** Two nodes run the chart's pods as they are rendered. Only the Hub's address is added, through the values. */
async function expectWorkingPods(image) {
  const network = newNetwork()
  const [outside, ...hosts] = [network.addHost(), network.addHost(), network.addHost()]
  const curl = async (...words) => (await new Child([...outside.prefix, 'curl', '-s', ...words]).succeeded()).stdout
  const hubUrl = await startGatedHub(outside)
  const values = {
    team: { adds: true },
    hubTokenSecret: 'hub',
    hubPrivate: ['org/*'],
    env: [{ name: 'HF_ENDPOINT', value: hubUrl }],
  }
  const [plain, holding] = await Promise.all([
    render(values),
    render({ ...values, hold: ['hf://org/model'], ownHubCache: true }),
  ])
  const podOf = (objects) => objects['DaemonSet/tensorswap'].spec.template.spec
  const key = Buffer.from(plain['Secret/tensorswap-team'].data['team.key'], 'base64')
  const cluster = {
    secrets: { 'tensorswap-team': { 'team.key': key }, hub: { token: TOKEN } },
    dns: { [plain['Service/tensorswap-peers'].metadata.name]: hosts.map(({ address }) => address) },
  }
  const nodes = hosts.map((host, index) => new ClusterNode(`node-${index}`, host, image, cluster))
  const [first, second] = await Promise.all([nodes[0].startPod(podOf(plain)), nodes[1].startPod(podOf(holding))])

  const [{ ports, startupProbe, livenessProbe, readinessProbe }] = podOf(holding).containers
  const probe = ({ address }, { httpGet }) => {
    const { containerPort } = ports.find(({ name }) => name === httpGet.port)
    return curl('-o', '/dev/null', '-w', '%{http_code}', `http://${address}:${containerPort}${httpGet.path}`)
  }
  const probesOf = async (host) =>
    (await Promise.all([startupProbe, livenessProbe, readinessProbe].map((each) => probe(host, each)))).map(Number)
  expect(await probesOf(hosts[0])).toEqual([200, 200, 200])
  expect(await probesOf(hosts[1])).toEqual([200, 200, 503])
  await curl(`${hubUrl}/open`)
  await eventually(async () => expect(await probesOf(hosts[1]), second.child.stderr).toEqual([200, 200, 200]))
  expect(readdirSync(nodes[1].path('/srv/tensorswap/hub'))).toContain('models--org--model')

  const [{ port }] = plain['Service/tensorswap-mirror'].spec.ports
  const file = `http://${hosts[0].address}:${port}/org/model/resolve/main/config.json`
  expect(await curl('-H', `Host: tensorswap-mirror.default:${port}`, file)).toBe(`${CONFIG}\n`)
  await eventually(async () => {
    const { stdout } = await first.exec('tensorswap', 'status', '--team').succeeded()
    for (const { name } of nodes) expect(stdout).toContain(name)
  })
  await first.exec('tensorswap', 'add', 'hf://org/model', '--team').succeeded()
  for (const pod of [first, second]) expect((await pod.stop()).status).toBe(0)

  const peerIdOf = ({ child }) => /"peerId":"(\w+)"/.exec(child.stderr)[1]
  expect(peerIdOf(await nodes[1].startPod(podOf(holding)))).toBe(peerIdOf(second))
}

it('has an image whose health check passes while its default command runs', async () => {
  const mounts = ['/var/lib/tensorswap', '/run/tensorswap'].flatMap((path) => {
    const dir = scratch()
    chownSync(dir, 1000, 1000)
    return mount('bind', dir, path)
  })
  await expectHealthyByDefault(checkoutImage(), mounts)
})

it('has a chart whose pods meet, wait for what they hold, and serve the mirror', () =>
  expectWorkingPods(checkoutImage()))

it.runIf(IS_LONG)(
  'builds the image in a clean root, where it runs by itself and in pods',
  async () => {
    const image = await buildImage()
    const container = await expectHealthyByDefault(image)
    expect((await container.exec('tensorswap', 'doctor').ended).stdout).toMatch(/^ok +addon +loaded/m)
    expect((await container.stop()).status).toBe(0)
    await expectWorkingPods(image)
  },
  1_200_000,
)
