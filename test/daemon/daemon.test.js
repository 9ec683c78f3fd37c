import { existsSync, readFileSync, rmSync, statSync } from 'node:fs'
import { connect } from 'node:net'
import { hostname } from 'node:os'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { PROTOCOL } from '../../dist/bridge/messages.js'
import { parseTicket } from '../../dist/session/ticket.js'
import { awkwardModel, digestsOf, flipByte, folderOf, MIB, sha256 } from '../support/folders.js'
import { cli, cliGet, cliShare, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'
import { eventually, HTTP, seriesOf, startDaemon } from './start-daemon.js'

const FILES = { 'weights.bin': seededBytes(6 * MIB, 1) }
const DIGESTS = { 'weights.bin': sha256(FILES['weights.bin']) }

it('serves a folder, keeps its identity and the ticket across a restart, and never deletes the folder', async () => {
  const [first, source, out] = [await startDaemon(), folderOf(awkwardModel()), scratch()]
  expect(statSync(first.socket).mode & 0o777).toBe(0o600)
  const { ticket, root } = await first.result('add', source)
  const { status, stderr } = await first.child.kill('SIGTERM')
  expect([status, existsSync(first.socket), stderr.includes(ticket)]).toEqual([0, false, false])
  expect(
    stderr
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line).message),
  ).toEqual(expect.arrayContaining(['ready', 'held', 'stopping']))

  const second = await startDaemon(first.home)
  await second.logged('held')
  await cliGet(ticket, out, ['--peer', second.addrs[0]])
  expect([second.peerId, digestsOf(out)]).toEqual([first.peerId, digestsOf(source)])
  expect((await second.result('status')).models).toMatchObject([{ root, path: source, state: 'held' }])

  expect((await second.result('rm', root)).paths).toEqual([source])
  expect([(await second.result('status')).models, digestsOf(source)]).toEqual([[], digestsOf(out)])
  expect((await cli(['ls', ticket, '--peer', second.addrs[0], '--wait', '3s']).ended).stderr).toMatch(/REFUSED/)
})

it('fetches under the home, serves once the origin is gone, and frees the copy on rm', async () => {
  const [daemon, origin, out] = [await startDaemon(), await cliShare(folderOf(FILES)), scratch()]
  const { ticket, path, root } = await daemon.result('add', origin.ticket)
  await origin.child.kill()
  await cliGet(ticket, out)
  expect([path.startsWith(daemon.home), digestsOf(path), digestsOf(out)]).toEqual([true, DIGESTS, DIGESTS])
  await daemon.result('rm', root)
  expect(existsSync(path)).toBe(false)
})

it('tells whoever adds a path or a ticket of an include that takes nothing', async () => {
  const [daemon, source] = [await startDaemon(), folderOf({ 'a.json': '{}', 'b.txt': 'b' })]
  for (const model of [source, (await cliShare(source)).ticket]) {
    const { stderr } = await daemon.command('add', model, '--include', '*.json', '--include', '*.text').succeeded()
    expect(stderr).toBe("warning: include '*.text' takes no file\n")
  }
})

it('warns once, with advice, of an include that names a folder without its slash', async () => {
  const [daemon, source] = [await startDaemon(), folderOf({ 'a.json': '{}', 'sub/b.txt': 'b' })]
  for (const model of [source, (await cliShare(source)).ticket]) {
    const { stderr } = await daemon.command('add', model, '--include', '*.json', '--include', 'sub').succeeded()
    expect(stderr).toBe("warning: include 'sub' takes no file; for the folder, write 'sub/'\n")
  }
})

it('announces the address that it is told, takes peers from a variable, and keeps to --max-memory', async () => {
  const [origin, other] = await Promise.all([cliShare(folderOf(FILES), ['--public']), cliShare(folderOf({ a: '1' }))])
  const flags = [...HTTP, '--announce', other.addrs[0].replace(/\/p2p\/.*/, ''), '--max-memory', '32MiB']
  const daemon = await startDaemon(scratch(), flags, {
    env: { TENSORSWAP_PEER: `${other.addrs[0]},${origin.addrs[0]}` },
  })
  const { path, ticket } = await daemon.result('add', origin.root)
  const announced = parseTicket(ticket).peers.find(({ id }) => id === daemon.peerId).addresses
  expect([digestsOf(path), announced.map(String)]).toEqual([DIGESTS, [flags[3]]])
  expect(seriesOf(await daemon.scrape())['budget_limit_bytes{budget="memory"}']).toBe(32 * MIB)
})

it('status --watch goes on reporting until it is interrupted', async () => {
  const daemon = await startDaemon()
  const watching = daemon.command('status', '--watch')
  await watching.event('status')
  const { root } = await daemon.result('add', folderOf({ a: '1' }))
  await watching.event('status', ({ models }) => models[0]?.root === root)
  expect((await watching.kill('SIGINT')).stderr).not.toMatch(/INTERNAL/)
})

it('add --base copies from an older version and leaves it be, and a restart does without it', async () => {
  const [base, source] = [folderOf(FILES), folderOf({ moved: FILES['weights.bin'], added: 'new' })]
  const [first, origin] = await Promise.all([startDaemon(), cliShare(source)])
  const { path } = await first.result('add', origin.ticket, '--base', base)
  const { bytes } = await first.result('status')
  expect([bytes.received, digestsOf(path), digestsOf(base)]).toEqual([3, digestsOf(source), DIGESTS])
  await first.child.kill()
  rmSync(base, { recursive: true })
  await (await startDaemon(first.home)).logged('held')
})

it('removes by its path a share that never got a root', async () => {
  const [home, path] = [scratch(), join(scratch(), 'gone')]
  const holdings = [{ order: { kind: 'share', path }, path }]
  folderOf(
    { [`daemons/${encodeURIComponent(hostname())}/holdings.json`]: JSON.stringify({ format: 1, holdings }) },
    home,
  )
  const daemon = await startDaemon(home)
  expect(await daemon.result('rm', path)).toMatchObject({ path, paths: [path] })
  expect((await daemon.result('status')).models).toEqual([])
})

it('resumes an unfinished fetch after kill -9, with no client', async () => {
  const [first, source, out] = [await startDaemon(), await ScriptedPeer.start(FILES, { allowance: 2 }), scratch()]
  const adding = first.command('add', source.ticket, '-o', out)
  await adding.event('progress', ({ doneBytes }) => doneBytes === 2 * MIB)
  await first.child.kill()
  expect([(await adding.ended).status, adding.events.at(-1).code]).toEqual([1, 'UNREACHABLE'])
  source.held.clear()
  source.allow()
  const second = await startDaemon(first.home)
  await second.logged('held')
  expect([digestsOf(out), (await second.result('status')).bytes.received]).toEqual([DIGESTS, 4 * MIB])
})

it('adopts a fetched folder with no peer, and replaces it with a later version', async () => {
  const [daemon, origin, out] = [await startDaemon(), await cliShare(folderOf(FILES)), scratch()]
  await cliGet(origin.ticket, out)
  await origin.child.kill()
  await daemon.result('add', origin.ticket, '-o', out)
  const next = await cliShare(folderOf({ 'weights.bin': 'later', other: 'x' }))
  await daemon.result('add', next.ticket, '-o', out)
  expect((await daemon.result('status')).models).toMatchObject([{ root: next.root, state: 'held' }])
  await daemon.result('rm', next.root)
  expect(digestsOf(out)).toEqual({ 'weights.bin': sha256('later'), other: sha256('x') })
})

it('keeps what it holds when an add fails, and says why with the same code', async () => {
  const [daemon, source] = [await startDaemon(), folderOf({ a: '1' })]
  const { root } = await daemon.result('add', source)
  const failed = await daemon.command('add', source, '--include', 'typo').ended
  expect([failed.status, failed.events.at(-1).code]).toEqual([2, 'NO_MATCH'])
  expect((await daemon.result('status')).models).toMatchObject([{ root, state: 'held' }])
})

it("does not undo, at a restart, an upgrade or an edit of a user's folder", async () => {
  const [first, origin, upgraded, edited] = [
    await startDaemon(),
    await cliShare(folderOf({ a: '1' })),
    scratch(),
    scratch(),
  ]
  for (const dir of [upgraded, edited]) await first.result('add', origin.ticket, '-o', dir)
  await first.child.kill('SIGTERM')
  await cliGet((await cliShare(folderOf({ a: '2' }))).ticket, upgraded)
  folderOf({ a: '3' }, edited)
  const second = await startDaemon(first.home)
  await second.child.until(({ stderr }) => stderr.match(/is left as it is/g)?.length === 2)
  expect((await second.result('status')).models).toMatchObject([{ state: 'failed' }, { state: 'failed' }])
  expect([digestsOf(upgraded), digestsOf(edited)]).toEqual([{ a: sha256('2') }, { a: sha256('3') }])
})

it.runIf(existsSync('/proc/self/io'))("reads a user's fetched folder once at a restart", async () => {
  const bytes = 64 * MIB
  const [first, origin] = await Promise.all([startDaemon(), cliShare(folderOf({ a: Buffer.alloc(bytes) }))])
  await first.result('add', origin.ticket, '-o', scratch())
  await first.child.kill('SIGTERM')
  const second = await startDaemon(first.home)
  await second.logged('held')
  const [, read] = /rchar: (\d+)/.exec(readFileSync(`/proc/${second.child.process.pid}/io`, 'utf8'))
  expect(Math.floor(read / bytes)).toBe(1)
})

it('calls a model stale once a changed file is asked for, until it is added again', async () => {
  const [daemon, source] = [await startDaemon(), folderOf(FILES)]
  const { ticket } = await daemon.result('add', source)
  flipByte(join(source, 'weights.bin'), 0)
  cli(['get', ticket, '-o', scratch()])
  const stale = { state: 'stale', problem: expect.stringContaining('weights.bin has changed') }
  await eventually(async () => expect((await daemon.result('status')).models).toMatchObject([stale]))
  await daemon.result('add', source)
  expect((await daemon.result('status')).models).toMatchObject([{ state: 'held' }])
})

it('serves what was added with --public to anyone with the root, after a restart too', async () => {
  const [first, origin, out] = [await startDaemon(), await cliShare(folderOf({ a: 'fetched' })), scratch()]
  const added = [await first.result('add', folderOf({ b: 'shared' }), '--public')]
  added.push(await first.result('add', origin.ticket, '--public'))
  await Promise.all([first.child.kill('SIGTERM'), origin.child.kill()])
  const second = await startDaemon(first.home)
  await second.child.until(({ stderr }) => stderr.match(/"held"/g)?.length === 2)
  await Promise.all(added.map(({ root }, index) => cliGet(root, join(out, `${index}`), ['--peer', second.addrs[0]])))
  expect(digestsOf(out)).toEqual({ '0/b': sha256('shared'), '1/a': sha256('fetched') })
})

it('fetches nothing into a folder that it shares', async () => {
  const [daemon, source, other] = [await startDaemon(), folderOf({ a: '1' }), await cliShare(folderOf({ a: '2' }))]
  await daemon.result('add', source)
  const { status, stderr } = await daemon.command('add', other.ticket, '-o', source).ended
  expect([status, stderr, digestsOf(source)]).toEqual([2, expect.stringMatching(/is being shared/), { a: sha256('1') }])
})

it('is one to a home and host, and its absence is named', async () => {
  const daemon = await startDaemon()
  const second = await daemon.command('daemon').ended
  expect([second.status, second.stderr]).toEqual([
    1,
    expect.stringContaining(`already running here, as process ${daemon.child.process.pid}`),
  ])
  await daemon.child.kill()
  expect((await daemon.command('status').ended).stderr).toMatch(/no daemon is listening/)
})

it('outlives a client that has gone before its reply, and warns of peers that it cannot join', async () => {
  const other = await startDaemon(scratch(), ['--secret-file', teamKey()])
  const daemon = await startDaemon(scratch(), ['--secret-file', teamKey(), '--peer', other.addrs[0]])
  daemon.child.process.kill('SIGSTOP')
  const client = connect(daemon.socket)
  const lines = `{"command":"bridge","protocol":${PROTOCOL}}\n{"id":0,"call":"daemon.status"}\n`
  await new Promise((written) => client.write(lines, written))
  client.destroy()
  daemon.child.process.kill('SIGCONT')
  await daemon.child.until(({ stderr }) => stderr.includes('is not a daemon of this team'))
  expect((await daemon.result('status')).models).toEqual([])
})

it('stops on SIGTERM while it waits for a relay', async () => {
  const child = cli(['daemon', '--via', '127.0.0.1:1', '--wait', '1h', '--socket', join(scratch(), 'sock')])
  await child.until(({ stderr }) => stderr.includes('waiting for the relay at 127.0.0.1:1'))
  expect((await child.kill('SIGTERM')).status).toBe(0)
})
