// What rm may delete in a home, and the secrets that a home keeps.
import { existsSync, readdirSync, readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, onTestFinished, test, vi } from 'vitest'
import { Daemon } from '../../dist/daemon/daemon.js'
import { parseChannelTicket, parseTicket } from '../../dist/session/ticket.js'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { folderOf, MIB } from '../support/folders.js'
import { cli, startLocalPeer, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const FILES = { 'sub/weights.bin': seededBytes(2 * MIB, 1), a: 'first', b: 'other' }
/** File times move in ticks, and no event tells of one. */
const nextTick = () => sleep(30)

async function start(home = scratch()) {
  const peer = await startLocalPeer({ home }, { isDaemon: true })
  const daemon = new Daemon(peer, home, () => {})
  onTestFinished(() => daemon.stop())
  await daemon.restore()
  const add = (order) => daemon.add(order, false, () => {})
  return { home, peer, daemon, add, stop: () => daemon.stop().then(() => peer.stop()) }
}

async function holding(pick) {
  const [running, { ticket }] = [await start(), await (await startPeer()).share(folderOf(FILES))]
  const fetch = (more) => running.add({ kind: 'fetch', model: ticket, ...more })
  const held = await fetch(pick)
  await nextTick()
  return { ...running, ...held, fetch }
}

const textsOf = (paths) => paths.map((path) => readFileSync(path, 'utf8')).sort()

test('rm leaves what was added, edited or moved aside, and lists it until it is forced', async () => {
  const { daemon, fetch, root, path } = await holding()
  folderOf({ a: 'ASIDE' }, path)
  await fetch()
  await nextTick()
  folderOf({ b: 'EDITS', 'sub/notes': 'NOTES' }, path)
  expect(textsOf((await daemon.remove(root)).left)).toEqual(['ASIDE', 'EDITS', 'NOTES'])
  expect([existsSync(join(path, 'sub/weights.bin')), await daemon.copies()]).toMatchObject([false, [{ path }]])
  await fetch()
  expect(textsOf((await daemon.remove(root)).left)).toEqual(['ASIDE', 'EDITS', 'NOTES'])
  expect([await daemon.remove(path, true), existsSync(path)]).toEqual([
    { paths: [path], left: [], kept: [], freedBytes: expect.any(Number) },
    false,
  ])
})

test("an earlier pick's edited file outlives rm, and a file of the user's outlives add", async () => {
  const { daemon, fetch, root, path } = await holding({ include: ['a'] })
  folderOf({ a: 'EDITS', b: 'OWNED' }, path)
  await fetch({ include: ['sub/*'] })
  await expect(fetch({ include: ['b'] })).rejects.toMatchObject({ code: 'WOULD_OVERWRITE' })
  const { left } = await daemon.remove(root)
  expect(textsOf(left)).toEqual(['EDITS', 'OWNED'])
  for (const file of left) rmSync(file)
  await daemon.remove(path)
  expect(existsSync(path)).toBe(false)
})

test('rm hashes nothing of a model that is untouched', async () => {
  const { daemon, peer, root, path } = await holding()
  const checkFile = vi.spyOn(peer.pool, 'checkFile')
  await daemon.remove(root)
  expect([checkFile.mock.calls, existsSync(path)]).toEqual([[], false])
})

test.each(['state.json', 'journal.json'])('rm knows its own files although %s is damaged', async (name) => {
  const { daemon, root, path } = await holding()
  folderOf({ a: 'EDITS', [`.tensorswap/${name}`]: '{' }, path)
  expect((await daemon.remove(root)).left).toEqual([join(path, 'a')])
})

test('rm frees a copy whose state was lost and made again', async () => {
  const { daemon, fetch, root, path } = await holding()
  rmSync(join(path, '.tensorswap/state.json'))
  await fetch()
  expect([(await daemon.remove(root)).left, existsSync(path)]).toEqual([[], false])
})

test("with no daemon, rm of a follower's copy leaves the user's files, and says so", async () => {
  const [home, publisher] = [scratch(), await startPeer()]
  const peer = await startPeer({ home })
  const { path } = await reach(peer.follow((await publisher.publish('policy', checkpoint(1))).ticket), 1)
  await peer.stop()
  await nextTick()
  const copy = join(path, '../..')
  folderOf({ 'versions/1/step': '7', notes: 'mine' }, copy)
  const rm = (...flags) =>
    cli(['rm', copy, '--home', home, '--socket', join(home, 'sock'), '--json', ...flags]).succeeded()
  const { events, stderr } = await rm()
  expect([textsOf(events.at(-1).left), stderr]).toEqual([
    ['7', 'mine'],
    expect.stringContaining('notes, versions/1/step'),
  ])
  await rm('--force')
  expect(readdirSync(join(home, 'follows'))).toEqual([])
})

test('a stored version with a private file is served with a warning, until its channel is removed', async () => {
  const first = await start()
  await first.daemon.channels.publish({ name: 'policy', path: checkpoint(1) })
  const { publisher } = await first.peer.channels.hold('policy')
  // A copy that was written with no screening, as by an earlier release.
  const { manifest, layouts } = await first.peer.read(folderOf({ a: '1', '.env.local': 'A=1' }), {
    include: ['*', '.env.local'],
  })
  vi.spyOn(first.peer, 'read').mockResolvedValueOnce({ manifest, layouts })
  await publisher.publishWritten(async ({ dir }) => void folderOf({ a: '1', '.env.local': 'A=1' }, dir), {})
  await first.stop()

  const { daemon } = await start(first.home)
  await eventually(() => expect(daemon.status().channels.map(({ versions }) => versions)).toEqual([[1, 2]]))
  const warning = expect.stringMatching(/^version 2 of 'policy'.*\(\.env\.local\)/)
  expect(daemon.channels.leaks).toEqual([warning])
  expect((await daemon.channels.publish({ name: 'policy', path: checkpoint(3) })).warnings).toEqual([warning])
  await daemon.channels.remove('policy')
  expect(daemon.channels.leaks).toEqual([])
})

test("a removed channel keeps its ticket and says so, and deleting the home's keys replaces every secret", async () => {
  const [home, source] = [scratch(), folderOf({ a: '1' })]
  const secretsOf = async (daemon) => [
    daemon.peerId,
    parseTicket((await daemon.result('add', source)).ticket).secret,
    parseChannelTicket((await daemon.result('publish', 'policy', source)).ticket).secret,
  ]
  const first = await startDaemon(home)
  const before = await secretsOf(first)
  expect((await first.text('rm', '--channel', 'policy')).stderr).toMatch(/its ticket opens whatever is published/)
  expect(await secretsOf(first)).toEqual(before)
  await first.child.kill('SIGTERM')

  await first.result('rm', '--channel', 'policy')
  for (const name of ['secrets', 'identity.json']) rmSync(join(home, name), { recursive: true })
  const second = await startDaemon(home)
  for (const [index, secret] of (await secretsOf(second)).entries()) expect(secret).not.toEqual(before[index])
  expect((await second.result('status')).copies).toEqual([])
})

test('works for a user id with no account, as in a container, once it is told where its home is', async () => {
  // The files still belong to the real user, so only the look-up of the account changes.
  const prefix = ['unshare', '--user', '--map-user=54321', '--map-group=54321']
  const env = { HOME: undefined, XDG_STATE_HOME: undefined, TENSORSWAP_HOME: undefined }
  const list = (...more) => cli(['ls', folderOf({ a: '1' }), ...more], { prefix, env })
  expect((await list().ended).stderr).toMatch(/no home folder; set HOME or TENSORSWAP_HOME/)
  await list('--home', scratch()).succeeded()
})
