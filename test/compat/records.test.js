// The stored formats that a finished command does not leave behind, or leaves only for a large model.
import { readdirSync, readFileSync, renameSync, rmSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { Hook } from '../../dist/cli/hook.js'
import { HubDownloads } from '../../dist/daemon/disk/hub-downloads.js'
import { UseOrder } from '../../dist/daemon/disk/use-order.js'
import { TeamState } from '../../dist/daemon/team/state.js'
import { publisherStart } from '../../dist/peer/backend/publisher-start.js'
import { partPath, statePath } from '../../dist/store/fetched/folder-state.js'
import { commit, finishInterruptedCommit } from '../../dist/store/fetched/journal.js'
import { readFetched } from '../../dist/store/fetched/verify.js'
import { Home } from '../../dist/store/home/home.js'
import { readKeyFile, writeKeyFile } from '../../dist/store/home/key-file.js'
import { FolderLock } from '../../dist/store/lock.js'
import { identityOf } from '../../dist/store/machine/process-identity.js'
import { BlockJournal } from '../../dist/store/partial/block-journal.js'
import { SnapshotFolder } from '../../dist/store/snapshot-folder.js'
import { stampOf } from '../../dist/store/stamp.js'
import { startStandInS3 } from '../origin/s3-stand-in.js'
import { digestsOf, folderOf, sha256 } from '../support/folders.js'
import { cliGet, openShared, startLocalPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { foundIn, hex, Samples } from './guard.js'
import { layoutOf, plant, treeOf } from './tree.js'

const samples = new Samples('records')

it('knows every place that stamps a format on a record', () => {
  // A new one needs a sample: here, or from a step in scenario.js.
  const firstFields = foundIn('src', '.ts', /\bformat: FORMAT,\s+(?:\.\.\.)?(?:this\.#)?(\w+)/g)
  expect(firstFields).toEqual('epoch fields identityOf journal key name ports root self stamp version'.split(' '))
  expect(foundIn('src', '.ts', /new (?:RecordFile|JobList)\(.*'([\w.-]+)'/g)).toEqual([
    'channels.json',
    'holdings.json',
    'hub-downloads.json',
    'pulls.json',
    'snapshot.json',
    'team-orders.json',
  ])
})

it('finishes the switch that a journal and its parts describe', async () => {
  const [{ model }, dir] = [await openShared({ 'unet/a': 'new' }), scratch()]
  await model.save(dir)
  const state = { ...JSON.parse(readFileSync(statePath(dir))), baseKey: undefined }
  folderOf({ [partPath('', 'unet/a')]: '' }, dir)
  renameSync(join(dir, 'unet/a'), partPath(dir, 'unet/a'))
  for (const path of [statePath(dir), join(dir, 'unet')]) rmSync(path, { recursive: true })
  // A link in the way stops the switch just after the journal is written.
  symlinkSync('.', join(dir, 'unet'))
  const journal = { remove: [{ path: 'old', stamp: '3:1:2:4' }], rename: ['unet/a'], state }
  await expect(commit(dir, journal)).rejects.toMatchObject({ code: 'BAD_PATH' })
  rmSync(join(dir, 'unet'))

  const sample = samples.get('journal', treeOf(dir))
  expect(layoutOf(treeOf(dir))).toEqual(layoutOf(sample))
  const earlier = plant(sample)
  await finishInterruptedCommit(earlier)
  expect(String((await readFetched(earlier)).manifest.root)).toBe(model.root)
  expect(digestsOf(earlier)).toEqual({ 'unet/a': sha256('new') })
})

it('remembers which files were adopted, and which version has replaced a model in part', async () => {
  const dir = folderOf({ 'own.txt': 'own' })
  const first = await openShared({ 'config.json': '1', 'own.txt': 'own', 'one.gguf': '1' })
  const second = await openShared({ 'config.json': '2', 'own.txt': 'own', 'two.gguf': '2' })
  await first.model.save(dir)
  const small = await second.sharer.open((await second.sharer.share(second.source)).ticket, { exclude: ['*.gguf'] })
  await small.save(dir)
  const sample = samples.get('adopted and replaced in part', treeOf(dir))
  expect(layoutOf(treeOf(dir))).toEqual(layoutOf(sample))
  const earlier = plant(sample)
  await (await openShared({ 'config.json': '3', 'three.gguf': '3' })).model.save(earlier)
  expect(Object.keys(digestsOf(earlier)).sort()).toEqual(['config.json', 'own.txt', 'three.gguf'])
})

it("waits for another host's lock, and names its holder", async () => {
  const dir = scratch()
  const lock = new FolderLock(dir)
  await lock.acquire({ timeoutMs: 1000, onWait() {} })
  const [name] = readdirSync(dir)
  const own = JSON.parse(readFileSync(join(dir, name)))
  await lock.release()
  const holder = { ...own, host: 'other-host', pid: 77, space: 'boot-id pid:[1]', started: '5' }
  const sample = samples.get('lock', { [name]: { text: `${JSON.stringify(holder)}\n` } })
  expect(layoutOf({ [name]: { text: JSON.stringify(own) } })).toEqual(layoutOf(sample))

  const [waited, holders] = [new AbortController(), []]
  const onWait = (...holder) => waited.abort(holders.push(holder))
  const acquired = new FolderLock(plant(sample)).acquire({ timeoutMs: 1000, signal: waited.signal, onWait })
  await expect(acquired).rejects.toMatchObject({ code: 'ABORTED' })
  expect(holders).toEqual([['process 77 on other-host', false]])
})

it('inherits the --exec that an earlier follower recorded', async () => {
  const [path, run] = ['.tensorswap/exec.json', { output: { result() {} }, signal: new AbortController().signal }]
  const dir = folderOf({ [path]: '' })
  const ran = new Hook(dir, run).run('true', { path: dir, version: 7 })
  const own = JSON.parse(readFileSync(join(dir, path)))
  await ran
  const identity = identityOf(process.pid)
  const blank = Object.fromEntries(Object.entries(identity).map(([name, value]) => [name, `<${typeof value}>`]))
  const sample = samples.same('running --exec', { ...own, ...blank })
  const earlier = folderOf({ [path]: `${JSON.stringify({ ...sample, ...identity }).padEnd(1023)}\n` })
  expect(await new Hook(earlier, run).inherit()).toBe(7)
})

it('reads cached hashes under their stamp', async () => {
  const [home, name, digests] = [scratch(), 'tensors:/models/model.safetensors', seededBytes(64, 1)]
  const stamp = samples.same('stamp', stampOf({ size: 1n, mtimeNs: 2n, ctimeNs: 3n, ino: 4n }))
  await new Home(home).cacheDigests(name, stamp, digests)
  const earlier = new Home(plant(samples.same('cached hashes', treeOf(home))))
  expect(await earlier.cachedDigests(name, stamp)).toEqual(digests)
})

it("reads a team's records, and the members that were met", async () => {
  const key = join(folderOf({ key: `tskey1${'07'.repeat(32)}\n` }), 'key')
  const start = async (dir, options) => {
    const peer = await startLocalPeer({ secretFile: key, ...options }, { isDaemon: true })
    return peer.records.open(dir).then(() => peer)
  }
  const dir = scratch()
  const first = await start(dir)
  await first.pins.pin('org/model', 'main', 'a'.repeat(40))
  await first.pins.give('org/own', 'v1', 'b'.repeat(40))
  await first.pins.unpin('org/model', 'old')
  const tree = treeOf(dir)
  const [file] = Object.values(tree)
  const members = [{ id: first.id, name: '127.0.0.1:7447', addresses: ['/ip4/127.0.0.1/tcp/7447'], day: 1 }]
  file.text = `${JSON.stringify({ ...JSON.parse(file.text), members })}\n`
  const sample = samples.get('team records', tree)
  expect(layoutOf(tree)).toEqual(layoutOf(sample))
  expect((await start(plant(sample))).pins.list()).toEqual(first.pins.list())
})

it("knows which of the team's orders it has carried out", async () => {
  const peer = await startLocalPeer({}, { isDaemon: true })
  await peer.records.open(scratch())
  const open = async (dir) => {
    const state = new TeamState(peer, dir, () => {})
    return state.open().then(() => state)
  }
  const dir = scratch()
  const record = { ...(await peer.records.put('rm', 'key', { models: [], orders: [] })), signer: 'signer' }
  await (await open(dir)).take(record)
  const earlier = await open(plant(samples.same('taken orders', treeOf(dir))))
  expect([earlier.isTaken(record), earlier.isTaken({ ...record, number: 2 })]).toEqual([true, false])
})

it('knows in which order pulls were used', async () => {
  const open = async (dir) => {
    const order = new UseOrder(join(dir, 'use-order.json'), () => {})
    return order.start(() => true).then(() => order)
  }
  const dir = scratch()
  const order = await open(dir)
  for (const id of ['b', 'a']) order.touch(id)
  await order.stop()
  const earlier = await open(plant(samples.same('use order', treeOf(dir))))
  expect(earlier.sorted([{ id: 'a' }, { id: 'b' }])).toEqual([{ id: 'b' }, { id: 'a' }])
})

it('knows the ports on which a Python publisher has listened', async () => {
  const start = (dir) => publisherStart({ home: new Home(dir), onWarning() {} }, 'policy ')
  const dir = scratch()
  for (const port of [7447, 40000]) await (await start(dir)).ports.remember(port)
  rmSync(join(dir, 'identity.json'))
  expect((await start(plant(samples.same('ports', treeOf(dir))))).ports.earlier).toEqual([7447, 40000])
})

it('knows what it has downloaded into a Hub cache', async () => {
  const [jobs, cap] = [
    { all: [], store() {} },
    { reserve: async () => {}, pulls: { touch() {}, paths: [], all: [] } },
  ]
  const downloadsIn = (folder) =>
    new HubDownloads({ folder, home: new Home(folder), jobs, policy: { maxDiskBytes: 2 ** 20 }, cap: () => cap })
  const [dir, other, commit, blob] = [scratch(), scratch(), 'c'.repeat(40), 'models--org--model/blobs/b']
  const files = [{ path: join(dir, `${blob}.part`), keptPath: join(dir, blob), bytes: 5 }]
  await downloadsIn(dir).reserve(undefined, { name: `hf://org/model@${commit}`, files }, commit)
  const sample = samples.same('downloads into the Hub cache', treeOf(folderOf({ [blob]: 'bytes' }, dir), { dir }))
  const earlier = downloadsIn(plant(sample, other, { dir: other }))
  await earlier.read()
  const [{ path }] = await earlier.copies()
  expect([await earlier.removeCopy(path), readdirSync(other)]).toEqual([5, ['hub-downloads.json']])
})

it("knows which model a snapshot's weights are in", async () => {
  const [dir, model] = [folderOf({ '.tensorswap/state.json': '' }), `hf://org/model@${'c'.repeat(40)}`]
  await new SnapshotFolder(dir).record('root', '[false,[],[]]', model, [])
  const path = '.tensorswap/snapshot.json'
  const record = { ...JSON.parse(readFileSync(join(dir, path))), stamps: ['1:2:3:4 .'] }
  const earlier = new SnapshotFolder(folderOf({ [path]: JSON.stringify(samples.same('snapshot', record)) }))
  expect([await earlier.modelOf('root'), await earlier.has('root', record.pick, model)]).toEqual([model, false])
})

it('reads a key file', async () => {
  const dir = scratch()
  await writeKeyFile(join(dir, 'key'))
  const { tree, key } = samples.get('key file', { tree: treeOf(dir), key: hex(await readKeyFile(join(dir, 'key'))) })
  expect(hex(await readKeyFile(join(plant(tree), 'key')))).toBe(key)
})

it('reads the hashes that were kept beside a partial file', async () => {
  const [dir, digests] = [scratch(), seededBytes(64, 2)]
  await new BlockJournal(join(dir, 'part'), 'v1').start([0, 5], digests)
  const earlier = new BlockJournal(join(plant(samples.same('block journal', treeOf(dir))), 'part'), 'v1')
  expect([...(await earlier.read())]).toEqual([
    [0, digests.subarray(0, 32)],
    [5, digests.subarray(32)],
  ])
})

it('knows which objects of S3 a folder has already', async () => {
  const [s3, dir] = [await startStandInS3({ 'm/a': 'x' }), scratch()]
  await cliGet('s3://b/m', dir)
  const sample = samples.get('folder from S3', treeOf(dir))
  expect(layoutOf(treeOf(dir))).toEqual(layoutOf(sample))
  s3.requests.length = 0
  expect(await cliGet('s3://b/m', plant(sample))).toMatchObject({ bytes: 1, originBytes: 0 })
  expect(s3.requests.filter(({ method, key }) => method === 'GET' && key === 'm/a')).toEqual([])
})

it('has lost nothing that there is a sample of', () => expect(samples.unread()).toEqual([]))
