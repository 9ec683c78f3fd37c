import { join } from 'node:path'
import * as dagPb from '@ipld/dag-pb'
import { UnixFS } from 'ipfs-unixfs'
import { balanced, trickle } from 'ipfs-unixfs-importer/layout'
import { describe, expect, test } from 'vitest'
import { findWrapping, unwrap, wrappedBytes } from '../../dist/dag/wrapped-leaf.js'
import { BlockIo } from '../../dist/store/blocks/block-io.js'
import { inspect } from '../../dist/store/fetched/planned-file.js'
import { decodeCar, encodeCar } from '../support/at-once.js'
import { flipByte, folderOf } from '../support/folders.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { block, file, folder, node, raw, read } from './forge.js'
import { imported, pull } from './imported.js'
import { MIB, refusal, tensor } from './models.js'

const leafOf = (data, type = 'file') => dagPb.encode({ Data: new UnixFS({ type, data }).marshal(), Links: [] })
const io = new BlockIo()
const hasher = { maxThreads: 1, checkFile: async (...args) => io.checkFile(...args) }

async function expectVerifies(manifest, contents) {
  const dir = folderOf(contents)
  expect(manifest.files.map(({ path }) => path).sort()).toEqual(Object.keys(contents).sort())
  for (const each of manifest.files) {
    expect(await inspect(manifest, each, join(dir, each.path), { hasher })).toMatchObject({ isWhole: true })
  }
  return dir
}

test.each(['file', 'raw'])(
  'a leaf of type %s is wrapped as the reference wraps it, at every edge of a varint',
  (type) => {
    for (const length of [1, 121, 122, 127, 128, 16_375, 16_376, 16_383, 16_384, MIB]) {
      const content = seededBytes(length, length)
      const leaf = leafOf(content, type)
      const { digest } = block(leaf).cid.multihash
      const [head, tail] = findWrapping(content, digest, 0)
      expect(Buffer.concat([head, content, tail]).equals(leaf)).toBe(true)
      expect(wrappedBytes(length)).toBe(leaf.length)
      expect(content.equals(unwrap(leaf, length))).toBe(true)
      expect(findWrapping(seededBytes(length, 'other'), digest, 0)).toBeUndefined()
    }
  },
)

describe('a tree with dag-pb leaves', () => {
  const contents = {
    ...Object.fromEntries(Array.from({ length: 20 }, (_, i) => [`many/${i}`, seededBytes(i * 7, i)])),
    'm.safetensors': safetensorsFile([tensor('a', 300), tensor('b', 2000)]),
    'tiny.safetensors': safetensorsFile([]),
    'a whole leaf': Buffer.alloc(50),
    'the same leaf twice': Buffer.alloc(100),
  }

  test.each([
    ['balanced', { layout: balanced({ maxChildrenPerNode: 3 }) }],
    ['trickled, with Raw leaves', { layout: trickle({ maxChildrenPerNode: 2, layerRepeat: 2 }), leafType: 'raw' }],
    ['CIDv1', { cidVersion: 1 }],
    ['sharded', { shardSplitThresholdBytes: 100 }],
  ])('reads without its bulk when %s, and finds one flipped bit', async (_, options) => {
    const tree = await imported(contents, options)
    const { manifest, asked } = pull(tree)
    expect(asked.length).toBeLessThan(tree.stored.size - 40)
    expect([...manifest.headers().get('m.safetensors').tensors.keys()]).toEqual(['a', 'b'])
    expect(manifest.headers().get('tiny.safetensors').tensors.size).toBe(0)
    const dir = await expectVerifies(decodeCar(encodeCar(manifest)), contents)

    flipByte(join(dir, 'm.safetensors'), 1001)
    const { good } = await inspect(manifest, manifest.file('m.safetensors'), join(dir, 'm.safetensors'), { hasher })
    expect([...good.keys()].filter((leaf) => !good[leaf])).toEqual([20])
    expect(manifest.rangeCid(manifest.file('m.safetensors'), 50, 50)).toBeUndefined()
  })

  test('may have a file of one leaf of 1 MiB', async () => {
    const big = { big: seededBytes(MIB, 1) }
    await expectVerifies(pull(await imported(big, { chunkSize: MIB })).manifest, big)
  })

  test('may have content in any node: with a mode, with no Tsize over it, or before links', async () => {
    const holding = (text, rest, links) => node({ type: 'file', data: Buffer.from(text), ...rest }, links, text.length)
    const manifest = read(
      folder({
        a: holding('mode', { mode: 0o600 }),
        b: file([holding('no '), holding('Tsize')]),
        c: holding('first ', { blockSizes: [4n] }, [['', raw('then')]]),
      }),
    )
    await expectVerifies(manifest, { a: 'mode', b: 'no Tsize', c: 'first then' })
  })

  /** Links the bytes as a dag-pb leaf of `size` bytes. */
  const linked = (bytes, size) => {
    const link = { Name: '', Hash: block(bytes).cid, Tsize: wrappedBytes(size) }
    const Data = new UnixFS({ type: 'file', blockSizes: [BigInt(size)] }).marshal()
    return block(dagPb.encode({ Data, Links: [link] }), [], size)
  }

  test('is unsupported where a leaf has its fields in another order, or is over 1 MiB', () => {
    const bytes = Buffer.from('0a09180308021203616263', 'hex')
    expect(UnixFS.unmarshal(dagPb.decode(bytes).Data).data).toHaveLength(3)
    expect(() => read(folder({ 'm.safetensors': linked(bytes, 3) }), [{ bytes }])).toThrow(
      refusal('UNSUPPORTED_FORMAT', 'unusual encoding'),
    )
    expect(() => read(folder({ f: linked(bytes, MIB + 1) }))).toThrow(refusal('UNSUPPORTED_FORMAT', '1,048,577'))
  })

  test('cannot list one digest as both raw and wrapped', () => {
    const bytes = leafOf(Buffer.from('abc'))
    expect(() => read(folder({ a: linked(bytes, 3), b: { ...raw(bytes), size: 3 } }))).toThrow(
      refusal('BAD_MANIFEST', 'two codecs'),
    )
  })
})

describe.each([
  ['dag-pb leaves', {}],
  ['one dag-pb leaf', { chunkSize: MIB }],
  ['one raw block', { chunkSize: MIB, rawLeaves: true, cidVersion: 1 }],
])('a root that is a file of %s', (_, options) => {
  const lone = async (bytes) =>
    decodeCar(encodeCar(pull(await imported({ f: bytes }, { ...options, wrapWithDirectory: false })).manifest))

  test('is model.safetensors if it parses as that', async () => {
    const bytes = safetensorsFile([tensor('a', 300)])
    const manifest = await lone(bytes)
    await expectVerifies(manifest, { 'model.safetensors': bytes })
    expect([...manifest.headers().get('model.safetensors').tensors.keys()]).toEqual(['a'])
  })

  test('is otherwise named by its CID', async () => {
    const manifest = await lone(seededBytes(300, 1))
    await expectVerifies(manifest, { [manifest.root]: seededBytes(300, 1) })
    expect(manifest.headers().size).toBe(0)
  })
})
