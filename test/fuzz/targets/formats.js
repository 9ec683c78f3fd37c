// The formats of models.
import assert from 'node:assert/strict'
import { hash } from 'node:crypto'
import * as dagPb from '@ipld/dag-pb'
import { murmur364 } from '@multiformats/murmur3'
import { UnixFS } from 'ipfs-unixfs'
import { CID } from 'multiformats/cid'
import * as Digest from 'multiformats/hashes/digest'
import { ManifestCollector } from '../../../dist/dag/collect.js'
import { decodeNode } from '../../../dist/dag/decode-node.js'
import { checkPath } from '../../../dist/dag/names.js'
import { addon } from '../../../dist/kernels/addon.js'
import { parseHeader } from '../../../dist/safetensors/header.js'
import { parseIndex } from '../../../dist/safetensors/index-file.js'
import { JsonReader } from '../../../dist/safetensors/json-reader.js'
import { atOnce } from '../../../dist/slices.js'
import * as reference from '../../codec/reference.js'
import { decodeCar, encodeCar } from '../../support/at-once.js'
import { seededBytes } from '../../support/random.js'
import { rawSafetensorsFile } from '../../support/safetensors.js'
import { bytewise, itemsOf, jsonwise, listOf, protowise, textwise } from '../mutate.js'
import { isCount, json, MANIFEST, WEIGHTS } from './samples.js'

const DAG_CODES = ['BAD_MANIFEST', 'LIMIT_EXCEEDED', 'UNSUPPORTED_FORMAT', 'BAD_PATH', 'BAD_SAFETENSORS', 'BAD_INDEX']
const HEADER = WEIGHTS.subarray(8, parseHeader(WEIGHTS).dataStart)

const sha256 = (bytes) => hash('sha256', bytes, 'buffer')
const cidOf = (bytes, codec = dagPb.code) => CID.createV1(codec, Digest.create(0x12, sha256(bytes)))
const node = (data, Links = []) => dagPb.encode(dagPb.prepare({ Data: new UnixFS(data).marshal(), Links }))

function readHeader(file, fileSize) {
  const { tensors, dataStart } = parseHeader(file, { fileSize })
  const expected = JSON.parse(file.subarray(8, dataStart))
  let end = 0
  for (const [name, { dtype, shape, offset, byteLength }] of tensors) {
    const entry = expected[name]
    assert.deepEqual([dtype, shape, end, offset + byteLength], [entry.dtype, entry.shape, ...entry.data_offsets])
    end += byteLength
  }
  assert.equal(tensors.size, Object.keys(expected).filter((name) => name !== '__metadata__').length)
  if (fileSize !== undefined) assert.equal(dataStart + end, fileSize)
}

/** The nodes of a sharded folder of two levels, with a file whose leaf is wrapped in dag-pb. The root is first. */
function shardedTree() {
  const leaf = node({ type: 'file', data: Buffer.from('content') })
  const file = node({ type: 'file', blockSizes: [7n] }, [{ Hash: cidOf(leaf), Tsize: leaf.length }])
  const shard = (level, name, child) => {
    const slot = murmur364.encode(Buffer.from('a.txt'))[level]
    const data = Buffer.from((1n << BigInt(slot)).toString(16).padStart(64, '0'), 'hex')
    const Name = slot.toString(16).toUpperCase().padStart(2, '0') + name
    return node({ type: 'hamt-sharded-directory', data, hashType: 0x22n, fanout: 256n }, [{ Name, Hash: cidOf(child) }])
  }
  const inner = shard(1, 'a.txt', file)
  return [shard(0, '', inner), inner, file]
}

const TREES = [[...MANIFEST.entries()].map(({ bytes }) => bytes), shardedTree()]

/** Mutates one entry, and puts its new hash into those above it, so that the root vouches for the damage. */
function rehashed(bytes, dice) {
  const entries = itemsOf(bytes).map((entry) => Buffer.from(entry))
  // Mending costs the square of the count, and an earlier mutation may have made thousands.
  if (entries.length === 0 || entries.length > 16 || dice.oneIn(20)) return protowise(bytes, dice)
  const before = entries.map(sha256)
  const changed = dice.below(entries.length)
  entries[changed] = protowise(entries[changed], dice)
  for (let child = changed; child > 0; child--) {
    const after = sha256(entries[child])
    for (const parent of entries.slice(0, child)) {
      for (let at = parent.indexOf(before[child]); at >= 0; at = parent.indexOf(before[child], at + 1))
        after.copy(parent, at)
    }
  }
  return listOf(entries)
}

function checkManifest(manifest) {
  assert.equal(new Set(manifest.files.map(({ path }) => path)).size, manifest.files.length)
  for (const { path, blocks, size } of manifest.files) {
    checkPath(path)
    assert.equal(
      blocks.reduce((sum, block) => sum + manifest.lengths[block], 0),
      size,
    )
  }
  assert(manifest.lengths.every((length) => length > 0 && length <= 1 << 20))
  assert.deepEqual(decodeCar(encodeCar(manifest)).files, manifest.files)
  manifest.headers()
  manifest.indexes()
}

const PLAIN = seededBytes(1030, 5).map((byte, at) => (at % 2 ? 0x3c - (byte & 3) : byte))
const BASE = PLAIN.map((byte, at) => (at % 150 ? byte : 0))

/** What the addon accepts, the decoder that was written from the docs must read alike. */
const codec = (variants, encode, decode, expected) => () => ({
  seeds: variants.map((variant, _, __, room = Buffer.alloc(4096)) => room.subarray(0, encode(variant, room))),
  mutate: bytewise,
  cost: 4,
  read(coded) {
    const plain = Buffer.from(BASE)
    return decode(coded, plain) && assert(plain.equals(expected(coded)))
  },
})

export const FORMATS = {
  'safetensors-file': () => ({
    seeds: [WEIGHTS],
    mutate: bytewise,
    codes: ['BAD_SAFETENSORS'],
    read: (file) => readHeader(file, file.length),
  }),
  'safetensors-header': () => ({
    seeds: [HEADER, json({ a: { dtype: 'U8', shape: [], data_offsets: [0, 1], more: [{ b: null }] } })],
    mutate: jsonwise,
    codes: ['BAD_SAFETENSORS'],
    read: (header) => readHeader(rawSafetensorsFile(header)),
  }),
  json: () => ({
    seeds: [HEADER, '[1.5e+3, -0, true, null, "\\u00e9\\n\\ud83d\\ude00", {"a": [[], {}]}]'],
    mutate: textwise,
    read(bytes) {
      const [ours, theirs] = [(text, reader = new JsonReader(text)) => [reader.skip(), reader.end()], JSON.parse].map(
        (parse) => {
          try {
            return void parse(String(bytes))
          } catch (error) {
            if (!(error instanceof SyntaxError)) throw error
            return error.message
          }
        },
      )
      if (!/nested more than|surrogate pair/.test(ours)) assert.equal(ours === undefined, theirs === undefined)
      return ours === undefined
    },
  }),
  index: () => ({
    seeds: [json({ metadata: { total_size: 8 }, weight_map: { a: 'one.safetensors', b: './b/two.safetensors' } })],
    mutate: jsonwise,
    codes: ['BAD_INDEX'],
    read(bytes) {
      for (const path of parseIndex(bytes, 'in/model.safetensors.index.json').values())
        assert(path.startsWith('in/') && !path.split('/').some((name) => /^\.{0,2}$/.test(name)))
    },
  }),
  'dag-pb': () => ({
    seeds: [...TREES[0].slice(0, -1), ...TREES[1]],
    mutate: protowise,
    codes: DAG_CODES,
    read(bytes) {
      const { links, size = 0 } = decodeNode(bytes)
      assert(isCount(size))
      const expected = dagPb.decode(bytes).Links.map(({ Name = '' }) => Name)
      assert.deepEqual(
        links.map(({ name }) => new TextDecoder().decode(name)),
        expected,
      )
    },
  }),
  manifest: () => ({
    seeds: TREES.map(listOf),
    mutate: rehashed,
    codes: DAG_CODES,
    read(bytes) {
      const entries = itemsOf(bytes)
      const collector = new ManifestCollector(cidOf(entries[0] ?? bytes))
      for (const entry of entries) collector.add(entry)
      checkManifest(atOnce(collector.finish()))
    },
  }),
  car: () => ({
    seeds: [encodeCar(MANIFEST)],
    mutate: bytewise,
    codes: DAG_CODES,
    read: (bytes) => assert.deepEqual(decodeCar(bytes).files, MANIFEST.files),
  }),
  ...(addon && {
    'coded-floats': codec(
      [1, 2, 3, 4],
      (format, room) => addon.encodeFloats(PLAIN, format, room),
      addon.decodeFloats,
      (coded) => reference.decodeFloats(coded, PLAIN.length),
    ),
    'coded-delta': codec(
      [1, 2, 4],
      (width, room) => addon.encodeDelta(PLAIN, BASE, width, room),
      addon.applyDelta,
      (coded) => reference.applyDelta(coded, BASE),
    ),
  }),
}
