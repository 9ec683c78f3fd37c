import { readFileSync, truncateSync } from 'node:fs'
import { join } from 'node:path'
import { beforeAll, expect, test } from 'vitest'
import { parseHeader } from '../../dist/safetensors/header.js'
import { startLocalPeer } from '../support/bitswap-peer.js'
import { awkwardModel, digestsOf, flipByte, folderOf, MIB, sha256 } from '../support/folders.js'
import { snapshot } from '../support/hub.js'
import { startKubo } from '../support/kubo.js'
import { cli, cliGet, cliShare, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const FILES = ['model.safetensors', 'config.json', 'tokenizer.json', 'vocab.txt', '1_Pooling/config.json']
const EMBEDDINGS = 'embeddings.word_embeddings.weight'

let [files, tensors] = []
beforeAll(() => {
  const source = snapshot('sentence-transformers/all-MiniLM-L6-v2', FILES)
  files = Object.fromEntries(FILES.map((path) => [path, readFileSync(join(source, path))]))
  const { dataStart, tensors: entries } = parseHeader(files['model.safetensors'])
  const data = files['model.safetensors'].subarray(dataStart)
  tensors = new Map(
    [...entries].map(([name, { offset, byteLength }]) => [name, data.subarray(offset, offset + byteLength)]),
  )
})

const add = (kubo, path, flags = []) => kubo.run(['add', '-r', '-Q', '--hidden', ...flags, path])

test('Kubo gets a public model byte for byte, and nothing of a private one', async () => {
  const source = folderOf({ ...awkwardModel(), ...files })
  const [kubo, { root, addrs }] = await Promise.all([startKubo(), cliShare(source, ['--public'])])
  await kubo.run(['swarm', 'connect', addrs[0]])
  const out = join(scratch(), 'out')
  await kubo.run(['get', root, '-o', out])
  expect(digestsOf(out)).toEqual(digestsOf(source))

  const peer = await startPeer()
  const hidden = await peer.share(folderOf({ a: 'private' }))
  const shown = await peer.share(folderOf({ a: 'public' }), { public: true })
  await kubo.run(['swarm', 'connect', peer.addrs[0]])
  expect(await kubo.run(['cat', `${shown.root}/a`])).toBe('public')
  await expect(kubo.run(['--timeout=1s', 'block', 'get', hidden.root])).rejects.toThrow('deadline exceeded')
})

test.each([
  ['its default layout', [], /^Qm/],
  ['CIDv1', ['--cid-version=1'], /^bafy/],
])('a model that Kubo added in %s is got, listed, repaired, verified and streamed', async (_, flags, form) => {
  const [kubo, source, dir] = [await startKubo(), folderOf(files), scratch()]
  const root = await add(kubo, source, flags)
  const peerFlags = ['--peer', kubo.address]
  expect(root).toMatch(form)
  expect(await cliGet(root, dir, peerFlags)).toMatchObject({ root, transport: 'bitswap' })
  expect(digestsOf(dir)).toEqual(digestsOf(source))
  expect((await cli(['ls', root, '--tensors', ...peerFlags]).succeeded()).stdout).toContain(EMBEDDINGS)

  flipByte(join(dir, 'model.safetensors'), 5 * MIB)
  truncateSync(join(dir, 'model.safetensors'), 80 * MIB)
  expect((await cli(['verify', dir]).ended).status).toBe(1)
  const { wireBytes } = await cliGet(root, dir, peerFlags)
  expect(wireBytes).toBe(files['model.safetensors'].length - 80 * MIB + MIB / 4)
  await cli(['verify', dir, '--root', root]).succeeded()

  const model = await (await startPeer({ peers: [kubo.address] })).open(root)
  const { data } = await model.tensor(EMBEDDINGS, { slice: { dim: 0, start: 1000, end: 1200 } })
  expect(sha256(data)).toBe(sha256(tensors.get(EMBEDDINGS).subarray(1000 * 384 * 4, 1200 * 384 * 4)))
  const same = []
  for await (const { name, data } of model.stream()) if (tensors.get(name).equals(data)) same.push(name)
  expect(same.sort()).toEqual([...tensors.keys()].sort())
})

test('two Kubos give two models at once, one a HAMT of over 1,024 files and one a lone file, and a third gets them from us', async () => {
  const many = Object.fromEntries(Array.from({ length: 1100 }, (_, i) => [`many/${'n'.repeat(240)}${i}`, `file ${i}`]))
  const [source, lone] = [
    folderOf({ ...awkwardModel(), ...many }),
    folderOf({ 'model.safetensors': awkwardModel()['model.safetensors'] }),
  ]
  const [third, ...kubos] = await Promise.all([startKubo(), startKubo(), startKubo()])
  const addBoth = async (kubo) => [await add(kubo, source), await add(kubo, join(lone, 'model.safetensors'))]
  const [roots] = await Promise.all(kubos.map(addBoth))
  const peer = await startLocalPeer(kubos.map(({ address }) => address))
  const dirs = [scratch(), scratch()]
  const models = await Promise.all(roots.map((root) => peer.open(root)))
  await Promise.all(models.map((model, index) => model.save(dirs[index])))
  expect(dirs.map(digestsOf)).toEqual([source, lone].map(digestsOf))

  await peer.republish(models[1], true)
  await third.run(['swarm', 'connect', peer.addrs[0]])
  const out = scratch()
  await third.run(['get', roots[1], '-o', join(out, 'model.safetensors')])
  expect(digestsOf(out)).toEqual(digestsOf(lone))
})

test('a Kubo that lacks the root, goes silent or dies is named', async () => {
  const kubo = await startKubo()
  const peer = await startPeer({ peers: [kubo.address], timeoutMs: 2000, waitMs: 2000 })
  const source = folderOf(awkwardModel())
  const absent = await add(kubo, source, ['--only-hash'])
  await expect(peer.open(absent)).rejects.toThrow(`(${kubo.id}): it is an IPFS node that does not have ${absent}`)

  const model = await peer.open(await add(kubo, source))
  kubo.daemon.process.kill('SIGSTOP')
  await expect(model.tensor('layers.2.weight')).rejects.toMatchObject({
    code: 'TIMEOUT',
    message: expect.stringContaining(kubo.id),
  })
  await kubo.daemon.kill()
  await expect(model.save(scratch())).rejects.toThrow(kubo.id)
})

test('doctor passes a Kubo that has the model, named by its IPFS path', async () => {
  const kubo = await startKubo()
  const root = await add(kubo, folderOf({ 'config.json': '{}' }))
  const [address] = JSON.parse(await kubo.run(['id'])).Addresses
  expect((await cli(['doctor', `/ipfs/${root}`, '--peer', address]).succeeded()).stdout).toContain('over Bitswap')
})
