import { execFileSync } from 'node:child_process'
import { readFileSync, rmSync } from 'node:fs'
import { open } from 'node:fs/promises'
import { expect, it } from 'vitest'
import { statePath } from '../../dist/store/fetched/folder-state.js'
import { folderOf, MIB } from '../support/folders.js'
import { cli, cliShare } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'
import { eventually, HTTP, seriesOf, startDaemon, total } from './start-daemon.js'

it('follows a fetch, the loss of its source and its removal, with the same series throughout', async () => {
  const daemon = await startDaemon(scratch(), HTTP)
  const source = await ScriptedPeer.start({ 'weights.bin': seededBytes(6 * MIB, 1) }, { allowance: 2 })
  const scraped = async () => seriesOf(await daemon.scrape())
  const idle = await scraped()
  expect(Object.keys(idle).filter((name) => name.startsWith('wants'))).toHaveLength(15)
  expect([total(idle, /^wants/), idle['budget_limit_bytes{budget="credit"}']]).toEqual([0, 256 * MIB])

  await daemon.command('add', source.ticket).event('progress', ({ doneBytes }) => doneBytes === 2 * MIB)
  const fetching = await scraped()
  expect(fetching).toMatchObject({
    'received_bytes_total{transport="stream"}': 2 * MIB,
    'models{state="fetching"}': 1,
    'peers{state="healthy"}': 1,
    block_latency_seconds_count: 2,
    remaining_bytes: 4 * MIB,
  })
  expect([total(fetching, /^wants.*"(waiting|bound)"/), total(fetching, /^wants.*"lost"/)]).toEqual([4, 0])
  expect(total(fetching, /^wants.*"bound"/)).toBeGreaterThan(0)

  await source.host.stop()
  await eventually(async () => expect(total(await scraped(), /^wants.*"lost"/)).toBe(4))
  await daemon.result('rm', `${source.root}`)
  await daemon.command('add', folderOf({ a: '1' }), '--include', 'typo').ended
  const after = await scraped()
  expect(total(after, /^(wants|models|remaining|sessions|budget_used)/)).toBe(0)
  expect([total(after, /^received/), after['model_errors_total{code="NO_MATCH"}']]).toEqual([2 * MIB, 1])
  for (const series of [fetching, after]) expect(Object.keys(series)).toEqual(Object.keys(idle))
})

it('times every block, though many come in one frame', async () => {
  const files = Object.fromEntries(Array.from({ length: 20 }, (_, index) => [`${index}.txt`, `file ${index}`]))
  const [daemon, origin] = [await startDaemon(scratch(), HTTP), await cliShare(folderOf(files))]
  await daemon.result('add', origin.ticket)
  expect(seriesOf(await daemon.scrape()).block_latency_seconds_count).toBe(20)
})

it('is ready only between checking what it held and stopping, and alive all the while', async () => {
  const [first, origin, out] = [await startDaemon(), await cliShare(folderOf({ a: '1' })), scratch()]
  expect(first.http).toBeUndefined()
  await first.result('add', origin.ticket, '-o', out)
  await first.child.kill('SIGTERM')
  // With a pipe in place of the folder's record, the check lasts until the test writes to it.
  const record = readFileSync(statePath(out))
  const pipe = () => execFileSync('mkfifo', [statePath(out)])
  const probed = (daemon) =>
    Promise.all(
      ['/healthz', '/readyz'].map((path) => daemon.get(path).then(async (got) => [got.status, await got.text()])),
    )
  const release = async () => {
    const writer = await open(statePath(out), 'w')
    rmSync(statePath(out))
    folderOf({ '.tensorswap/state.json': record }, out)
    await writer.writeFile(record).finally(() => writer.close())
  }
  rmSync(statePath(out))
  pipe()
  const stopped = await startDaemon(first.home, [], { env: { TENSORSWAP_HTTP: '127.0.0.1:0' } })
  expect((await probed(stopped)).flat()).toEqual([200, 'ok\n', 503, 'checking\n'])
  stopped.child.kill('SIGTERM')
  await stopped.logged('stopping')
  expect((await probed(stopped)).flat()).toEqual([200, 'ok\n', 503, 'stopping\n'])
  await release()
  await stopped.child.succeeded()

  const last = await startDaemon(first.home, HTTP)
  await last.logged('held')
  expect((await probed(last)).flat()).toEqual([200, 'ok\n', 200, 'ready\n'])
})

it('refuses other paths and methods, a port that is taken, and an address that is none', async () => {
  const daemon = await startDaemon(scratch(), HTTP)
  const answers = [daemon.get('/'), daemon.get('/metrics', { method: 'POST' }), daemon.get('/healthz?verbose')]
  expect((await Promise.all(answers)).map(({ status }) => status)).toEqual([404, 405, 200])
  const refused = (address) => cli(['daemon', '--socket', `${scratch()}/sock`, '--http', address]).ended
  expect(await Promise.all([daemon.http, '9464'].map(refused))).toMatchObject([
    { status: 1, stderr: expect.stringContaining(`cannot serve HTTP at ${daemon.http}: the port is taken`) },
    { status: 2, stderr: expect.stringContaining("--http '9464' is not an address") },
  ])
})
