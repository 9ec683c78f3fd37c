import { mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import * as CarBufferWriter from '@ipld/car/buffer-writer'
import { CID } from 'multiformats/cid'
import * as Digest from 'multiformats/hashes/digest'
import { expect, test } from 'vitest'
import { BlockIo } from '../../dist/store/blocks/block-io.js'
import { build, expectDescribes, MIB, MODELS, tensor } from '../dag/models.js'
import { decodeCar, encodeCar } from '../support/at-once.js'
import { initKubo } from '../support/kubo.js'
import { IS_LONG } from '../support/long.js'
import { AWKWARD_SIZES, seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

const within = (folder, contents) =>
  Object.fromEntries(Object.entries(contents).map(([path, bytes]) => [`${folder}/${path}`, bytes]))

const plainModel = () => ({
  ...MODELS.plain(),
  ...MODELS['empty file'](),
  ...MODELS['non-Latin names'](),
  ...MODELS.HAMT(),
  ...Object.fromEntries(AWKWARD_SIZES.map((size) => [`sizes/${size}`, seededBytes(size, size)])),
})

function writeFolder(contents) {
  const folder = scratch()
  for (const [path, bytes] of Object.entries(contents)) {
    mkdirSync(dirname(join(folder, path)), { recursive: true })
    writeFileSync(join(folder, path), bytes)
  }
  return folder
}

function kuboRoot(contents) {
  const { run } = initKubo(scratch())
  run(['config', 'profile', 'apply', 'unixfs-v1-2025'])
  return run(['add', '-r', '-Q', '--only-hash', writeFolder(contents)])
}

function addAndExport(contents, flags) {
  const { run } = initKubo(scratch())
  const root = run(['add', '-r', '-Q', ...flags, writeFolder(contents)])
  return { root, car: run(['dag', 'export', root], { encoding: 'buffer' }) }
}

/** Every leaf of a manifest, as a CAR. */
function leavesCar({ manifest, blockOf }) {
  const digests = Array.from(manifest.lengths, (_, block) => manifest.digests.slice(block * 32, block * 32 + 32))
  const leaves = digests.map((digest) => ({
    cid: CID.createV1(0x55, Digest.create(0x12, digest)),
    bytes: blockOf(digest),
  }))
  leaves.push({ cid: manifest.file('empty').cid, bytes: Buffer.alloc(0) })
  const size = leaves.reduce((sum, leaf) => sum + CarBufferWriter.blockLength(leaf), 1024)
  const writer = CarBufferWriter.createWriter(new ArrayBuffer(size), { roots: [manifest.root] })
  for (const leaf of leaves) writer.write(leaf)
  return writer.close()
}

test('Kubo imports our blocks and gets byte-identical files', () => {
  const contents = { ...plainModel(), ...MODELS.safetensors(), ...within('parts', MODELS['1,025 parts']()) }
  const built = build(contents)
  const { run } = initKubo(scratch())
  for (const input of [encodeCar(built.manifest), leavesCar(built)])
    run(['dag', 'import', '--pin-roots=false'], { input })
  const out = join(scratch(), 'out')
  run(['get', String(built.manifest.root), '-o', out])
  expect(Object.keys(contents).filter((path) => !readFileSync(join(out, path)).equals(contents[path]))).toEqual([])

  const { dataStart, tensors } = built.manifest.headers().get('model.safetensors')
  const { offset, byteLength } = tensors.get('b')
  const cid = built.manifest.rangeCid(built.manifest.file('model.safetensors'), dataStart + offset, byteLength)
  expect(run(['cat', cid], { encoding: 'buffer' }).equals(tensor('b', byteLength).data)).toBe(true)
})

test('a plain folder has the root that Kubo gives it, HAMT included', () => {
  const contents = plainModel()
  expect(String(build(contents).manifest.root)).toBe(kuboRoot(contents))
})

test.runIf(IS_LONG)('a file of 1,025 blocks has the root that Kubo gives it', () => {
  const contents = { big: Buffer.alloc(1024 * MIB + 1).fill('start', 0, 5) }
  expect(String(build(contents).manifest.root)).toBe(kuboRoot(contents))
})

test('a folder is sharded from the same byte on as in Kubo', () => {
  // A link to one byte takes 44 bytes and its name, and the node's data takes 4.
  const folderOf = (nodeBytes) => {
    const names = Array.from({ length: 2113 }, (_, i) => String(i).padStart(80, '0'))
    const left = nodeBytes - 4 - names.length * 124 - 2 * 44
    return Object.fromEntries([...names, 'y', 'z'.repeat(left - 1)].map((name) => [name, Buffer.of(1)]))
  }
  const [flat, sharded] = [folderOf(256 * 1024), folderOf(256 * 1024 + 1)]
  expect([...build(flat).manifest.entries()].map(({ bytes }) => bytes.length)).toEqual([256 * 1024])
  expect([...build(sharded).manifest.entries()].length).toBeGreaterThan(1)
  const contents = { ...within('flat', flat), ...within('sharded', sharded) }
  expect(String(build(contents).manifest.root)).toBe(kuboRoot(contents))
})

test.each([
  ['--cid-version=0'],
  ['--cid-version=1 --trickle --chunker=rabin-512-1024-2048'],
  ['--cid-version=1 --max-file-links=3 --chunker=size-4099 --max-directory-links=4 --max-hamt-fanout=8'],
  ['--cid-version=1 --max-directory-links=4 --max-hamt-fanout=1024'],
])('we read what Kubo adds with --raw-leaves %s', (flags) => {
  const contents = {
    ...MODELS['non-Latin names'](),
    ...MODELS['empty file'](),
    ...Object.fromEntries(Array.from({ length: 100 }, (_, i) => [`many/${i}`, seededBytes(i + 1, i)])),
    'm.safetensors': safetensorsFile([tensor('a', MIB), tensor('b', 5)], { note: 'x'.repeat(5000) }),
  }
  const { root, car } = addAndExport(contents, ['--raw-leaves', ...flags.split(' ')])
  const manifest = decodeCar(car)
  expect(String(manifest.root)).toBe(root)
  expectDescribes(manifest, contents)
  expect([...manifest.headers().get('m.safetensors').tensors.keys()]).toEqual(['a', 'b'])
})

test.each([
  ['--cid-version=0'],
  ['--trickle --chunker=rabin-512-1024-2048'],
  ['--cid-version=1 --raw-leaves=false --chunker=size-1048576'],
  ['--preserve-mode --preserve-mtime --max-directory-links=2'],
])("we read and verify Kubo's dag-pb leaves with %s", (flags) => {
  const contents = { ...MODELS.plain(), ...MODELS['empty file'](), ...MODELS.safetensors() }
  const manifest = decodeCar(addAndExport(contents, flags.split(' ')).car)
  expect(manifest.wrapped).toBeDefined()
  expect(manifest.files.map(({ path, size }) => [path, size])).toEqual(
    Object.keys(contents)
      .sort()
      .map((path) => [path, contents[path].length]),
  )
  const io = new BlockIo()
  for (const { path, blocks, offsets } of manifest.files) {
    const wrong = blocks.filter(
      (block, i) => io.mismatches(manifest, [block], contents[path].subarray(offsets[i]))[0] === 0,
    )
    expect(wrong).toHaveLength(0)
  }
})
