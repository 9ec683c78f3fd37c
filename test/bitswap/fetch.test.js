import { join } from 'node:path'
import * as dagPb from '@ipld/dag-pb'
import { UnixFS } from 'ipfs-unixfs'
import { expect, test } from 'vitest'
import { block } from '../dag/forge.js'
import { hexOf, imported } from '../dag/imported.js'
import { refusal } from '../dag/models.js'
import { BitswapPeer, startLocalPeer } from '../support/bitswap-peer.js'
import { digestsOf, flipByte, folderOf, tensorFile } from '../support/folders.js'
import { collect, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'

const FILES = { 'config.json': '{}', empty: '', 'model.safetensors': tensorFile({ a: 5000, b: 20_000 }) }
const CHUNK = 1000

async function setUp({ files = FILES, chunkSize = CHUNK, script, ...options } = {}) {
  const { root, stored } = await imported(files, { chunkSize })
  const node = await BitswapPeer.start({ stored, ...script })
  return { root: String(root), node, peer: await startPeer({ peers: [node.address], ...options }) }
}

async function expectSaves(model, files = FILES, dir = scratch()) {
  const result = await model.save(dir)
  expect(digestsOf(dir)).toEqual(digestsOf(folderOf(files)))
  return result
}

/** The key in `stored` of the leaf in the middle of tensor `b`. */
const middleOf = ({ stored }) =>
  [...stored].find(([, bytes]) => Buffer.from(bytes).includes(FILES['model.safetensors'].subarray(15_000, 15_100)))[0]

test('a model with dag-pb leaves is sliced, streamed, saved and repaired, and no leaf of the manifest comes twice', async () => {
  const { root, node, peer } = await setUp()
  const model = await peer.open(root)
  const [dir, before] = [scratch(), node.wants.filter(({ kind }) => kind === 'block').map(({ cid }) => String(cid))]
  const { data } = await model.tensor('b', { slice: { dim: 0, start: 4321, end: 6000 } })
  expect(Buffer.from(data)).toEqual(seededBytes(20_000, 'b').subarray(4321, 6000))
  expect((await collect(model.stream())).map(({ name, data }) => seededBytes(data.length, name).equals(data))).toEqual([
    true,
    true,
  ])
  expect(await expectSaves(model, FILES, dir)).toMatchObject({ transport: 'bitswap', reusedBytes: 0 })
  const later = node.wants.filter(({ kind }) => kind === 'block').slice(before.length)
  expect(later.filter(({ cid }) => before.includes(String(cid)))).toEqual([])

  await model.close()
  flipByte(join(dir, 'model.safetensors'), 12_345)
  expect(await expectSaves(await peer.open(root), FILES, dir)).toMatchObject({ wireBytes: CHUNK })
})

test('such a model goes on to other peers over lanes, and to other nodes with its leaves wrapped', async () => {
  const { root, stored } = await imported(FILES, { chunkSize: CHUNK })
  const node = await BitswapPeer.start({ stored })
  const peer = await startLocalPeer([node.address])
  const model = await peer.open(String(root))
  await expectSaves(model)
  const second = await startPeer({ peers: peer.addrs })
  expect(await expectSaves(await second.open(String(root)))).toMatchObject({ transport: 'lane' })
  await peer.republish(model, true)
  const other = await BitswapPeer.start()
  await other.ask(peer.addrs[0], [node.wants.find(({ cid }) => hexOf(cid) === middleOf(node)).cid])
  await other.until(({ blocks }) => blocks.length > 0)
  expect(Buffer.from(other.blocks[0].data).equals(node.stored.get(middleOf(node)))).toBe(true)
})

test('an upgrade copies the leaves that it has, and removes a file of the old version', async () => {
  const { root, node, peer } = await setUp()
  const dir = scratch()
  await expectSaves(await peer.open(root), FILES, dir)
  const renamed = Buffer.concat([FILES['model.safetensors'].subarray(0, 20_000), Buffer.alloc(CHUNK)])
  const files = { 'config.json': FILES['config.json'], 'renamed.bin': renamed }
  const next = await imported(files, { chunkSize: CHUNK })
  for (const entry of next.stored) node.stored.set(...entry)
  expect(await expectSaves(await peer.open(String(next.root)), files, dir)).toMatchObject({ wireBytes: CHUNK })
})

test('two models that share leaves come from one node at once, within its 1,024 wants', async () => {
  const files = [1, 2].map((seed) => ({ shared: seededBytes(6000, 0), own: seededBytes(12_000, seed) }))
  const trees = await Promise.all(files.map((each) => imported(each, { chunkSize: 20 })))
  const node = await BitswapPeer.start({ stored: new Map(trees.flatMap(({ stored }) => [...stored])) })
  const peer = await startPeer({ peers: [node.address] })
  const models = await Promise.all(trees.map(({ root }) => peer.open(String(root))))
  node.holds = () => true
  const saving = Promise.all(models.map((model, index) => expectSaves(model, files[index])))
  await node.until(({ ledger }) => ledger.size >= 1024)
  node.release()
  await saving
  expect(node.mostWants).toBe(1024)
})

test('an urgent want has the higher priority, and an aborted one is cancelled', async () => {
  const { root, node, peer } = await setUp()
  const model = await peer.open(root)
  node.holds = () => true
  const aborter = new AbortController()
  const low = model.tensor('a', { priority: 'low', signal: aborter.signal })
  await node.until(({ ledger }) => ledger.size >= 5)
  const lowest = Math.max(...[...node.ledger.values()].map(({ priority }) => priority))
  const urgent = model.tensor('b', { priority: 'urgent' })
  aborter.abort()
  await expect(low).rejects.toMatchObject({ code: 'ABORTED' })
  await node.until(
    ({ ledger }) => ledger.size === 21 && [...ledger.values()].every(({ priority }) => priority > lowest),
  )
  node.release()
  await urgent
})

test('a dropped reply is asked for again, and so is a block that the node gets later', async () => {
  const { root, node, peer } = await setUp({ timeoutMs: 4000 })
  const model = await peer.open(root)
  const key = middleOf(node)
  const bytes = node.stored.get(key)
  node.stored.delete(key)
  let asks = 0
  node.holds = (cid) => hexOf(cid) === key && asks++ === 0
  const saving = expectSaves(model)
  await node.until(({ wants }) => wants.filter(({ cid, kind }) => hexOf(cid) === key && kind === 'cancel').length === 2)
  node.stored.set(key, bytes)
  await saving
})

test('a node that flips a bit is dropped, and another gives the rest', async () => {
  const { root, node, peer } = await setUp()
  const model = await peer.open(root)
  node.tamper = (bytes) => Uint8Array.from(bytes).with(100, bytes[100] ^ 1)
  await expect(model.save(scratch())).rejects.toThrow(refusal('BAD_BLOCK', node.id))

  const honest = await BitswapPeer.start({ stored: node.stored, holds: () => true })
  node.tamper = (bytes) => bytes.subarray(1)
  const careful = await startPeer({ peers: [node.address, honest.address] })
  const opening = careful.open(root)
  await expect.poll(() => careful.warnings.join(), { timeout: 20_000 }).toContain('failed its hash')
  honest.release()
  await expectSaves(await opening)
})

test('a leaf in an unusual encoding is unsupported, and no lie', async () => {
  const leaf = block(Buffer.from('0a09180308021203616263', 'hex'))
  const over = (Name, { cid, bytes }, data) =>
    block(dagPb.encode({ Data: new UnixFS(data).marshal(), Links: [{ Name, Hash: cid, Tsize: bytes.length }] }))
  const file = over('', leaf, { type: 'file', blockSizes: [3n] })
  const root = over('f', file, { type: 'directory' })
  const node = await BitswapPeer.start({
    stored: new Map([leaf, file, root].map(({ cid, bytes }) => [hexOf(cid), bytes])),
  })
  const model = await (await startPeer({ peers: [node.address] })).open(String(root.cid))
  await expect(model.file('f')).rejects.toThrow(refusal('UNSUPPORTED_FORMAT', '--raw-leaves'))
})

test.each([
  ['lacks the root', 'UNREACHABLE', 'does not have', { stored: new Map() }],
  ['never answers', 'TIMEOUT', 'sent nothing', { holds: () => true }],
])('a node that %s is named', async (_, code, text, script) => {
  const { root, node, peer } = await setUp({ script, timeoutMs: 1000, waitMs: 1500 })
  const error = await peer.open(root).catch((error) => error)
  expect(error).toEqual(refusal(code, node.id))
  expect(error.message).toContain(text)
})

test.each([
  ['lacks a block', 'only part', (node) => node.stored.delete(middleOf(node))],
  ['goes silent', 'sent nothing', (node) => Object.assign(node, { holds: () => true })],
  ['stops', 'connection', (node) => node.node.stop()],
])('a node that %s after the manifest is named', async (_, text, spoil) => {
  const { root, node, peer } = await setUp({ timeoutMs: 1000, waitMs: 20_000 })
  const model = await peer.open(root)
  await spoil(node)
  const { message } = await model.tensor('b').catch((error) => error)
  expect(message).toContain(node.id)
  expect(message).toContain(text)
})
