import { execFileSync } from 'node:child_process'
import { closeSync, existsSync, openSync, readdirSync, readFileSync, renameSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, folderOf, MIB, sha256 } from '../support/folders.js'
import { fuseFolder, smallDisk } from '../support/mounts.js'
import { cli, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const FILES = { 'weights.bin': seededBytes(4 * MIB, 1) }
const shell = (script, ...args) => ({ prefix: ['sh', '-c', script, ...args] })
const named = (host) => ({ prefix: ['unshare', '--uts', 'sh', '-c', 'hostname "$0" && exec "$@"', host] })
const statesOf = async (daemon) => (await daemon.result('status')).models.map(({ state }) => state)
const ticketOf = async (files) => (await (await startPeer()).share(folderOf(files))).ticket

test('a daemon keeps its identity and models under a new host name, in a home that has moved', async () => {
  const [before, after] = [join(scratch(), 'home'), join(scratch(), 'home')]
  const first = await startDaemon(before, [], named('laptop.local'))
  const sharer = await startPeer()
  await first.result('add', (await sharer.share(folderOf(FILES))).ticket)
  await Promise.all([first.child.kill('SIGTERM'), sharer.stop()])
  renameSync(before, after)
  const second = await startDaemon(after, [], named('laptop.office'))
  await second.logged('held')
  expect([second.peerId, existsSync(before), await statesOf(second)]).toEqual([first.peerId, false, ['held']])
})

test('on a full home a daemon starts and serves, and rm works whether or not it frees anything', async () => {
  const { path: home, fill } = smallDisk(16)
  const [first, shared] = [await startDaemon(home), folderOf({ a: '1' })]
  const { root, path } = await first.result('add', await ticketOf(FILES))
  await first.result('add', shared)
  await first.result('publish', 'policy', checkpoint(1))
  await first.child.kill('SIGTERM')
  fill()

  const second = await startDaemon(home)
  await second.child.until(({ stderr }) => stderr.match(/"held"/g)?.length === 2)
  for (const args of [[shared], [root], ['--channel', 'policy']]) {
    fill()
    await second.result('rm', ...args)
  }
  await second.child.kill('SIGTERM')
  const third = await startDaemon(home)
  expect(await third.result('status')).toMatchObject({ models: [], channels: [], copies: [] })
  expect(existsSync(path)).toBe(false)
})

test('a first add or publish that fails leaves nothing, then or after a restart', async () => {
  const { path: home, fill, clear } = smallDisk(16)
  const [daemon, source] = [await startDaemon(home), await ScriptedPeer.start(FILES, { allowance: 1 })]
  const adding = daemon.command('add', source.ticket)
  await adding.event('progress', ({ doneBytes }) => doneBytes === MIB)
  fill()
  source.allow()
  expect((await adding.ended).events.at(-1).code).toBe('DISK_FULL')
  clear()
  const half = folderOf({ 'model-00001-of-00002.safetensors': readFileSync(join(checkpoint(1), 'model.safetensors')) })
  expect((await daemon.command('publish', 'policy', half).ended).stderr).toMatch(/publish it once it is wholly written/)
  await daemon.child.kill()
  expect(await (await startDaemon(home)).result('status')).toMatchObject({ models: [], channels: [], copies: [] })
  expect(readdirSync(home, { recursive: true }).filter((path) => /^channels\/|models\//.test(path))).toEqual([])
})

test('a daemon outlives a full log, and a command whose result is lost fails', async () => {
  const { path, fill, clear } = smallDisk(1)
  const log = join(path, 'log')
  fill()
  const daemon = await startDaemon(scratch(), [], shell('exec "$@" 2>>"$0"', log))
  await daemon.result('add', folderOf({ a: '1' }))
  const lost = await cli(['status', '--socket', daemon.socket], shell('exec "$@" >"$0"', '/dev/full')).ended
  expect([lost.status, lost.stderr]).toEqual([1, expect.stringMatching(/standard output.*\[DISK_FULL\]/)])
  clear()
  expect((await daemon.child.kill('SIGTERM')).status).toBe(0)
  expect(JSON.parse(readFileSync(log, 'utf8'))).toMatchObject({ message: 'stopping', lostLines: 2 })
})

test('status --watch ends with its reader', async () => {
  const watching = (await startDaemon()).command('status', '--watch')
  await watching.event('status')
  watching.process.stdout.destroy()
  expect((await watching.ended).status).toBe(0)
})

test("add -o replaces a user's file only with --overwrite, which a restart forgets", async () => {
  const [first, out] = [await startDaemon(), folderOf({ 'weights.bin': 'mine' })]
  const source = await ScriptedPeer.start(FILES, { allowance: 1 })
  expect((await first.command('add', source.ticket, '-o', out).ended).events.at(-1).code).toBe('WOULD_OVERWRITE')
  await first.command('add', source.ticket, '-o', out, '--overwrite').event('progress', ({ doneBytes }) => doneBytes)
  await first.child.kill()
  source.held.clear()
  source.allow()

  const second = await startDaemon(first.home)
  await second.child.until(({ stderr }) => stderr.includes('WOULD_OVERWRITE'))
  expect([await statesOf(second), digestsOf(out)]).toEqual([['failed'], { 'weights.bin': sha256('mine') }])
  await second.result('add', source.ticket, '-o', out, '--overwrite')
  expect([await statesOf(second), digestsOf(out)]).toEqual([['held'], digestsOf(folderOf(FILES))])
})

test('a channel whose key file is missing at a start is listed, and served once that is back', async () => {
  const [first, keyFile] = [await startDaemon(), teamKey()]
  const published = await first
    .command('publish', 'policy', folderOf({ a: '1', '.env.local': 'A=1' }), '--key-file', keyFile)
    .succeeded()
  expect(published.stderr).toMatch(/warning: .*\.env\.local/)
  await first.child.kill('SIGTERM')
  renameSync(keyFile, `${keyFile}.away`)
  const second = await startDaemon(first.home)
  const channelOf = async () => (await second.result('status')).channels[0]
  await second.child.until(({ stderr }) => stderr.includes('"channel":"policy"'))
  expect(await channelOf()).toMatchObject({ versions: [], problem: expect.stringContaining(keyFile) })
  renameSync(`${keyFile}.away`, keyFile)
  await eventually(async () =>
    expect(await channelOf()).toEqual({ name: 'policy', versions: [1], followers: 0, followerDetails: [] }),
  )
})

test('the copies that a program leaves in a home are listed, and removed with or without a daemon', async () => {
  const home = scratch()
  const peer = await startPeer({ home })
  for (const name of ['one', 'two']) await reach(peer.follow((await peer.publish(name, checkpoint(1))).ticket), 1)
  const daemon = await startDaemon(home)
  const { copies } = await daemon.result('status')
  expect(copies.map(({ kind, name }) => name ?? kind).sort()).toEqual(['follow', 'follow', 'one', 'two'])
  expect(copies.every(({ bytes }) => bytes > MIB)).toBe(true)
  const follows = copies.filter(({ kind }) => kind === 'follow')
  expect((await daemon.command('rm', follows[0].path).ended).events.at(-1).code).toBe('FOLDER_BUSY')
  await peer.stop()

  await Promise.all([daemon.result('rm', '--channel', 'one'), daemon.result('rm', follows[0].path)])
  await daemon.child.kill('SIGTERM')
  await Promise.all([daemon.result('rm', '--channel', 'two'), daemon.result('rm', follows[1].path)])
  expect(readdirSync(home, { recursive: true }).filter((path) => /safetensors|^(hashes|follows)\//.test(path))).toEqual(
    [],
  )
  expect((await (await startPeer({ home })).publish('one', checkpoint(2))).version).toBe(2)
})

test('a follower goes on while an old version is open, and deletes it once it is closed', async () => {
  const dir = fuseFolder()
  const [publisher, peer] = await Promise.all([startPeer(), startPeer()])
  const follower = peer.follow((await publisher.publish('policy', checkpoint(1))).ticket, { dir, keep: 1 })
  const file = openSync(join((await reach(follower, 1)).path, 'model.safetensors'))
  for (const step of [2, 3]) await reach(follower, (await publisher.publish('policy', checkpoint(step))).version)
  // The follower itself has version 2 open for a while, to pass on the delta.
  await eventually(() => expect(readdirSync(join(dir, 'versions'))).toEqual(['1', '3']))
  closeSync(file)
  await eventually(() => expect(readdirSync(join(dir, 'versions'))).toEqual(['3']))
  expect(peer.warnings).toEqual([])
})

test('a follower outlives a lack of descriptors', async () => {
  const [publisher, dir] = [await startPeer(), scratch()]
  const child = cli(['follow', (await publisher.publish('policy', checkpoint(1))).ticket, '-o', dir, '--json'])
  await child.event('version')
  const limit = (count) => execFileSync('prlimit', [`--pid=${child.process.pid}`, `--nofile=${count}:`])
  limit(3)
  await publisher.publish('policy', checkpoint(2))
  await child.event('warning', ({ message }) => message.includes('EMFILE'))
  limit(1024)
  await child.event('version', ({ version }) => version === 2)
  expect(digestsOf(join(dir, 'current'))).toEqual(digestsOf(checkpoint(2)))
})

test('a relay that could serve nobody is refused', async () => {
  const { status, stderr } = await cli(['daemon', '--relay', '--socket', join(scratch(), 'sock')]).ended
  expect([status, stderr]).toEqual([2, expect.stringMatching(/--secret-file.*--relay-open/)])
})
