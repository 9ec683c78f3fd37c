import fc from 'fast-check'
import { importer } from 'ipfs-unixfs-importer'
import { fixedSize } from 'ipfs-unixfs-importer/chunker'
import { balanced, trickle } from 'ipfs-unixfs-importer/layout'
import { CID } from 'multiformats/cid'
import * as Digest from 'multiformats/hashes/digest'
import { describe, expect, test } from 'vitest'
import { ManifestCollector } from '../../dist/dag/collect.js'
import { TensorSwapError } from '../../dist/errors.js'
import { atOnce } from '../../dist/slices.js'
import { seededBytes } from '../support/random.js'
import { rawSafetensorsFile, safetensorsFile } from '../support/safetensors.js'
import { block, file, folder, nest, node, raw, read, shard, slotOf } from './forge.js'
import { build, collect, expectDescribes, MIB, MODELS, refusal, tensor } from './models.js'

const bytesOf = (manifest) => [...manifest.entries()].map((entry) => entry.bytes)
const [x, yy, empty] = [raw('x'), raw('yy'), raw('')]

describe('entries from a peer', () => {
  const { manifest } = build(MODELS.safetensors())
  const entries = bytesOf(manifest)

  test('make the same manifest, though their buffer is reused', () => {
    const collector = new ManifestCollector(manifest.root)
    const buffer = Buffer.alloc(MIB)
    for (const bytes of entries) {
      buffer.set(bytes)
      collector.add(buffer.subarray(0, bytes.length))
    }
    const copy = atOnce(collector.finish())
    expectDescribes(copy, MODELS.safetensors())
    expect(copy.headers()).toEqual(manifest.headers())
    expect(bytesOf(copy)).toEqual(entries)
  })

  test('are refused when stray, early, repeated or too large', () => {
    const sending = (list) => () => collect(manifest.root, list)
    expect(sending([entries[0], x.bytes])).toThrow(refusal('BAD_MANIFEST', 'neither the root nor linked'))
    expect(sending(entries.slice(1))).toThrow(refusal('BAD_MANIFEST', 'neither the root nor linked'))
    for (const again of entries) expect(sending([...entries, again])).toThrow(refusal('BAD_MANIFEST', 'twice'))
    expect(sending([Buffer.alloc(MIB + 257)])).toThrow(refusal('LIMIT_EXCEEDED'))
  })

  test('are refused when they stop short', () => {
    for (let count = 0; count < entries.length; count++) {
      expect(() => collect(manifest.root, entries.slice(0, count))).toThrow(refusal('BAD_MANIFEST', 'lacks'))
    }
  })

  test('may hold the same bytes as a node and as a leaf', () => {
    const inner = file([x, yy])
    const root = folder({ 'a.safetensors.index.json': raw(inner.bytes), b: inner })
    const both = read(root, [inner])
    expectDescribes(both, { 'a.safetensors.index.json': inner.bytes, b: Buffer.from('xyy') })
    expect([...both.entries()].map(({ cid }) => cid.code)).toEqual([0x70, 0x70, 0x55])
    expect(bytesOf(collect(root.cid, bytesOf(both)))).toEqual(bytesOf(both))
  })
})

describe('trees that others made', () => {
  const contents = {
    ...Object.fromEntries(Array.from({ length: 40 }, (_, i) => [`many/${i}`, seededBytes(i * 3, i)])),
    'm.safetensors': safetensorsFile([tensor('a', 300), tensor('b', 500)]),
  }

  test.each([
    ['balanced', { layout: balanced({ maxChildrenPerNode: 3 }) }],
    ['trickled', { layout: trickle({ maxChildrenPerNode: 2, layerRepeat: 2 }) }],
    ['CIDv0', { cidVersion: 0 }],
    ['sharded 256 ways', { shardSplitThresholdBytes: 100 }],
    ['sharded 16 ways', { shardSplitThresholdBytes: 100, shardFanoutBits: 4 }],
  ])('read when %s', async (_, options) => {
    const stored = new Map()
    const store = { put: (cid, bytes) => stored.set(String(cid), bytes) }
    const source = Object.entries(contents).map(([path, content]) => ({ path, content }))
    const common = { rawLeaves: true, wrapWithDirectory: true, chunker: fixedSize({ chunkSize: 50 }) }
    let root
    for await (const { cid } of importer(source, store, { ...common, ...options })) root = cid
    const manifest = collect(root, [...stored.values()].reverse())
    expectDescribes(manifest, contents)
    expect(String(manifest.root)).toBe(String(root))
    const { dataStart, tensors } = manifest.headers().get('m.safetensors')
    expect([...tensors.keys()]).toEqual(['a', 'b'])
    expect([...manifest.entries()].filter(({ cid }) => cid.code === 0x55)).toHaveLength(Math.ceil(dataStart / 50))
  })

  test('may have empty leaves, empty folders, unsorted links and packed block sizes', () => {
    const packed = node(Buffer.of(8, 2, 0x22, 2, 2, 1), Object.entries({ p: yy, q: x }))
    const manifest = read(folder({ z: file([empty, x, file([]), yy]), none: folder({}), b: file([]), a: packed }))
    expectDescribes(manifest, { a: Buffer.from('yyx'), b: Buffer.alloc(0), z: Buffer.from('xyy') })
    expect(manifest.files.map(({ blocks }) => [...blocks])).toEqual([[0, 1], [], [1, 0]])
  })

  test.each([
    ['empty', ''],
    ['too few', 'abc'],
    ['Git LFS', 'version https://git-lfs.github.com/spec/v1\n'],
    ['before the end of its header', rawSafetensorsFile('{}  ').subarray(0, 10)],
    ['invalid header', rawSafetensorsFile('{')],
  ])('may have a malformed safetensors file, of which header() says "%s"', (reason, content) => {
    const leaf = raw(content)
    const manifest = read(folder({ 'm.safetensors': leaf }), leaf.size > 0 ? [leaf] : [])
    expect(() => manifest.header('m.safetensors')).toThrow(refusal('BAD_SAFETENSORS', reason))
    expect(manifest.headers().size).toBe(0)
  })
})

describe('hostile trees', () => {
  const holding = (child) => folder({ f: child })
  const twice = (name, child) => Array(2).fill([name, child])
  const fan = (count) => (child) => file(Array(count).fill(child))
  const fork = (name) => (child) => folder({ [`${name}0`]: child, [`${name}1`]: child })
  const renamed = (from, to) =>
    block(
      Buffer.from(
        folder({ [from]: x })
          .bytes.toString('latin1')
          .replace(from, to),
        'latin1',
      ),
    )
  const named = [`${slotOf('a')}a`, x]
  const lower = shard([[`${slotOf('a', 1)}a`, x]])

  test.each([
    ['has the name ".."', () => folder({ '..': holding(x) })],
    ['reserved', () => holding(folder({ '.Tensorswap': folder({}) }))],
    ['empty', () => folder({ '': x })],
    ['has a slash', () => folder({ 'a/b': x })],
    ['not UTF-8', () => renamed('name', 'nam\xff')],
    ['"a" twice', () => node({ type: 'directory' }, twice('a', x))],
    ['has 3 bytes but is listed as 4', () => holding(file([file([x, yy])], [4]))],
    ['linked as 1 bytes but listed as 2', () => holding(file([x], [2]))],
    ['2 links but 1 block sizes', () => holding(file([x, yy], [1]))],
    ['claims 9 bytes', () => holding(node(Buffer.of(8, 2, 0x18, 9, 0x20, 1), [['', x]]))],
    ['two lengths', () => folder({ a: x, b: { ...x, size: 2 } })],
    ['that of 0 bytes', () => holding({ ...x, size: 0 })],
    ['that of 5 bytes', () => holding({ ...empty, size: 5 })],
    ['a folder inside', () => holding(file([folder({})]))],
    ['not UnixFS', () => holding(block(Buffer.from('junk')))],
    ['wrong slot', () => shard([[`${slotOf('b')}a`, x]])],
    ['wrong slot', () => shard([[slotOf('b'), lower]])],
    ['out of place', () => shard(twice(...named))],
    ['bitfield', () => shard([named], { data: Buffer.of(3) })],
    ['fan-out of 4294967296', () => shard([named], { fanout: 2n ** 32n })],
    ['no shard', () => shard([['00', x]])],
    ['no shard', () => shard([['00', folder({ a: x })]])],
    ['no shard', () => shard([['00', shard([])]])],
    ['deeper than its hash', () => nest(8, shard([named]), (inner) => shard([['00', inner]]))],
  ])('are invalid: %s', (reason, make) => {
    expect(() => read(make())).toThrow(refusal('BAD_MANIFEST', reason))
  })

  test('cannot lie about the length of a kept block', () => {
    const root = folder({ 'm.safetensors': { ...x, size: 9 } })
    expect(() => read(root, [x])).toThrow(refusal('BAD_MANIFEST', 'has 1 bytes but is listed as 9'))
  })

  test.each([
    ['symlink', () => holding(node({ type: 'symlink', data: Buffer.from('/etc') }))],
    ['without --inline', () => holding({ cid: CID.createV1(0x55, Digest.create(0, Buffer.of(1))), size: 1 })],
    ['hash 0x1e', () => holding({ cid: CID.createV1(0x55, Digest.create(0x1e, Buffer.alloc(32))), size: 1 })],
    ['codec 0x71', () => holding({ cid: CID.createV1(0x71, x.cid.multihash), size: 1 })],
    ['leaf of 1,048,577 bytes', () => holding({ ...x, size: MIB + 1 })],
    ['murmur3', () => shard([named], { hashType: 0x12n })],
  ])('are unsupported: %s', (reason, make) => {
    expect(() => read(make())).toThrow(refusal('UNSUPPORTED_FORMAT', reason))
  })

  test.each([
    ['leaves', () => holding(nest(20, x, fan(4)))],
    ['leaves', () => holding(nest(20, empty, fan(16)))],
    ['leaves', () => holding(nest(20, file([]), fan(16)))],
    ['leaves', () => nest(10, nest(10, x, fan(4)), fork(''))],
    ['bytes in one file', () => holding(nest(14, x, fan(16)))],
    ['bytes in one file', () => holding(file([file([x])], [2 ** 60]))],
    ['files and folders', () => nest(40, x, fork(''))],
    ['files and folders', () => nest(40, folder({}), fork(''))],
    ['bytes of paths', () => nest(18, x, fork('n'.repeat(100)))],
    ['levels in one file', () => holding(nest(33, x, fan(1)))],
    ['levels in one file', () => folder({ a: nest(20, x, fan(1)), b: nest(33, x, fan(1)) })],
    ['levels of folders', () => nest(65, x, holding)],
    ['levels of folders', () => folder({ a: nest(40, x, holding), b: nest(64, x, holding) })],
    ['headers and indexes', () => folder({ 'm.safetensors.index.json': nest(5, { ...x, size: MIB }, fan(4)) })],
  ])('are refused before they expand: too many %s', (what, make) => {
    expect(() => read(make())).toThrow(refusal('LIMIT_EXCEEDED', what))
  })

  test('read when they are just within the limits', () => {
    expect(read(nest(64, nest(32, x, fan(1)), holding)).totalBytes).toBe(1)
    expect(read(holding(nest(23, empty, fan(2)))).blockCount).toBe(0)
  })

  test('give one of our errors, or a manifest, whatever byte of a node is changed', () => {
    const damage = (sound, at, byte) => block(Uint8Array.from(sound.bytes).with(at % sound.bytes.length, byte))
    const nodes = fc.constantFrom(file([x, yy]), folder({ a: x, b: yy }), shard([named]))
    const property = fc.property(nodes, fc.nat(), fc.nat(255), (sound, at, byte) => {
      try {
        read(holding(damage(sound, at, byte)))
        return true
      } catch (error) {
        return error instanceof TensorSwapError
      }
    })
    fc.assert(property, { seed: 1, numRuns: 1500 })
  })
})
