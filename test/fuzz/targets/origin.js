// What a fetch from an origin reads from other members, and from what an earlier run has left on disk.
import assert from 'node:assert/strict'
import { hash } from 'node:crypto'
import { mkdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { addressOf, cidOf, RAW } from '../../../dist/dag/address.js'
import { BLOCK_BYTES } from '../../../dist/dag/cut.js'
import { checkPath } from '../../../dist/dag/names.js'
import { buildProvisional, ProvisionalCollector } from '../../../dist/dag/provisional.js'
import { FolderStore } from '../../../dist/origin/s3/folder-store.js'
import { parseHeader } from '../../../dist/safetensors/header.js'
import { atOnce } from '../../../dist/slices.js'
import { BlockIo } from '../../../dist/store/blocks/block-io.js'
import { PartialFile } from '../../../dist/store/partial/partial-file.js'
import { seededBytes } from '../../support/random.js'
import { bytewise, itemsOf, jsonwise, listOf, piecesOf } from '../mutate.js'
import { isCount, json, WEIGHTS } from './samples.js'

const sha256 = (bytes) => hash('sha256', bytes, 'buffer')
const { signal } = new AbortController()
const io = new BlockIo()
const hasher = { maxThreads: 1, hashFile: async (...range) => io.hashFile(...range) }

function uint32(value) {
  const bytes = Buffer.alloc(4)
  bytes.writeUInt32LE(value)
  return bytes
}

/** An input is the list of files and the heads, so that a change to either leaves the lengths around it right. */
function provisionalManifest() {
  const index = Buffer.from(json({ weight_map: { 'layers.0.w': 'model.safetensors' } }))
  const files = [
    { path: 'a/model.safetensors', size: WEIGHTS.length, head: WEIGHTS.subarray(0, parseHeader(WEIGHTS).dataStart) },
    { path: 'a/model.safetensors.index.json', size: index.length, head: index },
    { path: 'empty', size: 0, head: Buffer.alloc(0) },
    { path: 'plain.bin', size: 2 * BLOCK_BYTES + 1, head: Buffer.alloc(0) },
  ]
  const [{ bytes }] = atOnce(buildProvisional(files.map((file) => ({ ...file, version: 'v' })))).entries()
  const headsAt = 4 + bytes.readUInt32LE()
  return {
    seeds: [listOf([bytes.subarray(4, headsAt), bytes.subarray(headsAt)])],
    mutate(input, dice) {
      const [list = Buffer.alloc(0), heads = Buffer.alloc(0)] = itemsOf(input)
      if (dice.oneIn(2)) return listOf([jsonwise(list, dice), heads])
      const changed = bytewise(heads, dice)
      return listOf([list, dice.oneIn(4) ? changed : Buffer.concat([changed, heads], heads.length)])
    },
    codes: ['BAD_MANIFEST', 'BAD_PATH', 'BAD_HEADER', 'BAD_INDEX', 'LIMIT_EXCEEDED'],
    // The tables of a listing with the most leaves are allocated at once, and take memory only as they are filled.
    memory: process.memoryUsage.rss,
    read(input) {
      const [list = Buffer.alloc(0), ...heads] = itemsOf(input)
      const encoded = Buffer.concat([uint32(list.length), list, ...heads])
      const root = cidOf(addressOf(RAW, encoded))
      const collector = new ProvisionalCollector(root)
      for (const piece of piecesOf(encoded)) collector.add(piece)
      const manifest = atOnce(collector.finish())
      assert(manifest.root.equals(root))
      assert.equal(manifest.paths.length, manifest.files.length, 'a path is listed twice')
      for (const [index, { path, size, blocks, offsets }] of manifest.files.entries()) {
        checkPath(path)
        assert(isCount(size) && offsets.at(-1) === size)
        for (const block of blocks.length > 0 ? [blocks[0], blocks.at(-1)] : [])
          assert.equal(manifest.fileIndexOf(block), index)
      }
      assert(manifest.lengths.every((length) => length > 0 && length <= BLOCK_BYTES))
      atOnce(manifest.parse())
    },
  }
}

function blockJournal(dir) {
  const [path, offsets] = [join(dir, 'part'), Float64Array.of(0, 10, 30, 60, 60 + BLOCK_BYTES)]
  // The last block lies past the end of what was written.
  const written = seededBytes(60, 1)
  const digests = [0, 1, 2].map((leaf) => sha256(written.subarray(offsets[leaf], offsets[leaf + 1])))
  const records = [...digests, Buffer.alloc(32)].flatMap((digest, leaf) => [uint32(leaf), digest])
  return {
    seeds: [Buffer.concat([Buffer.from(`${json({ format: 1, version: 'v' })}\n`), ...records])],
    mutate: bytewise,
    cost: 4,
    async read(bytes) {
      writeFileSync(path, written)
      writeFileSync(`${path}.blocks`, bytes)
      const partial = new PartialFile({ path, offsets, version: 'v' }, hasher)
      await partial.make()
      const resumed = await partial.resume(signal)
      assert.deepEqual(resumed.digests, Buffer.concat(resumed.leaves.map((leaf) => digests[leaf])))
      for (const leaf of resumed.leaves) assert(bytes.includes(Buffer.concat([uint32(leaf), digests[leaf]])))
      return resumed.leaves.length > 0
    },
  }
}

function originNotes(dir) {
  const [repo, files] = ['s3://b/m', ['kept', 'edited'].map((path) => ({ path, size: 4, etag: 'e' }))]
  const note = { etag: 'e', blocks: sha256(sha256('read')).toString('hex') }
  mkdirSync(join(dir, '.tensorswap'))
  writeFileSync(join(dir, 'kept'), 'read')
  writeFileSync(join(dir, 'edited'), 'else')
  const peer = { pool: hasher, settings: { timeoutMs: 1000 } }
  return {
    seeds: [json({ format: 1, name: repo, files: { kept: note, edited: note } })],
    mutate: jsonwise,
    codes: ['UNSUPPORTED_FORMAT'],
    cost: 4,
    async read(bytes) {
      writeFileSync(join(dir, '.tensorswap', 'origin.json'), `${bytes}\n`)
      const store = new FolderStore({ peer, repo, files, saveTo: { dir }, onWarning() {} })
      const { whole, lacking, close } = await store.open({ signal, mayWait: false })
      await close()
      assert(lacking.includes(files[1]) && whole.length + lacking.length === files.length)
      return whole.length > 0
    },
  }
}

export const ORIGIN = {
  'provisional-manifest': provisionalManifest,
  'block-journal': blockJournal,
  'origin-notes': originNotes,
}
