import { mkdirSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, it, onTestFinished } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { hubVariables, NAME, REPO, startHub } from '../origin/stand-in.js'
import { Child } from '../support/child.js'
import { digestsOf, folderOf, sha256 } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cliGet, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { PYTHON } from '../support/tools.js'

const DAY_MS = 86_400_000
const CLOCK = `--import=${new URL('./shifted-clock.js', import.meta.url)}`
const MODEL_SCRIPT = fileURLToPath(new URL('./given-name.py', import.meta.url))

/** A daemon with a mirror, which `start` starts again in the same home. */
function nodeOf(hub, key, shiftMs = 0) {
  const [home, env] = [scratch(), hubVariables(hub.url, { NODE_OPTIONS: CLOCK, CLOCK_SHIFT_MS: `${shiftMs}` })]
  const node = {
    start: async (...flags) =>
      Object.assign(node, await startDaemon(home, ['--secret-file', key, '--hub', '127.0.0.1:0', ...flags], { env })),
    config: async () => {
      const response = await fetch(`http://${node.hub}/${REPO}/resolve/main/config.json`)
      return [response.headers.get('x-repo-commit'), await response.text()]
    },
  }
  return node
}

function run(command, env) {
  const child = new Child(command, {
    env: { HF_HUB_DISABLE_PROGRESS_BARS: '1', HF_HUB_DISABLE_TELEMETRY: '1', ...env },
  })
  onTestFinished(() => child.kill())
  return child.succeeded()
}

it('gives the pinned commit on every mirror, also on one that was down, and after all have restarted', async () => {
  const [hub, key] = [await startHub({ 'config.json': 'good' }), teamKey()]
  const good = hub.commit
  const [a, b, c] = [0, -2 * DAY_MS, 2 * DAY_MS].map((shiftMs) => nodeOf(hub, key, shiftMs))
  await a.start()
  await Promise.all([a.result('add', NAME), b.start('--peer', a.addrs[0]), c.start('--peer', a.addrs[0])])
  const bad = hub.addCommit({ 'config.json': 'bad' })
  await c.result('add', NAME, '--refresh')
  await eventually(async () => expect(await b.config()).toEqual([bad, 'bad']))
  // This client has no key, and the newer commit in its cache.
  const client = { env: hubVariables(`http://${b.hub}`) }
  const fetched = async (dir = scratch()) => cliGet(NAME, dir, [], client).then(() => digestsOf(dir)['config.json'])
  expect(await fetched()).toBe(sha256('bad'))
  await c.child.kill()

  const pinned = await b.result('pin', NAME, good.slice(0, 7))
  expect(pinned).toMatchObject({ event: 'pinned', commit: good, stored: [{ id: a.peerId }], away: [{ id: c.peerId }] })
  expect(await fetched()).toBe(sha256('good'))
  // It names no peer, holds the newer commit, and is asked as soon as it listens.
  await c.start()
  for (const node of [c, a, b]) expect(await node.config()).toEqual([good, 'good'])

  await Promise.all([a, b, c].map(({ child }) => child.kill()))
  await c.start()
  await Promise.all([a, b].map((node) => node.start('--peer', c.addrs[0])))
  for (const node of [a, b, c]) expect(await node.config()).toEqual([good, 'good'])
  expect((await c.text('status')).stdout).toContain(`${NAME}@main is pinned to ${good}`)
  await a.result('unpin', NAME)
  for (const node of [a, b, c]) await eventually(async () => expect(await node.config()).toEqual([bad, 'bad']))
})

it.runIf(IS_LONG)('pulls a pinned commit that no member holds, and gives no other when it cannot', async () => {
  const hub = await startHub({ 'config.json': 'oldest' })
  const [oldest, good] = [hub.commit, hub.addCommit({ 'config.json': 'good' })]
  const bad = hub.addCommit({ 'config.json': 'bad' })
  const node = await nodeOf(hub, teamKey()).start('--hub-pull')
  expect(await node.config()).toEqual([bad, 'bad'])
  await node.result('pin', NAME, good)
  expect(await node.config()).toEqual([good, 'good'])
  await node.result('pin', NAME, oldest)
  hub.intercept = (_, response) => response.writeHead(403).end()
  expect(await node.config()).toEqual([null, expect.stringContaining('error')])
  hub.intercept = () => {}
  await node.result('unpin', NAME)
  expect(await node.config()).toEqual([bad, 'bad'])
})

it.runIf(IS_LONG)(
  'serves a model that add --as has named to hf download and transformers, across a restart',
  async () => {
    const [hub, key, dir] = [await startHub({ 'config.json': 'of the Hub' }), teamKey(), scratch()]
    const [a, b] = [nodeOf(hub, key), nodeOf(hub, key, DAY_MS)]
    const [saved] = await Promise.all([run([PYTHON, MODEL_SCRIPT, 'save', dir]), a.start()])
    mkdirSync(join(dir, 'notes'))
    writeFileSync(join(dir, 'notes', 'empty'), '')
    const { commit, ticket } = await a.result('add', dir, '--as', REPO)
    await a.child.kill()
    await a.start()
    await b.start('--peer', a.addrs[0], '--hub-pull')
    const [env, out, got] = [hubVariables(`http://${b.hub}`), scratch(), scratch()]
    const hf = (...args) => run([join(dirname(PYTHON), 'hf'), ...args], env)
    await hf('download', REPO, '--cache-dir', out)
    expect(digestsOf(join(out, 'models--org--model', 'snapshots', commit))).toEqual(digestsOf(dir))
    await hf('cache', 'verify', REPO, '--cache-dir', out, '--fail-on-missing-files')
    expect((await run([PYTHON, MODEL_SCRIPT, 'load', REPO], env)).stdout).toBe(saved.stdout)
    await cliGet(NAME, got, ['--secret-file', key, '--peer', b.addrs[0]], { env: hubVariables(hub.url) })
    expect(digestsOf(got)).toEqual(digestsOf(dir))
    expect(await b.result('add', ticket, '--as', 'org/other@v1')).toMatchObject({ name: 'hf://org/other@v1', commit })

    const later = await a.result('add', folderOf({ 'config.json': 'later' }), '--as', REPO)
    expect([await b.config(), hub.requests]).toEqual([[later.commit, 'later'], []])
    await a.result('rm', NAME)
    await eventually(async () => expect(await b.config()).toEqual([hub.commit, 'of the Hub']))
  },
)
