import { randomBytes } from 'node:crypto'
import { existsSync, readdirSync, readlinkSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { multiaddr } from '@multiformats/multiaddr'
import { CID } from 'multiformats/cid'
import { expect, onTestFinished, test, vi } from 'vitest'
import { PatchDownload } from '../../dist/channel/patch/patch-download.js'
import { ownChannel, signVersion, verifyVersion } from '../../dist/channel/record.js'
import { TURN_MS } from '../../dist/channel/version-fetch.js'
import { contactAt } from '../../dist/host/address.js'
import { encodeChannelTicket, parseChannelTicket } from '../../dist/session/ticket.js'
import { eventually } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, flipByte, folderOf, MIB } from '../support/folders.js'
import { startLocalPeer, startPeer, teamKey } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const versionsIn = (dir) => readdirSync(join(dir, 'versions')).sort()
const copiesIn = (home) => versionsIn(join(home, 'channels', readdirSync(join(home, 'channels'))[0])).length
const at = (ticket, peer) => {
  const contact = contactAt(multiaddr(peer.addrs[0]))
  return encodeChannelTicket({ ...parseChannelTicket(ticket), peers: [contact] })
}

test('followers get what was published, though it is overwritten, and both sides keep what they are told', async () => {
  const [home, dir, source] = [scratch(), scratch(), checkpoint(1)]
  const [publisher, peer] = await Promise.all([startPeer({ home }), startPeer()])
  const first = await publisher.publish('policy', source, { metadata: { step: '1' } })
  checkpoint(9, MIB, source)
  const follower = peer.follow(first.ticket, { dir, keep: 1 })
  const inUse = await reach(follower, 1)
  expect(inUse).toMatchObject({ version: 1, root: first.root, metadata: { step: '1' } })
  expect(follower.poll()).toBeUndefined()

  for (const step of [2, 3, 4]) await publisher.publish('policy', checkpoint(step, MIB, source))
  await eventually(() =>
    expect([readlinkSync(join(dir, 'current')), versionsIn(dir)]).toEqual(['versions/4', ['1', '4']]),
  )
  expect(digestsOf(inUse.path)).toEqual(digestsOf(checkpoint(1)))
  expect(digestsOf((await follower.next()).value.path)).toEqual(digestsOf(source))
  await eventually(() => expect([versionsIn(dir), copiesIn(home)]).toEqual([['4'], 2]))

  const waiting = follower.next()
  await peer.stop()
  expect(await waiting).toEqual({ value: undefined, done: true })
  expect([publisher.warnings, peer.warnings]).toEqual([[], []])
})

test('three followers cost the publisher about one delta', async () => {
  const [publisher, ...peers] = await Promise.all([0, 1, 2, 3].map(() => startLocalPeer()))
  const { ticket } = await publisher.publish('policy', checkpoint(1, 4 * MIB))
  const followers = peers.map((peer) => peer.follow(ticket))
  await Promise.all(followers.map((follower) => reach(follower, 1)))
  // Peers are counted and not sessions, since two followers that dial each other may have two.
  const holders = ({ channels }) => {
    const holding = [...channels.admitters[0].sessions].filter(({ state }) => state.standing?.holds.includes(1))
    return new Set(holding.map(({ session }) => session.remoteId)).size
  }
  await eventually(() => expect(peers.map(holders)).toEqual([3, 3, 3]))
  // Followers turn to the publisher once the first one's turn has run out, as it can on a busy machine.
  const schedule = setTimeout
  vi.stubGlobal('setTimeout', (call, ms, ...rest) => schedule(call, ms === TURN_MS ? 60_000 : ms, ...rest))
  const { step } = PatchDownload.prototype
  vi.spyOn(PatchDownload.prototype, 'step').mockImplementation(function () {
    step.call(this, 0)
  })
  onTestFinished(() => vi.unstubAllGlobals().restoreAllMocks())
  const before = publisher.stats().bytes.sent
  await publisher.publish('policy', checkpoint(2, 4 * MIB))
  const versions = await Promise.all(followers.map((follower) => reach(follower, 2)))
  expect(publisher.stats().bytes.sent - before).toBeLessThan(1.5 * versions[0].wireBytes)
})

test('a follower passes on deltas and whole versions once the publisher has gone', async () => {
  const [publisher, first, second] = await Promise.all([0, 1, 2].map(() => startLocalPeer()))
  const [dir, source] = [scratch(), checkpoint(3, 2 * MIB)]
  const { ticket } = await publisher.publish('policy', checkpoint(1, 2 * MIB))
  const follower = first.follow(ticket)
  await reach(follower, 1)
  for await (const _ of second.follow(ticket, { dir })) break
  await publisher.publish('policy', source)
  const direct = await reach(follower, 2)
  await publisher.stop()

  const resumed = second.follow(at(ticket, first), { dir })
  const passed = (await resumed.next()).value
  await resumed.close()
  const whole = await reach(second.follow(at(ticket, first)), 2)
  for (const { path } of [direct, passed, whole]) expect(digestsOf(path)).toEqual(digestsOf(source))
  for (const { wireBytes, bytes } of [direct, passed]) expect(wireBytes).toBeLessThan(0.1 * bytes)
})

test('followers that join together learn of each other', async () => {
  const [publisher, ...peers] = await Promise.all([0, 1, 2, 3].map(() => startLocalPeer()))
  const { ticket } = (await publisher.channels.hold('policy')).publisher
  await Promise.all(peers.map((peer) => peer.follow(ticket).opened))
  const known = ({ channels }) =>
    new Set([...channels.admitters[0].sessions].map(({ session }) => session.remoteId)).size
  await eventually(() => expect(peers.map(known)).toEqual([3, 3, 3]))
})

test('a version is spared while it is fetched, and its follower moves on once it is pruned', async () => {
  const home = scratch()
  const [publisher, peer] = await Promise.all([startLocalPeer({ home, maxUploadBytesPerSecond: 100_000 }), startPeer()])
  const { ticket } = await publisher.publish('policy', checkpoint(1, 8 * MIB), { keep: 1 })
  const follower = peer.follow(ticket)
  const [mesh] = publisher.channels.admitters
  await eventually(() => expect(mesh.standings.flatMap(({ needs }) => needs)).toEqual([1]))
  for (const step of ['2', '3']) await publisher.publish('policy', folderOf({ step }), { keep: 1 })
  expect(copiesIn(home)).toBe(2)

  await publisher.stop()
  const copies = join(home, 'channels', readdirSync(join(home, 'channels'))[0], 'versions')
  for (const copy of readdirSync(copies))
    if (existsSync(join(copies, copy, 'model.safetensors'))) rmSync(join(copies, copy), { recursive: true })
  const restarted = await startLocalPeer({ home, peers: peer.addrs })
  await restarted.channels.hold('policy')
  expect((await follower.next()).value.version).toBe(3)
})

test('forged and replayed announcements move no follower, across a restart too', async () => {
  const [dir, staleDir] = [scratch(), scratch()]
  const [publisher, stale, peer] = await Promise.all([startLocalPeer(), startLocalPeer(), startPeer()])
  const { ticket, root } = await publisher.publish('policy', checkpoint(1))
  const behind = stale.follow(ticket, { dir: staleDir })
  await reach(behind, 1)
  await behind.close()
  await publisher.publish('policy', checkpoint(2))
  for await (const { version } of peer.follow(ticket, { dir })) if (version === 2) break
  await publisher.stop()

  await stale.follow(ticket, { dir: staleDir }).opened
  const follower = peer.follow(at(ticket, stale), { dir })
  expect((await follower.next()).value.version).toBe(2)

  const [mesh] = stale.channels.admitters
  const forged = signVersion(ownChannel(randomBytes(32)), { number: 9, root: CID.parse(root), metadata: {} })
  const body = mesh.latest.signed.body.map((byte, index) => (index === 8 ? byte + 1 : byte))
  expect(verifyVersion(mesh.channel, mesh.latest.signed)).toBeDefined()
  expect(verifyVersion(mesh.channel, { ...mesh.latest.signed, body })).toBeUndefined()
  mesh.advance(forged)
  await eventually(() => expect(peer.warnings.join()).toMatch(/key has not signed, and was dropped/))
  expect([follower.poll(), readlinkSync(join(dir, 'current'))]).toEqual([undefined, 'versions/2'])
})

test('a publisher restarted elsewhere with the key file carries on above its followers', async () => {
  const keyFile = teamKey()
  const [first, peer] = await Promise.all([startPeer(), startPeer()])
  const { ticket } = await first.publish('policy', checkpoint(1), { keyFile, number: 7 })
  const follower = peer.follow(ticket)
  await reach(follower, 7)
  await first.stop()

  const second = await startPeer({ peers: peer.addrs })
  const { version } = await second.publish('policy', checkpoint(2), { keyFile })
  expect(version).toBe(8)
  expect(second.warnings.join()).toMatch(/follower of 'policy' is ahead, at a version 7/)
  expect((await reach(follower, 8)).wireBytes).toBeGreaterThan(0)
  await expect(second.publish('policy', checkpoint(2), { keyFile, number: 8 })).rejects.toThrow(/reached version 8/)
})

test('a follower finds a publisher through the DHT', async () => {
  const { addrs } = await startLocalPeer({}, { isDaemon: true })
  const [publisher, peer] = await Promise.all([0, 1].map(() => startPeer({ peers: addrs })))
  const { ticket, root } = await publisher.publish('policy', folderOf({ step: '1' }))
  const follower = peer.follow(encodeChannelTicket({ ...parseChannelTicket(ticket), peers: [] }))
  expect((await reach(follower, 1)).root).toBe(root)
})

test('a publisher that is back at its address is found, and a damaged or missing base only costs time', async () => {
  const [home, dir] = [scratch(), scratch()]
  const [first, peer] = await Promise.all([startPeer({ home }), startPeer()])
  const { ticket } = await first.publish('policy', checkpoint(1))
  const follower = peer.follow(ticket, { dir })
  flipByte(join((await reach(follower, 1)).path, 'model.safetensors'), -1)
  const listen = [first.addrs[0].replace(/\/p2p\/.*/, '')]
  await first.stop()
  const second = await startPeer({ home, listen })
  for (const step of [2, 3]) {
    expect((await second.publish('policy', checkpoint(step))).version).toBe(step)
    const { path } = await reach(follower, step)
    expect(digestsOf(path)).toEqual(digestsOf(checkpoint(step)))
    rmSync(path, { recursive: true })
  }
})

test('mistakes get errors that name the cause', async () => {
  const [home, dir, source] = [scratch(), scratch(), checkpoint(1)]
  const [peer, twin] = await Promise.all([startPeer({ home }), startPeer({ home })])
  const [one, other] = await Promise.all(['one', 'other'].map((name) => peer.publish(name, source)))
  const follower = peer.follow(one.ticket, { dir })
  await reach(follower, 1)
  await expect(twin.follow(one.ticket, { dir }).next()).rejects.toThrow(/is already following into/)
  await follower.close()
  await expect(twin.follow(other.ticket, { dir }).next()).rejects.toThrow(/holds another channel/)
  const foreign = folderOf({ 'versions/1/notes': 'mine' })
  await expect(twin.follow(one.ticket, { dir: foreign }).next()).rejects.toThrow(/was not made by a follow/)
  await expect(twin.publish('one', source)).rejects.toThrow(/is already publishing 'one'/)
  await expect(peer.publish('one', join(source, 'absent'))).rejects.toMatchObject({ code: 'NOT_FOUND' })
  await expect(peer.publish('one', source, { metadata: { step: true } })).rejects.toThrow(
    /metadata.step must be a string/,
  )
  await expect(peer.publish('', source)).rejects.toThrow(/a channel's name/)
  const { ticket } = await peer.share(source)
  await expect(peer.open(`${ticket}@1`)).rejects.toThrow(/only a channel's ticket takes an @number/)
  expect(() => peer.follow(ticket)).toThrow(/is for a model, and not for a channel/)
  expect((await peer.publish('one', source)).version).toBe(2)
})
