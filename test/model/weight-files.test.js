import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it } from 'vitest'
import { readLocalWeights } from '../../dist/store/source/local-weights.js'
import { digestsOf, folderOf, MIB, tensorFile } from '../support/folders.js'
import { cli, collect, openShared, startLocalPeer, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const failure = (code, message) => ({ code, message: expect.stringMatching(message) })
const weights = (names) => tensorFile(Object.fromEntries(names.split(' ').map((name) => [name, 16])))
const index = (weightMap) => JSON.stringify({ weight_map: weightMap })
const placed = (model) => [...model.tensors].map(([name, { file }]) => `${name}@${file.replace('.safetensors', '')}`)

const SIDECAR = Buffer.concat([Buffer.from('0005160700020000', 'hex'), Buffer.alloc(4088)])
const BASE = { 'config.json': '{"model_type":"llama"}', 'model.safetensors': weights('h.0.w h.1.w') }
const IN_BASE = ['h.0.w@model', 'h.1.w@model']
const CONSOLIDATED = { ...BASE, 'consolidated.safetensors': weights('layers.0.w layers.1.w') }
const ADAPTER = { 'adapter_config.json': '{}', 'adapter_model.safetensors': weights('base_model.model.h.0.lora_A') }
const TUNED = {
  ...BASE,
  'config.json': '{"limit": [0.0, Infinity], "note": "NaN \\" NaN", "transformers_weights": "tuned.safetensors"}',
  'tuned.safetensors': weights('h.0.w'),
}
const UNET = {
  'unet/diffusion_pytorch_model.safetensors': weights('w'),
  'unet/diffusion_pytorch_model.fp16.safetensors': weights('w'),
}

describe("a model's weights", () => {
  it.each([
    ['one of a standard name, and not its consolidated twin', CONSOLIDATED, {}, IN_BASE],
    ['those that the config names', TUNED, {}, ['h.0.w@tuned']],
    ['those that the config names, whatever the variant', TUNED, { variant: 'fp16' }, ['h.0.w@tuned']],
    [
      'those of a subfolder that the config names, under plain names',
      { 'config.json': '{"transformers_weights":"./w/a.safetensors"}', 'w/a.safetensors': weights('w') },
      {},
      ['w@w/a'],
    ],
    [
      "an index's shards in a subfolder, under plain names",
      { 'model.safetensors.index.json': index({ w: 'shards/1.safetensors' }), 'shards/1.safetensors': weights('w') },
      {},
      ['w@shards/1'],
    ],
    [
      'a further part, but no checkpoint and no original',
      {
        ...BASE,
        '2_Dense/model.safetensors': weights('w'),
        'checkpoint-5/model.safetensors': weights('h.0.w h.1.w'),
        'original/consolidated.safetensors': weights('layers.0.w'),
      },
      {},
      [...IN_BASE, '2_Dense/w@2_Dense/model'],
    ],
    [
      "a pipeline's components, and not its single file",
      { ...UNET, 'model_index.json': '{}', 'all-in-one.safetensors': weights('unet.w') },
      {},
      ['unet/w@unet/diffusion_pytorch_model'],
    ],
    ["a component's variant", UNET, { subfolder: 'unet', variant: 'fp16' }, ['w@unet/diffusion_pytorch_model.fp16']],
    [
      'those of the loader that the config is for',
      { ...BASE, 'config.json': '{"_class_name":"UNet"}', 'diffusion_pytorch_model.safetensors': weights('w') },
      {},
      ['w@diffusion_pytorch_model'],
    ],
    ['no adapter that lacks its config', { ...BASE, 'adapter_model.safetensors': weights('x') }, {}, IN_BASE],
    [
      'all files, where none has a standard name, but for hidden ones',
      { 'a.safetensors': weights('a'), 'b.safetensors': weights('b'), '._a.safetensors': SIDECAR },
      {},
      ['a@a', 'b@b'],
    ],
  ])('are %s', async (_, files, open, expected) => {
    const { model, source } = await openShared(files, { open })
    expect(placed(model)).toEqual(expected)
    expect((await collect(model.stream())).map(({ name }) => name)).toEqual([...model.tensors.keys()])
    const local = await readLocalWeights(source, open)
    expect(placed({ tensors: local.map((tensor) => [tensor.name, tensor]) })).toEqual(expected)
  })

  it('have an adapter within the layers that it adapts', async () => {
    const { model } = await openShared({ ...BASE, ...ADAPTER })
    const layers = await collect(model.layers())
    expect(layers.map(({ name, tensors }) => [name, [...tensors.keys()].sort()])).toEqual([
      ['h.0', ['base_model.model.h.0.lora_A', 'h.0.w']],
      ['h.1', ['h.1.w']],
    ])
  })

  it('take in other files that include names, and no others', async () => {
    const { peer, share } = await openShared({ ...CONSOLIDATED, 'value.safetensors': weights('v') })
    const including = async (...include) => placed(await peer.open(share.ticket, { include }))
    expect(await including('consolidated*')).toEqual(['layers.0.w@consolidated', 'layers.1.w@consolidated'])
    expect(await including('model*', 'value*')).toEqual([...IN_BASE, 'v@value'])
    expect(await including('*.safetensors')).toEqual(IN_BASE)
  })

  it('end at their last layer', async () => {
    const { model } = await openShared(CONSOLIDATED)
    const layers = { first: 1, last: 3 }
    const past = failure('NO_MATCH', /no tensor is in layers 2-3; the model has layers 0-1/)
    await expect(collect(model.stream({ layers }))).rejects.toMatchObject(past)
    await expect(model.save(scratch(), { layers })).rejects.toMatchObject(past)
  })

  it('are the same for ls, of a source, a ticket and a fetched folder', async () => {
    const { source, share, model } = await openShared(TUNED)
    const out = scratch()
    await model.save(out)
    for (const argument of [source, share.ticket, out]) {
      const { stdout } = await cli(['ls', argument, '--tensors', '--json']).succeeded()
      expect([...stdout.matchAll(/"file":"([^"]+)"/g)].map(([, file]) => file)).toEqual(['tuned.safetensors'])
    }
  })
})

describe('the config', () => {
  it.each([
    ['one file and an adapter', { ...BASE, ...ADAPTER }],
    [
      'shards',
      {
        'config.json': '{}',
        'model.safetensors.index.json': index({ a: '1.safetensors', b: '2.safetensors' }),
        '1.safetensors': weights('a'),
        '2.safetensors': weights('b'),
        '._1.safetensors': SIDECAR,
      },
    ],
    ['a diffusers component with variants', { ...UNET, 'unet/config.json': '{}' }],
  ])('is not fetched to open %s', async (_, files) => {
    const source = await ScriptedPeer.start(files, { allowance: 0 })
    expect((await (await startPeer()).open(source.ticket)).tensors.size).toBeGreaterThan(0)
    expect(source.wants).toEqual([])
  })

  it('is read from a folder that is whole, which so needs no peer', async () => {
    const { sharer, share, model } = await openShared(TUNED)
    const out = scratch()
    await model.save(out)
    await Promise.all([sharer.stop(), model.close()])
    const alone = await (await startLocalPeer({ timeoutMs: 2000 })).openFiles(share.ticket, {}, model.manifest)
    await alone.save(out, { layers: { first: 0, last: 0 } })
    expect(readdirSync(out)).toContain('pick-tuned.safetensors')
  })
})

describe('a source', () => {
  const shard = (number, suffix = 'safetensors') => `model-0000${number}-of-00003.${suffix}`

  it('travels whole with broken files that no loader reads, and says which they are', async () => {
    const long = Buffer.concat([new Uint8Array(BigUint64Array.of(BigInt(MIB + 5)).buffer), seededBytes(3 * MIB, 1)])
    const { source, sharer, model } = await openShared({
      ...BASE,
      '._model.safetensors': SIDECAR,
      '._model.safetensors.index.json': SIDECAR,
      'consolidated.safetensors': 'version https://git-lfs.github.com/spec/v1\n',
      'checkpoint-9/model.safetensors': long,
      'empty.safetensors': '',
      'model.safetensors.index.json': index({ w: shard(1) }),
    })
    expect(placed(model)).toEqual(IN_BASE)
    const out = scratch()
    await model.save(out)
    expect(digestsOf(out)).toEqual(digestsOf(source))
    await cli(['verify', out]).succeeded()
    const warned = sharer.warnings.filter((text) => text.endsWith('travels as it is'))
    expect(warned.map((text) => /\S*\.safetensors\S*/.exec(text)[0].replace(/:$/, '')).sort()).toEqual([
      'checkpoint-9/model.safetensors',
      'consolidated.safetensors',
      'empty.safetensors',
      'model.safetensors.index.json',
    ])
  })

  it.each([
    ['shards with no index yet', { [shard(1)]: weights('a'), [shard(3)]: weights('c') }, /00002-of-00003.* 2 of 3/],
    ['the same of a pickle', { [shard(1, 'bin')]: 'a' }, /model-00002-of-00003.bin is missing/],
    [
      'all shards, a config and no index',
      { 'config.json': '{}', ...Object.fromEntries([1, 2, 3].map((n) => [shard(n), weights(`w${n}`)])) },
      /^model.safetensors.index.json is missing/,
    ],
    ['that of pickles', { 'config.json': '{}', 'pytorch_model-1-of-1.bin': 'a' }, /^pytorch_model.bin.index.json is/],
    ['the same in a component', { ...UNET, [`text/${shard(2)}`]: weights('b') }, /text\/model-00001-of-00003/],
    [
      "half of a variant's shards",
      {
        ...BASE,
        'model.safetensors.index.fp16.json': index({ a: 'a.fp16.safetensors', b: 'b.fp16.safetensors' }),
        'a.fp16.safetensors': weights('a'),
      },
      /b.fp16.safetensors/,
    ],
    [
      'a config that names a missing file',
      { ...CONSOLIDATED, 'config.json': TUNED['config.json'] },
      /"tuned.safetensors" as its transformers_weights/,
    ],
  ])('is refused for %s', async (_, files, message) => {
    await expect((await startPeer()).share(folderOf(files))).rejects.toMatchObject(failure('BAD_INDEX', message))
  })

  const POINTER = `version https://git-lfs.github.com/spec/v1\noid sha256:${'0'.repeat(64)}\nsize 12345\n`

  it.each([
    ['pytorch_model.bin', { 'config.json': '{}', 'tf_model.h5': 'real' }],
    ['llama.gguf', {}],
    ['tokenizer.json', BASE],
    ['tokenizer.model', BASE],
    ['tokenizer/vocab.json', UNET],
  ])('is refused for a Git LFS pointer as %s', async (name, files) => {
    const shared = (await startPeer()).share(folderOf({ ...files, [name]: POINTER }))
    await expect(shared).rejects.toMatchObject(failure('BAD_PATH', new RegExp(`^${name} is a Git LFS pointer`)))
  })

  it('travels with pointers that no loader reads, and names them', async () => {
    const names = ['logo.png', 'onnx/tokenizer.json', 'pytorch_model.bin', 'tokenizer.model']
    const pointers = Object.fromEntries(names.map((name) => [name, POINTER]))
    const { sharer } = await openShared({ ...BASE, ...pointers, 'tokenizer.json': '{}' })
    expect(sharer.warnings.flatMap((text) => /^(\S+) is a Git LFS/.exec(text)?.[1] ?? []).sort()).toEqual(names)
  })

  it('that was shared before is still served with a fault, until it changes', async () => {
    const [peer, dir] = [await startLocalPeer(), folderOf({ 'pytorch_model.bin': POINTER })]
    const root = String((await peer.read(dir, { isVerbatim: true })).manifest.root)
    const warnings = []
    expect((await peer.share(dir, {}, (text) => warnings.push(text), root)).root).toBe(root)
    expect(warnings).toEqual([expect.stringMatching(/served as it was before, but pytorch_model.bin is a Git LFS/)])
    await expect(peer.share(folderOf({ a: '1' }, dir), {}, undefined, root)).rejects.toThrow(/Git LFS/)
  })

  it('may be one shard that is asked for, or all shards with no index and no config', async () => {
    const [peer, dir] = [await startPeer(), folderOf({ [shard(1)]: weights('a') })]
    const { root } = await peer.share(dir, { include: [shard(1)] })
    expect((await peer.share(join(dir, shard(1)))).root).toBe(root)
    await expect(readLocalWeights(dir, {})).rejects.toMatchObject(failure('BAD_INDEX', /1 of 3/))
    folderOf({ [shard(2)]: weights('b'), [shard(3)]: weights('c') }, dir)
    expect((await peer.open((await peer.share(dir)).ticket)).tensors.size).toBe(3)
  })
})
