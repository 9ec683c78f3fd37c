import * as dagPb from '@ipld/dag-pb'
import { UnixFS } from 'ipfs-unixfs'
import { exporter } from 'ipfs-unixfs-exporter'
import { describe, expect, test } from 'vitest'
import { blockAt } from '../../dist/dag/manifest.js'
import { buildManifest } from '../support/at-once.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { build, expectDescribes, hashFile, MIB, MODELS, madeUpFile, refusal, tensor } from './models.js'

// Roots are for ever: a change that moves one of these breaks every ticket and every stored manifest.
const GOLDEN_ROOTS = {
  plain: 'bafybeieguqfurrlxanrdb4xttiahrba2zg4fqnhn6hfuebigfd7fryr5ny',
  'empty file': 'bafybeigalvxqcgqiogiv6bimmxedgxbhu7cikwhwha2c2iqzdbnabewjai',
  'non-Latin names': 'bafybeiegew74mryza2344aa62tcmwfri4rsbzwrtynfgobwist5akkeqaa',
  HAMT: 'bafybeidlwq5tj52hi5vyqljwahsrv2tyufhqkp6agqtakz6lxyenqkl4wi',
  safetensors: 'bafybeif5e2dmf4li4dodt6tusy6e3rk5pkiushdfmewvqcmdxnvbqcapoe',
  '1,025 parts': 'bafybeig6resmdgbsdv7dnvznktdccbmt54e4vd4gffcjxxjfh6yavhrjoi',
}

describe.each(Object.keys(MODELS))('the model "%s"', (name) => {
  const contents = MODELS[name]()
  const { manifest, blockOf } = build(contents)

  test('has its golden root, whatever the order of its files', () => {
    expect(String(manifest.root)).toBe(GOLDEN_ROOTS[name])
    const reversed = Object.fromEntries(Object.entries(contents).reverse())
    expect(String(build(reversed).manifest.root)).toBe(GOLDEN_ROOTS[name])
  })

  test('lists every byte of every file', () => expectDescribes(manifest, contents))

  test('has nodes that the reference libraries encode to the same bytes', () => {
    for (const { cid, bytes } of manifest.entries()) {
      if (cid.code !== dagPb.code) continue
      const { Data, Links } = dagPb.decode(bytes)
      const data = UnixFS.unmarshal(Data)
      if (data.fanout) data.hashType = 0x22n
      expect(Buffer.compare(dagPb.encode({ Data: data.marshal(), Links }), bytes)).toBe(0)
    }
  })

  test('is rebuilt byte for byte by ipfs-unixfs-exporter', async () => {
    const store = {
      *get(cid) {
        yield blockOf(cid.multihash.digest)
      },
    }
    for (const { path, cid } of manifest.files.slice(0, 40)) {
      const entry = await exporter(`${manifest.root}/${path}`, store)
      const pieces = []
      for await (const piece of entry.content()) pieces.push(piece)
      expect(String(entry.cid)).toBe(String(cid))
      expect(Buffer.concat(pieces).equals(contents[path])).toBe(true)
    }
  })
})

test('the example in the docs has the CIDs printed there', () => {
  const { manifest } = build({
    'config.json': Buffer.from('{}'),
    'model.safetensors': safetensorsFile([
      { name: 'a', data: Buffer.of(1, 2, 3, 4) },
      { name: 'z', data: Buffer.alloc(2 * MIB) },
    ]),
  })
  expect(String(manifest.root)).toBe('bafybeic7vmo4mvieqvvyh3qj5iz6ndmmtdkiv34mbo3oas6qiuyp6fxtvy')
  expect(manifest.files.map((file) => [...file.blocks])).toEqual([[0], [1, 2, 3, 3]])
})

test('offsets past 2^31 and 2^32 are exact', () => {
  const manifest = buildManifest([madeUpFile('big', [100, 2 ** 32 + 1, 2 ** 30])])
  const [file] = manifest.files
  expect(String(manifest.root)).toBe('bafybeif55df3zuidxpqj5nrer7hmtkik65xsguzx5i2qphb4x7flhbfxgi')
  expect(manifest.totalBytes).toBe(101 + 2 ** 32 + 2 ** 30)
  expect([2 ** 31 + 99, 2 ** 31 + 100, 2 ** 32 + 100, 2 ** 32 + 101].map((at) => blockAt(file, at))).toEqual([
    2048, 2049, 4097, 4098,
  ])
  const alone = { path: 'part', parts: [2 ** 32 + 1], digests: manifest.digests.slice(32, 4098 * 32) }
  expect(manifest.rangeCid(file, 100, 2 ** 32 + 1)).toBe(String(buildManifest([alone]).files[0].cid))
})

test('a tensor has one CID and one set of blocks, whatever shard and offset hold it', () => {
  const [small, large] = [tensor('small', 7), tensor('large', MIB + 3)]
  const { manifest } = build({
    '1.safetensors': safetensorsFile([small, large]),
    '2.safetensors': safetensorsFile([tensor('other', 999), large, small]),
    large: large.data,
    small: small.data,
  })
  for (const [path, { dataStart, tensors }] of manifest.headers()) {
    for (const name of ['small', 'large']) {
      const { offset, byteLength } = tensors.get(name)
      expect(manifest.rangeCid(manifest.file(path), dataStart + offset, byteLength)).toBe(`${manifest.file(name).cid}`)
    }
  }
  expect(manifest.files.map((file) => [...file.blocks])).toEqual([[0, 1, 2, 3], [4, 5, 2, 3, 1], [2, 3], [1]])
})

test('zero-filled and tied tensors take one number for each distinct block', () => {
  const zeros = { name: 'zeros', data: Buffer.alloc(3 * MIB) }
  const bytes = safetensorsFile([tensor('embed', MIB + 1, 'tied'), zeros, tensor('head', MIB + 1, 'tied')])
  const { manifest } = build({ 'm.safetensors': bytes })
  expect([...manifest.files[0].blocks]).toEqual([0, 1, 2, 3, 3, 3, 1, 2])
  expect([manifest.blockCount, manifest.totalBytes]).toEqual([4, bytes.length])
  expect(manifest.digests.buffer).toBeInstanceOf(SharedArrayBuffer)
  expect(manifest.lengths.buffer).toBeInstanceOf(SharedArrayBuffer)
})

test('a range has a CID only from block edge to block edge', () => {
  const manifest = buildManifest([madeUpFile('f', [10, 20])])
  const cidOf = ([offset, length]) => manifest.rangeCid(manifest.files[0], offset, length)
  expect(cidOf([0, 30])).toBe(String(manifest.files[0].cid))
  expect(cidOf([30, 0])).toBe('bafkreihdwdcefgh4dqkjv67uzcmw7ojee6xedzdetojuzjevtenxquvyku')
  for (const [offset, length] of [
    [1, 9],
    [0, 11],
    [10, 21],
    [-1, 11],
  ]) {
    expect(cidOf([offset, length])).toBeUndefined()
  }
})

test('headers and indexes of several blocks are kept whole, and parsed once', () => {
  const note = 'x'.repeat(MIB)
  const { manifest } = build({
    'te/m.safetensors': safetensorsFile([tensor('w', 4)], { note }),
    'te/m.safetensors.index.json': Buffer.from(JSON.stringify({ note, weight_map: { w: 'm.safetensors' } })),
  })
  expect(manifest.headers().get('te/m.safetensors').metadata.note).toBe(note)
  expect([...manifest.indexes().get('te/m.safetensors.index.json')]).toEqual([['w', 'te/m.safetensors']])
  expect(manifest.headers()).toBe(manifest.headers())
  expect([...manifest.entries()].map(({ cid }) => cid.code)).toEqual([...Array(5).fill(0x70), ...Array(4).fill(0x55)])
})

test('a name keeps a leading byte-order mark', () => {
  const contents = { '\ufeffa': Buffer.of(1), a: Buffer.of(2) }
  expectDescribes(build(contents).manifest, contents)
})

test('paths that clash or escape are refused', () => {
  for (const paths of [['a', 'a'], ['a', 'a/b'], ['a/b', 'a'], ['../a']]) {
    expect(() => buildManifest(paths.map((path) => madeUpFile(path, [1])))).toThrow(refusal('BAD_PATH'))
  }
})

test('digests and kept bytes must fit the parts', () => {
  const file = hashFile('m.safetensors', safetensorsFile([tensor('w', 4)]))
  const building = (change) => () => buildManifest([{ ...file, ...change }])
  expect(building({ digests: file.digests.subarray(32) })).toThrow(refusal('BAD_ARGUMENT', 'digests'))
  expect(building({ parts: [...file.parts, 0] })).toThrow(refusal('BAD_ARGUMENT', 'above 0'))
  expect(building({ keep: file.keep.subarray(1) })).toThrow(refusal('BAD_ARGUMENT', 'kept bytes'))
  expect(building({ keep: Buffer.alloc(file.keep.length) })).toThrow(refusal('SOURCE_CHANGED', 'm.safetensors'))
})

test.each([1024, 1025, 2049])('a file of %i one-block parts is the balanced tree over its blocks', (count) => {
  const file = { path: 'parts', parts: Array(count).fill(1), digests: seededBytes(32 * count, count), keep: undefined }
  const manifest = buildManifest([file])
  expect(manifest.files[0].cid.toString()).toBe(manifest.rangeCid(manifest.files[0], 0, count))
})
