// Daemons that pull for the real `hf download`. test/origin/fetch-pulls.test.js has the cases that need no process.
import { readdirSync, readlinkSync, statSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, it, onTestFinished } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { hubVariables, NAME, REPO, startHub } from '../origin/stand-in.js'
import { bytesUnder, digestOf } from '../origin/start-puller.js'
import { Child } from '../support/child.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

const SHARDS = ['model-00001-of-00002.safetensors', 'model-00002-of-00002.safetensors']
const FILES = {
  'config.json': '{}',
  'tokenizer.json': seededBytes(MIB, 'tokenizer'),
  [SHARDS[0]]: tensorFile({ a: 24 * MIB }),
  [SHARDS[1]]: tensorFile({ b: 16 * MIB + 5 }),
  'other.bin': seededBytes(8 * MIB, 'other'),
}
const TOTAL_BYTES = Object.values(FILES).reduce((sum, { length }) => sum + length, 0)
const PULLING = ['--hub', '127.0.0.1:0', '--hub-pull']

async function startMirror(hub, flags = [], { home = scratch(), env = hubVariables(hub.url) } = {}) {
  const daemon = await startDaemon(home, [...PULLING, ...flags], { env })
  const request = (path) => fetch(`http://${daemon.hub}/${REPO}/resolve/main/${path}`)
  const digest = async (path) => digestOf(Buffer.from(await (await request(path)).arrayBuffer()))
  const models = async () => (await daemon.result('status')).models
  return { ...daemon, env, request, digest, models }
}

async function startTeam(hub) {
  const team = ['--secret-file', teamKey()]
  const first = await startMirror(hub, team)
  const others = await Promise.all([1, 2].map(() => startMirror(hub, [...team, '--peer', first.addrs[0]])))
  return [first, ...others]
}

/** Gives the snapshot's folder. */
async function hfDownload(mirror, hub, env = hubVariables(hub.url)) {
  const quiet = { HF_HUB_DISABLE_PROGRESS_BARS: '1', HF_HUB_DISABLE_TELEMETRY: '1', HF_HUB_DISABLE_UPDATE_CHECK: '1' }
  const options = { env: { ...env, ...quiet, HF_ENDPOINT: `http://${mirror.hub}` } }
  const child = new Child([join(dirname(PYTHON), 'hf'), 'download', REPO], options)
  onTestFinished(() => child.kill())
  await child.succeeded()
  return join(env.HF_HUB_CACHE, 'models--org--model', 'snapshots', hub.commit)
}

it('has the Hub send one copy when the clients of three daemons ask at once', async () => {
  const hub = await startHub(FILES, undefined, { redirects: true })
  const mirrors = await startTeam(hub)
  const snapshots = await Promise.all(mirrors.map((mirror) => hfDownload(mirror, hub)))
  for (const snapshot of snapshots) expect(digestsOf(snapshot)).toEqual(digestsOf(folderOf(FILES)))
  expect(hub.counts.payloadBytes / TOTAL_BYTES).toBeLessThan(1.1)
})

it.runIf(IS_LONG)('has the Hub send one copy when they ask at different times, and for different files', async () => {
  const onChunk = () => new Promise((resolve) => setTimeout(resolve, 20))
  const hub = await startHub(FILES, undefined, { redirects: true, onChunk })
  const mirrors = await startTeam(hub)
  const paths = Object.keys(FILES)
  const orders = [paths.toReversed(), [SHARDS[0], ...paths], [SHARDS[1], ...paths]]
  await Promise.all(
    mirrors.map(async ({ digest }, index) => {
      await eventually(() => expect(hub.counts.payloadBytes).toBeGreaterThanOrEqual((index * TOTAL_BYTES) / 3))
      for (const path of orders[index]) expect(await digest(path)).toBe(digestOf(FILES[path]))
    }),
  )
  expect(hub.counts.payloadBytes / TOTAL_BYTES).toBeLessThan(1.1)
})

it.runIf(IS_LONG)('goes on from the Hub, in the same response, when the member that has a file is killed', async () => {
  const path = SHARDS[0]
  const hub = await startHub({ [path]: FILES[path] })
  const team = ['--secret-file', teamKey()]
  const holder = await startMirror(hub, [...team, '--max-upload', '4MiB/s'])
  await holder.digest(path)
  const mirror = await startMirror(hub, [...team, '--peer', holder.addrs[0]])
  hub.counts.payloadBytes = 0
  const digest = mirror.digest(path)
  await eventually(async () => expect((await mirror.models())[0].doneBytes).toBeGreaterThan(4 * MIB))
  await holder.child.kill()
  expect(await digest).toBe(digestOf(FILES[path]))
  expect(hub.counts.payloadBytes).toBeGreaterThan(0)
  expect(hub.counts.payloadBytes).toBeLessThan(21 * MIB)
})

it('resumes a file after kill -9, and serves it after another with the Hub down', async () => {
  const [path] = SHARDS
  const onChunk = (_, { offset }) => (offset >= 16 * MIB ? new Promise(() => {}) : undefined)
  const hub = await startHub({ [path]: FILES[path] }, undefined, { onChunk })
  const first = await startMirror(hub)
  first.digest(path).catch(() => {})
  await eventually(async () => expect((await first.models())[0].doneBytes).toBeGreaterThan(14 * MIB))
  // Only the blocks in the journal are resumed. It has 36 bytes for each, and is written a moment after them.
  const journal = readdirSync(first.home, { recursive: true }).find((name) => name.endsWith('.blocks'))
  await eventually(() => expect(statSync(join(first.home, journal)).size).toBeGreaterThan(16 * 36))
  await first.child.kill()
  Object.assign(hub, { onChunk: undefined }).counts.payloadBytes = 0

  const second = await startMirror(hub, [], first)
  expect(await second.digest(path)).toBe(digestOf(FILES[path]))
  expect(hub.counts.payloadBytes).toBeLessThan(16 * MIB)
  await second.child.kill()
  hub.close()

  const third = await startMirror(hub, [], first)
  expect(await third.digest(path)).toBe(digestOf(FILES[path]))
  expect((await third.text('status')).stdout).toContain(`${NAME}@${hub.commit}  pulled`)
})

it("with --own-hub-cache, has a model on the disk once after the node's own download, and goes on serving it", async () => {
  const hub = await startHub(FILES, undefined, { redirects: true })
  const mirror = await startMirror(hub, ['--own-hub-cache'])
  const snapshot = await hfDownload(mirror, hub, mirror.env)
  expect(digestsOf(snapshot)).toEqual(digestsOf(folderOf(FILES)))
  hub.close()
  for (const path of Object.keys(FILES)) expect(await mirror.digest(path)).toBe(digestOf(FILES[path]))
  expect(bytesUnder(mirror.env.HF_HOME) + bytesUnder(mirror.home)).toBeLessThan(TOTAL_BYTES + MIB)
  if (IS_LONG) {
    // A replaced blob takes its room for as long as the daemon has it open.
    const descriptors = `/proc/${mirror.child.process.pid}/fd`
    const opened = () => readdirSync(descriptors).map((name) => readlinkSync(join(descriptors, name)))
    await eventually(() => expect(opened().filter((path) => /blobs.*\(deleted\)/.test(path))).toEqual([]))
  }
  await mirror.result('rm', NAME)
  expect(readdirSync(mirror.env.HF_HUB_CACHE).filter((name) => name.startsWith('models--'))).toEqual([])
})

it.runIf(IS_LONG)("fails at once, and says why, if the daemon's own HF_ENDPOINT is a mirror", async () => {
  const hub = await startHub(FILES)
  const other = await startMirror(hub)
  const mirror = await startMirror({ url: `http://${other.hub}` })
  expect((await mirror.request('config.json')).ok).toBe(false)
  await mirror.child.until(({ stderr }) => stderr.includes("the daemon's own HF_ENDPOINT"))
  expect(hub.requests).toEqual([])
})
