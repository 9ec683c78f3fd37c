// Runs the command lines in deploy/ against the real daemon. Only the folders and the addresses are changed.
import { mkdirSync, readFileSync, symlinkSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it, onTestFinished } from 'vitest'
import { DEFAULT_LANE_PORT, DEFAULT_PORT } from '../../dist/host/names.js'
import { writeKeyFile } from '../../dist/store/home/key-file.js'
import { eventually } from '../daemon/start-daemon.js'
import { Child, TENSORSWAP } from '../support/child.js'
import { scratch } from '../support/scratch.js'

const pathOf = (name) => fileURLToPath(new URL(`../../deploy/${name}`, import.meta.url))
const [UNIT, DOCKERFILE, KUBERNETES] = ['tensorswap.service', 'Dockerfile', 'kubernetes.yaml'].map((name) =>
  readFileSync(pathOf(name), 'utf8'),
)
const all = (text, pattern) => [...text.matchAll(pattern)].map(([, found]) => found)
const listAfter = (text, word) => JSON.parse(`[${new RegExp(`${word}\\s+\\[([^\\]]*?),?\\s*\\]`).exec(text)[1]}]`)
const ENTRYPOINT = listAfter(DOCKERFILE, 'ENTRYPOINT')
const IMAGE_ENV = all(DOCKERFILE, /^ENV (.*)$/gm)

/** A folder that stands for a machine's root, with `tensorswap` on the PATH. Returns a function that runs commands. */
function machine(variables, keyFile) {
  const root = scratch()
  for (const folder of ['bin', 'etc/tensorswap']) mkdirSync(join(root, folder), { recursive: true })
  symlinkSync(TENSORSWAP[1], join(root, 'bin/tensorswap'))
  if (keyFile) symlinkSync(keyFile, join(root, 'etc/tensorswap/team.key'))
  const local = (word) => word.replace(/^\/(etc|run|var)\//, `${root}$&`).replace(/^[\d.]+:7449$/, '127.0.0.1:0')
  const env = {
    PATH: `${root}/bin:${dirname(process.execPath)}:${process.env.PATH}`,
    TENSORSWAP_LISTEN: '127.0.0.1:0',
    TENSORSWAP_LANE_PORT: '0',
    ...Object.fromEntries(variables.map((variable) => variable.split('=').map(local))),
  }
  return (words) => {
    const child = new Child([...words.map(local), '--json'], { env })
    onTestFinished(() => child.kill())
    return child
  }
}

async function newKey() {
  const path = join(scratch(), 'key')
  await writeKeyFile(path)
  return path
}

it('has a unit that systemd accepts, whose command starts, answers and stops', async () => {
  const verified = await new Child(['systemd-analyze', 'verify', '--man=no', pathOf('tensorswap.service')]).ended
  expect([verified.status, verified.stderr]).toEqual([0, expect.not.stringContaining('tensorswap.service')])
  const run = machine(all(UNIT, /^Environment=(.*)$/gm), await newKey())
  const [command] = all(UNIT, /^ExecStart=(.*)$/gm)
  const daemon = run(command.replace(/\$\{CREDENTIALS_DIRECTORY\}/, '/etc/tensorswap').split(' '))
  const { http } = await daemon.event('ready')
  expect((await fetch(`http://${http}/readyz`)).status).toBe(200)
  expect((await run(['tensorswap', 'peers']).event('peers')).team).toBe(true)
  expect((await daemon.kill('SIGTERM')).status).toBe(0)
})

it('has an image whose health check passes while its default command runs', async () => {
  const run = machine(IMAGE_ENV)
  const health = async () => (await run(listAfter(DOCKERFILE, 'HEALTHCHECK .* CMD')).ended).status
  expect(await health()).toBe(1)
  await run([...ENTRYPOINT, ...listAfter(DOCKERFILE, '\nCMD')]).event('ready')
  expect(await health()).toBe(0)
  expect(DOCKERFILE).toContain(`EXPOSE ${DEFAULT_PORT} ${DEFAULT_LANE_PORT}`)
})

it("has a DaemonSet whose pods answer their probes and meet through the Service's name", async () => {
  const args = listAfter(KUBERNETES, 'args:')
  const [service] = all(KUBERNETES, /^ {2}name: (.*)$/gm)
  expect(all(KUBERNETES, /hostname: (.*)$/gm)).toEqual([expect.not.stringMatching(`^${service}$`)])
  const [httpPort] = all(KUBERNETES, /name: http, containerPort: (\d+)/g)
  expect(args).toEqual(expect.arrayContaining([`${service}:${DEFAULT_PORT}`, `0.0.0.0:${httpPort}`]))

  const key = await newKey()
  const startPod = async (peer) => {
    const run = machine(IMAGE_ENV, key)
    const words = [...ENTRYPOINT, ...args.map((word) => (word.startsWith(`${service}:`) ? peer : word))]
    // The first pod has nobody to dial.
    if (peer === undefined) words.splice(words.indexOf('--peer'), 2)
    return { run, ...(await run(words).event('ready')) }
  }
  const first = await startPod()
  const second = await startPod(`localhost:${/tcp\/(\d+)/.exec(first.addrs[0])[1]}`)
  const probes = all(KUBERNETES, /httpGet: \{ path: (\S+), port: http \}/g)
  const statuses = await Promise.all(probes.map(async (path) => (await fetch(`http://${second.http}${path}`)).status))
  expect(statuses).toEqual([200, 200, 200])
  await eventually(async () =>
    expect((await first.run(['tensorswap', 'peers']).event('peers')).summary.measured).toBe(2),
  )
})
