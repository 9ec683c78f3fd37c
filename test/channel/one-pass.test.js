import { closeSync, linkSync, openSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { DraftVersion } from '../../dist/bridge/draft-version.js'
import { PublishedCopies } from '../../dist/channel/publish/copies.js'
import { Draft } from '../../dist/channel/publish/draft.js'
import { VersionPass } from '../../dist/channel/publish/version-pass.js'
import { addon } from '../../dist/kernels/addon.js'
import { isUnused, SpareFiles } from '../../dist/store/spare-files.js'
import { checkpoint, reach } from '../support/channels.js'
import { nudged } from '../support/floats.js'
import { awkwardModel, digestsOf, flipByte, folderOf, MIB, sha256 } from '../support/folders.js'
import { startLocalPeer, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

const FILE = 'model.safetensors'

const channelIn = (home) => join(home, 'channels', readdirSync(join(home, 'channels'))[0])
const copiesIn = (home) =>
  readdirSync(join(channelIn(home), 'versions')).map((name) => join(channelIn(home), 'versions', name))
const copyOf = (home, step) => copiesIn(home).find((dir) => readFileSync(join(dir, 'step'), 'utf8') === String(step))

/** Shards of bf16 tensors, each given as `{ name: bytes }`, with their index. */
function shards(...all) {
  const nameOf = (index) => `model-0000${index + 1}-of-0000${all.length}.safetensors`
  const tensorOf = ([name, data]) => ({ name, dtype: 'BF16', shape: [data.length / 2], data })
  const places = all.flatMap((tensors, index) => Object.keys(tensors).map((name) => [name, nameOf(index)]))
  return folderOf({
    ...Object.fromEntries(
      all.map((tensors, index) => [nameOf(index), safetensorsFile(Object.entries(tensors).map(tensorOf))]),
    ),
    'model.safetensors.index.json': JSON.stringify({ weight_map: Object.fromEntries(places) }),
  })
}

const [a, b, c] = [seededBytes(2 * MIB + 6, 'a'), seededBytes(MIB, 'b'), seededBytes(MIB + 2, 'c')]

test('every kind of change gives the root of share, and the same files at a follower', async () => {
  const [publisher, peer] = await Promise.all([startPeer(), startPeer()])
  const versions = [
    shards({ a, b }, { c }),
    shards({ a: nudged(a, 2, 0.01, 1), b }, { c: nudged(c, 2, 0.01, 1) }),
    shards({ c }, { b, a }),
    shards({ c: a }, { b: c, a: b }),
    shards({ c: a }, { b: c, a: b }),
    folderOf(awkwardModel()),
  ]
  let follower
  for (const source of versions) {
    const { ticket, root, version } = await publisher.publish('policy', source, { keep: 1 })
    follower ??= peer.follow(ticket)
    expect(root).toBe((await publisher.share(source)).root)
    expect(digestsOf((await reach(follower, version)).path)).toEqual(digestsOf(source))
  }
})

test.runIf(addon)('the pass gives each block its hash and its delta, and trusts no base that was written', async () => {
  const peer = await startLocalPeer()
  const base = await peer.read(shards({ a, b }, { c }), {})
  const sparse = nudged(a, 2, 0.01, 1)
  const next = await peer.read(shards({ b, a: sparse }, { c: seededBytes(c.length, 'dense') }), {})
  const run = async () => {
    const [passed, { signal }] = [[], new AbortController()]
    const listener = { wantsDeltas: true, blocks: (blocks) => void passed.push(blocks) }
    const pass = new VersionPass(peer.pool, () => ({ base, listener }), signal)
    const draft = new Draft(scratch(), pass, new SpareFiles(scratch()), { signal })
    await draft.copy(next.layouts.map(({ file }) => file))
    expect(digestsOf(draft.dir)).toEqual(digestsOf(next.path))
    const digests = next.manifest.files.flatMap(({ blocks }) =>
      [...blocks].map((block) => next.manifest.digests.slice(32 * block, 32 * block + 32)),
    )
    expect(Buffer.concat(passed.map(({ digests }) => digests))).toEqual(Buffer.concat(digests))
    return passed
  }

  const [first, second] = await run()
  const [header, unchanged, changed] = first.deltaLengths
  expect([header, unchanged, second.deltaLengths[1]]).toEqual([0, 1, 0])
  const patched = Buffer.from(a.subarray(0, MIB))
  expect(
    Buffer.from(base.manifest.digests).toString('hex', 32 * first.baseBlocks[2], 32 * first.baseBlocks[2] + 32),
  ).toBe(sha256(patched))
  addon.applyDelta(first.deltas.subarray(1, 1 + changed), patched)
  expect(sha256(patched)).toBe(sha256(sparse.subarray(0, MIB)))

  // Its bytes now equal the new version's, and its hashes do not.
  folderOf(
    { [base.layouts[0].file.name]: readFileSync(join(shards({ a: sparse, b }), 'model-00001-of-00001.safetensors')) },
    base.path,
  )
  expect((await run())[0].deltas).toHaveLength(0)
})

test.runIf(addon)("a retired version's file is written over only if nothing else has it", async () => {
  const home = scratch()
  const publisher = await startPeer({ home })
  const publish = (step) => publisher.publish('policy', checkpoint(step), { keep: 1 })
  const keepers = {
    open(path) {
      const fd = openSync(path, 'r')
      onTestFinished(() => closeSync(fd))
      return () => readFileSync(fd)
    },
    mapped(path) {
      const fd = openSync(path, 'r+')
      const view = addon.mapDescriptor(fd, statSync(path).size)
      closeSync(fd)
      onTestFinished(() => addon.unmap(view))
      return () => view
    },
    linked(path) {
      const link = join(scratch(), 'link')
      linkSync(path, link)
      return () => readFileSync(link)
    },
  }
  let step = 1
  await publish(step)
  for (const keep of Object.values(keepers)) {
    const [read, expected] = [keep(join(copyOf(home, step), FILE)), digestsOf(checkpoint(step))[FILE]]
    for (const _ of [1, 2]) await publish(++step)
    expect(sha256(read())).toBe(expected)
  }
  // Where a lease cannot tell, as on an overlay, no file is ever written over.
  if (!(await isUnused(join(folderOf({ [FILE]: '' }), FILE)))) return
  const identity = () =>
    (({ ino, birthtimeNs }) => [ino, birthtimeNs])(statSync(join(copyOf(home, step), FILE), { bigint: true }))
  const retired = identity()
  for (const _ of [1, 2]) await publish(++step)
  expect([identity(), digestsOf(copyOf(home, step))]).toEqual([retired, digestsOf(checkpoint(step))])
  await publisher.stop()
  expect(readdirSync(channelIn(home)).sort()).toEqual(['channel.json', 'versions'])
})

test('a draft that is dropped or not wholly written changes nothing', async () => {
  const home = scratch()
  const peer = await startLocalPeer({ home })
  for (const step of [1, 2, 3]) await peer.publish('policy', checkpoint(step))
  const { publisher } = await peer.channels.hold('policy')
  const draft = new DraftVersion(publisher, [{ name: FILE, size: statSync(join(copyOf(home, 3), FILE)).size }], {})
  await draft.path
  draft.wrote(FILE, 1000)
  expect(() => draft.commit()).toThrow('model.safetensors has not been wholly written')
  await draft.close()
  expect(() => new DraftVersion(publisher, [{ name: '../up', size: 1 }], {})).toThrow('..')
  expect([publisher.standing.holds, copiesIn(home).length]).toEqual([[2, 3], 2])
  for (const step of [2, 3]) expect(digestsOf(copyOf(home, step))).toEqual(digestsOf(checkpoint(step)))
  expect((await peer.publish('policy', checkpoint(4))).version).toBe(4)
})

test('a power cut before the sync loses only that version, and not its number', async () => {
  const home = scratch()
  const first = await startPeer({ home })
  await first.publish('policy', checkpoint(1), { keep: 1 })
  const sync = vi.spyOn(PublishedCopies.prototype, 'sync').mockResolvedValueOnce()
  onTestFinished(() => sync.mockRestore())
  await first.publish('policy', checkpoint(2))
  await first.stop()
  expect(readdirSync(join(home, 'hashes'))).toHaveLength(1)
  flipByte(join(copyOf(home, 2), FILE), -1)

  const peer = await startLocalPeer({ home })
  expect((await peer.channels.hold('policy')).publisher.standing.holds).toEqual([1])
  expect((await peer.publish('policy', checkpoint(3))).version).toBe(3)
})

test('a version that cannot be synced is withdrawn, and the one before it stays', async () => {
  const [home, warnings] = [scratch(), []]
  const peer = await startLocalPeer({ home, onWarning: (message) => warnings.push(message) })
  await peer.publish('policy', checkpoint(1), { keep: 1 })
  const { publisher } = await peer.channels.hold('policy')
  const write = async ({ dir }) => void checkpoint(2, MIB, dir)
  const lose = () => rmSync(join(copyOf(home, 2), FILE))
  await expect(publisher.publishWritten(write, {}, lose)).rejects.toThrow(/version 2 of 'policy' .* is withdrawn/)
  expect([publisher.standing.holds, warnings]).toEqual([[1], [expect.stringContaining('withdrawn')]])
})
