import { chmodSync, readdirSync, readFileSync, readlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, test } from 'vitest'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, flipByte, folderOf, MIB } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cli, startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const versionsIn = (dir) => readdirSync(join(dir, 'versions')).sort()
const currentIn = (dir) => readlinkSync(join(dir, 'current'))
const lastOf = async (args, options) => (await cli([...args, '--json'], options).succeeded()).events.at(-1)

/** A channel whose version `n` is `checkpoint(n)`. A follower's folder `dir` has each of them. */
async function channelOf(count, { keep, dir, ...options } = {}) {
  const publisher = await startLocalPeer()
  const other = dir && (await startPeer())
  const roots = {}
  let ticket
  let follower
  const publish = async (step) => {
    const published = await publisher.publish('policy', checkpoint(step), { keep, ...options })
    roots[step] = published.root
    ticket = published.ticket
  }
  for (let step = 1; step <= count; step++) {
    await publish(step)
    follower ??= other?.follow(ticket, { dir, keep: count })
    if (follower) await reach(follower, step)
  }
  await other?.stop()
  return { publisher, ticket, roots, publish }
}

function loggingHook() {
  const hooks = folderOf({ hook: '#!/bin/sh\necho "$2:$(cat "$1/step")" >> "$(dirname "$0")/log"\n', log: '' })
  chmodSync(join(hooks, 'hook'), 0o755)
  return { flags: ['--exec', join(hooks, 'hook')], runs: () => readFileSync(join(hooks, 'log'), 'utf8').match(/\S+/g) }
}

test("the commands take a channel's version, and a daemon stays at the one that it was given", async () => {
  const { publisher, ticket, roots, publish } = await channelOf(2)
  const [dir, file, daemon] = [scratch(), join(scratch(), 'ticket'), await startDaemon()]
  writeFileSync(file, `${ticket}\n`)
  expect(await lastOf(['get', `@${file}@1`, '-o', dir])).toMatchObject({ root: roots[1], version: 1 })
  expect(digestsOf(dir)).toEqual(digestsOf(checkpoint(1)))
  const wrong = await cli(['verify', dir, '--root', ticket]).ended
  expect(wrong.stderr).toContain(`holds ${roots[1]}, not ${roots[2]}`)
  const added = await daemon.result('add', ticket)
  expect(added).toMatchObject({ root: roots[2], version: 2 })

  for (const step of [3, 4]) await publish(step)
  await daemon.child.kill()
  const restarted = await startDaemon(daemon.home)
  await restarted.logged('held')
  await publisher.stop()
  expect((await restarted.result('add', `${ticket}@2`)).path).toBe(added.path)
  expect(digestsOf(added.path)).toEqual(digestsOf(checkpoint(2)))
  const removed = await restarted.command('rm', `${ticket}@2`).succeeded()
  expect(removed.events.at(-1)).toMatchObject({ root: roots[2], paths: [added.path] })
  const logs = await Promise.all([daemon.child.ended, restarted.child.kill('SIGTERM')])
  for (const { stdout, stderr } of [wrong, removed, ...logs])
    expect(stdout + stderr).not.toContain(ticket.slice(10, 40))
})

test('a missing version is refused with those that there are, and an open one is not pruned', async () => {
  const { publisher, ticket, roots, publish } = await channelOf(4, { keep: 3 })
  const peer = await startPeer()
  const refusals = await Promise.all(['1', '9', '0', 'main'].map((n) => peer.open(`${ticket}@${n}`).catch((e) => e)))
  expect(refusals).toMatchObject([
    { code: 'NOT_FOUND', message: 'version 1 of the channel is no longer kept; the versions that are kept: 2-4' },
    { code: 'NOT_FOUND', message: expect.stringMatching(/^version 9 .* not been published yet; .* 2-4$/) },
    { code: 'BAD_TICKET' },
    { code: 'BAD_TICKET' },
  ])
  expect(() => peer.follow(`${ticket}@2`)).toThrow(/follow --number/)

  const [model, dir] = [await peer.open(`${ticket}@2`), scratch()]
  const { publisher: channel } = await publisher.channels.hold('policy')
  await publish(5)
  await model.save(dir)
  expect([model.root, channel.standing.holds, channel.followers.length]).toEqual([roots[2], [2, 3, 4, 5], 0])
  await model.close()
  await eventually(() => expect(channel.standing.holds).toEqual([3, 4, 5]))
})

test('a restarted follower serves the versions that it keeps once the publisher has gone, but no changed one', async () => {
  const dir = scratch()
  const { publisher, ticket, roots } = await channelOf(3, { dir })
  await publisher.stop()
  const edited = join(dir, 'versions/1/model.safetensors')
  flipByte(edited, MIB / 2)
  const before = digestsOf(join(dir, 'versions/1'))
  const follower = cli(['follow', ticket, '-o', dir, '--keep', '3', '--json'])
  const peer = await startPeer({ peers: (await follower.event('following')).addrs })
  const [newest, older, changed] = await Promise.all(
    ['', '@2', '@1'].map((suffix) => peer.open(ticket + suffix).catch((error) => error)),
  )
  expect([newest.root, older.root]).toEqual([roots[3], roots[2]])
  expect(changed.message).toMatch(/publisher is out of reach, and no follower in reach has version 1; .*: 2, 3$/)
  const copy = scratch()
  await older.save(copy)
  expect([digestsOf(copy), digestsOf(join(dir, 'versions/1'))]).toEqual([digestsOf(checkpoint(2)), before])
  expect(currentIn(dir)).toBe('versions/3')
})

test('--number rolls back from peers or from the folder, and a plain follow goes forward again', async () => {
  const { publisher, ticket, publish } = await channelOf(3, { keep: 3 })
  const [dir, hook] = [scratch(), loggingHook()]
  const follow = (...flags) => cli(['follow', ticket, '-o', dir, '--json', '--keep', '1', ...hook.flags, ...flags])
  await follow('--once').succeeded()
  const pinned = follow('--number', '2')
  await pinned.event('exec')
  await publish(4)
  await eventually(() => expect(publisher.channels.admitters[0].standings).toHaveLength(2))
  await pinned.kill('SIGTERM')
  expect([currentIn(dir), versionsIn(dir)]).toEqual(['versions/2', ['2', '3']])
  expect(digestsOf(join(dir, 'current'))).toEqual(digestsOf(checkpoint(2)))

  await follow('--once', '--keep', '3').succeeded()
  await publisher.stop()
  await follow('--once', '--number', '3').succeeded()
  expect([currentIn(dir), versionsIn(dir)]).toEqual(['versions/3', ['3', '4']])
  expect(hook.runs()).toEqual(['3:3', '2:2', '4:4', '3:3'])
})

test.runIf(IS_LONG)('ls, doctor, peers and --hold take a version, and no process shows its ticket', async () => {
  const { ticket, roots } = await channelOf(2)
  const [daemon, dir] = [await startDaemon(scratch(), ['--hold', `${ticket}@1`]), scratch()]
  await daemon.logged('held')
  const status = await daemon.result('status')
  expect(status.models).toMatchObject([{ root: roots[1], state: 'held' }])
  const shown = JSON.stringify(status) + daemon.child.stderr + readFileSync(`/proc/${daemon.child.process.pid}/cmdline`)
  expect(shown).not.toContain(ticket.slice(10, 40))
  const listing = cli(['ls', '-', '--json'], { input: `${ticket}@1\n` })
  expect(await listing.event('model')).toMatchObject({ root: roots[1], version: 1 })
  expect((await cli(['doctor', `${ticket}@1`]).succeeded()).stdout).toContain('version 1, signed by the publisher')
  expect((await daemon.result('peers', '--fits', `${ticket}@1`)).root).toBe(roots[1])
  const getting = cli(['get', `${ticket}@2`, '-o', dir, '--seed-for', '1m', '--json'])
  await getting.event('done')
  expect(readFileSync(`/proc/${getting.process.pid}/cmdline`, 'utf8')).toContain('get <secret> -o')
  expect((await lastOf(['verify', dir, '--root', `${ticket}@2`])).root).toBe(roots[2])
})

test.runIf(IS_LONG)('--number waits for a version to come, and fails for one that is gone', async () => {
  const { ticket, publish } = await channelOf(3)
  const dir = scratch()
  const follow = (...flags) => cli(['follow', ticket, '-o', dir, '--json', ...flags])
  const waiting = follow('--number', '4')
  expect((await waiting.event('warning')).message).toMatch(/not been published yet; .*: 2, 3; still trying/)
  await publish(4)
  expect((await waiting.event('version')).version).toBe(4)
  await waiting.kill()
  const gone = await follow('--number', '1').ended
  expect(gone.events.at(-1)).toMatchObject({ code: 'NOT_FOUND', message: expect.stringMatching(/kept: 3, 4$/) })
  expect(currentIn(dir)).toBe('versions/4')
})

test.runIf(IS_LONG)('after a rollback, a follower still refuses an older version that is replayed', async () => {
  const [keyFile, dir] = [teamKey(), scratch()]
  const { publisher, ticket } = await channelOf(3, { keyFile, dir })
  await publisher.stop()
  await cli(['follow', ticket, '-o', dir, '--once', '--number', '1', '--keep', '1']).succeeded()
  const replayer = await startPeer()
  await replayer.publish('policy', checkpoint(2), { keyFile, number: 2 })
  const forward = await lastOf(['follow', ticket, '-o', dir, '--once', '--peer', replayer.addrs[0]])
  expect([forward.version, versionsIn(dir)]).toEqual([3, ['1', '3']])
})

test.runIf(IS_LONG)('current stays whole through kills in a rollback and in the way forward', async () => {
  const { ticket } = await channelOf(3, { keep: 3 })
  const dir = scratch()
  const follow = (...flags) => cli(['follow', ticket, '-o', dir, '--json', '--keep', '1', ...flags])
  await follow('--once').succeeded()
  for (let round = 0; round < 12; round++) {
    const child = follow(...[['--number', '1'], ['--number', '2'], []][round % 3])
    await child.event('following')
    await sleep(25 * round)
    await child.kill()
    expect(digestsOf(join(dir, 'current'))).toEqual(digestsOf(checkpoint(Number(currentIn(dir).at(-1)))))
  }
  await follow('--once', '--number', '1').succeeded()
  expect([currentIn(dir), versionsIn(dir)]).toEqual(['versions/1', ['1', '3']])
})
