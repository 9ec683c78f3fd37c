import { existsSync, readdirSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, it } from 'vitest'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cli, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { eventually, HTTP, seriesOf, startDaemon } from './start-daemon.js'

const modelOf = (name) => ({ 'config.json': `"${name}"`, 'model.safetensors': tensorFile({ [name]: 2 * MIB }) })
const readiness = async (daemon) => daemon.get('/readyz').then(async (it) => `${it.status} ${await it.text()}`.trim())
const whenReady = (daemon) => eventually(async () => expect(await readiness(daemon)).toBe('200 ready'))
const modelsOf = async (daemon) => (await daemon.result('status')).models

it('is ready once its holds are there, also with their sources gone, and lets go of those that are dropped', async () => {
  const hub = await startHub(modelOf('hub'), (_, response) => response.writeHead(401).end())
  const share = await (await startPeer()).share(folderOf(modelOf('ticket')))
  const [file, env] = [join(scratch(), 'ticket'), hubVariables(hub.url)]
  writeFileSync(file, `${share.ticket}\n`)
  const flags = [...HTTP, '--max-disk', '1GiB', '--hold', NAME]
  const first = await startDaemon(scratch(), [...flags, '--hold', `@${file}`], { env })
  await first.logged('held')
  await first.child.until(({ stderr }) => stderr.includes('"level":"warning"'))
  expect([await readiness(first), seriesOf(await first.scrape()).holds_pending]).toEqual(['503 holding', 1])
  hub.intercept = undefined
  await whenReady(first)
  expect((await first.command('rm', NAME).event('error')).message).toContain(`started with --hold for ${NAME}`)
  const [cached, fetched] = (await modelsOf(first)).sort((a, b) => !a.name - !b.name)
  expect(first.child.stderr).not.toContain(share.ticket)
  await first.child.kill()

  await share.close()
  const asked = hub.counts.requests
  const second = await startDaemon(first.home, flags, { env })
  await whenReady(second)
  await second.logged('removed')
  expect(await second.result('status')).toMatchObject({ models: [{ root: cached.root }], holds: [{ isHeld: true }] })
  expect([hub.counts.requests, existsSync(fetched.path)]).toEqual([asked, false])
  await second.child.kill()

  await (await startDaemon(first.home, [], { env })).logged('removed')
  await eventually(() => expect(readdirSync(env.HF_HUB_CACHE)).toEqual(['.locks']))
})

it.each([
  ['org/name', 'write a Hub repo as hf://org/name'],
  ...(IS_LONG
    ? [
        ['hf://a/b/c', 'is not of the form'],
        ['@/no/such/file', 'no such file'],
        ['/', 'is a path'],
      ]
    : []),
])('refuses --hold %s before it starts', async (model, cause) => {
  const home = join(scratch(), 'home')
  const { status, stderr } = await cli(['daemon', '--home', home, '--hold', model]).ended
  expect([status, existsSync(home)]).toEqual([2, false])
  expect(stderr).toMatch(new RegExp(`--hold: .*${cause}`))
})

it.runIf(IS_LONG)('keeps a dropped hold that was added too, and fetches again what has left the cache', async () => {
  const hub = await startHub(modelOf('hub'))
  const env = hubVariables(hub.url)
  const first = await startDaemon(scratch(), [...HTTP, '--hold', NAME], { env })
  await whenReady(first)
  await first.child.kill()
  rmSync(env.HF_HUB_CACHE, { recursive: true })
  const second = await startDaemon(first.home, HTTP, { env: { ...env, TENSORSWAP_HOLD: NAME } })
  await whenReady(second)
  const { root, path } = await second.result('add', NAME)
  expect(digestsOf(path)).toEqual(digestsOf(folderOf(hub.files)))
  await second.child.kill()
  const third = await startDaemon(first.home, HTTP, { env })
  await whenReady(third)
  expect(await modelsOf(third)).toMatchObject([{ root, state: 'held' }])
  await third.result('rm', NAME)
})

it.runIf(IS_LONG).each(['1GiB', '3MiB'])(
  'follows a pin and its lifting under a cap of %s, and stays ready',
  async (cap) => {
    const hub = await startHub(modelOf('good'))
    const [good, bad] = [hub.commit, hub.addCommit(modelOf('bad'))]
    const flags = [...HTTP, '--hold', NAME, '--secret-file', teamKey(), '--max-disk', cap]
    const daemon = await startDaemon(scratch(), flags, { env: hubVariables(hub.url) })
    const holds = (commit) =>
      eventually(async () => {
        expect(await modelsOf(daemon)).toMatchObject([{ state: 'held', path: expect.stringContaining(commit) }])
      })
    await holds(bad)
    await whenReady(daemon)
    await daemon.result('pin', NAME, good)
    expect(await readiness(daemon)).toBe('200 ready')
    await holds(good)
    await daemon.result('unpin', NAME)
    await holds(bad)
    expect((await daemon.result('status')).disk.usedBytes).toBeLessThan(3 * MIB)
  },
)

it.runIf(IS_LONG)('keeps what it holds when the pinned commit is larger than the cap', async () => {
  const hub = await startHub({ 'weights.bin': Buffer.alloc(4 * MIB, 1) })
  const [large, small] = [hub.commit, hub.addCommit(modelOf('small'))]
  const flags = [...HTTP, '--hold', NAME, '--secret-file', teamKey(), '--max-disk', '3MiB']
  const daemon = await startDaemon(scratch(), flags, { env: hubVariables(hub.url) })
  await whenReady(daemon)
  await daemon.result('pin', NAME, large)
  await eventually(async () => expect((await daemon.result('status')).holds[0].problem).toMatch(/--max-disk/))
  // The holds are looked at four times a second.
  await sleep(1000)
  expect(await modelsOf(daemon)).toContainEqual(
    expect.objectContaining({ state: 'held', path: expect.stringContaining(small) }),
  )
})

it.runIf(IS_LONG)("holds a channel's version, and takes the newest once at each start", async () => {
  const publisher = await startDaemon()
  const publish = (name) => publisher.result('publish', 'run', folderOf(modelOf(name)))
  const { ticket, root } = await publish('one')
  const flags = [...HTTP, '--hold', ticket]
  const first = await startDaemon(scratch(), flags)
  await whenReady(first)
  const next = await publish('two')
  expect(await modelsOf(first)).toMatchObject([{ root }])
  await first.child.kill()
  const second = await startDaemon(first.home, flags)
  await eventually(async () => expect(await modelsOf(second)).toMatchObject([{ root: next.root, state: 'held' }]))
  await Promise.all([second.child.kill(), publisher.child.kill()])
  await whenReady(await startDaemon(first.home, flags))
})
