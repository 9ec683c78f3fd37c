import { expect, it } from 'vitest'
import { buildProvisional, ProvisionalCollector } from '../../dist/dag/provisional.js'
import { atOnce } from '../../dist/slices.js'
import { Home } from '../../dist/store/home/home.js'
import { readKept } from '../../dist/store/source/file-heads.js'
import { readSource } from '../../dist/store/source/source.js'
import { WorkerPool } from '../../dist/worker/pool.js'
import { awkwardModel, folderOf, MIB } from '../support/folders.js'
import { scratch } from '../support/scratch.js'

const FILES = { ...awkwardModel(), 'other/broken.safetensors': Buffer.alloc(MIB + 9, 'not a header') }

async function provisionalOf(entries, version = '1') {
  const files = entries.map(async ([path, contents]) => {
    const bytes = Buffer.from(contents)
    const { keep = new Uint8Array() } = await readKept(path, bytes.length, async (length) => bytes.subarray(0, length))
    return { path, size: bytes.length, version, head: keep }
  })
  return atOnce(buildProvisional(await Promise.all(files)))
}

it('cuts files from their heads alone as a share does from all their bytes', async () => {
  const hasher = new WorkerPool()
  const options = { hasher, home: new Home(scratch()), isVerbatim: true, onWarning() {} }
  const { manifest } = await readSource(folderOf(FILES), options).finally(() => hasher.stop())
  const provisional = await provisionalOf(Object.entries(FILES))
  const cutOf = ({ files }) => files.map(({ path, offsets }) => [path, [...offsets]])
  expect([cutOf(provisional), provisional.headers()]).toEqual([cutOf(manifest), manifest.headers()])
  for (const [index, { blocks }] of provisional.files.entries())
    for (const block of blocks) expect(provisional.fileIndexOf(block)).toBe(index)
})

it("has a root that depends on the files' versions, and not on their order", async () => {
  const entries = Object.entries(FILES)
  const [one, reversed, newer] = await Promise.all([
    provisionalOf(entries),
    provisionalOf(entries.toReversed()),
    provisionalOf(entries, '2'),
  ])
  expect([one.root.equals(reversed.root), one.root.equals(newer.root)]).toEqual([true, false])
})

it('is taken from a peer only if it has the hash of its root', async () => {
  const sent = await provisionalOf(Object.entries(FILES))
  const receive = (change) => {
    const collector = new ProvisionalCollector(sent.root)
    for (const { bytes } of sent.entries()) collector.add(change(Buffer.from(bytes)))
    return atOnce(collector.finish())
  }
  expect(receive((bytes) => bytes).files).toEqual(sent.files)
  expect(() => receive((bytes) => bytes.fill(0, 99, 100))).toThrow('does not have the hash of its root')
})
