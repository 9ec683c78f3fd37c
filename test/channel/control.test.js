import { readdirSync } from 'node:fs'
import { expect, test } from 'vitest'
import { eventually } from '../daemon/start-daemon.js'
import { reach } from '../support/channels.js'
import { folderOf, tensorFile } from '../support/folders.js'
import { startLocalPeer, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const step = (number) => folderOf({ 'step.txt': String(number) })
const appliedAt = ({ followers }) => followers.map(({ applied }) => applied ?? 0).sort()
const waitFor = (publisher, wait, signal) => publisher.waitForFollowers({ until: 'applied', ...wait }, signal)
const filesIn = ({ path }) => readdirSync(path).filter((name) => name !== '.tensorswap')

test('a publisher sees each follower of a peer, and no reader, and waits without holding up a publish', async () => {
  const [own, peer, reader] = await Promise.all([0, 1, 2].map(() => startLocalPeer()))
  const { publisher, release } = await own.channels.hold('policy')
  await expect(waitFor(publisher, { version: 1 })).rejects.toMatchObject({ code: 'NOT_FOUND' })
  const { ticket } = await publisher.publish(step(1), {})
  await reader.open(ticket)
  const followers = [peer.follow(ticket), peer.follow(ticket), own.follow(ticket)]
  await waitFor(publisher, { until: 'held', version: 1, followers: 3 })
  expect(publisher.followers.map(({ holds, applied }) => [holds, applied])).toEqual(Array(3).fill([[1], undefined]))
  expect(() => followers[0].markApplied(2)).toThrow(/has not come yet/)

  const waiting = waitFor(publisher, { version: 1 })
  await publisher.publish(step(2), {})
  for (const follower of followers) follower.markApplied((await reach(follower, 2)).version)
  await waiting
  followers[0].markApplied(1)
  await eventually(() => expect(appliedAt(publisher)).toEqual([1, 2, 2]))
  await expect(waitFor(publisher, { version: 2, timeoutMs: 1 })).rejects.toThrow(/^2 of 3 .* has applied 1 and holds/)

  const withoutIt = waitFor(publisher, { version: 2 })
  await followers[0].close()
  await withoutIt
  const closed = expect(waitFor(publisher, { version: 2, followers: 3 })).rejects.toMatchObject({ code: 'CLOSED' })
  const ids = publisher.followers.map(({ id }) => id)
  await release()
  await closed
  const { publisher: again } = await own.channels.hold('policy')
  await waitFor(again, { version: 2, followers: 2 })
  expect(again.followers.map(({ id }) => id)).toEqual(ids)
})

test('a follower that the publisher does not let in reports through another', async () => {
  const [own, near, far] = await Promise.all([0, 1, 2].map(() => startLocalPeer()))
  const { publisher } = await own.channels.hold('policy')
  const { ticket } = await publisher.publish(step(1), {})
  await reach(near.follow(ticket), 1)
  // A full mesh does this too: it names other peers, and ends the session.
  const [mesh] = own.channels.admitters
  await eventually(() => expect([...mesh.sessions].some(({ contact }) => contact)).toBe(true))
  mesh.join = async (session) => {
    mesh.tellOfOthers(session)
    session.stream.close('full')
    return 'full'
  }
  const follower = far.follow(ticket)
  follower.markApplied((await reach(follower, 1)).version)
  await waitFor(publisher, { version: 1, followers: 1 })
  expect([mesh.isConnected(far.id), appliedAt(publisher)]).toEqual([false, [0, 1]])
  await far.stop()
  await eventually(() => expect(appliedAt(publisher)).toEqual([0]))
})

test('numbers in metadata stay numbers, also in a folder that is followed again', async () => {
  const [peer, dir] = [await startLocalPeer(), scratch()]
  const metadata = { step: 7, text: '7', lr: 1e-6, large: 2 ** 60, zero: -0, loss: Number.NaN, best: -1 / 0 }
  const { ticket } = await peer.publish('policy', step(1), { metadata })
  for (const _ of ['fetched', 'stored']) {
    const follower = peer.follow(ticket, { dir })
    expect((await reach(follower, 1)).metadata).toEqual(metadata)
    await follower.close()
  }
  for (const value of [1n, null, {}, { spelledNumber: '0x10' }])
    await expect(peer.publish('policy', step(2), { metadata: { value } })).rejects.toThrow(/a string or a number/)
})

test('include and exclude take the files that they take for share', async () => {
  const home = scratch()
  const peer = await startPeer({ home })
  const source = folderOf({
    'model.safetensors.index.json': JSON.stringify({ weight_map: { a: 'a.safetensors', b: 'b.safetensors' } }),
    'a.safetensors': tensorFile({ a: 5 }),
    'b.safetensors': tensorFile({ b: 5 }),
    'optimizer.pt': 'state',
    '.netrc': 'made up',
  })
  const filters = [{ exclude: ['optimizer.pt', 'b.*'] }, { include: ['*.safetensors', '.netrc', 'typo'] }]
  let follower
  for (const filter of filters) {
    const shared = await peer.share(source, filter)
    const warnings = peer.warnings.splice(0)
    const { ticket, root, version } = await peer.publish('policy', source, filter)
    expect([root, peer.warnings.splice(0)]).toEqual([shared.root, warnings])
    follower ??= peer.follow(ticket)
    expect(filesIn(await reach(follower, version))).not.toContain('optimizer.pt')
  }
  await expect(peer.publish('policy', source, { include: ['none'] })).rejects.toMatchObject({ code: 'NO_MATCH' })
  await expect(peer.publish('policy', source, { exclude: 'a' })).rejects.toMatchObject({ code: 'BAD_ARGUMENT' })

  // The private file was asked for by name, so a restart does not report it as a leak.
  await peer.stop()
  const { publisher } = await (await startLocalPeer({ home })).channels.hold('policy')
  expect([publisher.standing.holds, publisher.leaks]).toEqual([[1, 2], []])
})
