import { hash } from 'node:crypto'
import { expect } from 'vitest'
import { ManifestCollector } from '../../dist/dag/collect.js'
import { blockLengths, partsOf } from '../../dist/dag/cut.js'
import { parseHeader } from '../../dist/safetensors/header.js'
import { isIndex, isSafetensors } from '../../dist/safetensors/index-file.js'
import { atOnce } from '../../dist/slices.js'
import { buildManifest } from '../support/at-once.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'

export const MIB = 1 << 20

const hex = (bytes) => Buffer.from(bytes).toString('hex')

/** What `buildManifest` takes for one file. Its blocks go into `blocks`, by the hex of their digests. */
export function hashFile(path, bytes, blocks = new Map()) {
  const header = isSafetensors(path) ? parseHeader(bytes, { fileName: path, fileSize: bytes.length }) : undefined
  const parts = partsOf(bytes.length, header)
  let end = 0
  const digests = [...blockLengths(parts)].map((length) => {
    end += length
    const block = bytes.subarray(end - length, end)
    const digest = hash('sha256', block, 'buffer')
    blocks.set(hex(digest), block)
    return digest
  })
  const keep = isIndex(path) ? bytes : header && bytes.subarray(0, header.dataStart)
  return { path, parts, digests: Buffer.concat(digests), keep }
}

/** The manifest of `{ path: bytes }`, and a way to get any block under its root. */
export function build(contents) {
  const blocks = new Map([[hash('sha256', ''), Buffer.alloc(0)]])
  const manifest = buildManifest(Object.entries(contents).map(([path, bytes]) => hashFile(path, bytes, blocks)))
  for (const { cid, bytes } of manifest.entries()) blocks.set(hex(cid.multihash.digest), bytes)
  return { manifest, blockOf: (digest) => blocks.get(hex(digest)) }
}

/** A plain file that has digests but no bytes. */
export function madeUpFile(path, parts) {
  return { path, parts, digests: seededBytes(blockLengths(parts).length * 32, path), keep: undefined }
}

export function collect(root, entries) {
  const collector = new ManifestCollector(root)
  for (const bytes of entries) collector.add(bytes)
  return atOnce(collector.finish())
}

/** Checks that a manifest lists just these files, and that each leaf's digest and length are those of its bytes. */
export function expectDescribes(manifest, contents) {
  const paths = Object.keys(contents).sort((a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b)))
  expect(manifest.files.map((file) => [file.path, file.size])).toEqual(paths.map((p) => [p, contents[p].length]))
  const wrong = manifest.files.filter(({ path, blocks, offsets }) =>
    blocks.some((block, i) => {
      const bytes = contents[path].subarray(offsets[i], offsets[i + 1])
      const digest = manifest.digests.subarray(block * 32, block * 32 + 32)
      return manifest.lengths[block] !== bytes.length || hash('sha256', bytes) !== hex(digest)
    }),
  )
  expect(wrong.map((file) => file.path)).toEqual([])
}

export function refusal(code, message = '') {
  return expect.objectContaining({ code, message: expect.stringContaining(message) })
}

export const tensor = (name, length, seed = name) => ({ name, data: seededBytes(length, seed) })

const numbered = (count, make) => Array.from({ length: count }, (_, i) => make(i))

export const MODELS = {
  plain: () => ({
    'config.json': Buffer.from('{}\n'),
    'a/b/one block': seededBytes(MIB, 1),
    'a/three blocks': seededBytes(2 * MIB + 1, 2),
    'a.txt': seededBytes(10, 3),
  }),
  'empty file': () => ({ empty: Buffer.alloc(0) }),
  // UTF-16 would put the emoji before the full-width letter.
  'non-Latin names': () =>
    Object.fromEntries(['模型/веса.bin', 'Ａ', '😀', 'é', 'e\u0301'].map((p) => [p, Buffer.from(p)])),
  HAMT: () => Object.fromEntries(numbered(1500, (i) => [`big/${'n'.repeat(150)}-${i}`, Buffer.from(`file ${i}`)])),
  safetensors: () => ({
    'model.safetensors': safetensorsFile([tensor('a', 100), tensor('none', 0), tensor('b', 2 * MIB + 5)]),
    'model.safetensors.index.json': Buffer.from('{"weight_map":{"a":"model.safetensors","b":"model.safetensors"}}'),
  }),
  '1,025 parts': () => ({ 'model.safetensors': safetensorsFile(numbered(1024, (i) => tensor(`t${i}`, 16))) }),
}
