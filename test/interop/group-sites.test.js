// Sites over real links, with each kind of coordinator. test/collective/sites.test.js has the protocol's finer cases.
import { expect, test } from 'vitest'
import { startEtcd } from '../support/etcd.js'
import { startLocalPeer } from '../support/peers.js'

const errorsOf = async (calls) => (await Promise.allSettled(calls)).map(({ reason }) => reason)
const joinAs = (peers, ticket, id) =>
  peers.map((peer, shard) => peer.joinGroup(ticket, {}, { id, shard, shards: peers.length }))

test.each(['an embedded coordinator', 'etcd'])('sites join, sync, reduce and go as a whole, with %s', async (kind) => {
  const peers = await Promise.all(Array.from({ length: 4 }, () => startLocalPeer()))
  const [first, second] = [peers.slice(0, 2), peers.slice(2)]
  const etcd = kind === 'etcd' ? [(await startEtcd()).url] : []
  const { ticket } = await peers[0].createGroup({ minWorkers: 1, etcd })
  const sync = (group, value) => group.syncState(() => ({ tensors: { w: Float32Array.of(value) } }))
  const reduce = (groups) => groups.map((group, at) => group.allReduce({ [`w${at % 2}`]: Float32Array.of(at) }))

  const founders = await Promise.all(joinAs(first, ticket, 'first'))
  await Promise.all(founders.map(sync))
  await expect(second[0].joinGroup(ticket)).rejects.toThrow(`it has 1 rank, but the site ${first[0].id} has 2 ranks`)

  const joiners = await Promise.all(joinAs(second, ticket, 'second'))
  const taken = Promise.all(joiners.map((group) => sync(group, -1)))
  while (founders[0].size < 2) await Promise.all(founders.map(sync))
  expect((await taken).map(({ state }) => state.tensors.w[0])).toEqual([0, 1])

  const all = [...founders, ...joiners]
  const results = await Promise.all(reduce(all))
  expect(results.map(({ tensors }) => Object.values(tensors)[0][0])).toEqual([2, 4, 2, 4])
  for (const { contributors } of results) expect(contributors).toEqual([first[0].id, second[0].id])
  expect(all.map(({ rank }) => rank)).toEqual([0, 0, 1, 1])

  // An abort ends a seat with no word to the others, as a death does.
  const calls = [...reduce([founders[0]]), founders[1].barrier({ signal: AbortSignal.abort() })]
  const [[dropped], rest] = await Promise.all([errorsOf(calls), Promise.all(reduce(joiners))])
  expect(dropped).toMatchObject({ code: 'DROPPED', message: expect.stringContaining('rank 1') })
  for (const { contributors } of rest) expect(contributors).toEqual([second[0].id])

  await sync(joiners[0], 0)
  await joiners[0].leave()
  await sync(joiners[1], 1)
  await joiners[1].leave()
})

test.each([
  [{ id: '', shard: 0, shards: 2 }, "the site's id"],
  [{ id: 'a', shard: 2, shards: 2 }, 'the rank in the site'],
  [{ id: 'a', shard: 0, shards: 1025 }, "the site's size"],
])('the site %o is refused', async (site, what) => {
  const peer = await startLocalPeer()
  const { ticket } = await peer.createGroup({})
  await expect(peer.joinGroup(ticket, {}, site)).rejects.toThrow(what)
})
