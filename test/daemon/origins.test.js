import { existsSync, readdirSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, it, onTestFinished } from 'vitest'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cli, cliGet, teamKey } from '../support/peers.js'
import { startS3, WITHOUT_AWS } from '../support/s3.js'
import { scratch } from '../support/scratch.js'
import { eventually, HTTP, seriesOf, startDaemon } from './start-daemon.js'

const FILES = { 'config.json': '{}', 'model.safetensors': tensorFile({ 'layers.0.w': 4 * MIB, 'layers.1.w': 4 * MIB }) }
const BYTES = 2 + FILES['model.safetensors'].length

it('holds a model from S3 in one folder, through a restart without S3 and a new version, until rm', async () => {
  const s3 = await startS3()
  onTestFinished(s3.stop)
  const [name, team, { env }] = ['s3://models/my model', ['--secret-file', teamKey()], s3]
  await s3.upload(folderOf(FILES), name)
  const first = await startDaemon(scratch(), [...team, ...HTTP], { env })
  const added = await first.result('add', `${name}/`)
  expect(added.originBytes / BYTES).toBeCloseTo(1, 1)
  expect(digestsOf(added.path)).toEqual(digestsOf(folderOf(FILES)))
  const { bytes, models, copies } = await first.result('status')
  expect([models, copies]).toMatchObject([[{ name, root: added.root, path: added.path, state: 'held' }], []])
  expect([bytes.origin, seriesOf(await first.scrape()).origin_bytes_total]).toEqual([
    added.originBytes,
    added.originBytes,
  ])
  await first.child.kill('SIGTERM')

  const cutOff = { env: { ...WITHOUT_AWS, AWS_REGION: 'us-east-1', AWS_ENDPOINT_URL: 'http://127.0.0.1:1' } }
  const second = await startDaemon(first.home, team, cutOff)
  await second.logged('held')
  const done = await cliGet(name, scratch(), [...team, '--peer', second.addrs[0]], cutOff)
  expect(done).toMatchObject({ root: added.root, originBytes: 0 })
  await second.child.kill('SIGTERM')

  const third = await startDaemon(first.home, team, { env })
  await third.logged('held')
  expect(await third.result('add', name)).toMatchObject({ root: added.root, path: added.path, originBytes: 0 })
  await s3.upload(folderOf({ 'config.json': '{"new":true}' }), name)
  const upgraded = await third.result('add', name)
  expect(digestsOf(added.path)).toEqual(digestsOf(folderOf({ ...FILES, 'config.json': '{"new":true}' })))
  expect(await third.result('status')).toMatchObject({
    models: [{ root: upgraded.root, path: added.path }],
    copies: [],
  })
  expect(await third.result('rm', name)).toMatchObject({ name, paths: [added.path], left: [] })
  expect(readdirSync(dirname(added.path))).toEqual([])

  const home = ['--home', scratch(), '--json']
  await cli(['ls', name, ...home], { env }).succeeded()
  const { events } = await cli(['doctor', name, ...home], { env }).succeeded()
  expect(events.at(-1)).toMatchObject({ name: 's3', status: 'ok' })
  const [path] = /\/.*/.exec(events.find((check) => check.name === 'copies').detail)
  expect(dirname(path)).toBe(join(home[1], 'origins'))
  await cli(['rm', path, ...home]).succeeded()
  expect(existsSync(path)).toBe(false)
})

it('keeps trying a download that has begun, and resumes it after a restart', async () => {
  const hub = await startHub(FILES)
  const env = hubVariables(hub.url)
  const first = await startDaemon(scratch(), [], { env })
  const outage = Promise.withResolvers()
  hub.onChunk = (_, { offset, response }) =>
    offset > 6 * MIB ? outage.promise.then(() => void response.destroy()) : undefined
  const out = scratch()
  const adding = first.command('add', NAME, '-o', out)
  await adding.event('progress', ({ originBytes, peerBytes }) => originBytes >= 4 * MIB && peerBytes === 0)
  expect((await first.text('status')).stdout).toMatch(/^fetching \d+%.*MiB from the origin, 0 B from peers$/m)
  // A wait this long is an error at once.
  hub.intercept = (_, response) => response.writeHead(503, { 'retry-after': '9999' }).end()
  outage.resolve()
  expect((await adding.event('error')).message).toContain('the daemon keeps trying')
  await first.child.kill('SIGTERM')

  Object.assign(hub, { onChunk: undefined, intercept: undefined })
  const second = await startDaemon(first.home, [], { env })
  await eventually(async () => expect((await second.result('status')).models).toMatchObject([{ state: 'held' }]))
  expect((await second.result('status')).bytes.origin).toBeLessThan(5 * MIB)
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
})

it.runIf(IS_LONG)("counts a download's peers, and leaves the team's commit only for --refresh", async () => {
  const [hub, team] = [await startHub(FILES), ['--secret-file', teamKey()]]
  const first = await startDaemon(scratch(), team, { env: hubVariables(hub.url) })
  const second = await startDaemon(scratch(), [...team, '--peer', first.addrs[0]], { env: hubVariables(hub.url) })
  const met = Promise.withResolvers()
  hub.onChunk = (_, { offset }) => (offset > MIB ? met.promise : undefined)
  const adding = Promise.all([first, second].map((daemon) => daemon.result('add', NAME)))
  await eventually(async () =>
    expect((await first.result('status')).models).toMatchObject([{ state: 'fetching', sessions: 1 }]),
  )
  met.resolve()
  const [{ root }] = await adding
  hub.addCommit({ ...FILES, 'config.json': '{"new":true}' })
  expect(await second.result('add', NAME)).toMatchObject({ root, originBytes: 0 })
  const checks = await cli(['doctor', NAME, '--refresh', ...team, '--peer', first.addrs[0]], {
    env: hubVariables(hub.url),
  }).succeeded()
  expect(checks.stdout).toContain(`${hub.url} has commit ${hub.commit}`)
  expect((await second.result('add', NAME, '--refresh')).root).not.toBe(root)
})
