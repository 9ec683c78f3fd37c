// Every command, run once on tiny models, for what it prints and what it leaves on disk.
import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { hubVariables, NAME, startHub } from '../origin/stand-in.js'
import { flipByte, folderOf, tensorFile } from '../support/folders.js'
import { cli, cliShare } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

export const MODEL = { 'config.json': '{}', 'model.safetensors': tensorFile({ 'layers.0.w': 5, 'layers.1.w': 9 }) }
export const REPO_FILES = { 'config.json': '{"from":"hub"}', 'weights.bin': 'weights' }

/** A daemon whose home, key and Hub cache lie under `dir`, and whose Hub is a stand-in. */
export async function daemonIn(dir, flags = []) {
  const hub = await startHub(REPO_FILES)
  const env = { HF_ENDPOINT: hub.url, HF_HOME: join(dir, 'hf'), HF_HUB_CACHE: join(dir, 'hf'), HF_HUB_OFFLINE: '0' }
  mkdirSync(join(dir, 'home'), { recursive: true })
  const all = ['--secret-file', join(dir, 'team.key'), '--http', '127.0.0.1:0', '--hub', '127.0.0.1:0', ...flags]
  return { ...(await startDaemon(join(dir, 'home'), all, { env })), standIn: hub }
}

/** Leaves the daemon running. `children` grows with every command. */
export async function runEverything(dir) {
  const children = []
  const start = (...args) => children[children.push(cli([...args, '--json'])) - 1]
  const run = async (...args) => (await start(...args).succeeded()).events.at(-1)
  const [key, source] = [join(dir, 'team.key'), folderOf(MODEL, join(dir, 'source'))]
  await run('keygen', '-o', key)
  const member = await cliShare(folderOf({ a: "a member's" }), ['--secret-file', key])
  const daemon = await daemonIn(dir, ['--peer', member.addrs[0]])
  children.push(member.child, daemon.child)
  const ask = (...args) => run(...args, '--socket', join(daemon.home, 'sock'))

  const shared = await ask('add', source, '--exclude', '*.md')
  await ask('add', member.root)
  await ask('add', member.root, '-o', join(dir, 'added'))
  await ask('add', NAME)
  await ask('publish', 'own', source, '--include', '*')
  const channel = await ask('publish', 'policy', source, '--key-file', key, '--number', '7', '--metadata', 'step=9')
  const damaged = scratch()
  // Unlike a quick add, a get always prints its last progress.
  const download = cli(['get', NAME, '-o', scratch(), '--json'], { env: hubVariables(daemon.standIn.url) })
  children.push(download)
  await Promise.all([
    download.succeeded(),
    run('get', shared.ticket, '-o', join(dir, 'fetched')),
    run('get', shared.ticket, '-o', join(dir, 'picked'), '--layers', '1-1'),
    run('get', shared.ticket, '-o', damaged),
    run('follow', channel.ticket, '-o', join(dir, 'followed'), '--once', '--exec', 'true'),
  ])
  const follower = start('follow', channel.ticket, '-o', scratch())
  await eventually(async () => {
    const { channels } = await daemon.result('status')
    expect(channels.flatMap(({ followerDetails }) => followerDetails)).toMatchObject([{ applied: 7 }])
  })
  await ask('status')
  await follower.kill('SIGTERM')
  flipByte(join(damaged, 'model.safetensors'), -1)
  await Promise.all([
    start('follow', channel.ticket, '-o', scratch(), '--once', '--exec', 'false').ended,
    start('verify', damaged).ended,
    start('group').event('group'),
    run('verify', join(dir, 'fetched')),
    run('ls', source),
    run('ls', source, '--tensors'),
    run('doctor'),
    ask('status'),
    ask('peers', '--fits', shared.root),
  ])
  await ask('rm', (await ask('add', folderOf({ a: 'passing' }))).root)
  // The name of a team's file of records follows from its key, so these run outside `dir`. records.test.js has its sample.
  const lone = await startDaemon(scratch(), ['--secret-file', key, '--team-adds', '--max-disk', '1G'])
  const askLone = (...args) => run(...args, '--socket', lone.socket)
  const { name, commit } = await askLone('add', source, '--as', 'org/own')
  await askLone('pin', name, commit)
  await askLone('unpin', name)
  const ordered = await askLone('add', folderOf({ a: 'for all' }), '--team')
  await askLone('status', '--team')
  await askLone('rm', ordered.root, '--team')
  await ask('publish', 'passing', source)
  await ask('rm', '--channel', 'passing')
  return { daemon, children, shared, channel }
}
