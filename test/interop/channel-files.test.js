// What publishers and followers may delete, and what they must not.
import { mkdirSync, readdirSync, readFileSync, readlinkSync, renameSync, rmSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { eventually } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, flipByte, folderOf, MIB, sha256 } from '../support/folders.js'
import { startLocalPeer, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

async function following(options) {
  const [publisher, peer, dir] = [...(await Promise.all([startPeer(), startPeer()])), scratch()]
  const publish = (step) => publisher.publish('policy', checkpoint(step))
  const { ticket } = await publish(1)
  const follow = (more) => peer.follow(ticket, { dir, ...options, ...more })
  const follower = follow()
  await reach(follower, 1)
  return { publisher, peer, dir, publish, follow, follower }
}

test('a stored version that cannot be read is kept until it can, and only a changed one is deleted', async () => {
  const home = scratch()
  const first = await startPeer({ home })
  for (const step of [1, 2, 3]) await first.publish('policy', checkpoint(step), { keep: 3 })
  await first.stop()
  const versions = join(home, 'channels', readdirSync(join(home, 'channels'))[0], 'versions')
  const copies = Object.fromEntries(
    readdirSync(versions).map((name) => [readFileSync(join(versions, name, 'step')), join(versions, name)]),
  )
  flipByte(join(copies[1], 'model.safetensors'), -1)
  // A link to a disk that is not mounted yet.
  const away = join(scratch(), 'mounted')
  renameSync(join(copies[3], 'step'), `${away}.later`)
  symlinkSync(away, join(copies[3], 'step'))

  const peer = await startLocalPeer({ home })
  const { publisher } = await peer.channels.hold('policy')
  expect([publisher.standing.holds, readdirSync(versions).length]).toEqual([[2], 2])
  expect(publisher.problem).toMatch(/version 3 of 'policy' cannot be served now/)
  renameSync(`${away}.later`, join(copies[3], 'step'))
  const { path } = await reach((await startPeer()).follow(publisher.ticket), 3)
  expect([digestsOf(path), publisher.problem]).toEqual([digestsOf(checkpoint(3)), undefined])
})

test('pruning leaves what another program has added, edited or fetched', async () => {
  const { peer, dir, publish, follower } = await following({ keep: 1 })
  folderOf({ step: '7', 'cache/compiled': 'mine' }, join(dir, 'versions/1'))
  folderOf({ notes: 'mine' }, join(dir, 'versions/99'))
  await reach(follower, (await publish(2)).version)
  await reach(follower, (await publish(3)).version)
  await eventually(() => expect(readdirSync(join(dir, 'versions'))).toEqual(['1', '3', '99']))
  const sharer = await startPeer()
  await (await peer.open((await sharer.share(folderOf({ other: 'mine' }))).ticket)).save(join(dir, 'versions/2'))
  await reach(follower, (await publish(4)).version)

  const kept = { '1/step': '7', '1/cache/compiled': 'mine', '2/other': 'mine', '99/notes': 'mine' }
  await eventually(() => expect(readdirSync(join(dir, 'versions'))).toEqual(['1', '2', '4', '99']))
  const left = Object.entries(digestsOf(join(dir, 'versions'))).filter(([path]) => !path.startsWith('4/'))
  expect(Object.fromEntries(left)).toEqual(digestsOf(folderOf(kept)))
  expect(peer.warnings).toEqual([expect.stringMatching(/versions\/1 is pruned but for cache\/compiled, step,/)])
})

test("pruning leaves a version's file that was there before the fetch", async () => {
  const { dir, publish, follower } = await following({ keep: 1 })
  folderOf({ step: readFileSync(join(checkpoint(2), 'step')) }, join(dir, 'versions/2'))
  for (const step of [2, 3]) await reach(follower, (await publish(step)).version)
  await eventually(() => expect(readdirSync(join(dir, 'versions/2'))).toEqual(['step']))
})

test("a user's file at current or in a version's place gives way only to overwrite", async () => {
  const { dir, publish, follow, follower } = await following()
  const current = join(dir, 'current')
  folderOf({ 'versions/2/step': 'mine' }, dir)
  await publish(2)
  await expect(follower.next()).rejects.toMatchObject({ code: 'WOULD_OVERWRITE' })
  expect(digestsOf(join(dir, 'versions/2'))).toEqual({ step: sha256('mine') })

  rmSync(current)
  symlinkSync('elsewhere', current)
  await expect(follow().next()).rejects.toMatchObject({ code: 'WOULD_OVERWRITE' })
  expect(readlinkSync(current)).toBe('elsewhere')
  const forced = follow({ overwrite: true })
  await reach(forced, 2)
  expect(digestsOf(current)).toEqual(digestsOf(checkpoint(2)))

  rmSync(current)
  mkdirSync(current)
  await publish(3)
  await expect(forced.next()).rejects.toThrow(/current is a folder/)
})

test('disposing of a follower ends a pending next, and frees its folder', async () => {
  const { follow, follower } = await following()
  const pending = follower.next()
  await follower[Symbol.asyncDispose]()
  expect(await pending).toEqual({ value: undefined, done: true })
  expect((await follow().next()).value.version).toBe(1)
})

test('a publisher that closes waits while its own versions are sent, whatever else its peer is sending', async () => {
  const peer = await startLocalPeer({ maxUploadBytesPerSecond: 100_000 })
  const behind = await startLocalPeer()
  const { publisher } = await peer.channels.hold('policy')
  await publisher.publish(folderOf({ step: '1' }), {})
  await behind.channels.follow(publisher.ticket, {}, { once: true }).next()
  const { root } = await publisher.publish(folderOf({ step: '2' }), {})
  const other = await behind.open((await peer.share(folderOf({ a: seededBytes(8 * MIB, 'other') }))).ticket)
  const saving = other.save(scratch()).then(
    () => 'saved',
    () => 'closed',
  )

  // A slow follower's progress, counted in looks so that it does not depend on the clock.
  let looks = 0
  const { tally } = peer.parts.swarms.all.find((swarm) => String(swarm.root) === root)
  Object.defineProperty(tally, 'sent', { get: () => Math.min(++looks, 40) })
  const { timeoutMs } = peer.settings
  peer.settings.timeoutMs = 500
  const drained = publisher.drain(new AbortController().signal).then(() => 'drained')
  peer.settings.timeoutMs = timeoutMs
  expect([await Promise.race([drained, saving]), looks > 40]).toEqual(['drained', true])
})
