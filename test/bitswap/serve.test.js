import { once } from 'node:events'
import { join } from 'node:path'
import { CID } from 'multiformats/cid'
import { expect, test } from 'vitest'
import { MAX_QUEUED_WANTS } from '../../dist/bitswap/server.js'
import { raw } from '../dag/forge.js'
import { BitswapPeer } from '../support/bitswap-peer.js'
import { flipByte, folderOf, MIB } from '../support/folders.js'
import { startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'

const [small, big, secret] = [raw('small'), raw(seededBytes(MIB, 1)), raw('secret')]

async function setUp(options) {
  const [peer, node] = await Promise.all([startPeer(options), BitswapPeer.start()])
  const dir = folderOf({ small: small.bytes, big: big.bytes, empty: '' })
  const share = await peer.share(dir, { public: true })
  return { peer, node, dir, share, ask: (wants) => node.ask(peer.addrs[0], wants) }
}

test('wants are answered by priority, under the prefix that they came with', async () => {
  const { peer, node, share, ask } = await setUp()
  const root = CID.parse(share.root).toV0()
  await ask([raw('').cid, { cid: big.cid, priority: 9 }, { cid: root, priority: 5 }, { cid: small.cid, kind: 'have' }])
  await node.until(({ blocks, presences }) => blocks.length + presences.length === 4)
  expect(node.presences).toEqual([[String(small.cid), true]])
  expect(node.blocks.map(({ prefix, data }) => [prefix, raw(data).cid.multihash.digest])).toEqual(
    [
      ['\x01\x55\x12\x20', big.cid.multihash.digest],
      ['\x00\x70\x12\x20', Buffer.from(root.multihash.digest)],
      ['\x01\x55\x12\x20', raw('').cid.multihash.digest],
    ].map(([prefix, digest]) => [prefix, expect.toSatisfy((found) => Buffer.from(digest).equals(found))]),
  )
  expect(peer.stats().bytes.sent).toBe(node.blocks.reduce((sum, { data }) => sum + data.length, 0))
})

test('a reply that the upload limit cuts into pieces comes whole, and no sooner than the limit allows', async () => {
  const { node, ask } = await setUp({ maxUploadBytesPerSecond: 2 * MIB })
  const askedAt = performance.now()
  await ask([big.cid])
  await node.until(({ blocks }) => blocks.length > 0)
  expect(performance.now() - askedAt).toBeGreaterThan(400)
  expect(big.bytes.equals(node.blocks[0].data)).toBe(true)
})

test('a private model, and a public one that has closed, look like one that is not here', async () => {
  const { peer, node, share, ask } = await setUp()
  const hidden = await peer.share(folderOf({ secret: secret.bytes, small: small.bytes }))
  await share.close()
  const cids = [CID.parse(hidden.root), secret.cid, small.cid, CID.parse(share.root), raw('unknown').cid]
  await ask([{ cid: big.cid, sendDontHave: false }, ...cids])
  await node.until(({ presences }) => presences.length >= cids.length)
  expect(node.presences).toEqual(cids.map((cid) => [String(cid), false]))
  expect(node.blocks).toEqual([])
})

test('a file that was edited is not sent, and is named', async () => {
  const { peer, node, dir, ask } = await setUp()
  flipByte(join(dir, 'big'), 5)
  await ask([big.cid])
  await node.until(({ messages }) => messages.length > 0)
  expect(node.presences).toEqual([[String(big.cid), false]])
  expect(peer.warnings.join()).toContain('big has changed')
})

test('a flood of wants is cut to the limit, and a cancelled want is not answered', async () => {
  const { node, ask } = await setUp()
  const flood = Array.from({ length: 5000 }, (_, number) => raw(String(number)).cid)
  await ask([big.cid, { cid: big.cid, kind: 'cancel' }, ...flood])
  await node.until(({ presences }) => presences.length >= MAX_QUEUED_WANTS)
  await ask([{ cid: small.cid, priority: 0 }])
  await node.until(({ blocks }) => blocks.length > 0)
  expect(node.presences).toHaveLength(MAX_QUEUED_WANTS)
  expect(node.blocks.map(({ data }) => data.length)).toEqual([small.size])
})

test('a peer that does not read costs one reply, and holds up nobody else', async () => {
  const { peer, node, ask } = await setUp()
  const stalled = await BitswapPeer.start()
  const { promise: opened, resolve } = Promise.withResolvers()
  await stalled.node.handle('/ipfs/bitswap/1.2.0', (stream) => resolve(stream.pause()), { force: true })
  for (let times = 0; times < 5; times++) await stalled.ask(peer.addrs[0], [big.cid])
  await opened
  await ask([small.cid])
  await node.until(({ blocks }) => blocks.length > 0)
  expect(peer.stats().bytes.sent).toBe(big.size + small.size)
})

test.each([
  ['is over 4 MiB', [Buffer.of(0x81, 0x80, 0x80, 0x02)]],
  ['has a length that does not end', [Buffer.of(0x80, 0x80, 0x80, 0x80, 0x80)]],
  ['is not protobuf', [Buffer.of(2, 0x0a, 0x7f)]],
  ['would be the third of 4 MiB on its way', Array(3).fill(Buffer.of(0x80, 0x80, 0x80, 0x02, 0))],
])('a message that %s has its stream reset', async (_, starts) => {
  const { peer, node, ask } = await setUp()
  const streams = await Promise.all(starts.map(() => node.open(peer.addrs[0])))
  const reset = Promise.any(streams.map((stream) => once(stream, 'close')))
  for (const [index, stream] of streams.entries()) stream.send(starts[index])
  await reset
  expect(streams.filter(({ status }) => status === 'reset')).toHaveLength(1)
  for (const stream of streams) stream.abort(new Error('given up'))
  await ask([small.cid])
  await node.until(({ blocks }) => blocks.length > 0)
})
