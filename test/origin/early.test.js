import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, expect, it, vi } from 'vitest'
import { digestsOf, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { cli, collect, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { NAME, startHub, useHub } from './stand-in.js'

const LAYERS = Object.fromEntries([0, 1, 2, 3].map((layer) => [`layers.${layer}.weight`, MIB + layer]))
const FILES = { 'config.json': '{}', 'model.safetensors': tensorFile(LAYERS) }
const LAYER_ONE = { layers: { first: 1, last: 1 } }

afterEach(() => vi.unstubAllEnvs())

async function setUp(options) {
  const hub = await startHub(FILES, undefined, options)
  return { hub, folder: useHub(hub), peer: await startPeer() }
}

function flipping(at) {
  return (bytes, { path, offset }) => {
    if (path !== 'model.safetensors' || at < offset || at >= offset + bytes.length) return undefined
    return Buffer.from(bytes).fill(~bytes[at - offset], at - offset, at - offset + 1)
  }
}

it('lists tensors from the headers alone, writes nothing, and has no root', async () => {
  const { hub, peer, folder } = await setUp()
  const model = await peer.open(NAME, { early: true })
  expect([...model.tensors.keys()]).toEqual(Object.keys(LAYERS))
  expect(JSON.parse(JSON.stringify(model.files.get('config.json')))).toEqual({ path: 'config.json', size: 2 })
  for (const read of [() => model.root, () => model.files.get('config.json').cid])
    expect(read).toThrow(expect.objectContaining({ code: 'NO_ROOT' }))
  await model.close()
  expect([hub.counts.payloadBytes < 20_000, existsSync(folder)]).toEqual([true, false])
})

it('reads only what is asked for, once, and a later fetch reads only the rest', async () => {
  const { hub, peer, folder } = await setUp()
  const model = await peer.open(NAME, { early: true })
  for (const _ of [1, 2])
    expect(sha256((await model.tensor('layers.2.weight')).data)).toBe(sha256(seededBytes(MIB + 2, 'layers.2.weight')))
  await model.close()
  expect(hub.counts.payloadBytes).toBeLessThan(1.05 * MIB)
  expect(existsSync(join(folder, 'snapshots'))).toBe(false)
  await peer.share(NAME)
  expect(hub.counts.payloadBytes).toBeLessThan(4.1 * MIB)
  expect(readdirSync(join(folder, 'blobs'))).toHaveLength(2)
})

it("has share's root, and has filled the cache, once every file has been read", async () => {
  const { hub, peer, folder } = await setUp()
  const model = await peer.open(NAME, { early: true })
  await Promise.all([model.file('config.json'), collect(model.layers())])
  const shared = await peer.share(folderOf(FILES))
  await vi.waitFor(() => expect(model.root).toBe(shared.root), 10_000)
  expect(model.files).toEqual((await peer.open(shared.ticket)).files)
  expect(digestsOf(join(folder, 'snapshots', hub.commit))).toEqual(digestsOf(folderOf(FILES)))
})

it('saves a pick with the bytes of an ordinary one, into a folder that verifies', async () => {
  const { hub, peer } = await setUp()
  const [early, ordinary] = [scratch(), scratch()]
  const options = { include: ['*'] }
  const result = await (await peer.open(NAME, { ...options, early: true })).save(early, LAYER_ONE)
  await (await peer.open((await peer.share(folderOf(FILES))).ticket, options)).save(ordinary, LAYER_ONE)
  expect(digestsOf(early)).toEqual(digestsOf(ordinary))
  expect([result.originBytes, result.reusedBytes, Object.keys(result).includes('root')]).toEqual([
    hub.counts.payloadBytes,
    0,
    false,
  ])
  expect(result.originBytes).toBeLessThan(1.05 * MIB)
  await cli(['verify', early]).succeeded()
})

it('saves whole files as a model that is not early would, without reading anything twice', async () => {
  const { hub, peer } = await setUp()
  const [model, out] = [await peer.open(NAME, { early: true }), scratch()]
  await model.tensor('layers.0.weight')
  const { root } = await model.save(out)
  expect([root, model.root]).toEqual(Array(2).fill((await peer.share(folderOf(FILES))).root))
  expect(digestsOf(out)).toEqual(digestsOf(folderOf(FILES)))
  expect(hub.counts.payloadBytes).toBeLessThan(4.1 * MIB)
})

it('fails by the time that it is closed if a file that it has handed over turns out wrong', async () => {
  const { peer, folder } = await setUp({ onChunk: flipping(2 * MIB) })
  const model = await peer.open(NAME, { early: true })
  await collect(model.stream()).catch(() => {})
  const wrong = { code: 'BAD_CHECKSUM', message: expect.stringContaining('that were read early may be wrong') }
  await expect(model.close()).rejects.toMatchObject(wrong)
  expect(readdirSync(join(folder, 'blobs'))).toEqual([])
})

it('gives no name to a whole file beside a pick unless it has its hash', async () => {
  const { peer } = await setUp({ onChunk: (_, { path }) => (path === 'config.json' ? Buffer.from('[]') : undefined) })
  const [model, out] = [await peer.open(NAME, { early: true, include: ['*'] }), scratch()]
  await expect(model.save(out, LAYER_ONE)).rejects.toMatchObject({ code: 'BAD_CHECKSUM' })
  await model.close().catch(() => {})
  expect(digestsOf(out)).toEqual({})
})

it('neither waits for another fetch of the repo, nor holds one up while it is idle', async () => {
  const { peer, folder, hub } = await setUp()
  const first = await peer.open(NAME, { early: true })
  await first.tensor('layers.0.weight')
  const other = await startPeer()
  const second = await other.open(NAME, { early: true })
  expect(await collect(second.stream())).toHaveLength(4)
  await second.close()
  expect(other.warnings).toEqual([expect.stringMatching(/^what was read of model.safetensors has not been checked/)])
  await (await startPeer()).share(NAME)
  expect(readFileSync(join(folder, 'refs/main'), 'utf8')).toBe(hub.commit)
  expect((await first.tensor('layers.1.weight')).data).toHaveLength(MIB + 1)
})

it('reads each file once from an origin that ignores ranges', async () => {
  const { hub, peer } = await setUp({ ignoresRanges: true })
  const model = await peer.open(NAME, { early: true })
  for (const name of Object.keys(LAYERS))
    expect(sha256((await model.tensor(name)).data)).toBe(sha256(seededBytes(LAYERS[name], name)))
  expect(hub.downloads().filter(({ url }) => url.endsWith('.safetensors')).length).toBeLessThanOrEqual(3)
})
